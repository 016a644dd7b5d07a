"""Epochs: which batches each pass over a loader delivers, and where the loader stands between passes.

A *lap* goes once through the data. An epoch is one lap, unless `steps_per_epoch` or `repeat` makes it shorter or
longer.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpudata.loading.nests import Batch
from gpudata.runtime.meter import Meter
from indexers.base.errors import DataError, warn

_LAPS_OF_AN_ENDLESS_EPOCH = 2**32  # so that the next one repeats none of its laps


class Place(NamedTuple):
    """The place of a step, counted both within its epoch and within its lap."""

    epoch: int
    step: int
    lap: int
    lap_step: int

    def next(self) -> "Place":
        return Place(self.epoch, self.step + 1, self.lap, self.lap_step + 1)


@dataclass(frozen=True)
class EpochSchedule:
    """The rule by which laps are divided into epochs.

    The places that it gives may lie past the end of their lap, whose length is not always known. `settled` moves them
    on.
    """

    steps_per_epoch: int | None
    repeat: bool

    def start_of(self, epoch: int) -> Place:
        if self.steps_per_epoch is not None:
            return Place(epoch, 0, 0, epoch * self.steps_per_epoch)
        return Place(epoch, 0, epoch * (_LAPS_OF_AN_ENDLESS_EPOCH if self.repeat else 1), 0)

    def epoch_after(self, place: Place) -> Place:
        if self.steps_per_epoch is None:
            return self.start_of(place.epoch + 1)
        return Place(place.epoch + 1, 0, place.lap, place.lap_step - place.step + self.steps_per_epoch)

    def settled(self, place: Place, lap_steps: int | None) -> Place:
        """The same step, counted within the lap that holds it. Without `repeat`, no epoch runs on into another lap."""
        if lap_steps is None or not (self.repeat or self.steps_per_epoch):
            return place
        unused = 0 if self.repeat else -lap_steps % (self.steps_per_epoch or 1)
        laps, lap_step = divmod(place.lap_step, lap_steps + unused)
        return place._replace(lap=place.lap + laps, lap_step=lap_step)

    def steps(self, place: Place, lap_steps: int | None) -> int | None:
        """The length of the epoch that holds `place`; None if it is endless or unknown."""
        if self.repeat or lap_steps is None:
            return self.steps_per_epoch
        if self.steps_per_epoch is None:
            return lap_steps
        return min(self.steps_per_epoch, lap_steps - self.settled(place, lap_steps).lap_step + place.step)


class Made(NamedTuple):
    """A batch, how many samples it has, and the errors of those that it lost, by index."""

    batch: Batch
    samples: int
    losses: dict[int, DataError]


class BatchFeed(ABC):
    """The maker of the batches of each lap, which works ahead of what is asked for."""

    steps: int | None  # of a lap, as far as that is known
    exact: bool  # whether every lap is sure to have that many

    @abstractmethod
    def get(self, place: Place) -> Made | int:
        """The batch at a place. Past the end of its lap, it gives that lap's number of steps instead."""

    @abstractmethod
    def examples(self) -> list[Batch]:
        """A few batches to learn shapes from. They use up no sample of a stream."""

    @abstractmethod
    def close(self) -> None: ...


