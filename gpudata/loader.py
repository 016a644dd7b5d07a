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
    """The batches of a dataset or a stream, after some ops. Each pass over the loader is the next epoch.

    The order and the random draws depend only on the seed, the epoch and a sample's position in it, so threads,
    processes and restarts change nothing. A batch is yours for as long as any view of it lives, and only then is its
    memory reused. Leaving a pass early gives up the rest of that epoch. Make a loader in the process that uses it,
    since it can be neither pickled nor used after a fork.

    What a batch holds:

    dataset: what `gd.open`, `gd.arrays`, `gd.source` or `gd.stream` gives, or a dataset made from those.
    ops: a list of ops such as `gd.RandomCrop(224)`, which are applied in turn.
    batch_size: how many samples a batch has, on each rank.
    last_batch: what happens if the last batch is not full. "short" delivers it as it is and "drop" leaves it out. "pad"
        fills it with repeated samples, and gives every batch the boolean field `valid`, which is false for those.
    output: field names in any nest of dicts, tuples and lists, such as ("image", "label"), which batches then mirror.
        By default a batch is a dict of all fields. A field that is not named is still read, unless `fields=` or
        `select` leaves it out of the dataset.
    layout: "NHWC" or "NCHW" for the order of an image's axes, or None to keep the stored order. Both give a 2-D image a
        channel axis, and a volume has its depth before H.
    ragged: the fields that come as a list in each batch, so that their shapes may differ, or True for all. In any other
        field, unequal shapes are an error.
    framework: "torch", "jax" or "tensorflow" for that framework's arrays, in place of NumPy's or CuPy's. They share the
        batch's memory where they can. Bytes and text stay NumPy arrays of objects. Unless `jax_enable_x64` is on, JAX
        narrows 64-bit types, and an integer that would change is an error.

    The order. Each of `weights`, `balance`, `shuffle_block` and `shuffle_buffer` implies shuffling, and only one of
    them may be given:

    shuffle: whether each epoch has a new permutation of all samples.
    seed: the seed of the order and of the ops' random draws.
    weights: a number for each sample, or the name of a field that has them. An epoch has `len(dataset)` draws, and each
        sample comes in proportion to its weight, give or take less than two.
    balance: the name of a field of classes, which are then drawn equally often. It is first read for all samples.
    shuffle_block: shuffle runs of this many neighbouring samples, for disks that are slow to seek and for Parquet. Each
        sample comes once. Keep it well below the batch size if the data is sorted by class.
    shuffle_buffer: for a stream, draw each sample from the next so many. `shuffle=True` uses 1000.
    repeats: how many times in a row each chosen sample comes, with draws of its own and from one decode. An epoch keeps
        its length, so it has that many times fewer different samples; without shuffling, it goes on where the last one
        ended. `MixUp` and `CutMix` still pair different samples, and `gd.Image(reduce=)` has no effect. It cannot be
        used with a stream or with `RandomCrop(patches=)`.
    shard: (rank, world_size) to take one rank's share of each step, so that all ranks take the same number of steps.
        "auto" takes them from torch.distributed, also if that is initialised later, or else from the variables of
        torchrun, Horovod, Open MPI, PMI or srun, in that order. The workers of a DataLoader count as ranks. Among
        several ranks a shuffled loader must have a `shard`; (0, 1) reads everything. To be split, a stream needs
        `repeatable=True`, and a `last_batch` of "pad" or "drop".

    Epochs. Each time the data begins again, it has a new order and new draws:

    steps_per_epoch: end each epoch after this many steps, and go on from there in the next. Without `repeat`, an epoch
        in which the data runs out ends early, with a warning.
    repeat: whether to begin the data again when it runs out. Without `steps_per_epoch`, an epoch then never ends.
    on_epoch_end: a function that is called with an epoch's number once all of it was delivered, in the thread that
        iterates. If a loop takes exactly `len(loader)` batches, that happens at the next pass, `set_epoch` or `close`.
        Your own functions and sources are never run ahead into the next epoch, so it may change them.

    Where the work is done:

    device: "cpu", "cuda", "cuda:N", or "auto" for the local rank's GPU if there is one.
    decode: where JPEG is decoded on a CUDA device. With "auto" the GPU decodes each picture that has seek points, to
        the same pixels as the CPU. "gpu" also hands the other pictures to nvImageCodec, and "cpu" leaves all of them to
        the CPU.
    threads: how many threads make batches. The default is the number of cores that this process may use, and two to
        eight more if the data comes from an object store or a web server.
    prefetch: how many batches are made ahead. The default is enough to keep the threads busy. On the CPU, batches that
        take only a few milliseconds are made up to 16 at a time, in one block of at most 64 MB. A batch that you keep
        holds on to its whole block, so copy those that you collect. `prefetch=1` turns this off.
    processes: how many worker processes run `gd.source` and `gd.Map`, for code that holds the GIL. Each gets a copy of
        them when the loader is made, and does not see later changes. Lambdas work, and a script needs no `__main__`
        guard. Open files and connections on first use, or leave them out in `__getstate__`. Each process seeds
        Python's, NumPy's and torch's generators anew, so use the `rng` of `gd.Map` for draws that are the same in every
        run.

    Bad samples, which are those that raise a `gd.DataError`, as your own code may do:

    on_error: "raise" ends the pass when that batch is due. "skip" leaves the sample out, so that its batch is shorter
        or even empty. "replace" puts another in its place, chosen by the seed, the position and any weights. The number
        of steps never changes. Each lost sample gets one warning and is listed in `errors`.
    max_errors: how many different samples may be skipped or replaced before that is an error after all.
    """

    prefetch_factor = None  # accelerate copies this into a DataLoader, and torch would refuse accelerate's default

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
        """The batches of the next epoch. The epoch begins when its first batch is asked for, and any other ends."""
        return self._pacer.begin()

    def __len__(self) -> int:
        """The number of steps in the whole epoch that is under way, or else in the next.

        It is a TypeError if the epoch is endless, or if a stream without `steps_per_epoch` was not yet read once.
        """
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
        """Refuse to be the dataset of a DataLoader, which calls this to fetch a batch."""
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
        """The object that trainers such as Lightning call `set_epoch` on. It gives no indices."""
        return sampler_for(self._pacer)

    @property
    def batch_sampler(self) -> Any:
        """The steps from which accelerate's `skip_first_batches` makes the rest of an epoch, with `collate_fn`."""
        return self._steps

    @property
    def collate_fn(self) -> Callable[[object], Any]:
        """The function that gives the batch for each step of `batch_sampler`."""
        return self._steps.batch

    @property
    def epoch(self) -> int:
        """The number of the epoch that is under way or was left early, or else of the next."""
        return self._pacer.place.epoch

    @property
    def step(self) -> int:
        """How many batches of that epoch were delivered. After resuming, `enumerate(loader, loader.step)` counts on."""
        return self._pacer.place.step

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. Ordinary loops do not need it.

        If a state from within that epoch was just loaded, the next pass is still the rest of it.
        """
        self._pacer.set_epoch(arg.whole("epoch", epoch, 0))

    def state_dict(self) -> State:
        """The loader's place, as a few hundred bytes of JSON data that are the same on every rank.

        It counts what was delivered, and not what was made ahead. Saved within the loop at the last step, it resumes
        with an empty pass. Saved after the loop, it resumes with the next epoch.
        """
        if not self._engine.resumable:
            warn(f"this state cannot be loaded: {_NOT_REPEATABLE}", UserWarning)
        return self._pacer.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch, with the batches of the unbroken run.

        Threads, processes and ranks may change, as long as `batch_size` times the number of ranks stays the same. Ops
        that see a whole batch, such as `MixUp`, then see each rank's new batch.

        The state is refused if an option that decides the order differs, or if the data does: in its length, its field
        names, the file and row at each index, or the content of 32 samples spread over it. The files may move together.
        Of a `gd.source`, only the length and the field names are compared. A stream resumes by being read again up to
        that place, so it must be declared `repeatable`.
        """
        if not self._engine.resumable:
            raise ValueError(_NOT_REPEATABLE)
        self._pacer.resume(state)

    @cached_property
    def spec(self) -> Nest:
        """The structure of a batch, with `.shape`, NumPy's `.dtype` and `.ragged` in the place of each array.

        It comes from up to three trial batches. The batch axis is None, and so is any that differs among them.
        """
        return arranged(specs_of(self._engine.examples(None)), self._engine.options.output)

    def keras(self, model: Any = None, *, class_weight: Any = None) -> Any:
        """The batches as data for `fit`, `evaluate` and `predict` of Keras 3.10 or later, on any back end.

        The loader's `output` must be (inputs, targets) or (inputs, targets, weights), or just the inputs. The weights
        are one field for all targets, or a dict by target.

        `fit` and `evaluate` get the loader's next epoch for each of theirs, and `fit(initial_epoch=n)` starts at epoch
        n, or with the rest of a loaded state. Give `steps_per_epoch` to the loader rather than to `fit`. Keras may
        fetch a batch ahead, so save the loader's state at the end of an epoch.

        `predict` gets the inputs of every sample once and in stored order, whatever the loader's order, `shard` and
        `last_batch`. The ops apply, except for `MixUp`, `CutMix` and `patches=`, and a bad sample is always an error.

        model: a model whose inputs and outputs the names in `output` are checked against now. With or without it,
            batches are arranged as the model's inputs and outputs are, unless the model is a subclass.
        class_weight: a dict from class to weight, in which a class that is not listed weighs 1; or "balanced", as in
            scikit-learn. With several targets, give a dict of those by target. A target may hold class numbers, a mask,
            or one-hot or soft rows. These weights multiply with those in `output`. "balanced" first reads the target of
            every sample, so it cannot be used with a stream. It runs all the ops for that if a `Map` may change the
            target, which `fields=` on the `Map` avoids.
        """
        from gpudata.frameworks.keras import KerasData

        return KerasData(self._pacer.current(), model, class_weight)

    def tf_dataset(self) -> Any:
        """The batches as a `tf.data.Dataset`. Each pass over it is the loader's next epoch.

        Lists in `output` become tuples, bytes and text become `tf.string`, and ragged fields are refused. The
        cardinality is unknown where passes may differ in length. Load a state before calling this. Batches in a
        `prefetch` of yours, or of a strategy, count as delivered.
        """
        from gpudata.frameworks.tfdata import tf_dataset

        return tf_dataset(self._pacer.current())

    def stats(self) -> dict[str, Any]:
        """A dict that says where the time has gone since the first batch, including any pauses of the loop.

        samples, samples_per_s, mb_per_s: what was delivered, and how fast it was delivered and read.
        waiting_share: the share of the time in which the loop waited for a batch.
        wait_ms: the `median` and `p99` of the last 10,000 waits.
        stages: the cost of reading, decoding and so on, each with the `capacity` in samples a second that the threads
            would reach if they did nothing else. Rice images that are read and decoded in one call count as read.
        cpu_ms_per_sample, cores_used, cores: the CPU time of the loader's threads, and the cores that they may use.
        skipped: how many samples were lost.
        fallbacks: counts of what took a slower way, such as images that the CPU handled in the GPU's place.
            `seek_points_unused` counts the reads of this dataset by all its loaders.
        jpeg_paths: on a GPU, how many JPEGs each decoder took.
        peak_host_bytes, peak_device_bytes: the most memory that the whole process, and the loader on its GPU, has held.
        """
        return loader_stats(self._engine)

    @property
    def errors(self) -> list[DataError]:
        """The error of each sample that was skipped or replaced."""
        return list(self._engine.ledger.losses.values())

    def close(self) -> None:
        """Stop the threads and processes, and free the memory. Batches that were delivered stay valid.

        The end of a `with` block does the same, and so does dropping the loader.
        """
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
    """The engine that runs a loader. This is for gpudata's own code."""
    return loader._pacer.current()
