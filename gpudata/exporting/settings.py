"""The options that decide an export's bytes."""

import math
import re
from dataclasses import dataclass

from gpudata.ops import arguments as arg
from indexers.base.limits import size_in_bytes
from indexers.index.exports.manifest import LAYOUTS

_COMPRESSIONS = {"gzip": "tfrecord", "rice": "fits"}
_DEFAULT_SHARD_BYTES = 128_000_000


@dataclass(frozen=True)
class Settings:
    """See `gd.export`."""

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
        arg.choice("to", self.to, LAYOUTS)
        arg.choice("on_error", self.on_error, dict.fromkeys(["raise", "skip"]))
        arg.whole("seed", self.seed, -math.inf)
        arg.whole("epochs", self.epochs)
        for name in ("quality", "max_side", "batch_size"):
            if getattr(self, name) is not None:
                arg.whole(name, getattr(self, name))
        if self.quantize is not None:
            arg.positive("quantize", self.quantize)
        needs = self.to if self.compress is None else arg.choice("compress", self.compress, _COMPRESSIONS)
        for wrong, message in [
            (not re.fullmatch(r"\w[\w.+-]{0,99}", self.name), f"name must be a plain file name, not {self.name!r}"),
            (needs != self.to, f"{self.compress} is for {needs}, not for {self.to}"),
            (self.quantize and self.compress != "rice", "quantize goes with FITS and the compression rice"),
            (self.stack and self.to != "npy", f"stack is for npy, not for {self.to}"),
            (self.decoded and self.to == "images", "decoded pixels need npy, fits or tfrecord"),
            (
                self.quality and not self.keeps_pictures,
                "quality is for JPEG, in images or in tfrecord that is not decoded",
            ),
            ((self.quality or 0) > 100, f"quality goes from 1 to 100, not to {self.quality}"),
            (self.shard_size is not None and self.layout == "files", "only tfrecord and stacked npy have a shard size"),
        ]:
            if wrong:
                raise ValueError(message)
        self.shard_samples(1, 1)

    @property
    def layout(self) -> str:
        return LAYOUTS[self.to][bool(self.stack)]

    @property
    def keeps_pictures(self) -> bool:
        """Whether pictures are stored as picture files."""
        return self.to in ("tfrecord", "images") and not self.decoded

    def shard_samples(self, total: int, sample_bytes: float) -> int:
        """How many samples a shard gets. Shards of a size in bytes are evened out."""
        size, nbytes = self.shard_size, float(_DEFAULT_SHARD_BYTES)
        if isinstance(size, str) and size.strip().lower().endswith("b"):
            nbytes = arg.positive("shard_size", size_in_bytes("shard_size", size))
        elif isinstance(size, str) and not size.strip().isdecimal():
            raise ValueError(f"shard_size is a count of samples, or bytes such as 256MB or 1GiB, not {size!r}")
        elif size is not None:
            return arg.whole("shard_size", int(size) if isinstance(size, str) else size)
        return math.ceil(total / max(math.ceil(total * sample_bytes / nbytes), 1))
