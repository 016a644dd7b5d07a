"""`gd.Loader`: epochs of batches."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpudata.cores import usable_cores
from gpudata.datasets.base import Dataset
from gpudata.frameworks.arrays import FRAMEWORKS
from gpudata.meter import Meter
from gpudata.ops import arguments as arg
from gpudata.ops.base import Op
from gpudata.ops.crops import RandomCrop
from gpudata.ops.functions import Map, MapBatch
from gpudata.prefetch import Prefetcher
from gpudata.workers import Workers
from indexers.errors import DataError

if TYPE_CHECKING:
    from gpudata.order import Order
    from gpudata.pipeline import Batch, Pipeline
    from gpudata.recovery import Losses

_SAMPLES_A_THREAD = 8  # under way at once, so that none runs dry


class Loader:
    """Batches of a dataset after some ops. Each pass over it is the next epoch.

    Batches depend on the seed, the epoch and the step alone. A batch is the user's for as long as any view of it lives.

    last_batch: "short", "drop", or "pad", which adds the boolean field `valid`.
    device: "cpu", "cuda", "cuda:N", or "auto" for the local rank's GPU where there is one.
    decode: where JPEG is decoded on a CUDA device, "cpu" or "gpu".
    threads: by default, the cores that this process may use.
    prefetch: how many batches are made ahead; by default enough for the threads.
    layout: None for images as they are stored, or "NHWC" or "NCHW".
    ragged: the fields, or True for all, that come as a list per batch so that their shapes may differ.
    framework: "torch", "jax" or "tensorflow" for its own arrays, in place of NumPy's or CuPy's.
    shard: (rank, world_size). `batch_size` is per rank.
    on_error: for a sample that cannot be read: "raise", "skip" (a shorter batch) or "replace" (another sample).
    max_errors: how many samples may be skipped or replaced before that is an error after all.
    """

    def __init__(
        self,
        dataset: Dataset,
        ops: Sequence[Op] = (),
        *,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        last_batch: str = "short",
        device: str = "cpu",
        decode: str = "cpu",
        threads: int | None = None,
        prefetch: int | None = None,
        layout: str | None = None,
        ragged: bool | str | Sequence[str] = False,
        framework: str | None = None,
        shard: tuple[int, int] | None = None,
        on_error: str = "raise",
        max_errors: int = 100,
    ) -> None:
        self._options = {name: value for name, value in locals().items() if name != "self"}
        # These bring in numba, which `import gpudata` should not wait for.
        from gpudata.backends.choice import open_backend
        from gpudata.backends.cpu.backend import CpuBackend
        from gpudata.order import Order
        from gpudata.patches import DecodedSamples
        from gpudata.pipeline import Pipeline
        from gpudata.recovery import ON_ERRORS, Ledger

        self.dataset, self.ops = _checked_dataset(dataset), _checked_ops(ops)
        self.batch_size = arg.whole("batch_size", batch_size)
        self.threads = math.ceil(usable_cores()) if threads is None else arg.whole("threads", threads)
        enough = max(self.threads * _SAMPLES_A_THREAD // batch_size, min(self.threads, 4)) + 1
        self.prefetch = min(enough, 2 * self.threads) if prefetch is None else arg.whole("prefetch", prefetch)
        arg.choice("on_error", on_error, dict.fromkeys(ON_ERRORS))
        if framework is not None:
            arg.choice("framework", framework, dict.fromkeys(FRAMEWORKS))
        if layout is not None:
            arg.choice("layout", layout, dict.fromkeys(["NHWC", "NCHW"]))
        if last_batch == "pad" and "valid" in dataset.fields:
            raise ValueError('last_batch="pad" adds a field named "valid": rename the dataset\'s with fields=')

        patches = math.prod(op.patches for op in self.ops if isinstance(op, RandomCrop))
        self._order = Order(
            len(dataset),
            batch_size,
            shuffle,
            arg.whole("seed", seed, -math.inf),
            last_batch,
            *(shard or (0, 1)),
            patches,
        )
        self._meter, self._ledger, workers = (
            Meter(),
            Ledger(arg.whole("max_errors", max_errors, 0)),
            Workers(self.threads),
        )
        host = CpuBackend(workers, self._meter, spare_batches=(self.prefetch + 2) * len(dataset.fields))
        backend = open_backend(device, decode, host, workers, self._meter, self.prefetch)
        capacity = batch_size * (1 + math.ceil(self.prefetch / patches))
        decoded = DecodedSamples(dataset, capacity, workers, self._meter) if patches > 1 else None
        ragged = ragged if isinstance(ragged, bool) else arg.as_tuple(ragged)
        self._pipeline = Pipeline(dataset, self.ops, seed, layout, ragged, host, backend, workers, self._meter, decoded)
        self.device = backend.name

        # A user's function may change its ways between epochs, so it is not run ahead into the next one.
        crosses_epochs = not any(isinstance(op, Map | MapBatch) for op in self.ops)
        make = partial(_make, self._pipeline, self._order, on_error)
        self._prefetcher = Prefetcher(
            workers, make, partial(_successor, self._order.steps, crosses_epochs), self.prefetch
        )
        self._closer = weakref.finalize(self, _close, self._prefetcher, self._pipeline)
        self._next_epoch, self._pass = 0, object()
        with suppress(DataError):  # a bad sample is reported when its turn comes
            self._pipeline.check(self._order.picks(0, 0).rows(np.arange(1)))

    def __len__(self) -> int:
        return self._order.steps

    def __iter__(self) -> Iterator[Any]:
        """Begin the next epoch, and give up the rest of any other."""
        epoch, self._next_epoch, self._pass = self._next_epoch, self._next_epoch + 1, object()
        return self._batches(epoch, self._pass)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch."""
        self._next_epoch = arg.whole("epoch", epoch, 0)

    @property
    def errors(self) -> list[DataError]:
        """Why each skipped or replaced sample was lost."""
        return list(self._ledger.losses.values())

    def close(self) -> None:
        """Stop the threads and free the memory. Batches that were delivered stay valid."""
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _variant(self, until: str | None = None, **changes: Any) -> "Loader":
        """For measuring: a new loader with some options changed, which may stop after "read" or "decode"."""
        if until is not None and (first_pass := list(takewhile(lambda op: not op.sees_pixels, self.ops))) != list(self.ops):
            changes |= {"ops": first_pass, "ragged": True}
        options: dict[str, Any] = {**self._options, "ops": self.ops, **changes}
        variant = Loader(**options)
        variant._pipeline.host.until = variant._pipeline.device.until = until
        return variant

    def _batches(self, epoch: int, this_pass: object) -> Iterator[Any]:
        for step in range(len(self)):
            if self._pass is not this_pass:
                raise RuntimeError("a later pass over this loader has begun. For two at once, make two loaders")
            yield self._batch(epoch, step)

    def _batch(self, epoch: int, step: int) -> Any:
        if not self._closer.alive:
            raise RuntimeError("the loader is closed")
        batch, losses = self._prefetcher.get((epoch, step))
        self._ledger.record(losses)
        return self._pipeline.device.hand_over(batch, self._options["framework"])


