"""Calling the user's code for each sample: in a loader's threads, or in worker processes if it holds the GIL.

The processes are new interpreters: a fork would copy the locks of running threads, and `multiprocessing` would run the
user's script again. Each has a socket for messages and a file in memory for arrays, neither of which outlives it.
"""

import gc
import os
import pickle
import queue
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from gpudata.runtime.workers import Workers
from indexers.storage.urls import for_workers

_CHUNKS_A_THREAD = 4
_SMALLEST_SHARED = 1 << 12
_POLL_SECONDS = 0.5
_ONE_THREAD_EACH = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")

Function = Callable[..., Any]
_Outcome = tuple[list[Any], Exception | None]


class _Turns:
    """A lock that lets one thread at a time into the user's code if that is not thread-safe.

    One lock covers all such code in a process, since two objects may share a file, as two subsets of a dataset do.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._holder = threading.RLock(), 0

    @property
    def is_held_here(self) -> bool:
        return self._holder == threading.get_ident()

    @contextmanager
    def taken(self) -> Iterator[None]:
        with self._lock:
            outer, self._holder = self._holder, threading.get_ident()
            try:
                yield
            finally:
                self._holder = outer


TURNS = _Turns()


class Callers(Workers):
    """A loader's threads, together with the processes to which `call_each` hands the user's code."""

    def __init__(self, threads: int, processes: "Processes | None") -> None:
        super().__init__(threads + (processes.count if processes else 0))  # one more to wait for each process
        self.processes = processes

    def close(self) -> None:
        if self.processes is not None:
            self.processes.close()
        super().close()


def call_each(
    fn: Function,
    count: int,
    arguments: Callable[[int], tuple[Any, ...]],
    blame: Callable[[Exception, int], None],
    thread_safe: bool = True,
) -> list[Any]:
    """The results of `fn(*arguments(row))` for each of `count` rows, from the loader's threads or processes.

    `blame` is called with an error and its row before the error is raised.
    """
    callers = Callers.of_this_thread()
    processes = callers.processes if callers and callers.processes and callers.processes.know(fn) else None
    results: list[Any] = [None] * count

    def call(rows: range) -> None:
        done, error = (processes.call if processes else _call_in_turn)(fn, [arguments(row) for row in rows])
        if error is not None:
            blame(error, rows[len(done)])
            raise error
        results[rows.start : rows.stop] = done

    if callers is None:
        with nullcontext() if thread_safe else TURNS.taken():
            call(range(count))
        return results
    size = max(count // (processes.count if processes else _CHUNKS_A_THREAD * callers.count), 1)
    chunks = [range(count)[first : first + size] for first in range(0, count, size)]
    if processes or (thread_safe and not TURNS.is_held_here):  # helpers could wait for this thread's turn to end
        callers.share(call, chunks)
    else:
        with TURNS.taken():  # for the whole batch, so that the first that is due is not slowed by later ones
            for chunk in chunks:
                callers.share(call, [chunk])  # which stops if the batch is no longer wanted
    return results


def _call_in_turn(fn: Function, arguments: list[tuple[Any, ...]]) -> _Outcome:
    """The results up to the first error, and that error."""
    results = []
    try:
        for one in arguments:
            results.append(fn(*one))
    except Exception as error:
        return results, error
    return results, None


class Processes:
    """Worker processes, each with a copy of every function. A call takes the next idle one."""

    def __init__(self, count: int, functions: Sequence[Function]) -> None:
        try:
            with for_workers():
                copies = pickle.PickleBuffer(cloudpickle.dumps(list(functions)))
        except Exception as error:
            raise TypeError(
                f"processes= must copy the source and the functions of Map, and cannot: {error}. "
                "Open files, locks and connections on first use, or leave them out in __getstate__"
            ) from error
        self.count, self._numbers = count, {fn: number for number, fn in enumerate(functions)}
        self._all = [_Process(copies) for _ in range(count)]
        self._idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        for process in self._all:
            self._idle.put(process)

    def know(self, fn: Function) -> bool:
        return fn in self._numbers

    def call(self, fn: Function, arguments: list[tuple[Any, ...]]) -> _Outcome:
        process = self._idle.get()
        try:
            return process.call(self._numbers[fn], arguments)
        finally:
            self._idle.put(process)

    def close(self) -> None:
        for process in self._all:
            process.kill()


class _Process:
    def __init__(self, functions: pickle.PickleBuffer) -> None:
        ours, theirs = socket.socketpair()
        memory = _file_in_memory()
        with theirs:
            theirs.setblocking(True)  # whatever default timeout the user has set
            ours.setblocking(True)
            self._child = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()}, {memory})"],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), memory),
                env={**_ONE_THREAD_EACH, **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # Ctrl-C is for the user's process, which then ends this one
            )
        self._channel = _Channel(ours.detach(), memory)
        self._unsent: pickle.PickleBuffer | None = functions

    def call(self, number: int, arguments: list[tuple[Any, ...]]) -> _Outcome:
        try:
            self._channel.send((self._unsent, number, arguments))
            self._unsent = None
            while not self._channel.connection.poll(_POLL_SECONDS):
                if self._child.poll() is not None:  # a child of its own may keep the socket open
                    raise EOFError
            outcome: _Outcome = self._channel.receive()
        except (EOFError, ConnectionError):
            code = self._child.wait()
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            return [], RuntimeError(
                f"worker process {self._child.pid} {how}. It may have run out of memory or crashed: "
                "try fewer processes, or processes=0 to see the crash itself"
            )
        return outcome

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
        os.ftruncate(self._channel.memory, 0)  # it cannot be closed yet, as a thread may still be in `call`


class _Channel:
    """One end of a connection to a process. The two sides take turns, so their arrays can share one file in memory."""

    def __init__(self, connection: int, memory: int) -> None:
        self.connection, self.memory = Connection(connection), memory

    def __del__(self) -> None:
        os.close(self.memory)

    def send(self, message: Any) -> None:
        shared: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if large := buffer.raw().nbytes >= _SMALLEST_SHARED:
                shared.append(buffer.raw())
            return not large

        rest, offset = cloudpickle.dumps(message, 5, stays_inside), 0
        for buffer in shared:
            offset = self._transfer(os.pwritev, buffer, offset)
        self.connection.send((rest, [buffer.nbytes for buffer in shared]))

    def receive(self) -> Any:
        (rest, sizes), offset = self.connection.recv(), 0
        buffers = [np.empty(size, np.uint8).data for size in sizes]
        for buffer in buffers:
            offset = self._transfer(os.preadv, buffer, offset)
        return pickle.loads(rest, buffers=buffers)

    def _transfer(self, move: Function, buffer: memoryview, offset: int) -> int:
        """Move a buffer. Unlike a copy through a mapping, this frees the GIL, and runs out of memory without SIGBUS."""
        while buffer.nbytes:
            if not (moved := move(self.memory, [buffer], offset)):
                raise EOFError
            buffer, offset = buffer[moved:], offset + moved
        return offset


def _file_in_memory() -> int:
    if hasattr(os, "memfd_create"):  # not limited by the small /dev/shm of a container
        return os.memfd_create("gpudata")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def serve(connection: int, memory: int) -> None:
    """The main loop of a worker process. It ends when the loader's process does, however that ends."""
    channel, functions, copies = _Channel(connection, memory), None, None
    with suppress(EOFError, ConnectionError):
        while True:
            sent, number, arguments = channel.receive()
            if sent is not None:
                copies = sent
                os.ftruncate(memory, 0)
            try:
                functions, copies = functions or _loaded(copies or b""), None
                results, error = _call_in_turn(functions[number], arguments)
                sys.stdout.flush()  # it will be killed, not asked to exit
                channel.send((results, error and _portable(error)))
            except Exception as own_error:  # the functions, or their results, could not be copied
                channel.send(([], _portable(own_error)))


