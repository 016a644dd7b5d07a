"""Many patches from one read: samples stay decoded while the batches that crop them are made."""

import threading
from collections import OrderedDict
from dataclasses import replace
from functools import partial

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.samples import Columns, Sample, to_column, to_samples
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.arena import Array
from indexers.errors import DataError


class _Slot:
    def __init__(self, index: int) -> None:
        self.index, self.lock = index, threading.Lock()
        self.sample: Sample | None = None


class DecodedSamples:
    """Reads a dataset's samples whole, and keeps the `capacity` that were last asked for."""

    def __init__(self, dataset: Dataset, capacity: int, workers: Workers, meter: Meter) -> None:
        self._dataset, self._capacity, self._workers, self._meter = dataset, capacity, workers, meter
        self._slots: OrderedDict[tuple[int, int], _Slot] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, indices: Array, reading: Reading) -> Columns:
        slots = self._slots_of(indices.tolist(), reading.epoch)
        # Batches in the making want the same samples. Each first takes those that nobody is decoding, then waits.
        for wait in (False, True):
            self._workers.share(
                partial(self._fill, reading=reading, wait=wait), [slot for slot in slots if slot.sample is None]
            )
        samples = [slot.sample or {} for slot in slots]

        def blame(name: str, row: int, cause: str, advice: str) -> DataError:
            return self._dataset.origin(int(indices[row]), name, reading).error(cause, advice)

        return {
            name: to_column(
                [_own(sample[name], field.has_pixels) for sample in samples], name, field, partial(blame, name)
            )
            for name, field in self._dataset.fields.items()
        }

    def close(self) -> None:
        with self._lock:
            self._slots.clear()

    def _slots_of(self, indices: list[int], epoch: int) -> list[_Slot]:
        with self._lock:
            slots = []
            for index in indices:
                slots.append(self._slots.setdefault((epoch, index), _Slot(index)))
                self._slots.move_to_end((epoch, index))
            while len(self._slots) > self._capacity:
                self._slots.popitem(last=False)
            return slots

    def _fill(self, slot: _Slot, reading: Reading, wait: bool) -> None:
        if not slot.lock.acquire(blocking=wait):
            return
        try:
            if slot.sample is None:
                with self._workers.scratch() as arena:
                    clock, own = self._meter.clock(), replace(reading, arena=arena, nbytes=0)
                    columns = self._dataset.read(np.array([slot.index]), list(self._dataset.fields), own)
                    clock.lap("read", own.nbytes)
                    (slot.sample,) = to_samples(columns, self._dataset.fields, 1, partial(clock.lap, "decode"))
        finally:
            slot.lock.release()


def _own(value: object, shared: bool) -> object:
    """Images are only read. A value may reach the user, who may write to it."""
    return value.copy() if isinstance(value, np.ndarray) and not shared else value
