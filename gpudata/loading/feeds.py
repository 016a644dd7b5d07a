"""Making batches ahead while the user works on the present one: from a dataset by index, or from a stream in turn."""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from gpudata.datasets.scalars import spread
from gpudata.datasets.streams import Item, Stream
from gpudata.loading.epochs import BatchFeed, Made, Place
from gpudata.loading.nests import Batch
from gpudata.loading.options import LoaderOptions
from gpudata.loading.order import Order, Picks
from gpudata.loading.pipeline import Pipeline, make_batch
from gpudata.ops.base import Trait, traits_of
from gpudata.ops.collating import UnequalShapes
from gpudata.randomness import key_of
from gpudata.runtime.workers import Pending, Workers
from indexers.base.errors import DataError

LARGEST_BUNDLE = 16
_MOST_BYTES = 2**26  # a batch that the user holds keeps its whole bundle alive
_MOST_SECONDS = 0.02  # longer bundles gain little, and would touch more scratch memory

_EXAMPLES = 3
_MOST_BUNDLES = 4  # that are made at once. Further threads help with their chunks


class _Started(NamedTuple):
    """Some steps that follow each other, and the task that makes their batches. It may give only the first few."""

    places: Sequence[Place]
    task: Pending[Sequence[Made | int]]


def feed_for(options: LoaderOptions, pipeline: Pipeline, order: Order, depth: int, most_depth: int) -> BatchFeed:
    """The feed of a loader. It makes `depth` steps ahead, or up to `most_depth` if it can bundle small batches."""
    if isinstance(options.dataset, Stream):
        return _StreamFeed(options.dataset, options, pipeline, order, depth)
    # A bundle is made as one batch, which the user's code, a pass over the batch or a device would notice.
    one_by_one = options.sources or Trait.ENDS_PASS in traits_of(options.ops) or options.patches > 1
    if one_by_one or pipeline.device is not pipeline.host:
        most_depth = 0
    return _DatasetFeed(options, pipeline, order, depth, most_depth)


