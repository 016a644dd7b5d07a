"""Making one batch: read, plan, render, deliver."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpudata.backends.base import Backend, Job
from gpudata.datasets.base import Dataset, Origin, Reading
from gpudata.loading.order import Picks
from gpudata.loading.patches import DecodedSamples
from gpudata.loading.timed import apply_timed
from gpudata.ops.base import Op
from gpudata.ops.collating import collate
from gpudata.ops.draft import Draft
from gpudata.ops.functions import Map, reopen
from gpudata.randomness import Draws, key_of
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.arena import Arena

Batch = dict[str, Any]


@dataclass(frozen=True)
class Pipeline:
    """Threads may make several batches at once. Everything up to the last Map runs on `host`, the rest on `device`."""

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
        on_host = max((place + 1 for place, op in enumerate(self.ops) if isinstance(op, Map)), default=0)
        with self.workers.scratch() as arena, self.host.job() as host, self.device.job() as device:
            draft = self._draft(picks, arena, host)
            self._apply(draft, picks, range(on_host))
            draft.job = device
            self._apply(draft, picks, range(on_host, len(self.ops)))
            batch = collate(draft) if draft.finished is None else draft.finished
            return device.deliver(batch if picks.valid is None else batch | {"valid": picks.valid})

    def check(self, picks: Picks) -> list[str] | None:
        """Raise what is wrong with the ops, as far as that shows without running a kernel or a user's function.

        Gives the names in a batch, if that shows them.
        """
        planned = next((place for place, op in enumerate(self.ops) if op.sees_pixels), len(self.ops))
        with self.workers.scratch() as arena, self.host.job() as host:
            draft = self._draft(picks, arena, host)
            self._apply(draft, picks, range(planned))
        names = [*draft.fields, *(f"{name}_count" for name in draft.boxes), *["valid"] * (picks.valid is not None)]
        return names if planned == len(self.ops) else None

    def close(self) -> None:
        for part in (self.workers, self.decoded, self.device, self.host):
            if part is not None:
                part.close()

    def _draft(self, picks: Picks, arena: Arena, host: Job) -> Draft:
        reading = Reading(arena, self.seed, picks.epoch)

        def origin(row: int, name: str | None) -> Origin:
            return self.dataset.origin(int(picks.indices[row]), name if name in self.dataset.fields else None, reading)

        if self.decoded is None:
            clock = self.meter.clock()
            columns = self.dataset.read(picks.indices, list(self.dataset.fields), reading)
            clock.lap("read", reading.nbytes)
        else:
            columns = self.decoded.read(picks.indices, reading)
        draft = Draft(len(picks.indices), origin, host, self.workers, self.layout, self.ragged)
        draft.add(columns, self.dataset.fields)
        return draft

    def _apply(self, draft: Draft, picks: Picks, places: range) -> None:
        for place in places:
            if draft.finished is not None:
                reopen(draft)
            draws = Draws(key_of("op", place, self.seed, picks.epoch), picks.positions)
            apply_timed(self.ops, place, draft, draws, self.meter)
