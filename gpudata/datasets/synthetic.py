"""Random images and labels, of which a few are made and then repeated."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpudata.datasets.base import Origin, Reading
from gpudata.datasets.columns import Columns, HeldPixels
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.fingerprints import fingerprint
from gpudata.fields import Field, evident_axes
from indexers.base.arena import Array
from indexers.contract import holds_pixels

_MEAN, _DEVIATION, _MOST_DEVIATIONS = 127, 60, 2
_POOL_VALUES = 2**23
_POOL_LABELS = 2**20
_VALUES_AT_ONCE = 2**18


def random_samples(shape: Sequence[int], count: int, dtype: DTypeLike, classes: int, seed: int) -> Dataset:
    """The dataset of `gd.synthetic` for a shape."""
    shape, dtype = tuple(shape), np.dtype(dtype)
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise ValueError(f"shape must be (height, width), with channels before or after them, not {shape}")
    if not holds_bytes(dtype):
        raise ValueError(f"dtype must hold numbers up to 255, as uint8 and float32 do, and {dtype} does not")
    if min(count, classes) < 1:
        raise ValueError(f"count and classes must be at least 1, not {count} and {classes}")
    rng = np.random.default_rng(seed)
    images = truncated_normal((min(count, max(1, _POOL_VALUES // math.prod(shape))), *shape), dtype, rng)
    return _Synthetic(images, rng.integers(classes, size=min(count, _POOL_LABELS)), count)


def holds_bytes(dtype: np.dtype[Any]) -> bool:
    """Whether a dtype holds every number up to 255."""
    return holds_pixels(dtype) and dtype.name not in ("bool", "int8")


def truncated_normal(shape: tuple[int, ...], dtype: np.dtype[Any], rng: "np.random.Generator") -> Array:
    """Random values around mid-grey, none of which is over two deviations from it."""
    out = np.empty(math.prod(shape), dtype.newbyteorder("="))
    for start in range(0, len(out), _VALUES_AT_ONCE):
        values = rng.standard_normal(min(len(out) - start, _VALUES_AT_ONCE), np.float32)
        outside = np.flatnonzero(np.abs(values) > _MOST_DEVIATIONS)
        while outside.size:
            values[outside] = rng.standard_normal(outside.size, np.float32)
            outside = outside[np.abs(values[outside]) > _MOST_DEVIATIONS]
        values = values * _DEVIATION + _MEAN
        out[start : start + len(values)] = np.rint(values) if dtype.kind in "iu" else values
    return out.reshape(shape)


class _Synthetic(Dataset):
    """Samples that go round a small pool of images and a larger one of labels."""

    is_synthetic = True

    def __init__(self, images: Array, labels: Array, count: int) -> None:
        self._images, self._labels, self._count = images, labels, count
        shape = images.shape[1:]
        self.fields = {
            "image": Field("image", images.dtype, shape, axes=evident_axes(shape) or "HWC"),
            "label": Field("value", labels.dtype, ()),
        }

    def __len__(self) -> int:
        return self._count

    def identity(self) -> str:
        return fingerprint("synthetic", self._images, self._labels, self._count)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        columns = {
            "image": HeldPixels(self._images, self.fields["image"].stored_axes, indices % len(self._images)),
            "label": self._labels[indices % len(self._labels)],
        }
        return {name: columns[name] for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return Origin(None, f"synthetic sample {index}")
