"""Making one batch: read, plan, render and deliver. With `on_error`, a batch is made without its bad samples."""

import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from gpudata.backends.base import Backend, Job
from gpudata.backends.choice import open_backend
from gpudata.backends.cpu.backend import CpuBackend
from gpudata.datasets.base import Origin, Reading, Samples, sifted
from gpudata.datasets.columns import Columns, Sample, to_column, to_samples
from gpudata.datasets.foreground import Foregrounds
from gpudata.datasets.sharing import taken, with_twins_shared
from gpudata.loading.epochs import Made
from gpudata.loading.nests import Batch
from gpudata.loading.options import LoaderOptions
from gpudata.loading.order import Order, Picks
from gpudata.ops.base import Op, Trait, all_ops, displacer, first_with
from gpudata.ops.collating import UnequalShapes, collate, names_after_collating
from gpudata.ops.draft import Draft
from gpudata.ops.functions import reopen
from gpudata.ops.views import apply_op, gather_views
from gpudata.randomness import Draws, key_of
from gpudata.runtime.meter import Meter
from gpudata.runtime.processes import Callers, Function, Processes
from gpudata.runtime.workers import Workers
from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError, Unavailable

T = TypeVar("T")

_REPLACEMENT_ATTEMPTS = 64


@dataclass(frozen=True)
class Pipeline:
    """A dataset with its ops and back ends, which makes the batch of any picks. Threads may make several at once.

    host, device: the CPU's back end, and the one that delivers. Without a GPU they are the same.
    decoded: the cache from which patches are cut, if ops take several from each sample.
    foregrounds: the cache of where masks are not zero, for crops around them.
    """

    dataset: Samples
    ops: Sequence[Op]
    seed: int
    layout: str | None
    ragged: bool | tuple[str, ...]
    host: Backend
    device: Backend
    workers: Workers
    meter: Meter
    decoded: "_DecodedSamples | None" = None
    repeats: int = 1
    foregrounds: Foregrounds | None = None

    def make(self, picks: Picks) -> Batch:
        with self.workers.scratch() as arena, self.host.job() as host, self.device.job() as device:
            draft = self._read(picks, device.arena_for_pictures(arena), host)
            self._plan(draft, picks, device)
            gather_views(draft, self.layout)
            batch = collate(draft)
            return device.deliver(batch if picks.valid is None else batch | {"valid": picks.valid})

    @contextmanager
    def samples(self, picks: Picks) -> Iterator[Draft]:
        """The draft of some samples after the ops. The caller renders what it needs, so their shapes may differ."""
        with self.workers.scratch() as arena, self.host.job() as host, self.device.job() as device:
            draft = self._read(picks, device.arena_for_pictures(arena), host)
            self._plan(draft, picks, device)
            reopen(draft)
            gather_views(draft, None)
            yield draft

    def check(self, picks: Picks) -> list[str] | None:
        """Raise any mistake in the ops that shows without running a kernel or a user's function.

        It returns the names of a batch's fields, or None if only running the ops would show them.
        """
        planned = next((place for place, op in enumerate(self.ops) if Trait.ENDS_PASS in op.traits), len(self.ops))
        with self.workers.scratch() as arena, self.host.job() as host:
            draft = self._read(picks, arena, host)
            self._apply(draft, picks, range(planned))
        if planned < len(self.ops):
            return None
        of_views = [name for views in draft.views.values() for name in views.public_names()]
        return [*names_after_collating(draft), *of_views, *([] if picks.valid is None else ["valid"])]

    def close(self) -> None:
        for part in (self.workers, self.decoded, self.device, self.host):
            if part is not None:
                part.close()

    def _read(self, picks: Picks, arena: Arena, host: Job) -> Draft:
        reading = Reading(arena, self.seed, picks.epoch, moved_by=self._moved_by, padded_by=self._padded_by)

        def origin(row: int, name: str | None) -> Origin:
            return self.dataset.origin(int(picks.indices[row]), name if name in self.dataset.fields else None, reading)

        fields = self.dataset.fields
        if self.decoded is not None:
            columns = self.decoded.read(picks.indices, reading)
        elif self.repeats == 1:
            columns = self._columns(picks.indices, reading)
        else:
            is_first = np.diff(picks.indices, prepend=-1) != 0
            once, samples = self._columns(picks.indices[is_first], reading), is_first.cumsum() - 1
            columns = {name: taken(column, fields[name], samples) for name, column in once.items()}
            # A reduction that suits all repeats would depend on which of them are in this batch.
            fields = {name: replace(field, reduce=False) for name, field in fields.items()}
        draft = Draft(len(picks.indices), origin, host, self.workers, self.meter, self.layout, self.ragged)
        draft.repeats, draft.indices, draft.foregrounds = self.repeats, picks.indices, self.foregrounds
        draft.add(columns, fields)
        for image in draft.images.values():
            image.is_first_pass = True
        return draft

    def _columns(self, indices: Array, reading: Reading) -> Columns:
        clock = self.meter.clock()
        columns = self.dataset.read(indices, list(self.dataset.fields), reading)
        clock.lap("read", reading.nbytes)
        return with_twins_shared(columns, self.dataset.fields)

    def _plan(self, draft: Draft, picks: Picks, device: Job) -> None:
        self._apply(draft, picks, range(self._ops_on_host))
        draft.job = device
        self._apply(draft, picks, range(self._ops_on_host, len(self.ops)))

    def _apply(self, draft: Draft, picks: Picks, places: range) -> None:
        for place in places:
            reopen(draft)
            draft.stage = self._stages[place]
            draws = Draws(key_of("op", place, self.seed, picks.epoch), picks.positions)
            apply_op(self.ops[place], draft, draws)

    @cached_property
    def _moved_by(self) -> str | None:
        return displacer(self.ops)

    @cached_property
    def _padded_by(self) -> str | None:
        return first_with(Trait.PADS, self.ops)

    @cached_property
    def _ops_on_host(self) -> int:
        """How many ops, from the first on, run on the host because the last of them needs its pixels there."""
        return max((place + 1 for place, op in enumerate(self.ops) if Trait.ON_HOST in op.traits), default=0)

    @cached_property
    def _stages(self) -> list[str]:
        """The name of each op in `stats()`, such as "Map(blur)" and then "Map(blur) #2"."""
        stages, seen = [], Counter[str]()
        for op in self.ops:
            name = next((one.label for one in all_ops([op]) if one.function), op.name)
            seen[name] += 1
            stages.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
        return stages


