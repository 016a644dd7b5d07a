"""`gd.arrays`: a dataset over arrays and lists in memory."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset, Origin, Reading
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.held import HeldPixels
from gpudata.datasets.samples import Columns, common_shape, stacked_if_alike
from gpudata.datasets.selection import Selection
from gpudata.fields import Declarations, Field
from indexers.arena import Array
from indexers.columns import Arrays
from indexers.pixels import Pixels

_TEXT_OR_OBJECTS = "OSUT"


def arrays(mapping: Mapping[str, Any], fields: Declarations | None = None) -> Dataset:
    """Samples along the first axis of arrays, or along lists of numbers, bytes, text or arrays of any size.

    Arrays are not copied, so a `np.memmap` stays on disk. Every field is a value until `fields` declares it.
    """
    if not isinstance(mapping, Mapping) or not mapping:
        raise TypeError('gd.arrays takes a mapping of names to arrays, such as {"x": x, "y": y}')
    return Selection(Memory(mapping), fields)


class Memory(Dataset):
    """Like a table, it gives columns that only a Selection reads."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self._stores = {name: _as_store(name, values) for name, values in mapping.items()}
        if len({len(store) for store in self._stores.values()}) > 1:
            lengths = ", ".join(f"{name!r} has {len(store):,}" for name, store in self._stores.items())
            raise ValueError(f"every array needs one entry a sample on its first axis, but {lengths}")
        self.fields = {name: _field_of_store(store) for name, store in self._stores.items()}

    def __len__(self) -> int:
        return len(next(iter(self._stores.values())))

    def identity(self) -> str:
        return fingerprint("arrays", self._stores)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        return {name: self._column(self._stores[name], self.fields[name].dtype, indices) for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return Origin(None, f"sample {index} of the arrays")

    @staticmethod
    def _column(store: Array | list[Any], dtype: np.dtype[Any], indices: Array) -> Any:
        if isinstance(store, np.ndarray):
            return _Rows(store, indices)
        values = [store[index] for index in indices.tolist()]
        if dtype.kind == "O":
            return [copy.deepcopy(value) for value in values]
        entries = _Entries(values, dtype)
        whole = all(value is not None and value.size and value.dtype == dtype for value in values)
        return entries if whole else entries.load()


@dataclass(frozen=True)
class _Rows(Arrays):
    """Values are copied out, and images are read where they lie."""

    array: Array
    rows: Array

    def __len__(self) -> int:
        return len(self.rows)

    def shapes(self) -> list[tuple[int, ...]]:
        return [self.array.shape[1:]] * len(self)

    def load(self) -> Array:
        return np.ascontiguousarray(self.array[self.rows], self.array.dtype.newbyteorder("="))

    def pixels(self, channels_first: bool) -> Pixels:
        return HeldPixels(self.array, channels_first, self.rows)


@dataclass(frozen=True)
class _Entries(Arrays):
    """The same for the entries of a list."""

    values: list[Any]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return len(self.values)

    def shapes(self) -> list[tuple[int, ...]]:
        return [value.shape for value in self.values]

    def load(self) -> Array | list[Any]:
        return stacked_if_alike([None if value is None else value.astype(self.dtype)[()] for value in self.values])

    def pixels(self, channels_first: bool) -> Pixels:
        return HeldPixels(self.values, channels_first)


def _as_store(name: str, values: Any) -> Array | list[Any]:
    """A dense array of numbers, a list of arrays (and None), or a list of anything else."""
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError(f"{name!r} is a masked array, whose mask would be lost. Pass its .filled(value)")
    if hasattr(values, "__array__") and np.ndim(values := np.asarray(values)) > 0:
        if values.dtype.kind not in _TEXT_OR_OBJECTS:
            return np.asarray(values)
        values = values.tolist()
    if not isinstance(values, Sequence) or isinstance(values, bytes | str):
        raise TypeError(f"{name!r} must be an array or a list with an entry for each sample, not {values!r:.60}")
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return np.array(values)
    if any(isinstance(value, bytes | str) for value in values):
        return list(values)
    try:
        found = [None if value is None else np.asarray(value) for value in values]
    except ValueError:  # a sample is itself ragged
        return list(values)
    return list(values) if any(one is not None and one.dtype.kind in _TEXT_OR_OBJECTS for one in found) else found


def _field_of_store(store: Array | list[Any]) -> Field:
    if isinstance(store, np.ndarray):
        return Field("value", store.dtype.newbyteorder("="), store.shape[1:])
    present = [value for value in store if value is not None]
    if not present or not all(isinstance(value, np.ndarray) for value in present):
        return Field("value", np.dtype(object), ())
    dtypes = {value.dtype for value in present if value.size} or {present[0].dtype}  # NumPy takes [] for floats
    return Field("value", np.result_type(*dtypes).newbyteorder("="), common_shape(value.shape for value in present))
