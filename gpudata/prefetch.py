"""Making the next batches while the user works on this one."""

from collections import deque
from collections.abc import Callable

from gpudata.epochs import Place
from gpudata.recovery import Made
from gpudata.workers import Task


class Prefetcher:
    """Keeps up to `depth` batches under way, at the places that `successor` expects. Any other starts afresh."""

    def __init__(
        self, start: Callable[[Place], Task[Made | int]], successor: Callable[[Place], Place | None], depth: int
    ) -> None:
        self._start, self._successor, self._depth = start, successor, depth
        self._ahead: deque[tuple[Place, Task[Made | int]]] = deque()
        self._closed = False

    def get(self, place: Place) -> Made | int:
        if self._closed:
            raise RuntimeError("the loader is closed")
        if not self._ahead or self._ahead[0][0] != place:
            self._cancel()
            self._ahead.append((place, self._start(place)))
        self._top_up(self._depth)
        try:
            result = self._ahead[0][1].result()
        except BaseException:
            self._cancel()
            raise
        if self._closed:  # by another thread, meanwhile
            return result
        self._top_up(self._depth + 1)
        self._ahead.popleft()
        return result

    def close(self) -> None:
        self._closed = True
        self._cancel()

    def _cancel(self) -> None:
        while self._ahead:
            self._ahead.pop()[1].cancelled = True

    def _top_up(self, count: int) -> None:
        while len(self._ahead) < count and (place := self._successor(self._ahead[-1][0])) is not None:
            self._ahead.append((place, self._start(place)))
