"""What all commands share: their common flags, and errors as messages with advice that can be typed."""

import functools
import json
import os
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import click

from gpudata_cli import console
from gpudata_cli.flags import GENERAL, SHARED_SECTIONS, Flag, Function, any_path, flag
from indexers.base.errors import DataError
from indexers.storage.urls import scrub

# Messages give advice in Python's spelling. These options are respelled as flags; others may be an op's arguments.
_OPTIONS = "on_error|max_errors|split|rows|classes|hdu|on|within|time|missing|last_batch|ragged|threads|processes"
_VALUE = r"""(?:"(?P<text>[^"]*)"|'(?P<quoted>[^']*)'|(?P<number>\d+)\b(?!,\d)|True|\[[^\]]*\]|(?=[ ,.:;]|$))"""
_SETTING = re.compile(rf"(?<![\w/(=-])(?P<name>{_OPTIONS})={_VALUE}")
_KEYS = re.compile(r'\bon=(\{(?:"[^"\\]*": "[^"\\]*"(?:, )?)+\})')
_DECLARATION = re.compile(r"""fields=\{(?:\.\.\., )?["']([^"']+)["']: (?:gd\.(\w+\([^{}]*\))|"([^"]+)")\}""")

FAILED, WRONG_CALL, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141
_WRONG_CALLS = (ValueError, TypeError, ImportError)


def with_flags(text: str, command: click.Command) -> str:
    """The text with `on_error="skip"` as `--on-error skip`, and so on for the options that the command has."""
    options = {option.name: option for option in command.params if isinstance(option, click.Option)}

    def setting(match: re.Match[str]) -> str:
        option = options.get(match["name"])
        if option is None or option.opts[0] in text:  # some messages give both spellings
            return match[0]
        value = match["text"] or match["quoted"] or match["number"]
        return shlex.join([option.opts[0], value]) if value else option.opts[0]

    def declaration(match: re.Match[str]) -> str:
        return shlex.join(["--field", f"{match[1]}={match[2] or match[3]}"])

    def keys(match: re.Match[str]) -> str:
        return shlex.join(word for part, key in json.loads(match[1]).items() for word in ("--on", f"{part}={key}"))

    spelled = _SETTING.sub(setting, _KEYS.sub(keys, text))
    return _DECLARATION.sub(declaration, spelled) if "fields" in options else spelled


def command(function: Function) -> click.Command:
    """A command with --json and --debug. The function gives its result to `console.report`, and raises what goes wrong.

    Its docstring is the start of its --help. The examples in it are run by the tests.
    """
    made = click.command(cls=_Command)(function)
    for name, text in [("json", "Print the result as one JSON object."), ("debug", "Show the traceback of an error.")]:
        flag(f"--{name}", text, GENERAL, is_eager=True, expose_value=False, callback=_remember)(made)
    return made


def _remember(ctx: click.Context, switch: click.Parameter, value: bool) -> None:
    ctx.meta[str(switch.name)] = value


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                sections.setdefault(option.section if isinstance(option, Flag) else GENERAL, []).append(row)
        own = [title for title in sections if title not in SHARED_SECTIONS]
        for title in (title for title in (*own, *SHARED_SECTIONS) if title in sections):
            with formatter.section(title):
                formatter.write_dl(sections[title], col_max=24)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with explained(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with explained(ctx), warnings.catch_warnings():
            if not ctx.meta["debug"]:
                warn_once = functools.cache(console.warn)  # each loader and thread may meet the same bad sample
                warnings.showwarning = lambda message, *_, **__: warn_once(with_flags(str(message), self))
            return super().invoke(ctx)


@contextmanager
def explained(ctx: click.Context) -> Iterator[None]:
    """Turn an error into a message without passwords, and end the command with the exit code for its kind."""
    try:
        yield
    except click.ClickException as error:
        error.message = scrub(error.message)  # type: ignore[misc]
        raise
    except click.exceptions.Exit:
        raise
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush would complain
        ctx.exit(BROKEN_PIPE)
    except (Exception, KeyboardInterrupt) as error:
        if ctx.meta.get("debug"):
            click.echo(scrub(traceback.format_exc()), err=True, nl=False)
        if _was_interrupted(error):
            click.echo("\nInterrupted.", err=True)
            ctx.exit(INTERRUPTED)
        if isinstance(error, DataError) and error.advice:
            error.advice = with_flags(error.advice, ctx.command)
        wrong_call = isinstance(error, _WRONG_CALLS) and _raiser(error) is None
        console.fail(scrub(with_flags(_message(error), ctx.command) if wrong_call else _message(error)), error)
        ctx.exit(WRONG_CALL if wrong_call else FAILED)


def _was_interrupted(error: BaseException | None) -> bool:
    """Whether Ctrl-C caused this error. Compiled code and imports may wrap the interrupt in another."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__))


def _message(error: BaseException) -> str:
    text = ", ".join([str(error), *getattr(error, "__notes__", ())])
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, DataError | OSError) or (isinstance(error, _WRONG_CALLS) and _raiser(error) is None):
        return text
    place = f" (in {raiser})" if (raiser := _raiser(error)) else ""
    return f"{type(error).__name__}: {text}{place}. Add --debug for the traceback."


def _raiser(error: BaseException) -> str | None:
    """Where an error came from, if that was not our code: the line of the function that ours called."""
    place = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("gpudata", "gpudata_cli", "indexers"):
            place = None
        elif place is None and package != "importlib":
            place = f"{frame.f_code.co_filename}, line {line}"
    return place


def scheduler_option(function: Function) -> Function:
    """Add --scheduler ADDRESS. The function gets `executor`, which is None without it."""
    from gpudata.runtime import cluster  # the library imports NumPy, which `gpudata --help` must not wait for

    text = "Run on a Dask cluster: tcp://HOST:PORT, or a scheduler file."

    @flag("--scheduler ADDRESS", text, GENERAL, shell_complete=any_path)
    @functools.wraps(function)
    def with_executor(scheduler: str | None, **arguments: Any) -> None:
        if scheduler == "":  # as an unset variable gives; Dask would start a cluster of its own
            raise click.BadParameter("it is empty: give an address such as tcp://HOST:8786.", param_hint="--scheduler")
        with nullcontext() if scheduler is None else cluster.connect(scheduler) as executor:
            function(executor=executor, **arguments)

    return with_executor