# The threads get these and never the loader, so that dropping it closes it.


def _make(pipeline: "Pipeline", order: "Order", on_error: str, key: tuple[int, int]) -> tuple["Batch", "Losses"]:
    from gpudata.recovery import make_without_bad

    picks = order.picks(*key)
    if on_error == "raise":
        return pipeline.make(picks), {}
    return make_without_bad(pipeline, picks, replace=on_error == "replace")


def _successor(steps: int, crosses_epochs: bool, key: tuple[int, int]) -> tuple[int, int] | None:
    epoch, step = key
    return (epoch, step + 1) if step + 1 < steps else (epoch + 1, 0) if crosses_epochs else None


def _close(prefetcher: Prefetcher[Any, Any], pipeline: "Pipeline") -> None:
    prefetcher.cancel()
    pipeline.close()


def _checked_dataset(dataset: Dataset) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise TypeError(f"Loader takes a dataset, such as gd.open(...) gives, not a {type(dataset).__name__}")
    return dataset


def _checked_ops(ops: Sequence[Op]) -> tuple[Op, ...]:
    ops = (ops,) if isinstance(ops, Op) else tuple(ops)
    for op in ops:
        if not isinstance(op, Op):
            is_class = isinstance(op, type) and issubclass(op, Op)
            cure = f"call it, as in gd.{op.__name__}(...)" if is_class else "wrap a function in gd.Map or gd.MapBatch"
            raise TypeError(f"{op!r} is no op: {cure}")
    return ops
