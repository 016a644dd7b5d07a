"""Making the next batches while the user works on this one."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpudata.loading.epochs import Place
from gpudata.loading.recovery import Made
from gpudata.runtime.workers import Task


class Started(NamedTuple):
    """Steps that follow each other, and the task that makes them. It may give only the first few."""

    places: Sequence[Place]
    task: Task[Sequence[Made | int]]


class Prefetcher:
    """Keeps batches under way, at the places that `successor` expects. Any other starts afresh.

    start: begins on a place, and perhaps on some that follow it.
    has_room: whether to start more, given how many steps are made or under way.
    """

    def __init__(
        self,
        start: Callable[[Place], Started],
        successor: Callable[[Place], Place | None],
        has_room: Callable[[int], bool],
    ) -> None:
        self._start, self._successor, self._has_room = start, successor, has_room
        self._made: deque[tuple[Place, Made | int]] = deque()
        self._ahead: deque[Started] = deque()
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
