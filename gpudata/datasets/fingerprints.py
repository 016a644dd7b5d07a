"""Digests of values and of the user's code, which are equal in any process."""

import copyreg
import dis
import functools
import hashlib
import importlib
import importlib.util
import io
import marshal
import math
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
from crc32c import crc32c

from gpudata.datasets.base import Node
from gpudata.runtime.tensors import to_numpy
from indexers.base.buffers import bytes_of

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CHANGING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "setdefault", "update"}
)
_CHUNK_BYTES = 2**24
_DEEPEST = 100
_PLAIN = frozenset({type(None), bool, int, float, complex, str})
_ENTRIES = frozenset({"__call__", "__getitem__", "__iter__", "__next__", "__len__", "forward"})
# Objects from these modules, such as locks, open files and random generators, change merely by being used.
_MACHINERY = (
    *("_io.", "_thread.", "concurrent.", "itertools.", "logging.", "multiprocessing.", "numpy.random.", "os."),
    *("queue.", "random.", "tempfile.", "threading.", "tqdm.", "weakref."),
)
_READERS = re.compile(
    r"(open|load|read)(_\w+|lines?|mat|txt)?|imread|get(data|header|val)|(gen)?from(file|txt)|memmap|\w*File"
)

_Route = tuple[str, ...]  # a variable, then the attributes or keys that lead on from it

_open_nodes: ContextVar[tuple[int, ...]] = ContextVar("open_nodes", default=())


def fingerprint(*values: object) -> str:
    """A digest that changes when any of the values does.

    A function counts with its code, defaults and closure, and with the globals, helpers and modules of the user's
    that it names. An object counts with its class and its attributes. What the code itself writes to as it runs, such
    as a counter, a memo or a file opened on first use, does not count. Nor do the contents of files that it opens.
    """
    walk, listed = _Walk(), list(values)  # a tuple of plain values would be its own digest
    digest = walk.digest(listed)
    if walk.written:  # some of it may have been met before the code that writes to it
        walk.forget()
        digest = walk.digest(listed)
    return digest.hex()


def reads_files(*values: object) -> bool:
    """Whether the user's code among these values seems to read files, whose contents no fingerprint has."""
    walk = _Walk(skips_data=True)
    walk.digest(values)
    return walk.has_met_files


