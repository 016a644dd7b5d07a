"""The batches of each rung, without end."""

import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.benchmarking.batches import bytes_in
from gpudata.benchmarking.replay import Replay, steps_of
from gpudata.benchmarking.timing import Feed, RanOut
from gpudata.datasets.base import Node
from gpudata.datasets.opened import opened_sources
from gpudata.loading.engine import Engine


def of_loader(loader: Engine, cold: bool = False) -> Feed:
    """With `cold`, the files leave the page cache and the disk cache before every epoch."""
    batches = _epochs(loader, lambda: drop_from_cache(loader.dataset) if cold else None)
    burst = min(loader.pipeline.workers.count, loader.prefetch, steps_of(loader) or loader.prefetch)
    counted = loader.meter.counts["samples"]

    def size(_batch: Any) -> int:
        nonlocal counted
        before, counted = counted, loader.meter.counts["samples"]
        return counted - before

    return Feed(batches, burst, size, loader.pipeline.device.synchronize, loader.meter)


def of_iterable(loader: Iterable[Any]) -> Feed:
    workers = getattr(loader, "num_workers", None)
    return Feed(_epochs(loader, lambda: None), max(workers, 1) if isinstance(workers, int) else 1)


def of_replay(replay: Replay) -> Feed:
    return Feed(replay.forever(), size=lambda _batch: replay.samples)


def with_copy(replay: Replay, loader: Engine) -> Feed:
    """Each batch after as many bytes have gone to the loader's device; on the CPU, after they were copied once."""
    device, nbytes = loader.pipeline.device, bytes_in(replay.batches[0])

    def batches() -> Generator[Any, None, None]:
        source, target = np.ones((2, nbytes if loader.device == "cpu" else 0), np.uint8)
        for batch in replay.forever():
            np.copyto(target, source)
            device.copy_in(nbytes)
            yield batch

    return Feed(batches(), size=lambda _batch: replay.samples, synchronize=device.synchronize)


def made_ahead(feed: Feed) -> Feed:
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
        source.table.files.forget_cached()


def _epochs(loader: Iterable[Any], before_each: Callable[[], None]) -> Generator[Any, None, None]:
    while True:
        before_each()
        epoch = iter(loader)
        if not (first := list(itertools.islice(epoch, 1))):
            raise RanOut
        yield first.pop()
        yield from epoch
