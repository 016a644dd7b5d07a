"""As much of CuPy as the product and the tests' MapBatch functions use. test_stand_in.py checks the signatures."""

import ctypes
import functools
import math
import struct
import weakref
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np

from gpudata.backends.cuda.sources import KERNELS, source
from tests.cuda.emulation import shim
from tests.cuda.emulation.machine import DEVICE_COUNT, Machine, Queue, bytes_at

machine = Machine()  # `emulated` puts a new one here
H2D, D2H, D2D = 1, 2, 3


def api(function):
    @functools.wraps(function)
    def call(*args, **options):
        if function.__name__ in machine.dropped:
            return None
        with machine.lock:
            machine.enter(function.__qualname__.removesuffix(".__init__"))
            return function(*args, **options)

    return call


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status


class runtime:
    CUDARuntimeError = CUDARuntimeError
    memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = H2D, D2H, D2D

    @api
    def getDeviceCount():
        return DEVICE_COUNT

    @api
    def getDevice():
        return machine.device

    @api
    def setDevice(device):
        machine.require(device in range(DEVICE_COUNT), f"there is no device {device!r}")
        machine.local.device = device
        machine.contexts.add(device)

    @api
    def getDeviceProperties(device):
        major, minor = machine.capability
        return {"name": b"Emulated GPU", "major": major, "minor": minor, "totalGlobalMem": machine.capacity}

    @api
    def eventRecord(event, stream):
        machine.record(event, machine.queue(stream))

    @api
    def streamWaitEvent(stream, event, flags=0):
        machine.wait(machine.queue(stream), event)

    @api
    def memcpyAsync(dst, src, size, kind, stream):
        queue = _own_queue(stream)
        machine.require(all(type(number) is int for number in (dst, src, size)), "an address is not an int")
        machine.buffer_of(src, src + size, None if kind == H2D else queue.device)
        machine.buffer_of(dst, dst + size, None if kind == D2H else queue.device)
        machine.calls.update({("copies", kind): 1, ("copied", kind): size})
        if kind == D2H and not machine.runs_kernels:
            bytes_at(dst, size)[:] = 0  # as if no kernel had raised a flag
        before = bytes_at(src, size).tobytes() if kind == H2D and machine.runs_kernels else None

        def run():
            machine.require(before in (None, bytes_at(src, size).tobytes()), "pinned memory changed under its copy")
            bytes_at(dst, size)[:] = bytes_at(src, size)
            return [(src, src + size, False)] * (kind != H2D) + [(dst, dst + size, True)] * (kind != D2H)

        machine.enqueue("a copy", queue, run)

    @api
    def memsetAsync(ptr, value, size, stream):
        queue = _own_queue(stream)
        machine.require(all(type(number) is int for number in (ptr, value, size)), "an address is not an int")
        machine.buffer_of(ptr, ptr + size, queue.device)

        def run():
            bytes_at(ptr, size)[:] = value
            return [(ptr, ptr + size, True)]

        machine.enqueue("a fill", queue, run)


def _own_queue(ptr):
    machine.require(ptr not in (0, 1), "the default stream would hold up the user's work")
    machine.require(machine.queue(ptr).device == machine.device, "the stream is not on this thread's device")
    return machine.queue(ptr)


class Event:
    @api
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.ptr, self._blocks, self._timed = next(machine.handles), block, not disable_timing
        machine.events[self.ptr] = (machine.device, None)
        weakref.finalize(self, machine.events.pop, self.ptr)

    @property
    @api
    def done(self):
        return machine.has_reached(machine.events[self.ptr][1] or Counter())

    @api
    def synchronize(self):
        machine.require(self._blocks, "waiting on an event without block=True spins a core")
        machine.reach(machine.events[self.ptr][1] or Counter())


@api
def get_elapsed_time(start_event, end_event):
    for event in (start_event, end_event):
        machine.require(event._timed and machine.has_reached(machine.events[event.ptr][1]), "an event has no time yet")
    return 0.25


