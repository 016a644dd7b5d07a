"""How hot loops are compiled: numba without the GIL, cached on disk."""

import hashlib
import logging
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import intrinsic as numba_intrinsic

from indexers.base.kernel_cache import keep_on_disk

F = TypeVar("F", bound=Callable[..., Any])

_OWN_IMPORT = re.compile(rb"^from ((?:indexers|gpudata)\.[\w.]+) import", re.MULTILINE)
_digests: dict[str, str] = {}


def kernel(function: F) -> F:
    """Compile a function that Python calls. It may allocate arrays."""
    return _cached(function, allocates=True)


def routine(function: F) -> F:
    """Compile a function that allocates nothing. With no reference counts, its array views are free."""
    return _cached(function, allocates=False)


def brief(function: F) -> F:
    """Compile a routine that takes nanoseconds a sample. It keeps the GIL, as winning it back would take longer."""
    return _cached(function, allocates=False, nogil=False)


def inline(function: F) -> F:
    """Compile a small helper into its callers. Python cannot call it."""
    return _jit(function, _nrt=False, forceinline=True, no_cpython_wrapper=True)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a helper in LLVM's own terms; see `numba.extending.intrinsic`."""
    return cast(Callable[..., Any], numba_intrinsic(definition))


def _jit(function: F, nogil: bool = True, **options: bool) -> F:
    if numba.config.DISABLE_JIT:
        return function
    dispatcher = numba.njit(nogil=nogil, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    # numba compiles a function anew for each constant that compiled code passes it, unless it never sees them.
    with suppress(AttributeError):
        plain = dispatcher.get_call_template
        dispatcher.get_call_template = lambda args, keywords: plain(tuple(map(numba.types.unliteral, args)), keywords)
    return cast(F, dispatcher)


def _cached(function: F, allocates: bool, nogil: bool = True) -> F:
    if numba.config.DISABLE_JIT:
        return function
    # numba names a cache file after the function, and notices neither a changed helper in another file nor
    # NUMBA_BOUNDSCHECK. Stale machine code would be silently wrong, so both go into the name.
    checked = "_checked" if numba.config.BOUNDSCHECK else ""
    function.__qualname__ += f"{checked}_{_digest(function.__module__)}"
    dispatcher = _jit(function, nogil, _nrt=allocates)
    keep_on_disk(dispatcher, allocates)
    return dispatcher


def _digest(module_name: str) -> str:
    """A hash of a module and of all that it takes from ours by `from package.module import name`."""
    if module_name not in _digests:
        module = sys.modules[module_name]
        source = Path(module.__file__ or "").read_bytes()
        _digests[module_name] = ""  # ends a cycle of imports
        imported = [name.decode() for name in _OWN_IMPORT.findall(source)]
        helpers = [_digest(name) for name in imported if name in sys.modules]
        _digests[module_name] = hashlib.sha1(source + repr(helpers).encode()).hexdigest()[:8]
    return _digests[module_name]


class _Compilations(event.Listener):  # type: ignore[misc]
    """Says once why the first run is slow, and adds up how slow. numba compiles under one lock."""

    def __init__(self) -> None:
        self.seconds, self._depth, self._start, self._announced = 0.0, 0, 0.0, False

    def on_start(self, started: Any) -> None:
        if not self._announced and started.data["dispatcher"].py_func.__module__ in _digests:
            self._announced = True
            logging.getLogger("gpudata").warning("gpudata: compiling the kernels that no earlier run has needed.")
        self._start = self._start if self._depth else time.perf_counter()
        self._depth += 1

    def on_end(self, _ended: Any) -> None:
        self._depth -= 1
        self.seconds += 0 if self._depth else time.perf_counter() - self._start


COMPILATIONS = _Compilations()
event.register("numba:compile", COMPILATIONS)
