"""Mean, deviation and range by channel, in one pass."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from gpudata.fields import holds_pixels
from indexers.base.arena import Array

_BLOCK = 2**16  # values, so that the passes over a block stay in the cache


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or holds_pixels(dtype)


def arrays_in(value: Any) -> Iterator[Array]:
    """The numbers of a value or a column, however its lists are nested."""
    if isinstance(value, list):
        for item in value:
            yield from arrays_in(item)
    elif not isinstance(value, bytes | str | None):
        yield np.asarray(value)


@dataclass(frozen=True)
class Moments:
    """Of the finite values of each channel. `squares` sums their squared distances from the mean.

    Each block is centred on its own mean, and blocks are combined by the update of Chan, Golub and LeVeque. So a small
    spread around a large mean survives, which a running sum of squares would lose.
    """

    count: Array
    mean: Array
    squares: Array
    low: Array
    high: Array
    nans: Array
    infinities: Array

    @classmethod
    def of(cls, values: Array) -> "Moments":
        """`values` has a row for each channel, and is not empty."""
        step = max(_BLOCK // len(values), 1)
        return reduce(add, (cls._of_block(values[:, at : at + step]) for at in range(0, values.shape[1], step)))

    @classmethod
    def _of_block(cls, values: Array) -> "Moments":
        block, none = values.astype(np.float64, order="C"), np.zeros(len(values), np.int64)
        low, high, count, nans, gaps = block.min(1), block.max(1), none + block.shape[1], none, None
        if not (np.isfinite(low) & np.isfinite(high)).all():
            gaps, nans = ~np.isfinite(block), np.isnan(block).sum(1)
            count, block[gaps] = count - gaps.sum(1), np.nan
            low, high = np.fmin.reduce(block, 1), np.fmax.reduce(block, 1)
            block[gaps] = 0
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.fmin(np.fmax(block.sum(1) / np.maximum(count, 1), low), high)  # exact where all are equal
            block -= mean[:, np.newaxis]
            if gaps is not None:
                block[gaps] = 0
            squares = np.einsum("ij,ij->i", block, block)
        return cls(count, mean, squares, low, high, nans, block.shape[1] - count - nans)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        with np.errstate(over="ignore", invalid="ignore"):
            step, share = other.mean - self.mean, other.count / np.maximum(count, 1)
            mean = self.mean + step * share
            squares = self.squares + other.squares + step * self.count * (step * share)
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return Moments(count, mean, squares, low, high, self.nans + other.nans, self.infinities + other.infinities)

    def pooled(self, channels: slice = slice(None)) -> "Moments":
        """The moments of these channels together, as one channel."""
        parts, places = astuple(self), range(len(self.count))[channels]
        return reduce(add, (Moments(*(part[place : place + 1] for part in parts)) for place in places))

    def figures(self) -> dict[str, list[float]]:
        """NaN where a channel has no finite value. The deviation is the population's."""
        seen, total = np.where(self.count > 0, self.count, np.nan), self.count + self.nans + self.infinities
        return {
            "mean": np.where(self.count > 0, self.mean, np.nan).tolist(),
            "std": np.sqrt(self.squares / seen).tolist(),
            "min": self.low.tolist(),
            "max": self.high.tolist(),
            "nan_share": (self.nans / total).tolist(),
            "infinite_share": (self.infinities / total).tolist(),
        }
