"""Going through a whole dataset in threads, a bounded amount of it at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import opened_sources, reads_objects
from gpudata.datasets.scalars import spread
from indexers.base.arena import Array
from indexers.base.errors import despite_damage
from indexers.base.tasks import Progress, Task, core_count, stream_tasks
from indexers.contract import Pixels

T = TypeVar("T")

CHUNK_BYTES = 2**23
_LONGEST_CHUNK, _PROBES = 2**12, 8
_WAITING_THREADS = 8


def chunk_length(dataset: Dataset) -> int:
    """How many samples take about CHUNK_BYTES, going by the largest of a few and by the size of the files."""
    weights = [1, sum(source.nbytes // max(len(source.table), 1) for source in opened_sources(dataset))]
    for index in spread(len(dataset), _PROBES):
        with despite_damage():  # it is met again in its turn
            columns = dataset.read(np.array([index]), list(dataset.fields), reading := Reading())
            weights += reading.nbytes, sum(map(_decoded_bytes, columns.values()))
    return min(max(CHUNK_BYTES // max(weights), 1), _LONGEST_CHUNK)


def _decoded_bytes(column: Any) -> int:
    if isinstance(column, Pixels):
        return int(column.sizes.prod(1).sum()) * column.channels * column.dtype.itemsize
    return int(getattr(column[0], "nbytes", 0))


def each_chunk(dataset: Dataset, work: Callable[[Array], T], threads: int | None, progress: Progress) -> Iterator[T]:
    """The results of `work(indices)` for runs of samples that cover the dataset, in their order."""
    count, length = len(dataset), chunk_length(dataset)
    threads = threads or core_count() + (_WAITING_THREADS if reads_objects(dataset) else 0)

    def run(chunk: range) -> T:
        return work(np.arange(chunk.start, chunk.stop))

    chunks = (range(count)[first : first + length] for first in range(0, count, length))
    return stream_tasks([Task(partial(run, chunk), len(chunk)) for chunk in chunks], threads, progress)
