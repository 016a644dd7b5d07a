"""What a function's compiled code does: the steps that it takes, the names that it reads and what it writes to."""

import dis
import functools
import site
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from types import CodeType

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CHANGING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "setdefault", "update"}
)

Route = tuple[str, ...]  # a variable, then the attributes or keys that lead on from it


@dataclass(frozen=True)
class Code:
    """A function's code, with that of the functions nested in it.

    steps: its instructions, without file names, line numbers, comments and docstrings.
    globals: the global variables that it reads.
    names: the attributes and methods that it uses, of whatever object.
    reads: each variable with an attribute or method that is taken straight from it, as in `self.load`.
    imports: the modules that it imports as it runs, with dots before the relative ones.
    writes: the variables, attributes and containers that it sets or changes.
    """

    steps: str
    globals: tuple[str, ...]
    names: frozenset[str]
    reads: frozenset[tuple[str, str]]
    imports: tuple[str, ...]
    writes: frozenset[Route]


@functools.lru_cache(maxsize=1024)
def read_code(code: CodeType) -> Code:
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    nested = [read_code(one.argval) for one in instructions if isinstance(one.argval, CodeType)]
    signature = code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_exceptiontable
    read = [one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return Code(
        repr([signature, *((one.opname, _constant(one.argval)) for one in instructions)]),
        tuple(dict.fromkeys([*read, *(name for inner in nested for name in inner.globals)])),
        frozenset(code.co_names).union(*(inner.names for inner in nested)),
        frozenset(_reads(instructions)).union(*(inner.reads for inner in nested)),
        (*_imports(instructions), *(name for inner in nested for name in inner.imports)),
        frozenset(_writes(instructions)).union(*(inner.writes for inner in nested)),
    )


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return read_code(value).steps
    if isinstance(value, frozenset):  # whose order differs from process to process
        return repr(sorted(map(_constant, value)))
    return repr(value)


def _variable(instruction: dis.Instruction) -> str | None:
    """The variable that an instruction loads. Since Python 3.13 one may handle two, of which this is the last."""
    if not instruction.opname.startswith(_VARIABLES):
        return None
    return str(instruction.argval[-1] if isinstance(instruction.argval, tuple) else instruction.argval)


def _reads(instructions: list[dis.Instruction]) -> Iterator[tuple[str, str]]:
    for before, one in pairwise(instructions):
        if one.opname in _ATTRIBUTES and (variable := _variable(before)):
            yield variable, one.argval


def _imports(instructions: list[dis.Instruction]) -> Iterator[str]:
    for at, one in enumerate(instructions):
        if one.opname == "IMPORT_NAME":
            level, members = (earlier.argval for earlier in instructions[at - 2 : at])
            yield (name := "." * level + one.argval)
            yield from (f"{name}.{member}" if one.argval else name + member for member in members or ())


def _writes(instructions: list[dis.Instruction]) -> Iterator[Route]:
    """In `a.b[c] = d`, the instructions for `a`, `a.b` and the store all begin at one place in the source."""
    routes: dict[tuple[int | None, int | None], Route] = {}
    keys: dict[tuple[int | None, int | None], str] = {}
    for at, one in enumerate(instructions):
        start = (one.positions.lineno, one.positions.col_offset) if one.positions else (None, None)
        route, before = routes.get(start, ()), instructions[at - 1]
        if one.opname in (*_ATTRIBUTES, "STORE_ATTR") and (owner := _variable(before)):
            route = (owner,)
        if one.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            yield (one.argval,)
        elif variable := _variable(one):
            routes[start] = (one.argval[0] if isinstance(one.argval, tuple) else variable,)
        elif not route:
            continue
        elif one.opname in _ATTRIBUTES and one.argval in _CHANGING_METHODS:
            yield route
        elif one.opname in _ATTRIBUTES:
            routes[start] = (*route, one.argval)
        elif one.opname == "STORE_ATTR":
            yield route if route[-1] == one.argval and len(route) > 1 else (*route, one.argval)  # `+=` has loaded it
        elif one.opname in ("COPY", "BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR"):
            if before.opname == "LOAD_CONST" and isinstance(before.argval, str):
                keys[start] = before.argval
            if one.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
                yield (*route, keys[start]) if start in keys else route
            elif one.opname == "BINARY_SUBSCR" and before.opname != "COPY" and start in keys:
                routes[start] = (*route, keys.pop(start))


def is_installed(path: str) -> bool:
    """Whether a source file belongs to Python or to an installed package, as opposed to the user's own."""
    return path.startswith(("<frozen ", *_library_folders()))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    root = Path(__file__).parents[2]
    return tuple(f"{folder}/" for folder in (*folders, root / "gpudata", root / "indexers"))
