"""Endless supplies of batches to be timed, from any loader or a replay, and what a batch of any framework holds."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpudata.benchmarking.synthetic import Replay
from gpudata.datasets.base import Node
from gpudata.datasets.files import opened_sources
from gpudata.loading.engine import Engine
from gpudata.runtime.meter import Meter
from gpudata.runtime.tensors import leaves


def columns(batch: Any) -> list[Any]:
    """The arrays of a batch. A list within it has an entry for each sample, and counts as one array."""
    return leaves(tuple(batch) if isinstance(batch, list) else batch, into=(Mapping, tuple))


def samples_in(batch: Any) -> int:
    for column in columns(batch):
        if isinstance(column, list):
            return len(column)
        if len(getattr(column, "shape", ())):
            return int(column.shape[0])
    return 1


def bytes_in(batch: Any) -> int:
    return sum(map(_nbytes, columns(batch)))


def _nbytes(column: Any) -> int:
    if isinstance(column, list) or (isinstance(column, np.ndarray) and column.dtype.kind == "O"):
        return sum(map(_nbytes, column))
    if isinstance(column, bytes | str):
        return len(column)
    if hasattr(column, "nbytes"):
        return int(column.nbytes)
    return np.asarray(column).nbytes if hasattr(column, "shape") else 0


def described(batch: Any) -> str:
    """A batch in words: how it is nested, and the library, dtype and shape of each array."""
    if isinstance(batch, Mapping):
        return "{" + ", ".join(f"{name!r}: {described(part)}" for name, part in batch.items()) + "}"
    if isinstance(batch, tuple):
        return f"({', '.join(map(described, batch))})"
    if not (hasattr(batch, "shape") and hasattr(batch, "dtype")):
        return type(batch).__name__
    library, dtype = type(batch).__module__.partition(".")[0], getattr(batch.dtype, "name", batch.dtype)
    return f"{library} {str(dtype).removeprefix('torch.')} {'x'.join(map(str, batch.shape))}"


class RanOut(Exception):
    """A loader that can be passed over only once has ended."""


@dataclass
class Supply:
    """Batches without end.

    burst: how many are made side by side, and so tend to arrive together.
    size: gives the count of samples in the batch that has just come. synchronize: waits for the device.
    meter: that of our own loader, which times its stages.
    """

    batches: Generator[Any, None, None]
    burst: int = 1
    size: Callable[[Any], int] = samples_in
    synchronize: Callable[[], None] = lambda: None
    meter: Meter | None = None


def of_loader(loader: Engine, cold: bool = False) -> Supply:
    """A loader's batches. With `cold`, the files leave the page cache and the disk cache before every epoch."""
    batches = _epochs(loader.batches, lambda: drop_from_cache(loader.dataset) if cold else None)
    burst = min(loader.pipeline.workers.count, loader.prefetch, loader.epochs.steps or loader.prefetch)
    counted = loader.meter.counts["samples"]

    def size(_batch: Any) -> int:
        nonlocal counted
        before, counted = counted, loader.meter.counts["samples"]
        return counted - before

    return Supply(batches, burst, size, loader.pipeline.device.synchronize, loader.meter)


def of_iterable(loader: Iterable[Any]) -> Supply:
    workers = getattr(loader, "num_workers", None)
    return Supply(_epochs(lambda: iter(loader), lambda: None), max(workers, 1) if isinstance(workers, int) else 1)


def of_replay(replay: Replay) -> Supply:
    return Supply(replay.forever(), size=lambda _batch: replay.samples)


def with_copy(replay: Replay, loader: Engine) -> Supply:
    """A replay that copies a batch's worth of bytes before each batch, to the loader's device or within memory."""
    device, nbytes = loader.pipeline.device, bytes_in(replay.batches[0])

    def batches() -> Generator[Any, None, None]:
        source, target = np.ones((2, nbytes if loader.device == "cpu" else 0), np.uint8)
        for batch in replay.forever():
            np.copyto(target, source)
            device.copy_in(nbytes)
            yield batch

    return Supply(batches(), size=lambda _batch: replay.samples, synchronize=device.synchronize)


def made_ahead(feed: Supply) -> Supply:
    """The same batches, each made by a thread while the one before is in use, as a loader would."""

    def batches() -> Generator[Any, None, None]:
        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(next, feed.batches)
            while True:
                batch, coming = coming.result(), thread.submit(next, feed.batches)
                yield batch

    return replace(feed, batches=batches())


def drop_from_cache(dataset: Node) -> None:
    for source in opened_sources(dataset):
        source.forget_cached()


def _epochs(begin: Callable[[], Iterator[Any]], before_each: Callable[[], None]) -> Generator[Any, None, None]:
    while True:
        before_each()
        epoch = begin()
        if not (first := list(itertools.islice(epoch, 1))):
            raise RanOut
        yield first.pop()
        yield from epoch
