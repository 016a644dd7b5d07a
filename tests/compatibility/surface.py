"""The public surface as lines. `python -m tests.compatibility.surface` adds to surface.txt, and never removes."""

import re
import tempfile
from pathlib import Path

import click

import gpudata as gd
import gpudata_cli
import indexers
from gpudata.recipes import recipe
from gpudata.runtime import launchers
from gpudata_cli.main import main
from tests.compatibility import reference
from tests.compatibility.fixtures import working_copy
from tests.compatibility.records import key_paths, records

LIST = Path(__file__).with_name("surface.txt")

_HEADING = "# Programs rely on each of these lines, so none may ever be removed or changed. surface.py adds new ones."
_PROTOCOLS = ("__len__", "__iter__", "__getitem__", "__enter__")


def python_lines(held):
    for name, signature in ({"gd.__version__": None} | reference.documented()).items():
        try:
            found = reference.look_up(name, held)
        except AttributeError:
            continue
        yield name
        if isinstance(found, type):
            yield from (
                f"{name} derives from {base.__name__}"
                for base in (gd.Op, Exception, UserWarning)
                if base in found.__mro__
            )
            yield from (f"{name} has {method}" for method in _PROTOCOLS if hasattr(found, method))
        if signature is not None:
            yield from _argument_lines(name, reference.bare_signature(found).parameters.values())


def _argument_lines(name, parameters):
    """The required ones share a line, so that one more of them counts as a change."""
    required = [one.name for one in parameters if one.default is one.empty and "*" not in str(one)]
    yield f"{name} requires {', '.join(sorted(required)) or 'nothing'}"
    for position, one in enumerate(parameters, 1):
        kind = {one.POSITIONAL_OR_KEYWORD: f"argument {position}:", one.KEYWORD_ONLY: "keyword"}
        yield f"{name} {kind.get(one.kind, one.kind.description)} {one}"


def command_lines():
    for name in [None, *main.list_commands(click.Context(main))]:
        command = main.get_command(click.Context(main), name) if name else main
        start, parameters = (
            f"gpudata {name or ''}".strip(),
            command.get_params(click.Context(command, **main.context_settings)),
        )
        yield f"{start} requires {', '.join(sorted(one.opts[0] for one in parameters if one.required)) or 'nothing'}"
        for one in parameters:
            if isinstance(one, click.Argument):
                yield f"{start} {one.name.upper()}{'...' * (one.nargs == -1)}"
                continue
            for flag in one.opts + one.secondary_opts:
                yield f"{start} {flag}{' VALUE' * (not one.is_flag)}{', repeated' * one.multiple}"
                yield from (f"{start} {flag} may be {choice}" for choice in getattr(one.type, "choices", ()))
                if default := one.to_info_dict()["default"]:
                    yield f"{start} {flag} is {default} by default"


def toml_lines():
    """A command's table takes that command's flags."""
    yield from (f"toml {key}" for key in recipe._KEYS)
    yield from (f"toml {other} means {key}" for other, key in recipe._SYNONYMS.items())
    yield from (f"toml source.*.{key}" for key in recipe._OF_PARTS)
    yield from (f"toml [{command}]" for command in recipe._COMMANDS)


def variables():
    """Those whose name is a whole string in the source, as it is where one is read and not in a message."""
    paths = (path for package in (gd, gpudata_cli, indexers) for path in Path(package.__file__).parent.rglob("*.py"))
    return {name for path in paths for name in re.findall(r'"(GPUDATA_\w+)"', path.read_text())}


def current(folder):
    with working_copy(folder):
        lines = {f"json {name} {path}" for name, record in records() for path in key_paths(record)}
        lines.update(python_lines(reference.owners("dry")), command_lines(), toml_lines())
    of_launchers = (name for _, *names in launchers._LAUNCHERS for name in names)
    return lines | {f"variable {name}" for name in (*variables(), *of_launchers)}


def recorded():
    return set(LIST.read_text().splitlines()[1:])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        LIST.write_text("\n".join([_HEADING, *sorted(recorded() | current(Path(scratch, "stored"))), ""]))
