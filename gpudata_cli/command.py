"""What every subcommand shares: --json, --debug, warnings, errors and exit codes."""

import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from gpudata_cli import console
from gpudata_cli.advice import with_flags
from indexers.errors import DataError
from indexers.remote.urls import scrub

FAILED, WRONG_CALL, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141
_WRONG_CALLS = (ValueError, TypeError, ImportError)


def command(function: Callable[..., None]) -> click.Command:
    """`click.command`, for ours. The function hands its result to `console.report`, and raises what goes wrong."""
    made = click.command(cls=_Command)(function)
    for name, text in [("json", "Print one JSON object."), ("debug", "Show the traceback of an error.")]:
        flag = click.Option([f"--{name}"], is_flag=True, is_eager=True, expose_value=False, callback=_note, help=text)
        made.params.append(flag)
    return made


def _note(ctx: click.Context, flag: click.Parameter, value: bool) -> None:
    ctx.meta[str(flag.name)] = value


class DataOption(click.Option):
    """One that --help lists under "Data"."""


class PipelineOption(click.Option):
    """One that --help lists under "Pipeline"."""


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, kind in [("Options", click.Option), ("Data", DataOption), ("Pipeline", PipelineOption)]:
            rows = [option.get_help_record(ctx) for option in self.get_params(ctx) if type(option) is kind]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(list(filter(None, rows)))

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
    """Compiled code and imports may wrap the interrupt in another error."""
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