def _loaded(copies: bytes) -> list[Function]:
    functions: list[Function] = pickle.loads(copies)
    reseed(functions)
    return functions


def _portable(error: Exception) -> Exception:
    """An error that survives pickling, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In worker process {os.getpid()}:\n{trace}")
    return error


def reseed(functions: Iterable[Any]) -> None:
    """Give this process's copies of a user's functions their own random draws. All copies start with equal generators.

    A function with a `warm_up` method first does what it would do on first use, which may be to make a generator.
    """
    for function in functions:
        if hasattr(function, "warm_up"):
            function.warm_up()
    _reseed_generators()


def _reseed_generators() -> None:
    """Seed every generator of Python's, NumPy's and torch's in this process from the system's entropy.

    A user's code may hold one anywhere: in an attribute, a closure, a default argument or a module that seeds it on
    import. So they are looked for among all objects.
    """
    kinds: tuple[type, ...] = (random.Random, np.random.BitGenerator, np.random.RandomState)
    if (torch := sys.modules.get("torch")) is not None:
        kinds += (torch.Generator,)
    found = {id(one): one for one in _all_objects() if issubclass(type(one), kinds)}
    for generator in found.values():
        if isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)().state
        elif isinstance(generator, np.random.RandomState):  # it keeps a normal draw beside its bit generator
            generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0})
        else:
            generator.seed()


def _all_objects() -> Iterator[Any]:
    """Every object in this process. The collector lists only those that may be in a cycle, which lead to the rest."""
    objects, seen = gc.get_objects(), set[int]()
    while objects:
        yield from objects
        reached = {id(one): one for one in gc.get_referents(*objects) if not gc.is_tracked(one)}
        objects = [reached[address] for address in reached.keys() - seen]
        seen.update(reached)
