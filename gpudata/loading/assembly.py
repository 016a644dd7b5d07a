"""From a loader's options to its parts. Every option is checked here, before anything is started."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpudata.backends.choice import open_backend
from gpudata.backends.cpu.backend import CpuBackend
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import reads_objects
from gpudata.datasets.sources import sources_in
from gpudata.datasets.streams import Stream
from gpudata.loading.epochs import Feed, Schedule
from gpudata.loading.feeds import LARGEST_BUNDLE, DatasetFeed, StreamFeed
from gpudata.loading.nests import Nest, names_in
from gpudata.loading.order import Blocks, Order, Sampler, balanced, weighted
from gpudata.loading.pipeline import DecodedSamples, Pipeline
from gpudata.loading.recovery import ON_ERRORS
from gpudata.ops import arguments as arg
from gpudata.ops.base import Op, Trait, all_ops, checked_ops, traits_of
from gpudata.runtime.launchers import rank_and_world_size
from gpudata.runtime.meter import Meter
from gpudata.runtime.processes import Callers, Function
from gpudata.runtime.tensors import FRAMEWORKS
from indexers.base.tasks import usable_cores

_SAMPLES_A_THREAD = 8  # under way at once, so that none runs dry
_SAMPLES_ON_THE_WAY = 256  # from a store, beyond those that the cores are at work on
_SHUFFLE_BUFFER = 1000
_COUNTS = ("threads", "prefetch", "steps_per_epoch", "shuffle_block", "shuffle_buffer")
_SAMPLERS = ("weights", "balance", "shuffle_block")


@dataclass
class Assembly:
    """The arguments of `Loader`, with defaults worked out."""

    dataset: Dataset | Stream
    ops: Sequence[Op]
    batch_size: int
    shuffle: bool
    seed: int
    last_batch: str
    device: str
    decode: str
    threads: int
    prefetch: int
    processes: int
    layout: str | None
    ragged: Any
    output: Nest
    framework: str | None
    shard: tuple[int, int]
    steps_per_epoch: int | None
    repeat: bool
    on_epoch_end: Callable[[int], object] | None
    weights: Any
    balance: str | None
    shuffle_block: int | None
    shuffle_buffer: int | None
    on_error: str
    max_errors: int

    def __post_init__(self) -> None:
        self.ops = checked_ops(self.ops)
        self._check()
        self.is_shuffled = bool(self.shuffle or self.shuffle_buffer or self._samplers())
        self.shard = rank_and_world_size(self.shard, self.is_shuffled)
        self.ragged = self.ragged if isinstance(self.ragged, bool) else arg.as_tuple(self.ragged)
        waiting = min(max(_SAMPLES_ON_THE_WAY // self.batch_size, 2), 8) * reads_objects(self.dataset)
        self.threads = self.threads or math.ceil(usable_cores()) + waiting
        busy = max(self.threads, self.processes)
        enough = max(busy * _SAMPLES_A_THREAD // self.batch_size, min(busy, 4 + waiting)) + 1
        self._bundled_prefetch = self.prefetch or LARGEST_BUNDLE * enough
        self.prefetch = self.prefetch or min(enough, 2 * busy) + min(self.processes, 2)
        self.schedule = Schedule(self.steps_per_epoch, bool(self.repeat))
        patches = math.prod(op.outputs_per_sample for op in all_ops(self.ops))
        shuffle: bool | Sampler
        if isinstance(self.dataset, Stream):
            self._check_for_stream(self.dataset, patches)
            self.indexed, count = self.dataset.view(self.dataset.first_items), self.batch_size * self.shard[1]
            self.buffer, shuffle = (self.shuffle_buffer or _SHUFFLE_BUFFER * bool(self.shuffle)), False
        else:
            self.indexed, count = self.dataset, len(self.dataset)
            self.buffer, shuffle = 0, self._sampler(self.dataset) or bool(self.shuffle)
        self.order = Order(count, self.batch_size, shuffle, self.seed, self.last_batch, *self.shard, patches)
        self.sources = sources_in(self.indexed)

    def pipeline(self, meter: Meter) -> Pipeline:
        workers, dataset, patches = self._workers(), self.indexed, self.order.patches
        host = CpuBackend(workers, meter, spare_batches=(self.prefetch + 2) * len(dataset.fields))
        try:
            backend = open_backend(self.device, self.decode, host, workers, meter, self.prefetch)
        except BaseException:
            workers.close()
            raise
        capacity = self.batch_size * (1 + math.ceil(self.prefetch / patches))
        decoded = DecodedSamples(dataset, capacity, workers, meter) if patches > 1 else None
        return Pipeline(dataset, self.ops, self.seed, self.layout, self.ragged, host, backend, workers, meter, decoded)

    def feed(self, pipeline: Pipeline) -> Feed:
        shared = pipeline, self.order, self.schedule, self.on_error, self.prefetch
        if isinstance(self.dataset, Stream):
            return StreamFeed(self.dataset, *shared, self.buffer)
        # The user's code may change its ways between epochs, so it is not run ahead into the next one.
        users_code = self.sources or Trait.USERS_CODE in traits_of(self.ops)
        alone = self.sources or Trait.ENDS_PASS in traits_of(self.ops) or pipeline.decoded is not None
        most_ahead = 0 if alone or pipeline.device is not pipeline.host else self._bundled_prefetch
        return DatasetFeed(*shared, most_ahead, crosses_epochs=not users_code)

    def ordering(self) -> dict[str, Any]:
        """All that decides which samples make a step, of all ranks together."""
        shuffle = self.order.shuffle if isinstance(self.order.shuffle, bool) else str(self.order.shuffle)
        return {
            "seed": self.seed,
            "shuffle": f"buffer of {self.buffer}" if self.buffer else shuffle,
            "global_batch_size": self.order.step_size,
            "drop_last": self.last_batch == "drop",
            "patches": self.order.patches,
            "steps_per_epoch": self.steps_per_epoch,
            "repeat": self.schedule.repeat,
        }

    def _workers(self) -> Callers:
        if not self.processes:
            return Callers(self.threads, None)
        from gpudata.runtime.processes import Processes

        functions: list[Function] = [op.task for op in all_ops(self.ops) if op.task]
        functions += [source.fetch for source in self.sources]
        if not functions:
            raise ValueError("processes= runs gd.source and gd.Map, and here is neither. All else needs only threads=")
        return Callers(self.threads, Processes(self.processes, functions))

    def _samplers(self) -> list[str]:
        return [name for name in _SAMPLERS if getattr(self, name) is not None]

    def _sampler(self, dataset: Dataset) -> Sampler | None:
        if self.shuffle_buffer is not None:
            raise ValueError("shuffle_buffer is for streams. A dataset is shuffled in full by shuffle=True")
        if len(given := self._samplers()) > 1:
            raise ValueError(f"{given[0]} and {given[1]} each decide the order: choose one")
        if self.weights is not None:
            return weighted(dataset, self.weights)
        if self.balance is not None:
            return balanced(dataset, self.balance)
        return None if self.shuffle_block is None else Blocks(self.shuffle_block)

    def _check(self) -> None:
        if not isinstance(self.dataset, Dataset | Stream):
            found = type(self.dataset).__name__
            raise TypeError(
                f"Loader takes a dataset, as from gd.open, gd.arrays, gd.source or gd.stream, not a {found}"
            )
        for name, least in {"batch_size": 1, "seed": -math.inf, "processes": 0, "max_errors": 0}.items():
            setattr(self, name, arg.whole(name, getattr(self, name), least))
        for name in _COUNTS:
            if getattr(self, name) is not None:
                setattr(self, name, arg.whole(name, getattr(self, name)))
        if self.repeat not in (True, False):
            raise ValueError(
                f"repeat must be True or False, not {self.repeat!r}. Each pass is an epoch: loop over them"
            )
        arg.choice("on_error", self.on_error, dict.fromkeys(ON_ERRORS))
        for name, choices in {"framework": FRAMEWORKS, "layout": ("NHWC", "NCHW")}.items():
            if getattr(self, name) is not None:
                arg.choice(name, getattr(self, name), dict.fromkeys(choices))
        names_in(self.output)
        if not (self.on_epoch_end is None or callable(self.on_epoch_end)):
            raise TypeError(f"on_epoch_end must be a function of the epoch's number, not {self.on_epoch_end!r}")
        if self.last_batch == "pad" and "valid" in self.dataset.fields:
            raise ValueError('last_batch="pad" adds a field named "valid": rename the dataset\'s with fields=')

    def _check_for_stream(self, stream: Stream, patches: int) -> None:
        for name in [*self._samplers(), *["RandomCrop(patches=)"] * (patches > 1)]:
            raise ValueError(f"{name} needs samples by index, which a stream cannot give. Use gd.source or gd.open")
        if self.shard[1] > 1 and not stream.repeatable:
            raise ValueError(
                "ranks can split a stream only if all see the same samples: declare that with repeatable=True. "
                "If the factory gives each rank its own, pass shard=(0, 1)"
            )
        if self.shard[1] > 1 and self.last_batch == "short":
            raise ValueError('the last step of a stream may leave a rank with nothing. Use last_batch="pad" or "drop"')
