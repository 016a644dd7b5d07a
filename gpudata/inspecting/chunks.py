"""Going through a whole dataset in threads, a bounded amount of it at a time."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import opened_sources, reads_objects
from gpudata.datasets.scalars import spread
from indexers.base.arena import Array
from indexers.base.errors import despite_damage
from indexers.base.tasks import abandoned_on, usable_cores
from indexers.contract import Pixels
from indexers.index.scanning import Progress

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
    """`work(indices)` for runs of samples that cover the dataset, in their order."""
    count, length = len(dataset), chunk_length(dataset)
    threads = threads or math.ceil(usable_cores()) + (_WAITING_THREADS if reads_objects(dataset) else 0)
    firsts = range(0, count, length)
    progress(0, count)
    results = in_threads(lambda first: work(np.arange(first, min(first + length, count))), firsts, threads)
    for result, first in zip(results, firsts, strict=True):
        yield result
        progress(min(first + length, count), count)


def in_threads(work: Callable[[int], T], numbers: range, threads: int) -> Iterator[T]:
    """`work(number)` for each number in its order, with a few under way at a time."""
    waiting, pending = iter(numbers), deque[Future[T]]()
    pool, stop = ThreadPoolExecutor(threads, "gpudata-inspect"), threading.Event()

    def run(number: int) -> T:
        with abandoned_on(stop):
            return work(number)

    try:
        for _ in numbers:
            while len(pending) < 2 * threads and (number := next(waiting, None)) is not None:
                pending.append(pool.submit(run, number))
            yield pending.popleft().result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