class Stream:
    @api
    def __init__(self, null=False, non_blocking=False):
        machine.require(null or non_blocking, "a blocking stream would wait for the user's default stream")
        self.ptr = 0 if null else next(machine.handles)
        if not null:
            machine.queues[self.ptr] = Queue(self.ptr, machine.device)
            weakref.finalize(self, machine.queues.pop, self.ptr)

    def __enter__(self):
        _own_queue(self.ptr)
        _current_streams().append(self)
        return self

    def __exit__(self, *args):
        _current_streams().pop()

    @api
    def record(self, event=None):
        machine.record(event.ptr, machine.queue(self.ptr))
        return event

    @api
    def wait_event(self, event):
        machine.wait(machine.queue(self.ptr), event.ptr)


def _current_streams():
    return vars(machine.local).setdefault(f"streams {machine.device}", [])


def get_current_stream(device_id=-1):
    return _current_streams()[-1] if _current_streams() else SimpleNamespace(ptr=0)


class Memory:
    @api
    def __init__(self, size):
        if machine.nbytes() + size > machine.capacity:
            raise CUDARuntimeError(2)
        buffer = machine.allocate(size, machine.device)
        self.ptr, self.size, self.device_id = buffer.start, size, machine.device
        weakref.finalize(self, machine.released.append, buffer)


class UnownedMemory:
    @api
    def __init__(self, ptr, size, owner, device_id=-1):
        """As in CuPy, nothing checks that the memory is on that device."""
        inside = any(one.start <= ptr and ptr + size <= one.end and one.device is not None for one in machine.buffers)
        machine.require(inside, f"{ptr:#x} is not device memory")
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class PinnedMemory:
    @api
    def __init__(self, size, flags=0):
        buffer = machine.allocate(size, None, slack=64)
        self.ptr, self.size = buffer.start, size
        weakref.finalize(self, machine.released.append, buffer)


def PinnedMemoryPointer(mem, offset):
    pointer = (ctypes.c_char * (mem.size - offset)).from_address(mem.ptr + offset)
    pointer.mem = mem
    return pointer


class RawModule:
    def __init__(self, code=None, *, options=(), name_expressions=None):
        self._code, self._names = code, name_expressions

    @api
    def get_function(self, name):
        machine.require(name in self._names and self._code == source(KERNELS[name]), f"{name} is not in its module")
        return RawKernel(name)


class RawKernel:
    def __init__(self, name):
        self._name, (self._launch, self._kinds) = name, shim.kernel(name)

    @api
    def __call__(self, grid, block, args):
        name, queue = self._name, _own_queue(get_current_stream().ptr)
        machine.calls[name] += 1
        shape = [(*sizes, 1, 1)[:3] for sizes in (grid, block)]
        fits = all(
            type(size) is int and 0 < size <= most
            for size, most in zip(shape[0], (2**31 - 1, 65535, 65535), strict=True)
        )
        machine.require(
            fits and type(grid) is type(block) is tuple and math.prod(block) <= 1024, f"{name} has a grid of {grid}"
        )
        kinds = "".join({int: "i", float: "f"}.get(type(one), "?") for one in args)
        machine.require(kinds == self._kinds.replace("p", "i"), f"{name} takes {self._kinds}, not {args}")
        words, shape = struct.pack(kinds.replace("i", "q").replace("f", "d"), *args), np.array(shape, np.uint32)

        def run():
            buffers = [(one.start, one.end, *(2**62, 0) * 2) for one in machine.buffers if one.device == queue.device]
            watched = np.array(buffers, np.int64)
            stray = self._launch(shape.ctypes.data, words, watched.ctypes.data, len(watched), machine.runs_forwards)
            machine.require(not stray, f"{name} touched {stray:#x}, which is misaligned or not on its device")
            spans = [(*row[at : at + 2], at == 4) for row in watched.tolist() for at in (2, 4)]
            return [span for span in spans if span[1]]

        machine.enqueue(name, queue, run)