class _DatasetFeed(BatchFeed):
    """The feed of a dataset. Each task of the workers makes one batch, or a bundle of small ones."""

    exact = True

    def __init__(self, options: LoaderOptions, pipeline: Pipeline, order: Order, depth: int, most_depth: int) -> None:
        self._pipeline, self._order, self.steps = pipeline, order, order.steps
        self._schedule, self._on_error = options.schedule, options.on_error
        # The user's code may change its ways between epochs, so it is not run ahead into the next one.
        self._crosses_epochs = not options.sources and Trait.USERS_CODE not in traits_of(options.ops)
        self._depth, self._bundles = depth, min(pipeline.workers.count, _MOST_BUNDLES) + 1
        self._bundler = _Bundler(pipeline, order, options.on_error, most_depth // self._bundles)
        self._prefetcher = _Prefetcher(self._start, self._successor, self._has_room)

    def get(self, place: Place) -> Made | int:
        return self._prefetcher.get(place) if place.lap_step < self._order.steps else self._order.steps

    def examples(self) -> list[Batch]:
        steps = spread(self._order.steps, _EXAMPLES).tolist()
        return [_example(self._pipeline, self._order.picks(0, step), self._on_error, self._order) for step in steps]

    def close(self) -> None:
        self._prefetcher.close()

    def _has_room(self, steps: int) -> bool:
        size = self._bundler.size
        return steps + size <= (max(self._depth, self._bundles * size) if size > 1 else self._depth)

    def _start(self, first: Place) -> _Started:
        places = [first]
        for lap_step in range(first.lap_step + 1, min(first.lap_step + self._bundler.size, self._order.steps)):
            if (place := self._successor(places[-1])) is None or (place.lap, place.lap_step) != (first.lap, lap_step):
                break
            places.append(place)
        steps = range(first.lap_step, first.lap_step + len(places))
        return _Started(places, self._pipeline.workers.submit(partial(self._bundler.make, first.lap, steps)))

    def _successor(self, place: Place) -> Place | None:
        if place.step + 1 != self._schedule.steps(place, self.steps):
            return self._schedule.settled(place.next(), self.steps)
        return self._schedule.settled(self._schedule.epoch_after(place), self.steps) if self._crosses_epochs else None


class _StreamFeed(BatchFeed):
    """The feed of a stream. Its `order` covers a single full step, since the stream's length is unknown.

    One thread draws all samples of a step, for all ranks, and the workers make a batch of this rank's share.
    """

    exact = False

    def __init__(self, stream: Stream, options: LoaderOptions, pipeline: Pipeline, order: Order, depth: int) -> None:
        self._stream, self._pipeline, self._order, self.steps = stream, pipeline, order, None
        self._schedule, self._on_error, self._buffer = options.schedule, options.on_error, options.buffer
        self._drawer, self._prefetcher = Workers(1), _Prefetcher(self._start, self._successor, lambda n: n < depth)
        self._lap: _Lap | None = None
        self._closed = False

    def get(self, place: Place) -> Made | int:
        try:
            return self._prefetcher.get(place)
        except Exception:
            with suppress(RuntimeError):  # it is closed
                self._drawer.submit(self._forget_failure)
            raise

    def examples(self) -> list[Batch]:
        picks = self._order.picks(0, 0)
        alike = [np.full_like(picks.indices, index) for index in range(len(self._pipeline.dataset))]
        return [_example(self._pipeline, picks._replace(indices=one), self._on_error, self._order) for one in alike]

    def close(self) -> None:
        self._closed = True
        self._prefetcher.close()
        self._drawer.close()
        self._lap = None

    def _start(self, place: Place) -> _Started:
        drawn = self._drawer.submit(partial(self._draw, place))
        return _Started([place], self._pipeline.workers.submit(lambda: [self._make(place, drawn.result())]))

    def _successor(self, place: Place) -> Place | None:
        return None if place.step + 1 == self._schedule.steps_per_epoch else place.next()

    def _draw(self, place: Place) -> list[Item] | int:
        """The samples of a step, or the lap's number of steps if it ends before. Going back restarts the stream."""
        lap = self._lap
        if lap is None or lap.number != place.lap or lap.step > place.lap_step:
            items = self._stream.items()
            if self._buffer:
                items = _shuffled(items, self._buffer, key_of("buffer", self._order.seed, place.lap))
            lap = self._lap = _Lap(place.lap, items, self._order)
        if not self._stream.repeatable and not lap.ended:
            lap.step = place.lap_step  # to skip samples that will never come again would gain nothing
        while not lap.ended and not self._closed:
            if (step := lap.next_step()) and lap.step > place.lap_step:
                return step
        if lap.ended:
            self.steps = lap.drawn
        return lap.step

    def _forget_failure(self) -> None:
        if self._lap is not None and self._lap.failure is not None:
            self._lap = None

    def _make(self, place: Place, items: list[Item] | int) -> Made | int:
        if isinstance(items, int):
            return items
        picks = replace(self._order, count=len(items)).picks(place.lap, 0)
        picks = picks._replace(positions=picks.positions + place.lap_step * self._order.step_size)
        if self._on_error != "raise":
            items = items + self._stream.first_items  # replacements, in case the whole step is bad
        made = make_batch(replace(self._pipeline, dataset=self._stream.view(items)), picks, self._on_error, self._order)
        return made._replace(losses={items[index].number: error for index, error in made.losses.items()})


class _Bundler:
    """A maker of several small batches in one go, since the Python around a batch costs the same whatever its size.

    The batches are the same however they are bundled, as long as no op looks at more than one sample.

    size: how many steps the next bundle should have, judged by the last one. It is a power of two, up to `largest`.
    """

    def __init__(self, pipeline: Pipeline, order: Order, on_error: str, largest: int) -> None:
        self._pipeline, self._order, self._on_error = pipeline, order, on_error
        self.size, self._largest = 1, min(largest, LARGEST_BUNDLE)

    def make(self, lap: int, steps: range) -> list[Made]:
        """The batches of these steps, up to the first that fails. Its error is raised only if no batch is before it."""
        began = time.perf_counter()
        if len(steps) > 1 and (bundle := self._together(lap, steps)):
            self._resize(bundle, time.perf_counter() - began)
            return bundle
        bundle = []
        for step in steps:
            try:
                bundle.append(make_batch(self._pipeline, self._order.picks(lap, step), self._on_error, self._order))
            except DataError:
                if not bundle:
                    raise
                break
        self._resize(bundle, time.perf_counter() - began)
        return bundle

    def _together(self, lap: int, steps: range) -> list[Made]:
        """The batches of these steps, made as one. An error gives none, since it must come at its own step."""
        picks = self._order.picks(lap, steps.start, len(steps))
        try:
            whole = self._pipeline.make(picks)
        except DataError as error:
            if isinstance(error, UnequalShapes):  # each batch may have a shape of its own
                self._largest = 1
            return []
        # Only a lap's last step can be short.
        bounds = [*range(0, len(picks.indices), self._order.batch_size), len(picks.indices)]
        return [
            Made({name: column[start:stop] for name, column in whole.items()}, stop - start, {})
            for start, stop in pairwise(bounds)
        ]

    def _resize(self, bundle: list[Made], seconds: float) -> None:
        in_time, in_memory = _MOST_SECONDS * len(bundle) / seconds, _MOST_BYTES / (_nbytes(bundle[0].batch) + 1)
        self.size = 2 ** int(math.log2(max(min(in_time, in_memory, self._largest), 1)))


def _nbytes(batch: Batch) -> int:
    """The size of a batch's arrays. Ragged fields do not count, since each of their samples is freed on its own."""
    return sum(column.nbytes for column in batch.values() if isinstance(column, np.ndarray))


class _Prefetcher:
    """The queue of batches that are being made ahead. Asking for a place that it does not expect starts it afresh.

    start: starts the work on a place, and perhaps on some that follow it.
    successor: gives the place that is expected after another, or None if nothing may be made beyond it yet.
    has_room: says whether to start more, given how many steps are made or under way.
    """

    def __init__(
        self,
        start: Callable[[Place], _Started],
        successor: Callable[[Place], Place | None],
        has_room: Callable[[int], bool],
    ) -> None:
        self._start, self._successor, self._has_room = start, successor, has_room
        self._made: deque[tuple[Place, Made | int]] = deque()
        self._ahead: deque[_Started] = deque()
        self._steps, self._latest = 0, Place(0, 0, 0, 0)
        self._closed = False

    def get(self, place: Place) -> Made | int:
        if self._closed:
            raise RuntimeError("the loader is closed")
        made = self._made
        if not made or made[0][0] != place:
            made = self._made = self._wait_for(place)
        self._steps -= 1
        self._top_up()
        return made.popleft()[1]

    def close(self) -> None:
        self._closed = True
        self._cancel()

    def _wait_for(self, place: Place) -> deque[tuple[Place, Made | int]]:
        if self._made or not self._ahead or self._ahead[0].places[0] != place:
            self._cancel()
            self._begin(place)
        places, task = self._ahead[0]
        self._top_up()
        try:
            made = deque(zip(places, task.result(), strict=False))
        except BaseException:
            self._cancel()
            raise
        if not self._closed:  # by another thread, meanwhile
            self._ahead.popleft()
        return made

    def _cancel(self) -> None:
        self._made, self._steps = deque(), 0
        while self._ahead:
            self._ahead.pop().task.cancelled = True

    def _begin(self, place: Place) -> None:
        self._ahead.append(started := self._start(place))
        self._steps, self._latest = self._steps + len(started.places), started.places[-1]

    def _top_up(self) -> None:
        while not self._closed and self._has_room(self._steps) and (place := self._successor(self._latest)):
            self._begin(place)


class _Lap:
    """One run through a stream. `step` is the number of its next step, and `drawn` counts those that it gave."""

    def __init__(self, number: int, items: Iterator[Item], order: Order) -> None:
        self.number, self._items, self._order = number, items, order
        self.step = self.drawn = 0
        self.ended = False
        self.failure: Exception | None = None  # a generator that raised looks finished afterwards

    def next_step(self) -> list[Item]:
        """The items of the next step, or an empty list at the end of the stream."""
        if self.failure is None:
            try:
                return self._next_step()
            except Exception as error:
                self.failure = error
        raise self.failure

    def _next_step(self) -> list[Item]:
        items = list(islice(self._items, self._order.step_size))
        if len(items) >= (self._order.step_size if self._order.last_batch == "drop" else 1):
            self.step, self.drawn = self.step + 1, self.drawn + 1
            return items
        if items and not self.drawn:
            replace(self._order, count=len(items))  # raises, and says what to change
        if not self.drawn:
            raise DataError("the stream gave no sample", advice="Its factory must make a new iterator at each call.")
        self.ended = True
        return []


def _shuffled(items: Iterator[Item], size: int, key: np.uint64) -> Iterator[Item]:
    """The items in random order, each drawn from the next `size`."""
    uniform, buffer = random.Random(int(key)).random, list(islice(items, size))
    while buffer:
        at = int(uniform() * len(buffer))
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        yield buffer.pop()
        with suppress(StopIteration):
            buffer.append(next(items))


def _example(pipeline: Pipeline, picks: Picks, on_error: str, order: Order) -> Batch:
    """A batch that belongs to no epoch. Like every batch, it is made on the loader's threads."""
    on_error = "raise" if on_error == "raise" else "replace"
    return pipeline.workers.submit(partial(make_batch, pipeline, picks, on_error, order)).result().batch
