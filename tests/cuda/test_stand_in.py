"""The stand-in takes no call that the installed CuPy would refuse, and it does notice what it is there to notice."""

import ast
import ctypes
import functools
import gc
import inspect
import re
import weakref

import numpy as np
import pytest

from gpudata.backends.cuda.opening import GpuDriver, check_libraries
from tests.cuda.emulation import stand_in
from tests.cuda.emulation.machine import Fault

NOT_CUPYS = {"read_on"}
# Cython publishes no signature for these. test_cupy_builds_arrays_on_our_memory calls the real ones.
UNSIGNED = {"cuda.PinnedMemory", "ndarray.reshape", "RawModule.get_function"}


def members(namespace, prefix):
    for name, member in vars(namespace).items():
        if name not in NOT_CUPYS and (not name.startswith("_") or name.startswith("__dlpack")):
            yield f"{prefix}.{name}"
            if inspect.isclass(member):
                yield from members(member, f"{prefix}.{name}")


NAMES = [
    *members(stand_in.cuda, "cuda"),
    *members(stand_in.ndarray, "ndarray"),
    "ndarray",
    "copyto",
    "RawModule",
    "RawModule.get_function",
]


def parameters(function):
    """Names, and whether each may go by place and whether it has a default."""
    try:
        signature = inspect.signature(function)
        if any(one.kind == one.VAR_KEYWORD for one in signature.parameters.values()):
            raise ValueError
    except ValueError:
        declared = re.search(r"\((.*)\)", function.__doc__.strip().splitlines()[0])[1]
        untyped = re.sub(r"(^|, )(?:[\w.]+ )+(?=\w)", r"\1", declared)
        arguments = ast.parse(f"def f({untyped}): pass").body[0].args
        first_default = len(arguments.args) - len(arguments.defaults)
        found = [(one.arg, True, place >= first_default) for place, one in enumerate(arguments.args)]
        found += [(one.arg, False, True) for one in arguments.kwonlyargs]
    else:
        found = [
            (one.name, one.kind != one.KEYWORD_ONLY, one.default is not one.empty)
            for one in signature.parameters.values()
        ]
    return [one for one in found if one[0] != "self"]


@pytest.mark.parametrize("name", NAMES)
def test_it_is_like_cupys(libraries, name):
    import cupy

    ours, real = (functools.reduce(getattr, name.split("."), module) for module in (stand_in, cupy))
    if isinstance(ours, int):
        assert ours == real
    elif callable(ours) and name not in UNSIGNED and name not in ("cuda.runtime", "cuda.runtime.CUDARuntimeError"):
        ours, real = parameters(ours), parameters(real)
        placed = [one for one in ours if one[1]]
        assert placed == real[: len(placed)]
        assert {one[0] for one in ours} <= {one[0] for one in real}
        assert all(has_default for _, _, has_default in real[len(placed) :])


def test_the_installed_libraries_are_found(libraries, monkeypatch):
    import cupy

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 1)  # the one call that needs a driver
    check_libraries(GpuDriver((13, 0), 1), "gpu")


def test_cupy_builds_arrays_on_our_memory(libraries):
    """The real classes, as far as they work without a driver."""
    import cupy
    import ml_dtypes

    class Owner:
        pass

    owner = Owner()
    memory, alive = cupy.cuda.UnownedMemory(0x1000, 4096, owner, 1), weakref.ref(owner)
    array = cupy.ndarray((4, 2, 3), np.dtype(ml_dtypes.bfloat16), cupy.cuda.MemoryPointer(memory, 256))
    stacked = cupy.ndarray((2, *array[0].shape), array.dtype, array[1].data)
    assert (stacked.data.ptr, stacked.flags.c_contiguous, stacked.nbytes) == (0x1000 + 256 + 12, True, 24)
    renumbered = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.ptr, memory.size, None, 5), 0)
    assert cupy.ndarray((1,), np.uint8, renumbered).data.device_id == 5  # which is what DLPack reports
    views = [array.reshape(4, 6)[:0], stacked]
    del owner, memory, array, stacked
    gc.collect()
    assert [view.data.mem.ptr for view in views] == [0x1000] * 2
    assert alive()
    views.clear()
    assert not alive()

    host = ctypes.create_string_buffer(b"pinned")
    pinned = cupy.cuda.PinnedMemory(0, 1)  # of no bytes, so it asks nothing of the driver
    pinned.ptr, pinned.size = ctypes.addressof(host), 6
    try:
        view = np.ndarray(6, np.uint8, cupy.cuda.PinnedMemoryPointer(pinned, 0))
        assert (view.tobytes(), view.flags.writeable, view.base.mem) == (b"pinned", True, pinned)
    finally:
        pinned.ptr = 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda args, host: {0: host.ctypes.data}, "misaligned or not on its device"),
        (lambda args, host: {0: args[0] + 2}, "misaligned or not on its device"),
        (lambda args, host: {3: 1025}, "misaligned or not on its device"),
        (lambda args, host: {5: 1}, "takes ppiiif"),
        (lambda args, host: {2: np.int32(1)}, "takes ppiiif"),
    ],
)
def test_it_notices_a_bad_launch(machine, change, message):
    memories, host = [stand_in.Memory(4096) for _ in range(2)], np.zeros(1024, np.float32)
    args = dict(enumerate([*(memory.ptr for memory in memories), 1, 1000, 0, 0.5]))

    def launch(args):
        with stand_in.Stream(non_blocking=True):
            stand_in.RawKernel("blend<float>")((1,), (32,), tuple(args.values()))
        machine.drain()

    launch(args)
    with pytest.raises(Fault, match=message):
        launch(args | change(args, host))
    machine.faults.clear()
