"""A loader's options as one frozen value, which is checked before anything is started."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from gpudata.datasets.base import Samples
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.sources import UsersDataset, sources_in
from gpudata.datasets.streams import Stream
from gpudata.hints import check_flags
from gpudata.loading.epochs import EpochSchedule
from gpudata.loading.nests import names_in
from gpudata.ops import arguments as arg
from gpudata.ops.base import Op, all_ops, checked_ops
from gpudata.runtime.tensors import FRAMEWORKS, Nest
from indexers.base.arena import Array

_SHUFFLE_BUFFER = 1000
_LEAST = {"batch_size": 1, "repeats": 1, "seed": -math.inf, "processes": 0, "max_errors": 0}
_OPTIONAL_COUNTS = ("threads", "prefetch", "steps_per_epoch", "shuffle_block", "shuffle_buffer")
_SAMPLERS = ("weights", "balance", "shuffle_block")


@dataclass(frozen=True, eq=False, kw_only=True)
class LoaderOptions:
    """The arguments of `gd.Loader`, which explains them. The engine settles what depends on the machine."""

    dataset: Dataset | Stream
    ops: Sequence[Op]
    batch_size: int
    shuffle: bool
    seed: int
    last_batch: str
    device: str
    decode: str
    threads: int | None
    prefetch: int | None
    processes: int
    layout: str | None
    ragged: bool | str | Sequence[str]
    output: Nest
    framework: str | None
    shard: tuple[int, int] | str | None
    steps_per_epoch: int | None
    repeat: bool
    on_epoch_end: Callable[[int], object] | None
    repeats: int
    weights: str | Sequence[float] | Array | None
    balance: str | None
    shuffle_block: int | None
    shuffle_buffer: int | None
    on_error: str
    max_errors: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "ops", checked_ops(self.ops))
        if not isinstance(self.dataset, Dataset | Stream):
            found = type(self.dataset).__name__
            raise TypeError(
                f"Loader takes a dataset, as from gd.open, gd.arrays, gd.source or gd.stream, not a {found}"
            )
        counts = {name: 1 for name in _OPTIONAL_COUNTS if getattr(self, name) is not None}
        for name, least in (_LEAST | counts).items():
            object.__setattr__(self, name, arg.whole(name, getattr(self, name), least))
        self._check_choices()
        self._check_order()

    def settings(self) -> dict[str, Any]:
        """All options by name, except for the dataset and the ops."""
        return {one.name: getattr(self, one.name) for one in fields(self) if one.name not in ("dataset", "ops")}

    @cached_property
    def samples(self) -> Samples:
        """The dataset, or the first few samples of a stream."""
        return self.dataset.view(self.dataset.first_items) if isinstance(self.dataset, Stream) else self.dataset

    @cached_property
    def sources(self) -> list[UsersDataset]:
        """The user's objects that samples come from."""
        return sources_in(self.samples)

    @property
    def has_fixed_samples(self) -> bool:
        """Whether an index is sure to give the same sample each time."""
        try:
            self.dataset.check_fixed()
        except ValueError:
            return False
        return not self.sources and not isinstance(self.dataset, Stream)

    @property
    def patches(self) -> int:
        """How many times each sample comes in an epoch, because an op takes several patches from it."""
        return math.prod(op.outputs_per_sample for op in all_ops(self.ops))

    @property
    def is_shuffled(self) -> bool:
        return bool(self.shuffle or self.shuffle_buffer or self._samplers())

    @property
    def buffer(self) -> int:
        """How many samples of a stream are shuffled at a time, or 0."""
        if not isinstance(self.dataset, Stream):
            return 0
        return self.shuffle_buffer or (_SHUFFLE_BUFFER if self.shuffle else 0)

    @cached_property
    def output_names(self) -> list[str]:
        """The fields that `output` names."""
        return names_in(self.output)

    @cached_property
    def ragged_names(self) -> bool | tuple[str, ...]:
        """The names of the ragged fields, or True for all and False for none."""
        return self.ragged if isinstance(self.ragged, bool) else arg.as_tuple(self.ragged)

    @property
    def schedule(self) -> EpochSchedule:
        return EpochSchedule(self.steps_per_epoch, bool(self.repeat))

    def _samplers(self) -> list[str]:
        return [name for name in _SAMPLERS if getattr(self, name) is not None]

    def _check_choices(self) -> None:
        if self.repeat not in (True, False):
            raise ValueError(
                f"repeat must be True or False, not {self.repeat!r}. Each pass is an epoch: loop over them. "
                "To have each sample several times in a step, use repeats="
            )
        check_flags(shuffle=self.shuffle)
        ragged: Any = self.ragged
        if not (isinstance(ragged, bool) or all(isinstance(name, str) for name in arg.as_tuple(ragged))):
            raise ValueError(f"ragged must be True, False or the names of fields in a list, not {ragged!r}")
        arg.choice("on_error", self.on_error, dict.fromkeys(("raise", "skip", "replace")))
        for name, choices in {"framework": FRAMEWORKS, "layout": ("NHWC", "NCHW")}.items():
            if getattr(self, name) is not None:
                arg.choice(name, getattr(self, name), dict.fromkeys(choices))
        names_in(self.output)
        if not (self.on_epoch_end is None or callable(self.on_epoch_end)):
            raise TypeError(f"on_epoch_end must be a function of the epoch's number, not {self.on_epoch_end!r}")
        if self.last_batch == "pad" and "valid" in self.dataset.fields:
            raise ValueError('last_batch="pad" adds a field named "valid": rename the dataset\'s with fields=')

    def _check_order(self) -> None:
        samplers = self._samplers()
        counts = {"RandomCrop(patches=)": self.patches, "repeats": self.repeats}
        repeating = [name for name, count in counts.items() if count > 1]
        if isinstance(self.dataset, Stream):
            if samplers or repeating:
                name = (samplers + repeating)[0]
                raise ValueError(f"{name} needs samples by index, which a stream cannot give. Use gd.source or gd.open")
        elif len(repeating) > 1:
            raise ValueError(f"{repeating[0]} and {repeating[1]} each bring a sample several times: choose one")
        elif self.shuffle_buffer is not None:
            raise ValueError("shuffle_buffer is for streams. A dataset is shuffled in full by shuffle=True")
        elif len(samplers) > 1:
            raise ValueError(f"{samplers[0]} and {samplers[1]} each decide the order: choose one")
