"""Who may still be reading a batch that the user has let go of, and the fences that mark the end of their work."""

import importlib
from dataclasses import dataclass, field
from typing import Any

import cupy

from gpudata.backends.cuda.device import runtime
from gpudata.backends.cuda.pool import Fence


@dataclass(frozen=True)
class StreamReader:
    ptr: int
    owner: object = field(default=None, compare=False)  # keeps a CuPy stream from being destroyed

    def fence(self) -> Fence:
        event = cupy.cuda.Event(disable_timing=True)
        runtime.eventRecord(event.ptr, self.ptr)
        return _EventFence(event)


class _EventFence(Fence):
    def __init__(self, event: Any) -> None:
        self._event = event

    def has_passed(self) -> bool:
        return bool(self._event.done)

    def hold_stream(self, stream: Any) -> None:
        stream.wait_event(self._event)


# JAX and TensorFlow let go of an input once its work is queued, on a stream that they do not tell. That stream runs
# in order, so a tiny sum queued later marks the end of that work. A worker waits for it, and never the user's thread.


@dataclass(frozen=True)
class JaxReader:
    one: Any = field(compare=False)

    def fence(self) -> Fence:
        return _JaxFence(self.one + self.one)


class _JaxFence(Fence):
    def __init__(self, total: Any) -> None:
        self._total = total

    def has_passed(self) -> bool:
        return bool(self._total.is_ready())

    def hold_thread(self) -> None:
        self._total.block_until_ready()


@dataclass(frozen=True)
class TensorFlowReader:
    one: Any = field(compare=False)

    def fence(self) -> Fence:
        with importlib.import_module("tensorflow").device(self.one.device):
            return _TensorFlowFence(self.one + self.one)


class _TensorFlowFence(Fence):
    """TensorFlow cannot be asked without waiting, so it counts as passed once some thread has waited."""

    def __init__(self, total: Any) -> None:
        self._total, self._passed = total, False

    def has_passed(self) -> bool:
        return self._passed

    def hold_thread(self) -> None:
        self._total.numpy()
        self._passed = True
