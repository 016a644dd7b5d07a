"""Arrays that are read by slicing them, such as those of h5py, Zarr, netCDF4, xarray and Dask."""

import importlib
import math
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpudata.datasets.given import has_mask, unmasked
from gpudata.datasets.held import HeldPixels, HeldRegions
from gpudata.datasets.samples import stacked_if_alike
from indexers.arena import Arena, Array
from indexers.columns import Arrays
from indexers.pixels import Pixels, Stored, Views

_SLICING = threading.RLock()  # netCDF4, for one, crashes if two threads call it


def is_sliced(value: Any) -> bool:
    """Whether it is an array that would be copied, or lose its mask, if it were made a NumPy array."""
    if isinstance(value, np.ndarray):
        return has_mask(value) and value.ndim > 0
    in_memory = any(hasattr(type(value), name) for name in ("__array_interface__", "__dlpack__", "iloc"))
    is_array = hasattr(type(value), "__array__") and hasattr(type(value), "__getitem__")
    has_axes = is_array and bool(getattr(value, "shape", ()))
    return has_axes and not in_memory and isinstance(getattr(value, "dtype", None), np.dtype)


def sliced(array: Any, key: tuple[Any, ...]) -> Array:
    """`array[key]` in NumPy's native byte order, with NaN for what is masked."""
    try:
        with _SLICING:
            part = array[key[0] if len(key) == 1 else key]
            part = np.asarray(unmasked(part if has_mask(part) else np.asanyarray(part)))
    except Exception as error:
        error.add_note(f"while gd.arrays read a {type(array).__name__}, which must stay open. To copy it, pass its [:]")
        raise
    return part if part.dtype.isnative else part.astype(part.dtype.newbyteorder("="))


def dtype_of(array: Any) -> np.dtype[Any]:
    """That of its slices, which differs from its own where they are unpacked or converted."""
    return sliced(array, (slice(0, 0),)).dtype


def rows_of(array: Any, rows: Array) -> Array:
    """`array[rows]`, with a slice for each run of neighbours."""
    wanted, places = np.unique(rows, return_inverse=True)
    runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1) if len(wanted) else []
    slices = [slice(int(run[0]), int(run[-1]) + 1) for run in runs] or [slice(0, 0)]
    return np.concatenate([sliced(array, (one,)) for one in slices])[places]


@dataclass(frozen=True)
class SlicedArrays(Arrays):
    """Each sample is `arrays[k][keys[k]]`: a whole array, or one place on its first axis."""

    arrays: Sequence[Any]
    keys: Sequence[tuple[int, ...]]
    sample_shapes: list[tuple[int, ...]]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return len(self.arrays)

    def shapes(self) -> list[tuple[int, ...]]:
        return self.sample_shapes

    def load(self) -> Array | list[Any]:
        if len(self) and self.keys[0]:
            return rows_of(self.arrays[0], np.ravel(self.keys))
        return stacked_if_alike([sliced(array, (slice(None),)).astype(self.dtype) for array in self.arrays])

    def pixels(self, channels_first: bool) -> Pixels:
        return _SlicedPixels(self, channels_first)


class _SlicedPixels(Pixels):
    """Only the region is sliced."""

    def __init__(self, source: SlicedArrays, channels_first: bool) -> None:
        self._source, self._channels_first, shapes = source, channels_first, source.sample_shapes
        self.dtype, self.channels = source.dtype, math.prod(shapes[0][:-2] if channels_first else shapes[0][2:])
        self.sizes = np.array([shape[-2:] if channels_first else shape[:2] for shape in shapes], np.int64)

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        if not len(rows):
            return []
        source, parts = self._source, []
        for row, (top, left, height, width) in zip(rows.tolist(), regions.tolist(), strict=True):
            channels = [slice(None)] * (len(source.sample_shapes[row]) - 2) if self._channels_first else []
            key = (*source.keys[row], *channels, slice(top, top + height), slice(left, left + width))
            parts.append(sliced(source.arrays[row], key).astype(self.dtype, copy=False))
        held = HeldPixels(parts, self._channels_first)
        return [HeldRegions(np.arange(len(rows)), Views(held.table, held.images), sum(part.nbytes for part in parts))]


def picklable(array: Any) -> Any:
    """The array, or for one of h5py's, which cannot be pickled, what opens it again."""
    h5py = sys.modules.get("h5py")
    return _InHdf5(array.file.filename, array.name) if h5py and isinstance(array, h5py.Dataset) else array


@dataclass(frozen=True)
class _InHdf5:
    path: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.path, self.name)


def _reopened(path: str, name: str) -> Any:
    return importlib.import_module("h5py").File(path, "r")[name]
