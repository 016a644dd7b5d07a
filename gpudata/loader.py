"""`gd.Loader`: epochs of batches."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpudata.datasets.base import Dataset
from gpudata.datasets.streams import Stream
from gpudata.epochs import Epochs
from gpudata.meter import Meter
from gpudata.nests import Nest, arranged, check_names, names_in, specs_of
from gpudata.ops import arguments as arg
from gpudata.ops.base import Op
from gpudata.state import State, digest, place_in, to_state
from gpudata.stats import loader_stats
from indexers.arena import Array
from indexers.errors import DataError

if TYPE_CHECKING:
    from gpudata.pipeline import Batch
    from gpudata.recovery import Made

_NOT_REPEATABLE = (
    "a stream resumes by replay, so it must give the same samples in the same order at every run. "
    "If it does, declare that with gd.stream(..., repeatable=True)"
)


class Loader:
    """Batches of a dataset or stream after some ops. Each pass over it is the next epoch.

    Batches depend on the seed, the epoch and the step alone. A batch is the user's for as long as any view of it lives.

    last_batch: "short", "drop", or "pad", which adds the boolean field `valid`.
    device: "cpu", "cuda", "cuda:N", or "auto" for the local rank's GPU where there is one.
    decode: where JPEG is decoded on a CUDA device, "cpu" or "gpu".
    threads: by default, the cores that this process may use.
    prefetch: how many batches are made ahead; by default enough for the threads.
    processes: how many worker processes run `gd.source` and `gd.Map`, for code that holds the GIL.
    layout: None for images as they are stored, or "NHWC" or "NCHW".
    ragged: the fields, or True for all, that come as a list per batch so that their shapes may differ.
    output: field names in any nest of dicts and tuples, which batches then mirror. By default, a dict of all fields.
    framework: "torch", "jax" or "tensorflow" for its own arrays, in place of NumPy's or CuPy's.
    shard: (rank, world_size), or "auto" for the launcher's. `batch_size` is per rank.
    steps_per_epoch: end each epoch after this many steps, and go on from there in the next.
    repeat: begin the data again when it runs out. Without `steps_per_epoch`, an epoch never ends.
    on_epoch_end: called with an epoch's number once all of it was delivered.
    weights: a number for each sample, or a field with them. Samples are drawn in proportion.
    balance: a field of classes, which are then drawn equally often.
    shuffle_block: shuffle runs of this many neighbouring samples, for disks that are slow to seek.
    shuffle_buffer: how many samples of a stream are shuffled at a time; 1000 for `shuffle=True`.
    on_error: for a sample that cannot be read: "raise", "skip" (a shorter batch) or "replace" (another sample).
    max_errors: how many samples may be skipped or replaced before that is an error after all.
    """

    def __init__(
        self,
        dataset: Dataset | Stream,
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
        processes: int = 0,
        layout: str | None = None,
        ragged: bool | str | Sequence[str] = False,
        output: Nest = None,
        framework: str | None = None,
        shard: tuple[int, int] | str | None = None,
        steps_per_epoch: int | None = None,
        repeat: bool = False,
        on_epoch_end: Callable[[int], object] | None = None,
        weights: str | Sequence[float] | Array | None = None,
        balance: str | None = None,
        shuffle_block: int | None = None,
        shuffle_buffer: int | None = None,
        on_error: str = "raise",
        max_errors: int = 100,
    ) -> None:
        self._options = {name: value for name, value in locals().items() if name != "self"}
        # These bring in numba, which `import gpudata` should not wait for.
        from gpudata.assembly import Assembly
        from gpudata.recovery import Ledger

        parts = self._parts = Assembly(**self._options)
        self.dataset, self.ops, self.batch_size, self.shard = dataset, parts.ops, parts.batch_size, parts.shard
        self.threads, self.prefetch, self._order = parts.threads, parts.prefetch, parts.order
        self._meter, self._ledger = Meter(), Ledger(max_errors)
        self._pipeline = parts.pipeline(self._meter)
        self.device = self._pipeline.device.name
        self._epochs = Epochs(parts.feed(self._pipeline), parts.schedule, self._meter, on_epoch_end)
        # The threads get these and never the loader, so that dropping it closes it.
        self._to_close, self._process = ExitStack(), os.getpid()
        self._to_close.callback(self._pipeline.close)
        self._to_close.callback(self._epochs.feed.close)
        self._closer = weakref.finalize(self, self._to_close.close)
        self._check_ops()

    def __iter__(self) -> Iterator[Any]:
        """Begin the next epoch, and give up the rest of any other."""
        return self._pass(self._parts.framework, self._parts.output)

    def __len__(self) -> int:
        """The steps of the whole epoch that is under way, or else of the next."""
        if (steps := self._epochs.steps) is not None:
            return steps
        if self._parts.repeat:
            raise TypeError("with repeat=True an epoch never ends. Give it a length with steps_per_epoch")
        raise TypeError("a stream's length is learnt from its first full pass. Until then, give steps_per_epoch")

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch that is under way or was left early, or else the next."""
        return self._epochs.place.epoch

    @property
    def step(self) -> int:
        """How many batches of that epoch were delivered."""
        return self._epochs.place.step

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. For the epoch of a state that was just loaded, that is the rest of it."""
        self._epochs.set_epoch(arg.whole("epoch", epoch, 0))

    def state_dict(self) -> State:
        """What was delivered so far, as JSON data. It is the same on every rank."""
        if not self._resumable:
            warnings.warn(f"this state cannot be loaded: {_NOT_REPEATABLE}", stacklevel=2)
        return to_state(self._epochs.place, self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch. Ranks may be more or fewer, at the same global batch size."""
        if not self._resumable:
            raise ValueError(_NOT_REPEATABLE)
        self._epochs.resume(place_in(state, self._identity))

    @cached_property
    def spec(self) -> Nest:
        """A batch with the `shape` and NumPy `dtype` of each array in its place, as seen in a few trial batches."""
        return arranged(specs_of(self._examples(None)), self._parts.output)

    def keras(self, model: Any = None, *, class_weight: Any = None) -> Any:
        """Data for `fit`, `evaluate` and `predict`. `output` must be (inputs, targets) or (inputs, targets, weights).

        model: check the names in `output` against it, and mirror the structure of its inputs and outputs.
        class_weight: a dict from class to weight, or "balanced"; with several targets, a dict of those by name.
        """
        from gpudata.frameworks.keras import KerasData

        return KerasData(self, model, class_weight)

    def tf_dataset(self) -> Any:
        """A `tf.data.Dataset` of batches. Each pass over it is the loader's next epoch."""
        from gpudata.frameworks.tfdata import tf_dataset

        return tf_dataset(self)

    def stats(self) -> dict[str, Any]:
        """Where the time has gone since the first batch."""
        return loader_stats(self)

    @property
    def errors(self) -> list[DataError]:
        """Why each skipped or replaced sample was lost."""
        return list(self._ledger.losses.values())

    def close(self) -> None:
        """Stop the threads and processes, and free the memory. Batches that were delivered stay valid."""
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pass(self, framework: str | None, output: Nest) -> Iterator[Any]:
        self._check_usable()
        return (arranged(self._deliver(made, framework), output) for made in self._epochs.begin())

    def _deliver(self, made: "Made", framework: str | None) -> "Batch":
        self._ledger.record(made.losses)
        self._meter.count("samples", made.samples)
        self._meter.count("skipped", len(made.losses))
        return self._hand_over(made.batch, framework)

    def _examples(self, framework: str | None) -> list["Batch"]:
        self._check_usable()
        return [self._hand_over(batch, framework) for batch in self._epochs.feed.examples()]

    def _hand_over(self, batch: "Batch", framework: str | None) -> "Batch":
        self._check_names(list(batch))
        return self._pipeline.device.hand_over(batch, framework)

    def _check_usable(self) -> None:
        if not self._closer.alive:
            raise RuntimeError("the loader is closed")
        if os.getpid() != self._process:
            raise RuntimeError("a loader's threads do not survive a fork. Make the loader in the process that uses it")

    def _check_ops(self) -> None:
        first = self._order.picks(0, 0).rows(np.arange(1))
        with suppress(DataError):  # a bad sample is reported when its turn comes
            if names := self._pipeline.check(first._replace(indices=first.indices % len(self._pipeline.dataset))):
                self._check_names(names)

    def _check_names(self, delivered: list[str]) -> None:
        check_names("output", names_in(self._parts.output), delivered)
        if not isinstance(self._parts.ragged, bool):
            check_names("ragged", self._parts.ragged, dict.fromkeys([*delivered, *self.dataset.fields]))

    @property
    def _resumable(self) -> bool:
        return isinstance(self.dataset, Dataset) or self.dataset.repeatable

    @cached_property
    def _identity(self) -> State:
        """A source may give other values at each call, so only its length and its fields speak for it."""
        size = f"{len(self.dataset)} samples" if isinstance(self.dataset, Dataset) else "a stream"
        content = digest(self._parts.indexed, by_content=not self._parts.sources)
        return {"data": f"{size}, {content}", **self._parts.ordering()}

    def _variant(self, until: str | None = None, **changes: Any) -> "Loader":
        """A new loader with some options changed. For measuring, it may stop after "read" or "decode"."""
        if until is not None:
            first_pass = tuple(takewhile(lambda op: not op.sees_pixels, self.ops))
            changes = {"output": None} | changes
            if first_pass != self.ops:
                changes |= {"ops": first_pass, "ragged": True}
                changes |= {} if self._parts.sources else {"processes": 0}
        if "dataset" in changes:
            changes["weights"] = None  # they were for other samples
        variant = Loader(**{**self._options, "ops": self.ops, "shard": self.shard, "on_epoch_end": None, **changes})
        variant._pipeline.host.until = variant._pipeline.device.until = until
        return variant

    def _in_record_order(self, **changes: Any) -> "Loader":
        """A variant that gives every sample once, in its turn."""
        unset = dict.fromkeys(["steps_per_epoch", "weights", "balance", "shuffle_block", "shuffle_buffer"])
        return self._variant(None, shuffle=False, repeat=False, last_batch="short", shard=(0, 1), **unset, **changes)
