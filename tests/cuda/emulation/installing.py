"""Putting the stand-ins where the product looks for the driver, CuPy and nvImageCodec."""

import ctypes
import gc
import importlib.util
import sys
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace

import pytest

from gpudata.backends.cuda import opening
from tests.cuda.emulation import stand_in
from tests.cuda.emulation.codec import Codec
from tests.cuda.emulation.machine import DEVICE_COUNT, IdleMachine, Machine

PACKAGE = "gpudata.backends.cuda"
_BEFORE_CUPY = ("opening", "sources", "jpeg_tasks")


def install_driver(patch, status=0, count=DEVICE_COUNT, version=13000):
    """With a status of None, there is no driver."""

    def giving(value):
        def call(pointer):
            pointer._obj.value = value
            return 0

        return call

    def load(name, *args, real=ctypes.CDLL):
        if name != "libcuda.so.1":
            return real(name, *args)
        if status is None:
            raise OSError(name)
        return SimpleNamespace(
            cuInit=lambda _: status, cuDeviceGetCount=giving(count), cuDriverGetVersion=giving(version)
        )

    patch.setattr(opening, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load}))


@contextmanager
def emulated(idle=False, self_checks=False, rewritten=None):
    """A new machine, which must have seen no fault by the end. `rewritten` is a module's name, and a tree for it."""
    machine = stand_in.machine = IdleMachine() if idle else Machine()
    with pytest.MonkeyPatch.context() as patch:
        install_driver(patch)
        # Some of the real CuPy's modules load when they are first looked at, and would then import the stand-in.
        for name in [name for name in sys.modules if name.startswith(("cupy.", "cupyx"))]:
            patch.delitem(sys.modules, name)
        patch.setitem(sys.modules, "cupy", stand_in)
        if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvimgcodec"):
            machine.codec = Codec()
            patch.setattr(sys.modules["nvidia"], "nvimgcodec", machine.codec)
        if not self_checks:
            patch.setattr(opening, "_check_once", lambda index, decode: None)
        _forget_modules()
        try:
            if rewritten:
                _import_as(*rewritten)
            yield machine
        finally:
            patch.undo()
            _forget_modules()
            gc.collect(1)
    machine.drain()
    assert not machine.faults


def _forget_modules():
    """Those that have bound a `cupy`, real or not."""
    for name in [name for name in sys.modules if name.startswith(f"{PACKAGE}.")]:
        if name.rpartition(".")[2] not in _BEFORE_CUPY:
            del sys.modules[name]
    getattr(opening._check_once, "cache_clear", lambda: None)()
    opening._try_engines.cache_clear()
    opening._try_decoder.cache_clear()


def _import_as(name, tree):
    spec = importlib.util.find_spec(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(SourceFileLoader.source_to_code(spec.loader, tree, spec.origin), vars(module))


def fit_tightly():
    """Give each piece of device memory an allocation of just its size, so that ASan sees the first byte past it."""
    memory = importlib.import_module(f"{PACKAGE}.memory")

    def take(stack, nbytes):
        block = memory._Block(stack._allocate(max(nbytes, 1)), max(nbytes, 1))
        stack.blocks.append(block)
        return block.memory, 0

    memory.Stack.take, memory.Stack.reset = take, lambda stack: stack.blocks.clear()
    memory._SMALLEST_BLOCK, memory._SIZES_AN_OCTAVE_BITS = 1, 64
