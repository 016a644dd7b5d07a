"""The options that decide an export's bytes."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from gpudata.ops import arguments as arg
from indexers.base.limits import size_in_bytes
from indexers.formats.base import Format
from indexers.formats.registry import targets
from indexers.formats.writers import GridWriter, SideWriter, Writer

_DEFAULT_SHARD_BYTES = 128_000_000


@dataclass(frozen=True)
class Settings:
    """The options of `gd.export` that decide its bytes, checked against what the format's writer can do."""

    to: str
    name: str
    shard_size: int | str | None
    stack: bool
    compress: str | None
    quantize: float | None
    decoded: bool
    quality: int | None
    max_side: int | None
    shuffle: bool
    seed: int
    epochs: int
    batch_size: int | None
    on_error: str

    def __post_init__(self) -> None:
        arg.choice("to", self.to, targets())
        arg.choice("on_error", self.on_error, dict.fromkeys(["raise", "skip"]))
        arg.whole("seed", self.seed, -math.inf)
        arg.whole("epochs", self.epochs)
        for name in ("quality", "max_side", "batch_size"):
            if getattr(self, name) is not None:
                arg.whole(name, getattr(self, name))
        if self.quantize is not None:
            arg.positive("quantize", self.quantize)
        if not (isinstance(self.name, str) and re.fullmatch(r"\w[\w.+-]{0,99}", self.name)):
            raise ValueError(f"name must be a plain file name, not {self.name!r}")
        self._check_target()
        if (self.quality or 0) > 100:
            raise ValueError(f"quality must be from 1 to 100, not {self.quality}")
        self.shard_samples(1, 1)

    def _check_target(self) -> None:
        """Refuse an option that this format has no use for, and name the formats that have."""
        if self.compress is not None and self.compress not in self.format.compressions:
            owners = {compress: name for name, format in targets().items() for compress in format.compressions}
            raise ValueError(
                f"{self.compress} is for {arg.choice('compress', self.compress, owners)}, not for {self.to}"
            )
        if self.stack and "stacks" not in self.format.export_layouts:
            able = " or ".join(name for name, format in targets().items() if "stacks" in format.export_layouts)
            raise ValueError(f"stack is for {able}, not for {self.to}")
        if self.quantize and not (self.compress and self.compress == self.writer.quantising):
            ways = (
                f"{name} and the compression {one.quantising}" for name, one in _writers().items() if one.quantising
            )
            raise ValueError(f"quantize goes with {', or '.join(ways)}")
        if self.decoded and not self.writer.keeps_arrays:
            raise ValueError(f"decoded pixels need {targets_that(lambda writer: writer.keeps_arrays)}")
        if self.quality and not self.keeps_pictures:
            able = targets_that(lambda writer: writer.keeps_pictures)
            raise ValueError(f"quality is for JPEG pictures: export to {able}, without decoded")
        if self.shard_size is not None and self.layout == "files":
            sharded = [name for name, format in targets().items() if {"shards", "grids"} & {*format.export_layouts}]
            stacked = [f"stacked {name}" for name, format in targets().items() if "stacks" in format.export_layouts]
            raise ValueError(f"only {' and '.join(sharded + stacked)} have a shard size")

    @property
    def format(self) -> Format:
        return targets()[self.to]

    @cached_property
    def layout(self) -> str:
        return "stacks" if self.stack else self.format.export_layouts[0]

    @cached_property
    def writer(self) -> Writer:
        return self.format.writer(self.layout)

    @property
    def keeps_pictures(self) -> bool:
        """Whether pictures are stored as picture files."""
        return self.writer.keeps_pictures and not self.decoded

    @property
    def keeps_further(self) -> bool:
        """Whether what samples hold beyond their fields goes into their own records, and not into files beside."""
        return isinstance(self.writer, SideWriter)

    @property
    def is_described(self) -> bool:
        """Whether the export ends with one more part, which has no samples and whose files describe the others."""
        return isinstance(self.writer, GridWriter)

    def shard_samples(self, total: int, sample_bytes: float) -> int:
        """How many samples a shard gets. If its size is given in bytes, all shards get about the same number."""
        size, nbytes = self.shard_size, float(_DEFAULT_SHARD_BYTES)
        rounded = self.writer.part_size if isinstance(self.writer, GridWriter) else int
        if isinstance(size, str) and size.strip().lower().endswith("b"):
            nbytes = arg.positive("shard_size", size_in_bytes("shard_size", size))
        elif isinstance(size, str) and not size.strip().isdecimal():
            raise ValueError(f"shard_size is a count of samples, or bytes such as 256MB or 1GiB, not {size!r}")
        elif size is not None:
            count = arg.whole("shard_size", int(size) if isinstance(size, str) else size)
            return min(count, rounded(total)) if self.layout == "grids" else count
        return rounded(math.ceil(total / max(math.ceil(total * sample_bytes / nbytes), 1)))


def _writers() -> dict[str, Writer]:
    """The default writer of each target, in the order of their names."""
    return {name: format.writer(format.export_layouts[0]) for name, format in sorted(targets().items())}


def targets_that(is_able: Callable[[Writer], object]) -> str:
    """The names of the targets whose writers can do something, for a message. It is empty if there is none."""
    names = [name for name, writer in _writers().items() if is_able(writer)]
    return f"{', '.join(names[:-1])} or {names[-1]}" if len(names) > 1 else "".join(names)
