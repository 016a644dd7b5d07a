"""Making one batch: read, plan, render, deliver."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpudata.backends.base import Backend, Job
from gpudata.datasets.base import Origin, Reading, Samples
from gpudata.datasets.columns import Columns, Sample, to_column, to_samples
from gpudata.loading.order import Picks
from gpudata.ops.base import Op, Trait
from gpudata.ops.collating import collate
from gpudata.ops.draft import Draft
from gpudata.ops.functions import reopen
from gpudata.randomness import Draws, key_of
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError

Batch = dict[str, Any]

# Many patches from one read: samples stay decoded while the batches that crop them are made.


class _Slot:
    def __init__(self, index: int) -> None:
        self.index, self.lock = index, threading.Lock()
        self.sample: Sample | None = None


class DecodedSamples:
    """Reads a dataset's samples whole, and keeps the `capacity` that were last asked for."""

    def __init__(self, dataset: Samples, capacity: int, workers: Workers, meter: Meter) -> None:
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


# Making one batch: read, plan, render, deliver.


@dataclass(frozen=True)
class Pipeline:
    """A dataset and its ops, on their back ends. Threads may make several batches at once."""

    dataset: Samples
    ops: Sequence[Op]
    seed: int
    layout: str | None
    ragged: bool | tuple[str, ...]
    host: Backend
    device: Backend
    workers: Workers
    meter: Meter
    decoded: DecodedSamples | None = None

    def make(self, picks: Picks) -> Batch:
        with self.workers.scratch() as arena, self.host.job() as host, self.device.job() as device:
            draft = self._read(picks, arena, host)
            self._plan(draft, picks, device)
            batch = self._render(draft, picks)
            return device.deliver(batch)

    @contextmanager
    def samples(self, picks: Picks) -> Iterator[Draft]:
        """The samples after the ops, read and planned. The caller renders what it needs, so their shapes may differ."""
        with self.workers.scratch() as arena, self.host.job() as host, self.device.job() as device:
            draft = self._read(picks, arena, host)
            self._plan(draft, picks, device)
            reopen(draft)
            yield draft

    def check(self, picks: Picks) -> list[str] | None:
        """Raise what is wrong with the ops, as far as that shows without running a kernel or a user's function.

        Gives the names in a batch, if that shows them.
        """
        planned = next((place for place, op in enumerate(self.ops) if Trait.ENDS_PASS in op.traits), len(self.ops))
        with self.workers.scratch() as arena, self.host.job() as host:
            draft = self._read(picks, arena, host)
            self._apply(draft, picks, range(planned))
        if planned < len(self.ops):
            return None
        return [*draft.fields, *(f"{name}_count" for name in draft.boxes), *([] if picks.valid is None else ["valid"])]

    def close(self) -> None:
        for part in (self.workers, self.decoded, self.device, self.host):
            if part is not None:
                part.close()

    def _read(self, picks: Picks, arena: Arena, host: Job) -> Draft:
        reading = Reading(arena, self.seed, picks.epoch)

        def origin(row: int, name: str | None) -> Origin:
            return self.dataset.origin(int(picks.indices[row]), name if name in self.dataset.fields else None, reading)

        if self.decoded is None:
            clock = self.meter.clock()
            columns = self.dataset.read(picks.indices, list(self.dataset.fields), reading)
            clock.lap("read", reading.nbytes)
        else:
            columns = self.decoded.read(picks.indices, reading)
        draft = Draft(len(picks.indices), origin, host, self.workers, self.meter, self.layout, self.ragged)
        draft.add(columns, self.dataset.fields)
        for image in draft.images.values():
            image.is_first_pass = True
        return draft

    def _plan(self, draft: Draft, picks: Picks, device: Job) -> None:
        self._apply(draft, picks, range(self._ops_on_host))
        draft.job = device
        self._apply(draft, picks, range(self._ops_on_host, len(self.ops)))

    def _render(self, draft: Draft, picks: Picks) -> Batch:
        batch = collate(draft)
        return batch if picks.valid is None else batch | {"valid": picks.valid}

    def _apply(self, draft: Draft, picks: Picks, places: range) -> None:
        for place in places:
            reopen(draft)
            draft.stage = self._stages[place]
            self.ops[place].apply(draft, Draws(key_of("op", place, self.seed, picks.epoch), picks.positions))

    @cached_property
    def _ops_on_host(self) -> int:
        return max((place + 1 for place, op in enumerate(self.ops) if Trait.ON_HOST in op.traits), default=0)

    @cached_property
    def _stages(self) -> list[str]:
        """What `stats()` calls the user's function of each op, such as "Map(blur)" and then "Map(blur) #2"."""
        stages, seen = [], Counter[str]()
        for op in self.ops:
            function = getattr(op.function, "func", op.function)  # of a partial
            name = f"{op.name}({getattr(function, '__name__', type(function).__name__)})"
            seen[name] += 1
            stages.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
        return stages
