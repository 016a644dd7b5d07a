"""Seek points as a first or a later epoch would have them, whatever the cache folder holds. Nothing is stored."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpudata.datasets.base import Node
from gpudata.datasets.files import seek_points_of
from indexers.index.learning import LearntPoints
from indexers.index.seek_points import pending


class Rehearsal:
    """Two sets of stand-ins for the stores in which a dataset's loaders keep the seek points that they learn.

    first: stores that forget all points, so that every sample is decoded as in a first epoch.
    later: stores that hold what is saved already, and learn the rest in memory.
    """

    def __init__(self, dataset: Node) -> None:
        sources = [points for points in seek_points_of(dataset) if points.learns]
        pairs = [(points, subject) for points in sources for subject in points.subjects if len(pending(subject))]
        self._subjects = [subject for _, subject in pairs]
        self.first = [points.new_store(subject, None) for points, subject in pairs]
        self.later = [points.new_store(subject, points.learnt_home(subject)) for points, subject in pairs]
        for first, later in zip(self.first, self.later, strict=True):
            first.forgets, later.saves = True, False

    @contextmanager
    def using(self, stores: list[LearntPoints]) -> Iterator[None]:
        """Give these stores to the loaders that begin and end meanwhile."""
        before = [subject.learnt for subject in self._subjects]
        for subject, store in zip(self._subjects, stores, strict=True):
            subject.learnt = store
        try:
            yield
        finally:
            for subject, learnt in zip(self._subjects, before, strict=True):
                subject.learnt = learnt


def noted_by(stores: list[LearntPoints]) -> int:
    """How many images have had their seek points found, in all these stores."""
    return sum(store.noted for store in stores)
