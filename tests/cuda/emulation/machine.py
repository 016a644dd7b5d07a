"""Streams, events and memory. Work runs as late as it may, and a race on a byte is a fault."""

import ctypes
import itertools
import threading
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

DEVICE_COUNT = 2
POISON = 0xFF

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]


class Fault(AssertionError):
    """What a real GPU would punish, at once or now and then."""


def bytes_at(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


@dataclass(eq=False)
class Buffer:
    start: int
    end: int
    device: int | None  # None for pinned memory
    touches: dict = field(default_factory=dict)  # (stream, start, end, writes): the latest work that did so


@dataclass(eq=False)
class Queue:
    """A stream. A clock says how far each stream is known to have got."""

    ptr: int
    device: int
    clock: Counter = field(default_factory=Counter)


@dataclass(eq=False)
class Work:
    name: str
    queue: Queue
    clock: Counter
    run: object  # gives the (start, end, writes) that it touched

    def is_before(self, clock):
        return self.clock[self.queue] <= clock[self.queue]


class Machine:
    """runs_kernels: without it, nothing is computed, and no race is seen."""

    dropped = frozenset()  # the calls that return at once

    def __init__(self):
        self.runs_kernels, self.capacity = True, 1 << 32
        self.capability = 9, 0
        self.runs_forwards = False  # the order of a kernel's threads
        self.while_held_up = lambda: None  # is called in a thread that waits for a framework's queued work
        self.lock, self.local = threading.RLock(), threading.local()
        self.calls, self.faults, self.contexts = Counter(), [], set()
        self.buffers, self.released = [], deque()
        self.queues, self.events = {}, {}
        self.handles = itertools.count(0x1000, 0x10)
        self._pending, self._host = [], Counter()
        self._defaults = [Queue(1, device) for device in range(DEVICE_COUNT)]

    @property
    def device(self):
        return getattr(self.local, "device", 0)

    def require(self, condition, message):
        if not condition:
            self.faults.append(message)  # the product may swallow the exception
            raise Fault(message)

    def enter(self, name):
        """Count a call, and free what was released, which waits for the whole device as cudaFree does."""
        self.calls[name] += 1
        while self.released:
            buffer = self.released.popleft()
            self.calls["free"] += 1
            self.drain()
            self.buffers.remove(buffer)
            _libc.free(buffer.start)

    def allocate(self, nbytes, device, slack=0):
        self.require(type(nbytes) is int and nbytes > 0, f"an allocation of {nbytes!r} bytes")
        address = ctypes.c_void_p()
        _libc.posix_memalign(ctypes.byref(address), 256, nbytes + slack)
        bytes_at(address.value, nbytes * self.runs_kernels)[:] = POISON
        self.buffers.append(Buffer(address.value, address.value + nbytes, device))
        return self.buffers[-1]

    def nbytes(self, pinned=False):
        with self.lock:
            self.enter("nbytes")
            return sum(one.end - one.start for one in self.buffers if (one.device is None) == pinned)

    def buffer_of(self, start, end, device):
        found = [one for one in self.buffers if one.start <= start and end <= one.end and one.device == device]
        self.require(found, f"{start:#x}..{end:#x} is not in {'pinned memory' if device is None else f'cuda:{device}'}")
        return found[0]

    def queue(self, ptr):
        self.require(type(ptr) is int and (ptr in (0, 1) or ptr in self.queues), f"{ptr!r} is no live stream")
        return self._defaults[self.device] if ptr in (0, 1) else self.queues[ptr]

    def enqueue(self, name, queue, run):
        queue.clock |= self._host
        queue.clock[queue] += 1
        self._pending.append(Work(name, queue, queue.clock.copy(), run))

    def record(self, event, queue):
        self.require(self.events[event][0] == queue.device, "an event is recorded on another device's stream")
        self.events[event] = (queue.device, queue.clock | self._host)

    def wait(self, queue, event):
        queue.clock |= self.events[event][1] or Counter()

    def has_reached(self, clock):
        return clock is not None and clock <= self._host

    def reach(self, clock):
        """The host waits."""
        due = [work for work in self._pending if work.is_before(clock)]
        self._pending = [work for work in self._pending if work not in due]
        self._host |= clock
        for work in due if self.runs_kernels else ():
            for start, end, writes in work.run():
                self._touch(work, start, end, writes)

    def drain(self):
        with self.lock:
            clock = Counter()
            for work in self._pending:
                clock |= work.clock
            self.reach(clock)

    def _touch(self, work, start, end, writes):
        touches = self.buffer_of(start, end, work.queue.device).touches
        for (_, other_start, other_end, other_writes), other in touches.items():
            clash = (writes or other_writes) and start < other_end and other_start < end
            self.require(not clash or other.is_before(work.clock), f"nothing orders {work.name} and {other.name}")
        touches[work.queue, start, end, writes] = work
        work.run = None


class IdleMachine(Machine):
    """It drops all work and keeps no clocks, so what is left to measure is the host's code."""

    dropped = frozenset({"__call__", "memcpyAsync", "memsetAsync", "wait_event", "streamWaitEvent", "synchronize"})

    def __init__(self):
        super().__init__()
        self.runs_kernels = False

    def has_reached(self, clock):
        return True

    def record(self, event, queue):
        return