class _Pooled:
    """CuPy's pool gives a block to the stream that made it as soon as nothing refers to it, whoever still reads it."""

    def __init__(self, nbytes):
        free = vars(machine).setdefault("pool", defaultdict(list))[get_current_stream().ptr, nbytes]
        memory = free.pop() if free else Memory(max(nbytes, 1))
        self.ptr, self.size, self.device_id = memory.ptr, memory.size, memory.device_id
        weakref.finalize(self, free.append, memory)


class ndarray:
    @api
    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        dtype = np.dtype(dtype)
        machine.require(dtype.isnative and dtype.kind not in "OSUMm", f"CuPy has no {dtype}")
        self.data = memptr or MemoryPointer(_Pooled(math.prod(shape) * dtype.itemsize), 0)
        memory = self.data.mem
        self._view = np.ndarray(shape, dtype, bytes_at(memory.ptr, memory.size), self.data.ptr - memory.ptr, strides)
        self.shape, self.dtype, self.ndim = self._view.shape, dtype, self._view.ndim
        self.nbytes, self.flags = self._view.nbytes, self._view.flags

    def __len__(self):
        return len(self._view)

    def __getitem__(self, index):
        return self._like(
            self._view[
                (*index, ...)
                if isinstance(index, tuple) and ... not in index
                else (index, ...)
                if isinstance(index, int)
                else index
            ]
        )

    def reshape(self, *shape):
        machine.require(self.flags.c_contiguous, "reshape would copy")
        return self._like(self._view.reshape(*shape))

    def __mul__(self, other):
        return self._compute(lambda values: values * other)

    def __add__(self, other):
        return self._compute(lambda values: values + other)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    @api
    def get(self):
        ptr = get_current_stream().ptr
        result = self.read_on(ptr)
        machine.reach(machine.queue(ptr).clock)
        return result

    def read_on(self, stream, dtype=None):
        """Not CuPy's: an array that gets the values when the stream comes to it. It keeps no memory alive."""
        result, view, span = np.zeros_like(self._view, dtype), self._view, self._span(False)

        def run():
            result[...] = view
            return span

        with machine.lock:
            machine.enqueue("a reader", machine.queue(stream), run)
        return result

    @api
    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if stream != -1:
            machine.queue(stream or 1).clock |= machine.queue(get_current_stream().ptr).clock
        machine.require(self.flags.c_contiguous and self.data.ptr % 256 == 0, "consumers want compact, aligned arrays")
        return SimpleNamespace(array=self)

    def __dlpack_device__(self):
        return 2, self.data.mem.device_id

    def _like(self, view):
        offset = view.ctypes.data - self.data.mem.ptr
        return ndarray(view.shape, view.dtype, MemoryPointer(self.data.mem, offset), view.strides)

    def _span(self, writes):
        return [(*np.lib.array_utils.byte_bounds(self._view), writes)] if self._view.size else []

    def _compute(self, function, out=None):
        out = ndarray(self.shape, function(np.zeros(1, self.dtype)).dtype) if out is None else out
        source, target, spans = self._view, out._view, self._span(False) + out._span(True)

        def run():
            target[...] = function(source)
            return spans

        with machine.lock:
            machine.enqueue("a CuPy function", machine.queue(get_current_stream().ptr), run)
        return out


@api
def copyto(dst, src):
    src._compute(lambda values: values, dst)


nvrtc = SimpleNamespace(getVersion=lambda: (13, 0))
cuda = SimpleNamespace(
    runtime=runtime,
    nvrtc=nvrtc,
    get_current_stream=get_current_stream,
    get_elapsed_time=get_elapsed_time,
    **{
        kind.__name__: kind
        for kind in (Event, Stream, Memory, UnownedMemory, MemoryPointer, PinnedMemory, PinnedMemoryPointer)
    },
)