class _Walk:
    """One pass over everything that some values lead to.

    has_met_files: whether they hold an open file, or code that names a way to read one.
    written: the id of an object with the key or attribute that is written to, or with None for all of it.
    """

    def __init__(self, skips_data: bool = False) -> None:
        self.has_met_files, self._skips_data = False, skips_data
        self.written: set[tuple[int, str | None]] = set()
        self._digests: dict[int, tuple[object, bytes]] = {}  # holds the objects, so that no id is used again
        self._methods: dict[tuple[type, frozenset[str]], list[tuple[str, object]]] = {}
        self._depth = 0

    def forget(self) -> None:
        """Forget all digests but those of arrays and datasets, which are costly and cannot have changed."""
        self._digests = {key: entry for key, entry in self._digests.items() if _is_data(entry[0])}

    def digest(self, value: Any) -> bytes:
        if _is_plain(value):
            return marshal.dumps(value, 2)  # the last version that does not depend on which objects are shared
        if (id(value), None) in self.written or self._depth > _DEEPEST or (self._skips_data and _is_data(value)):
            return b"left out"
        if id(value) not in self._digests:
            self._digests[id(value)] = value, b"cycle"
            self._depth += 1
            hashed = hashlib.sha256()
            for fact in self._facts(value):
                hashed.update(self.digest(fact))
            self._depth -= 1
            self._digests[id(value)] = value, hashed.digest()
        return self._digests[id(value)][1]

    def _facts(self, value: Any) -> Iterable[object]:
        """The values whose digests make up that of one value."""
        kind = type(value)
        if kind in (list, tuple):
            return (kind.__name__, *value)
        if kind in (set, frozenset):
            return ("set", *sorted(self.digest(member).hex() for member in value))
        if kind in (dict, MappingProxyType):
            return ("dict", *self._entries(value, value.items()))
        if kind in (bytes, bytearray):
            return ("bytes", len(value), crc32c(value))
        if isinstance(value, PurePath):
            return ("path", str(value))
        if isinstance(value, Node):
            return ("dataset", _identity(value))
        if _is_array(value):
            return _array_facts(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            self._note_own_writes(value.__self__, frozenset({getattr(value, "__name__", "")}))
            return ("method", value.__func__, value.__self__)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return ("module", value.__name__)
        return self._object(value)

    def _entries(self, owner: object, entries: Iterable[tuple[Any, Any]]) -> list[object]:
        kept = (entry for entry in entries if not (isinstance(entry[0], str) and (id(owner), entry[0]) in self.written))
        return [part for entry in kept for part in entry]

    def _function(self, function: FunctionType) -> Iterator[object]:
        code, path = _read_code(function.__code__), function.__code__.co_filename
        if _is_installed(path):
            home = function.__globals__.get("__name__")  # a wrapper takes on the `__module__` of what it wraps
            yield from (home, function.__qualname__, _package_file(home))
        else:
            self._note_writes(function)
            self.has_met_files |= any(map(_READERS.fullmatch, code.names))
            scope = function.__globals__
            used = [(name, scope[name]) for name in code.globals if name in scope]
            yield from (code.steps, *self._entries(scope, used), *self._entries(function, vars(function).items()))
            reached = [*(value for _, value in used), *_closure(function).values(), *_imported(function)]
            for module in reached:
                yield from self._members(module, code.names, set())
        yield from (function.__defaults__, function.__kwdefaults__)
        for name, cell in _cells(function).items():
            if (id(cell), None) not in self.written:
                yield _closure(function).get(name)

    def _members(self, module: object, names: frozenset[str], seen: set[str]) -> Iterator[object]:
        """What some code may take from a module of the user's, as in `helpers.clean(x)`."""
        if isinstance(module, ModuleType) and _is_users(module) and module.__name__ not in seen:
            members = [(name, vars(module)[name]) for name in sorted(names) if name in vars(module)]
            yield from self._entries(vars(module), members)
            for _, member in members:
                yield from self._members(member, names, seen | {module.__name__})

    def _class(self, kind: type) -> Iterator[object]:
        yield kind.__qualname__
        if _is_installed_class(kind):
            yield from (kind.__module__.partition(".")[0], _package_file(kind.__module__))
            return
        yield kind.__bases__
        for name, member in sorted(vars(kind).items()):
            if functions := _functions_in(member):
                yield from (name, *functions)
            elif not name.startswith(("__", "_abc_")):
                yield from self._entries(kind, [(name, member)])

    def _object(self, value: Any) -> Iterator[object]:
        kind = type(value)
        attributes = getattr(value, "__dict__", {})
        if _is_installed_class(kind) and "__wrapped__" in attributes:  # as after lru_cache or numba.njit
            yield attributes["__wrapped__"]
            return
        yield kind
        if f"{kind.__module__}.".startswith(_MACHINERY):
            yield _file_name(value) if isinstance(value, io.IOBase) else None
            return
        self._note_own_writes(value, _ENTRIES)
        try:
            reduced = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
        except Exception:  # it cannot be pickled, and libraries raise all kinds of errors to say so
            self.has_met_files |= _file_name(value) is not None
            reduced = None, (), _file_name(value) if _is_installed_class(kind) else attributes
        if isinstance(reduced, str):
            yield reduced
            return
        make, arguments, state, items, entries = (*reduced, None, None, None)[:5]
        yield from (make, arguments, *(items or ()), *self._entries(value, entries or ()))
        for part in state if type(state) is tuple else [state]:  # an object with slots has two
            if type(part) is dict and all(isinstance(name, str) for name in part):
                yield from self._entries(value, sorted(part.items()))
            else:
                yield part

    def _note_own_writes(self, value: object, entries: frozenset[str]) -> None:
        """Note what the methods named in `entries`, and those that they call, write to. Setters are left out."""
        if (type(value), entries) not in self._methods:
            self._methods[type(value), entries] = _methods_reached(type(value), entries)
        for name, member in self._methods[type(value), entries]:
            if isinstance(member, functools.cached_property):
                self.written.add((id(value), name))
            for function in _functions_in(member):
                self._note_writes(function, value)

    def _note_writes(self, function: FunctionType, instance: object = None) -> None:
        if _is_installed(function.__code__.co_filename):  # a library has many setters, which its readers may call too
            return
        code, cells = function.__code__, _cells(function)
        own = {code.co_varnames[0]: instance} if instance is not None and code.co_argcount else {}
        for route in _read_code(code).writes:
            if len(route) == 1 and route[0] in cells:
                self.written.add((id(cells[route[0]]), None))
            if route[0] in own or route[0] in cells:
                self._note_route(own | _closure(function), route)
            elif route[0] not in (*code.co_varnames, *code.co_cellvars):
                self._note_route(function.__globals__, route)

    def _note_route(self, scope: Mapping[str, Any], route: _Route) -> None:
        owner: Any = scope
        for name in route[:-1]:
            owner = _member(owner, name)
        if owner is not None:
            self.written.add((id(vars(owner) if isinstance(owner, ModuleType) else owner), route[-1]))
        if isinstance(changed := _member(owner, route[-1]), list | dict | set | np.ndarray):
            self.written.add((id(changed), None))


def _methods_reached(kind: type, entries: frozenset[str]) -> list[tuple[str, object]]:
    """The methods and properties of a class that have one of some names, or that those use on `self`."""
    members = [entry for base in kind.__mro__[:-1] for entry in vars(base).items()]
    names = set(entries) | {name for name, member in members if isinstance(member, functools.cached_property)}
    while True:
        reached = [(name, member) for name, member in members if name in names]
        codes = [function.__code__ for _, member in reached for function in _functions_in(member)]
        used = {name for code in codes for owner, name in _read_code(code).reads if owner in code.co_varnames[:1]}
        if used <= names:
            return reached
        names |= used


def _member(owner: object, name: str) -> Any:
    return (owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})).get(name)


