"""Where a loader's batches come from: a dataset by index, or a stream in turn."""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from gpudata.datasets.scalars import spread
from gpudata.datasets.streams import Item, Stream
from gpudata.loading.bundling import Bundler
from gpudata.loading.epochs import Feed, Place, Schedule
from gpudata.loading.order import Order, Picks
from gpudata.loading.pipeline import Batch, Pipeline
from gpudata.loading.prefetch import Prefetcher, Started
from gpudata.loading.recovery import Made, make_batch
from gpudata.randomness import key_of
from gpudata.runtime.workers import Workers
from indexers.errors import DataError

_EXAMPLES = 3
_MOST_BUNDLES = 4  # in the making at once: further threads help with their chunks


class DatasetFeed(Feed):
    """depth: how many steps are made ahead. Small ones are bundled, and may then number up to `most_depth`.

    crosses_epochs: whether the next epoch's first batches are made during this one.
    """

    exact = True

    def __init__(
        self,
        pipeline: Pipeline,
        order: Order,
        schedule: Schedule,
        on_error: str,
        depth: int,
        most_depth: int,
        crosses_epochs: bool,
    ) -> None:
        self._pipeline, self._order, self._schedule, self._on_error = pipeline, order, schedule, on_error
        self.steps, self._crosses_epochs = order.steps, crosses_epochs
        self._depth, self._bundles = depth, min(pipeline.workers.count, _MOST_BUNDLES) + 1
        self._bundler = Bundler(pipeline, order, on_error, most_depth // self._bundles)
        self._prefetcher = Prefetcher(self._start, self._successor, self._has_room)

    def get(self, place: Place) -> Made | int:
        return self._prefetcher.get(place) if place.lap_step < self._order.steps else self._order.steps

    def examples(self) -> list[Batch]:
        steps = spread(self._order.steps, _EXAMPLES).tolist()
        return [_example(self._pipeline, self._order.picks(0, step), self._on_error, self._order) for step in steps]

    def close(self) -> None:
        self._prefetcher.close()

    def _has_room(self, steps: int) -> bool:
        size = self._bundler.size
        return steps + size <= max(self._depth, self._bundles * size * (size > 1))

    def _start(self, first: Place) -> Started:
        places = [first]
        for lap_step in range(first.lap_step + 1, min(first.lap_step + self._bundler.size, self._order.steps)):
            if (place := self._successor(places[-1])) is None or (place.lap, place.lap_step) != (first.lap, lap_step):
                break
            places.append(place)
        steps = range(first.lap_step, first.lap_step + len(places))
        return Started(places, self._pipeline.workers.submit(partial(self._bundler.make, first.lap, steps)))

    def _successor(self, place: Place) -> Place | None:
        if place.step + 1 != self._schedule.steps(place, self.steps):
            return self._schedule.settled(place.next(), self.steps)
        return self._schedule.settled(self._schedule.epoch_after(place), self.steps) if self._crosses_epochs else None


class StreamFeed(Feed):
    """One thread draws every sample of a step, for all ranks, and the others make batches of this rank's share.

    order: that of a single full step. buffer: how many samples are shuffled at a time, or 0.
    """

    exact = False

    def __init__(
        self,
        stream: Stream,
        pipeline: Pipeline,
        order: Order,
        schedule: Schedule,
        on_error: str,
        depth: int,
        buffer: int,
    ) -> None:
        self._stream, self._pipeline, self._order, self._schedule = stream, pipeline, order, schedule
        self._on_error, self._buffer, self.steps = on_error, buffer, None
        self._drawer, self._prefetcher = Workers(1), Prefetcher(self._start, self._successor, lambda n: n < depth)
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

    def _start(self, place: Place) -> Started:
        drawn = self._drawer.submit(partial(self._draw, place))
        return Started([place], self._pipeline.workers.submit(lambda: [self._make(place, drawn.result())]))

    def _successor(self, place: Place) -> Place | None:
        return None if place.step + 1 == self._schedule.steps_per_epoch else place.next()

    def _draw(self, place: Place) -> list[Item] | int:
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
            items = items + self._stream.first_items  # stand-ins, should the whole step be bad
        made = make_batch(replace(self._pipeline, dataset=self._stream.view(items)), picks, self._on_error, self._order)
        return made._replace(losses={items[index].number: error for index, error in made.losses.items()})


class _Lap:
    """One run through a stream. `step` is the number of its next step, and `drawn` counts those that it gave."""

    def __init__(self, number: int, items: Iterator[Item], order: Order) -> None:
        self.number, self._items, self._order = number, items, order
        self.step = self.drawn = 0
        self.ended = False
        self.failure: Exception | None = None  # a generator that raised looks finished afterwards

    def next_step(self) -> list[Item]:
        """Empty at the end."""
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
    uniform, buffer = random.Random(int(key)).random, list(islice(items, size))
    while buffer:
        at = int(uniform() * len(buffer))
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        yield buffer.pop()
        with suppress(StopIteration):
            buffer.append(next(items))


def _example(pipeline: Pipeline, picks: Picks, on_error: str, order: Order) -> Batch:
    """Made by the loader's threads, as every batch is."""
    on_error = "raise" if on_error == "raise" else "replace"
    return pipeline.workers.submit(partial(make_batch, pipeline, picks, on_error, order)).result().batch
