"""The CUDA back end: a ring of slots on the way in, and a pool of blocks on the way out."""

import queue
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from gpudata.backends.base import Backend, Job
from gpudata.backends.cuda.device import Device
from gpudata.backends.cuda.fetching import Fetcher
from gpudata.backends.cuda.handover import Consumers, Handover
from gpudata.backends.cuda.job import CudaJob, mapped
from gpudata.backends.cuda.pool import Pool
from gpudata.backends.cuda.schedule import Schedule
from gpudata.backends.cuda.staging import Slot
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers


class CudaBackend(Backend):
    """Make it in a thread whose current device is `index`. `decode` may also be "engines", to try those alone."""

    def __init__(self, index: int, decode: str, workers: Workers, meter: Meter, prefetch: int) -> None:
        self.name, self._device, self._workers, self._meter = f"cuda:{index}", Device(index), workers, meter
        self._pool, self._closed = Pool(self._device), False
        self._consumers = Consumers(self._device)
        # One more than can be filled at once, so that a thread need not wait for its last copy.
        self._slots = [Slot(self._device, meter) for _ in range(min(prefetch, workers.count) + 1)]
        self._ring: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        for slot in self._slots:
            self._ring.put(slot)
        self._jpeg = None
        if decode != "cpu":
            from gpudata.backends.cuda.jpeg import JpegDecoder

            self._jpeg = JpegDecoder(self._device, workers.count, engines_only=decode == "engines")

    @contextmanager
    def job(self) -> Iterator[Job]:
        with self._device.current(), self._next_slot() as slot, self._device.compute:
            schedule = Schedule(self._device, slot, self._pool)
            fetcher = Fetcher(schedule, self._workers, self._meter, self._jpeg, decodes=self.until != "read")
            try:
                yield CudaJob(schedule, fetcher, self._meter, self.until)
            finally:
                schedule.end()

    def hand_over(self, batch: dict[str, Any], framework: str | None) -> dict[str, Any]:
        with self._device.current():
            self._pool.recycle()
            handover = Handover(self._pool, framework, self._consumers)
            return {name: mapped(handover, value) for name, value in batch.items()}

    def synchronize(self) -> None:
        with self._device.current():
            for slot in self._slots:
                slot.settle()

    def memory(self) -> dict[str, int]:
        return self._device.memory()

    def copy_in(self, nbytes: int) -> None:
        with self._device.current(), self._next_slot() as slot, self._device.launching:
            slot.take(nbytes)
            slot.upload()

    def close(self) -> None:
        """A thread that is still at work frees its slot when it ends."""
        self._closed = True
        with self._device.current():
            self._free_idle_slots()
            self._pool.close()
            self._consumers.close()
            self._jpeg = None

    @contextmanager
    def _next_slot(self) -> Iterator[Slot]:
        slot = self._ring.get()
        try:
            if self._closed:
                raise CancelledError
            slot.reset()
            yield slot
        finally:
            self._ring.put(slot)
            if self._closed:
                self._free_idle_slots()

    def _free_idle_slots(self) -> None:
        idle = []
        with suppress(queue.Empty):
            while True:
                idle.append(self._ring.get_nowait())
        for slot in idle:
            slot.free()
            self._ring.put(slot)