def _file_name(value: object) -> str | None:
    """The name of an open file, such as Python's own or h5py's."""
    with suppress(ValueError):  # it is closed
        name = getattr(value, "filename", None) or getattr(value, "name", None)
        return name if isinstance(name, str) else None
    return None


def _is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and _PLAIN.issuperset(map(type, value)))


def _is_data(value: object) -> bool:
    return isinstance(value, Node) or (_is_array(value) and getattr(value, "dtype", None) != np.dtype(object))


def _is_array(value: object) -> bool:
    """Whether it is an array of NumPy's, a tensor, or an array on disk such as h5py's. A pandas Series is more."""
    if isinstance(value, np.ndarray | np.generic):
        return True
    return all(hasattr(type(value), name) for name in ("__array__", "shape", "dtype")) and not hasattr(value, "iloc")


def _array_facts(array: Any) -> Iterator[object]:
    shape = tuple(array.shape)
    yield from ("array", str(array.dtype), shape, str(getattr(array, "unit", "")))
    step = max(1, _CHUNK_BYTES // max(1, math.prod(shape[1:]) * getattr(array.dtype, "itemsize", 8)))
    for rows in (array[first : first + step] for first in range(0, shape[0], step)) if shape else [array]:
        values = np.asarray(to_numpy(rows.float() if str(rows.dtype) == "torch.bfloat16" else rows))
        yield values.tolist() if values.dtype.hasobject else crc32c(bytes_of(values).data)
    if isinstance(array, np.ma.MaskedArray):
        yield np.ma.getmaskarray(array)


def _identity(node: Node) -> str:
    """A dataset's identity, or "cycle" within itself: a source's code may name the very dataset that it feeds."""
    if id(node) in _open_nodes.get():
        return "cycle"
    token = _open_nodes.set((*_open_nodes.get(), id(node)))
    try:
        return node.identity()
    finally:
        _open_nodes.reset(token)


def _functions_in(member: object) -> list[FunctionType]:
    """The code behind a method or a property, under whatever decorators."""
    if isinstance(member, property):
        return _functions_in(member.fget)
    if isinstance(member, functools.cached_property | functools.partialmethod):
        return _functions_in(member.func)
    if isinstance(member, staticmethod | classmethod):
        return _functions_in(member.__func__)
    wrapped = _member(member, "__wrapped__") if callable(member) and not isinstance(member, type) else None
    return ([member] if isinstance(member, FunctionType) else []) + (_functions_in(wrapped) if wrapped else [])


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in _cells(function).items():
        with suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    return values


def _imported(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that a function imports as it runs. They count the same before its first call and after."""
    for written in _read_code(function.__code__).imports:
        with suppress(ImportError, ValueError):  # it names a member, or lies in a branch that is never taken
            name = importlib.util.resolve_name(written, function.__globals__.get("__package__"))
            top = importlib.util.find_spec(name.partition(".")[0])
            places = [top.origin or "", *(top.submodule_search_locations or ())] if top else []
            if any(place.startswith("/") and not _is_installed(place) for place in places):
                yield importlib.import_module(name)


def _is_users(module: ModuleType) -> bool:
    places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
    return module.__name__ == "__main__" or any(place and not _is_installed(place) for place in places)


def _is_installed_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is not None and not _is_users(module)


def _package_file(module: str | None) -> int | None:
    """The checksum of an installed module's source, since a user may install their own code too."""
    package = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    if package in (*sys.stdlib_module_names, "gpudata", "indexers") or not path.endswith(".py"):
        return None
    return crc32c(Path(path).read_bytes()) if Path(path).is_file() else None


@dataclass(frozen=True)
class _Code:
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
    writes: frozenset[_Route]


@functools.lru_cache(maxsize=1024)
def _read_code(code: CodeType) -> _Code:
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    nested = [_read_code(one.argval) for one in instructions if isinstance(one.argval, CodeType)]
    signature = code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_exceptiontable
    read = [one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return _Code(
        repr([signature, *((one.opname, _constant(one.argval)) for one in instructions)]),
        tuple(dict.fromkeys([*read, *(name for inner in nested for name in inner.globals)])),
        frozenset(code.co_names).union(*(inner.names for inner in nested)),
        frozenset(_reads(instructions)).union(*(inner.reads for inner in nested)),
        (*_imports(instructions), *(name for inner in nested for name in inner.imports)),
        frozenset(_writes(instructions)).union(*(inner.writes for inner in nested)),
    )


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return _read_code(value).steps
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


def _writes(instructions: list[dis.Instruction]) -> Iterator[_Route]:
    """What some code writes to. In `a.b[c] = d`, the instructions for `a`, `a.b` and the store begin at one place."""
    routes: dict[tuple[int | None, int | None], _Route] = {}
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


def _is_installed(path: str) -> bool:
    """Whether a source file belongs to Python or to an installed package, as opposed to the user's own."""
    return path.startswith(("<frozen ", *_library_folders()))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    root = Path(__file__).parents[2]
    return tuple(f"{folder}/" for folder in (*folders, root / "gpudata", root / "indexers"))
