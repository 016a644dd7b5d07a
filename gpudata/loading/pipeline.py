"""Making one batch: read, plan, render, deliver."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpudata.backends.base import Backend, Job
from gpudata.datasets.base import Dataset, Origin, Reading
from gpudata.loading.order import Picks
from gpudata.loading.patches import DecodedSamples
from gpudata.ops.base import Op, Trait
from gpudata.ops.collating import collate
from gpudata.ops.draft import Draft
from gpudata.ops.functions import reopen
from gpudata.randomness import Draws, key_of
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.arena import Arena

Batch = dict[str, Any]


@dataclass(frozen=True)
class Pipeline:
    """A dataset and its ops, on their back ends. Threads may make several batches at once."""

    dataset: Dataset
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