class Epochs:
    """The count of the batches that were delivered, not of those made ahead. One pass is under way at a time."""

    def __init__(
        self, feed: BatchFeed, schedule: EpochSchedule, meter: Meter, on_end: Callable[[int], object] | None
    ) -> None:
        self.feed, self.schedule, self._meter, self._on_end = feed, schedule, meter, on_end
        self._reached = schedule.start_of(0)
        self._start: Place | None = self._reached  # of the next pass, once that is settled
        self._pass: object = None
        self._ended, self._running = True, False
        self._lock = threading.RLock()  # tf.data may still be in a pass that its user has left

    @property
    def place(self) -> Place:
        """The place at which a checkpoint would resume. After a pass that was left early, that is where it stopped."""
        return self._start or self._reached

    @property
    def steps(self) -> int | None:
        """The length of the epoch under way, or else of the next."""
        return self.schedule.steps(self._reached if self._running else self.upcoming(), self.feed.steps)

    def length(self) -> int:
        """The same as `steps`, but with a TypeError if the epoch is endless or its length unknown, as `len` needs."""
        if (steps := self.steps) is not None:
            return steps
        if self.schedule.repeat:
            raise TypeError("with repeat=True an epoch never ends. Give it a length with steps_per_epoch")
        raise TypeError("a stream's length is learnt from its first full pass. Until then, give steps_per_epoch")

    @property
    def most_steps(self) -> int | None:
        """A length that no epoch exceeds, or None if there is no such bound."""
        return self.schedule.steps(self.schedule.start_of(0), self.feed.steps if self.feed.exact else None)

    @property
    def is_delivered(self) -> bool:
        """Whether the latest pass is sure to have no step left."""
        return self._is_at_end(self._reached)

    @property
    def is_running(self) -> bool:
        """Whether a pass was asked for a batch, and has neither ended nor been dropped."""
        return self._running

    def upcoming(self) -> Place:
        """Where the next pass will begin."""
        return self._start or self.schedule.epoch_after(self._reached)

    def set_epoch(self, epoch: int) -> None:
        self.end_if_delivered()
        self._start = self.upcoming()
        if self._start.epoch != epoch:
            self._start = self.schedule.settled(self.schedule.start_of(epoch), self.feed.steps)

    def resume(self, place: Place) -> None:
        """Make the next pass start at `place`, and give up any that is under way."""
        with self._lock:
            if self._running:
                self._pass = None
            self._start, self._ended, self._running = place, True, False

    def skip_empty_rest(self) -> None:
        """Count a saved epoch as delivered if it has no step left."""
        if self._is_at_end(place := self.upcoming()):
            self._reached, self._start, self._ended = place, None, False
            self._end()

    def begin(self) -> Iterator[Made]:
        """A new pass. It takes its epoch only when asked for a batch, since trainers make passes and drop them."""
        self.end_if_delivered()
        with self._lock:
            self._start, self._pass, self._running = self.upcoming(), object(), False
            return self._batches(self._pass)

    def end_if_delivered(self) -> None:
        """End the epoch if it has no step left. A loop that counts its steps never asks for one more."""
        if not self._ended and (self.is_delivered or (self._on_end is not None and self._stream_ends_here())):
            self._end()

    def _is_at_end(self, place: Place) -> bool:
        return bool(self.most_steps) and place.step == self.schedule.steps(place, self.feed.steps)

    def _stream_ends_here(self) -> bool:
        """Whether a stream has ended. It may be longer than it was in its last lap, so only its next step can tell."""
        if self._reached.step != self.schedule.steps(self._reached, self.feed.steps):
            return False
        with self._lock:
            return isinstance(self.feed.get(self._reached), int)

    def _batches(self, this_pass: object) -> Iterator[Made]:
        with self._lock:
            if self._pass is this_pass:
                self._reached, self._start, self._ended, self._running = self.upcoming(), None, False, True
        try:
            yield from iter(lambda: self._fetch(this_pass), None)
            self._end()
        finally:
            self._running = self._running and self._pass is not this_pass

    def _fetch(self, this_pass: object) -> Made | None:
        with self._lock:
            if self._pass is not this_pass:
                raise RuntimeError("a later pass over this loader has begun. For two at once, make two loaders")
            began, place = time.perf_counter(), self._reached
            if self._ended or place.step == self.schedule.steps_per_epoch:
                return None
            while isinstance(made := self.feed.get(place), int):
                if (settled := self.schedule.settled(place, made)) == place:
                    self._warn_if_cut_short(place)
                    return None
                place = settled
            self._reached = place.next()
            self._meter.add("wait", time.perf_counter() - began)
            return made

    def _warn_if_cut_short(self, place: Place) -> None:
        if wanted := self.schedule.steps_per_epoch:
            warn(
                f"the data ran out after {place.step:,} of steps_per_epoch={wanted:,} steps, so epoch {place.epoch} "
                "ends here and the next starts afresh. Pass repeat=True for full epochs, or leave out steps_per_epoch",
                UserWarning,
            )

    def _end(self) -> None:
        if not self._ended:
            self._start, self._ended, self._running = self.upcoming(), True, False
            if self._on_end is not None:
                self._on_end(self._reached.epoch)