def open_pipeline(options: LoaderOptions, threads: int, prefetch: int, meter: Meter) -> Pipeline:
    """A loader's pipeline, with its workers and back ends, for `prefetch` batches under way."""
    workers, samples, patches = Callers(threads, _processes(options)), options.samples, options.patches
    host = CpuBackend(workers, meter, spare_batches=(prefetch + 2) * len(samples.fields))
    has_pictures = any(field.encoded for field in samples.fields.values())
    decode = "cpu" if options.decode == "auto" and not has_pictures else options.decode  # spares compiling a decoder
    try:
        device = open_backend(options.device, decode, host, workers, meter, prefetch)
    except BaseException:
        workers.close()
        raise
    if device is host and options.ops and has_pictures:
        host.expect_pictures()
    capacity = options.batch_size * (1 + math.ceil(prefetch / patches))
    decoded = _DecodedSamples(samples, capacity, workers, meter) if patches > 1 else None
    layout, ragged = options.layout, options.ragged_names
    pipeline = Pipeline(
        samples, options.ops, options.seed, layout, ragged, host, device, workers, meter, decoded, options.repeats
    )
    return replace(pipeline, foregrounds=Foregrounds()) if options.has_fixed_samples else pipeline


def _processes(options: LoaderOptions) -> Processes | None:
    if not options.processes:
        return None
    functions: list[Function] = [op.task for op in all_ops(options.ops) if op.task]
    functions += [source.fetch for source in options.sources]
    if not functions:
        raise ValueError("processes= runs gd.source and gd.Map, and this loader has neither. Use threads= instead")
    return Processes(options.processes, functions)


def make_batch(pipeline: Pipeline, picks: Picks, on_error: str, order: Order) -> Made:
    """The batch of some picks, with its bad samples treated as `on_error` says.

    The sample that replaces a bad one depends only on the seed, the epoch and the position.
    """
    if on_error == "raise":
        return Made(pipeline.make(picks), len(picks.indices), {})
    losses: dict[int, DataError] = {}
    standing_in = False  # if all samples are skipped, others give the empty batch its shapes
    for attempt in range(_REPLACEMENT_ATTEMPTS):
        try:
            batch = pipeline.make(picks)
        except DataError as error:
            if not (bad := _bad_rows(pipeline, picks, error)):
                raise
            losses |= {int(picks.indices[row]): own_error for row, own_error in bad.items()}
        else:
            if standing_in:
                batch.update({name: array[:0] for name, array in batch.items()})
            return Made(batch, 0 if standing_in else len(picks.indices), losses)
        is_bad = np.isin(np.arange(len(picks.indices)), list(bad))
        if on_error == "replace" or is_bad.all():
            draws = Draws(key_of("replace", attempt, pipeline.seed, picks.epoch), picks.positions // order.repeats)
            others = order.any_samples(draws.uniform(1)[:, 0], len(pipeline.dataset))
            picks = picks._replace(indices=np.where(is_bad, others, picks.indices))
            standing_in = on_error == "skip"
        else:
            picks = picks.rows(np.flatnonzero(~is_bad))
    first = next(iter(losses.values()))
    raise DataError(f"found no readable sample in {_REPLACEMENT_ATTEMPTS} attempts. The first error: {first}")


def _bad_rows(pipeline: Pipeline, picks: Picks, error: DataError) -> dict[int, DataError]:
    """The error of each row that makes a batch fail, found by halving. A sample has the same draws in any batch."""
    if isinstance(error, Unavailable):  # no fault of these samples
        raise error
    if isinstance(error, UnequalShapes):
        return error.by_row
    if len(picks.indices) == 1:
        return {0: error}

    def attempt(rows: Array) -> None:
        with suppress(UnequalShapes):  # which shape is odd can only be judged among all that are left
            pipeline.make(picks.rows(rows))

    halves = np.array_split(np.arange(len(picks.indices)), 2)
    return {int(rows[0]): found for half in halves for rows, found in sifted(half, attempt) if found is not None}


def sound_runs(picks: Picks, work: Callable[[Picks], T], skip: bool) -> Iterator[tuple[Picks, T | DataError]]:
    """The picks with the result of `work`. With `skip`, they are halved until each bad one is alone with its error."""
    if not skip:
        yield picks, work(picks)
        return
    for rows, result in sifted(np.arange(len(picks.indices)), lambda rows: work(picks.rows(rows))):
        yield picks.rows(rows), result


class _Slot:
    def __init__(self, index: int) -> None:
        self.index, self.lock = index, threading.Lock()
        self.sample: Sample | None = None


class _DecodedSamples:
    """A cache of the latest `capacity` samples, decoded whole, so that many patches come from one read."""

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
    """A copy of a value, which the user may write to. Images are only read, so they are `shared` and not copied."""
    return value.copy() if isinstance(value, np.ndarray) and not shared else value
