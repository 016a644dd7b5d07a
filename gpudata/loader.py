"""`gd.Loader`: epochs of batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, Self

from gpudata.datasets.dataset import Dataset
from gpudata.datasets.streams import Stream
from gpudata.frameworks.trainers import Pacer, Steps, sampler_for
from gpudata.hints import explain_keywords
from gpudata.loading.engine import Engine
from gpudata.loading.nests import arranged, specs_of
from gpudata.loading.options import LoaderOptions
from gpudata.loading.state import State
from gpudata.loading.stats import loader_stats
from gpudata.ops import arguments as arg
from gpudata.ops.base import Op
from gpudata.runtime.tensors import Nest
from indexers.base.arena import Array
from indexers.base.errors import DataError, warn

_NOT_REPEATABLE = (
    "a stream resumes by replay, so it must give the same samples in the same order at every run. "
    "If it does, declare that with gd.stream(..., repeatable=True)"
)


class Loader:
    """Batches of a dataset or stream after some ops. Each pass over it is the next epoch.

    Batches depend on the seed, the epoch and the step alone. A batch is the user's for as long as any view of it lives.

    last_batch: "short", "drop", or "pad", which adds the boolean field `valid`.
    device: "cpu", "cuda", "cuda:N", or "auto" for the local rank's GPU where there is one.
    decode: where JPEG is decoded on a CUDA device. "auto": on the GPU once a picture has seek points, with the CPU's
        pixels. "cpu": never there. "gpu": as "auto", and pictures without points go to nvImageCodec.
    threads: by default, the cores that this process may use.
    prefetch: how many batches are made ahead; by default enough for the threads, and more if they are small.
    processes: how many worker processes run `gd.source` and `gd.Map`, for code that holds the GIL.
    layout: None for images as they are stored, or "NHWC" or "NCHW".
    ragged: the fields, or True for all, that come as a list per batch so that their shapes may differ.
    output: field names in any nest of dicts and tuples, which batches then mirror. By default, a dict of all fields.
    framework: "torch", "jax" or "tensorflow" for its own arrays, in place of NumPy's or CuPy's.
    shard: (rank, world_size), or "auto" for torch.distributed's or the launcher's. `batch_size` is per rank.
    steps_per_epoch: end each epoch after this many steps, and go on from there in the next.
    repeat: begin the data again when it runs out. Without `steps_per_epoch`, an epoch never ends.
    on_epoch_end: called with an epoch's number once all of it was delivered.
    repeats: how often each chosen sample comes, side by side, with draws of its own and from one decode. An epoch keeps
        its length, and so has that many times fewer different samples.
    weights: a number for each sample, or a field with them. Samples are drawn in proportion.
    balance: a field of classes, which are then drawn equally often.
    shuffle_block: shuffle runs of this many neighbouring samples, for disks that are slow to seek.
    shuffle_buffer: how many samples of a stream are shuffled at a time; 1000 for `shuffle=True`.
    on_error: for a sample that cannot be read: "raise", "skip" (a shorter batch) or "replace" (another sample).
    max_errors: how many samples may be skipped or replaced before that is an error after all.
    """

    prefetch_factor = None  # accelerate copies it, and its own default is one that torch refuses

    @explain_keywords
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
        decode: str = "auto",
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
        repeats: int = 1,
        weights: str | Sequence[float] | Array | None = None,
        balance: str | None = None,
        shuffle_block: int | None = None,
        shuffle_buffer: int | None = None,
        on_error: str = "raise",
        max_errors: int = 100,
    ) -> None:
        options = LoaderOptions(
            dataset=dataset,
            ops=ops,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            last_batch=last_batch,
            device=device,
            decode=decode,
            threads=threads,
            prefetch=prefetch,
            processes=processes,
            layout=layout,
            ragged=ragged,
            output=output,
            framework=framework,
            shard=shard,
            steps_per_epoch=steps_per_epoch,
            repeat=repeat,
            on_epoch_end=on_epoch_end,
            repeats=repeats,
            weights=weights,
            balance=balance,
            shuffle_block=shuffle_block,
            shuffle_buffer=shuffle_buffer,
            on_error=on_error,
            max_errors=max_errors,
        )
        engine = Engine(options)
        self.dataset, self.ops, self.batch_size = dataset, options.ops, options.batch_size
        self.threads, self.prefetch = engine.threads, engine.prefetch
        self._pacer = Pacer(engine)
        self._steps = Steps(self._pacer)

    def __iter__(self) -> Iterator[Any]:
        """The next epoch, which begins with its first batch. It gives up the rest of any other."""
        return self._pacer.begin()

    def __len__(self) -> int:
        """The steps of the whole epoch that is under way, or else of the next."""
        return self._pacer.current().epochs.length()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        """A line that says what to do, since Keras prints it when it refuses the loader itself."""
        return f"<gpudata loader of batches of {self.batch_size:,}; Keras takes its .keras()>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a loader cannot be pickled or copied. Save its state_dict(), or make one in each process, "
            "as in Lightning's train_dataloader()"
        )

    def __getitems__(self, indices: object) -> NoReturn:
        """A refusal, since torch's DataLoader calls this on what it takes for a dataset."""
        raise TypeError(
            "a gpudata loader gives batches, so it takes the place of a DataLoader and cannot be the dataset of one. "
            "For Hugging Face's Trainer, pass it to gpudata.huggingface.Trainer"
        )

    @property
    def shard(self) -> tuple[int, int]:
        """This rank, and the number of ranks."""
        return self._pacer.current().shard

    @property
    def device(self) -> str:
        """Where batches are delivered: "cpu" or "cuda:N"."""
        return self._pacer.current().device

    @property
    def sampler(self) -> Any:
        """What trainers call `set_epoch` on. It gives no indices."""
        return sampler_for(self._pacer)

    @property
    def batch_sampler(self) -> Any:
        """What accelerate's `skip_first_batches` makes the rest of an epoch from, with `collate_fn`."""
        return self._steps

    @property
    def collate_fn(self) -> Callable[[object], Any]:
        """The function that gives the batch for each step of `batch_sampler`."""
        return self._steps.batch

    @property
    def epoch(self) -> int:
        """The epoch that is under way or was left early, or else the next."""
        return self._pacer.place.epoch

    @property
    def step(self) -> int:
        """How many batches of that epoch were delivered."""
        return self._pacer.place.step

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. For the epoch of a state that was just loaded, that is the rest of it."""
        self._pacer.set_epoch(arg.whole("epoch", epoch, 0))

    def state_dict(self) -> State:
        """What was delivered so far, as JSON data. It is the same on every rank."""
        if not self._engine.resumable:
            warn(f"this state cannot be loaded: {_NOT_REPEATABLE}", UserWarning)
        return self._pacer.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch. Ranks may be more or fewer, at the same global batch size."""
        if not self._engine.resumable:
            raise ValueError(_NOT_REPEATABLE)
        self._pacer.resume(state)

    @cached_property
    def spec(self) -> Nest:
        """A batch with the `shape` and NumPy `dtype` of each array in its place, as seen in a few trial batches."""
        return arranged(specs_of(self._engine.examples(None)), self._engine.options.output)

    def keras(self, model: Any = None, *, class_weight: Any = None) -> Any:
        """Data for `fit`, `evaluate` and `predict`. `output` must be (inputs, targets) or (inputs, targets, weights).

        model: check the names in `output` against it, and mirror the structure of its inputs and outputs.
        class_weight: a dict from class to weight, or "balanced"; with several targets, a dict of those by name.
        """
        from gpudata.frameworks.keras import KerasData

        return KerasData(self._pacer.current(), model, class_weight)

    def tf_dataset(self) -> Any:
        """A `tf.data.Dataset` of batches. Each pass over it is the loader's next epoch."""
        from gpudata.frameworks.tfdata import tf_dataset

        return tf_dataset(self._pacer.current())

    def stats(self) -> dict[str, Any]:
        """Where the time has gone since the first batch."""
        return loader_stats(self._engine)

    @property
    def errors(self) -> list[DataError]:
        """Why each skipped or replaced sample was lost."""
        return list(self._engine.ledger.losses.values())

    def close(self) -> None:
        """Stop the threads and processes, and free the memory. Batches that were delivered stay valid."""
        try:
            self._pacer.end_if_delivered()
        finally:
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:  # the epoch's last step may be what failed, so on_epoch_end is not called
            self._engine.close()
        self.close()

    @property
    def _engine(self) -> Engine:
        return self._pacer.engine


def engine_of(loader: Loader) -> Engine:
    """What runs a loader, for gpudata's own code."""
    return loader._pacer.current()
