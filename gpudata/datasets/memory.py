"""`gd.arrays`: a dataset over the user's arrays and lists.

An array is in memory, or else it is read by slicing it, as those of h5py, Zarr, netCDF4, xarray and Dask are.
"""

import copy
import importlib
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpudata.datasets.base import Origin, Reading, Samples
from gpudata.datasets.columns import (
    Columns,
    HeldPixels,
    common_shape,
    exact_array,
    field_of,
    rounds_integers,
    stacked_if_alike,
)
from gpudata.datasets.dataset import Dataset, SelectedDataset
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.given import (
    GivenPicture,
    check_fillable,
    declarations_of,
    from_user,
    has_mask,
    is_pillow_picture,
    unmasked,
)
from gpudata.fields import Declaration, Declarations, Field, Mask
from indexers.base.arena import Array
from indexers.base.axes import Axes
from indexers.base.gaps import with_gaps
from indexers.codecs.sliced import SlicedPixels
from indexers.contract import TEXT, Arrays, Pixels
from indexers.formats.columnar.rows import distinct_names
from indexers.storage.urls import scrub

_SLICING = threading.RLock()  # netCDF4, for one, crashes if two threads call it

_TEXT_OR_OBJECTS = "OSUT"


def arrays(mapping: Mapping[str, Any] | Any, fields: Declarations | None = None) -> Dataset:
    """A dataset of samples along the first axis of arrays, or along lists, which must all be equally long.

    Arrays are not copied. A `np.memmap`, or an array of h5py, Zarr, netCDF4, xarray or Dask, is read only under each
    crop, and its file must stay open. Batches never share memory with them. What a masked array hides becomes NaN, and
    is an error in integers.

    mapping: arrays or lists by name. A list holds numbers, bytes, text, Pillow pictures or arrays of any size, with
        None for what is missing. A pandas DataFrame, an astropy Table or a structured array stands for the mapping of
        its columns. The named levels of a DataFrame's index are fields too.
    fields: as in `gd.open`. Pillow pictures are images, and every other field is a value until it is declared.
    """
    if _is_data_frame(mapping):
        mapping = _columns_of(mapping)
    elif names := getattr(getattr(mapping, "dtype", None), "names", None):
        mapping = {name: mapping[name] for name in names}
    if not isinstance(mapping, Mapping) or not mapping or not all(isinstance(name, str) for name in mapping):
        raise TypeError('gd.arrays takes a mapping of names to arrays, such as {"x": x, "y": y}, or a DataFrame')
    return SelectedDataset(UsersArrays(mapping, fields), fields)


def _is_data_frame(value: Any) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def _columns_of(frame: Any) -> dict[str, Array | list[Any]]:
    """Each column by its name as text, after the levels of the index that have names of their own."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    series = [*(frame.index.get_level_values(name).to_series() for name in levels), *(one for _, one in frame.items())]
    names = ("/".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in (*levels, *frame.columns))
    return dict(zip(distinct_names(names), map(_series_values, series), strict=True))


def _series_values(series: Any) -> Array | list[Any]:
    """A column's values, with a gap or None for what pandas takes for missing. Times with a zone become UTC."""
    if hasattr(series.dtype, "categories"):
        return _series_values(series.astype(object))
    if getattr(series.dtype, "tz", None) is not None:
        series = series.dt.tz_convert(None)
    missing, dtype = series.isna().to_numpy(), getattr(series.dtype, "numpy_dtype", series.dtype)
    if not isinstance(dtype, np.dtype) or dtype.kind in "OU":
        return [None if lacks else value for value, lacks in zip(series.tolist(), missing.tolist(), strict=True)]
    is_numpy = isinstance(series.dtype, np.dtype)
    return with_gaps(
        series.to_numpy() if is_numpy else series.to_numpy(dtype, na_value=np.zeros((), dtype)[()]), missing
    )


class UsersArrays(Samples):
    """The arrays and lists as they were given. Like a table, it gives columns that only a Selection reads."""

    def __init__(self, mapping: Mapping[str, Any], fields: Declarations | None = None) -> None:
        declared = declarations_of(list(mapping), fields)
        self._holders = {name: _holder_of(name, values, declared.get(name)) for name, values in mapping.items()}
        if len({len(holder) for holder in self._holders.values()}) > 1:
            lengths = ", ".join(f"{name!r} has {len(holder):,}" for name, holder in self._holders.items())
            raise ValueError(f"every array needs one entry a sample on its first axis, but {lengths}")
        self.fields = {name: holder.field for name, holder in self._holders.items()}

    def __len__(self) -> int:
        return len(next(iter(self._holders.values())))

    def identity(self) -> str:
        return fingerprint("arrays", {name: holder.values for name, holder in self._holders.items()})

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        return {name: self._holders[name].column(indices) for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return Origin(None, f"sample {index} of the arrays")


class _Holder(ABC):
    """The values of one field, as the user gave them."""

    def __init__(self, values: Any, field: Field) -> None:
        self.values, self.field = values, field

    def __len__(self) -> int:
        return len(self.values)

    @abstractmethod
    def column(self, indices: Array) -> Any: ...


def _holder_of(name: str, values: Any, declared: Declaration | None) -> _Holder:
    if _is_sliced(values):
        if has_mask(values):
            check_fillable(values)
        return _Sliced(values)
    if hasattr(values, "__array__") and np.ndim(values := np.asarray(values)) > 0:
        if values.dtype.kind != "O":
            return _Sliced(values) if values.dtype.kind in _TEXT_OR_OBJECTS else _Dense(values)
        values = values.tolist()
    if not isinstance(values, Sequence) or isinstance(values, bytes | str):
        found = scrub(repr(values))
        raise TypeError(f"{name!r} must be an array or a list with an entry for each sample, not {found:.60}")
    return _holder_of_list(values, declared)


def _holder_of_list(values: Sequence[Any], declared: Declaration | None) -> _Holder:
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        numbers = exact_array(values)
        return _ListOfObjects(values) if numbers.dtype.kind == "O" else _Dense(numbers)
    present = [value for value in values if value is not None]
    if not present or any(isinstance(value, bytes | str) for value in present):
        return _ListOfObjects(values)
    if all(map(is_pillow_picture, present)):
        return _ListOfPictures(list(values), present[0], declared)
    try:
        found = [value if value is None or _is_sliced(value) else _as_array(value, declared) for value in values]
    except ValueError:  # a sample is itself ragged
        return _ListOfObjects(values)
    are_text_arrays = all(isinstance(value, np.ndarray) and value.dtype.kind in "SU" for value in present)
    if not are_text_arrays and any(one is not None and one.dtype.kind in _TEXT_OR_OBJECTS for one in found):
        return _ListOfObjects(values)
    filled = [one for one in found if isinstance(one, np.ndarray) and one.size]
    if filled and rounds_integers({one.dtype for one in filled}):
        if any(one.min() < 0 for one in filled):
            return _ListOfObjects(values)
        found = [one.astype(np.uint64, copy=False) if isinstance(one, np.ndarray) else one for one in found]
    return _ListOfArrays(found)


def _as_array(value: Any, declared: Declaration | None) -> Array:
    plain = from_user(value, declared)
    if isinstance(plain, GivenPicture):
        return plain.array(isinstance(declared, Mask))
    return exact_array(plain) if isinstance(plain, list | tuple) else np.asarray(plain)


class _Dense(_Holder):
    """A NumPy array of numbers, whose images are read where they lie."""

    def __init__(self, values: Array) -> None:
        super().__init__(values, Field("value", values.dtype.newbyteorder("="), values.shape[1:]))

    def column(self, indices: Array) -> Any:
        return _Rows(self.values, indices)


class _Sliced(_Holder):
    """An array that is read by slicing it: one on disk, a masked one, or one of text."""

    def __init__(self, values: Any) -> None:
        self._shape, dtype = tuple(values.shape), _dtype_of(values)
        self._has_objects = dtype.kind in _TEXT_OR_OBJECTS
        objects = TEXT if dtype.kind in "UT" else np.dtype(object)
        field = Field("value", objects, ()) if self._has_objects else Field("value", dtype, self._shape[1:])
        if dtype.kind == "O" and len(self) and isinstance(first := _slice_of(values, (slice(1),))[0], np.ndarray):
            field = field if first.dtype.kind in _TEXT_OR_OBJECTS else Field("value", first.dtype, (None,) * first.ndim)
        super().__init__(values, field)

    def __len__(self) -> int:
        return int(self._shape[0])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"values": _picklable(self.values)}

    def column(self, indices: Array) -> Any:
        if self._has_objects:
            return _rows_of(self.values, indices).tolist()
        keys, count = [(index,) for index in indices.tolist()], len(indices)
        return _SlicedArrays([self.values] * count, keys, [self._shape[1:]] * count, self.field.dtype)


class _ListOfArrays(_Holder):
    """Arrays of numbers or of text, in memory or not, and None for those that are missing."""

    def __init__(self, values: list[Any]) -> None:
        present = [value for value in values if value is not None]
        self._shapes = [None if value is None else tuple(value.shape) for value in values]
        self._are_plain = not any(map(_is_sliced, present))
        filled = [value for value in present if 0 not in value.shape] or present[:1]  # NumPy takes [] for floats
        dtype = np.result_type(*{_dtype_of(value) if _is_sliced(value) else value.dtype for value in filled})
        super().__init__(values, Field("value", dtype.newbyteorder("="), common_shape(one.shape for one in present)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"values": list(map(_picklable, self.values))}

    def column(self, indices: Array) -> Any:
        values, dtype = [self.values[index] for index in indices.tolist()], self.field.dtype
        if not self._are_plain:
            shapes = [shape for index in indices.tolist() if (shape := self._shapes[index]) and 0 not in shape]
            if len(shapes) == len(values):
                return _SlicedArrays(values, [()] * len(values), shapes, dtype)
            values = [_slice_of(value, (slice(None),)) if _is_sliced(value) else value for value in values]
        entries = _Entries(values, dtype)
        whole = all(value is not None and value.size and value.dtype == dtype for value in values)
        return entries if whole else entries.load()


class _ListOfPictures(_Holder):
    """Pillow pictures, which are decoded when they are read."""

    def __init__(self, values: list[Any], first: Any, declared: Declaration | None) -> None:
        field, self._declared = field_of(from_user(first, declared)), declared
        if not field.has_pixels:  # they are declared as arrays
            sizes = ((value.height, value.width, *(field.shape or ())[2:]) for value in values if value is not None)
            field = replace(field, shape=common_shape(sizes))
        super().__init__(values, field)

    def column(self, indices: Array) -> Any:
        return [from_user(self.values[index], self._declared) for index in indices.tolist()]


class _ListOfObjects(_Holder):
    """Bytes, text or any other Python objects, of which each read gives copies."""

    def __init__(self, values: Sequence[Any]) -> None:
        is_text = isinstance(next((value for value in values if value is not None), None), str)
        super().__init__(list(values), Field("value", TEXT if is_text else np.dtype(object), ()))

    def column(self, indices: Array) -> Any:
        return [copy.deepcopy(self.values[index]) for index in indices.tolist()]


@dataclass(frozen=True)
class _Rows(Arrays):
    """Some rows of an array as a column. Values are copied out, and images are read where they lie."""

    array: Array
    rows: Array

    def __len__(self) -> int:
        return len(self.rows)

    def shapes(self) -> list[tuple[int, ...]]:
        return [self.array.shape[1:]] * len(self)

    def load(self) -> Array:
        return np.ascontiguousarray(self.array[self.rows], self.array.dtype.newbyteorder("="))

    def pixels(self, axes: Axes) -> Pixels:
        return HeldPixels(self.array, axes, self.rows)


@dataclass(frozen=True)
class _Entries(Arrays):
    """Some entries of a list as a column. Values are copied out, and images are read where they lie."""

    values: list[Any]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return len(self.values)

    def shapes(self) -> list[tuple[int, ...]]:
        return [value.shape for value in self.values]

    def load(self) -> Array | list[Any]:
        return stacked_if_alike([None if value is None else value.astype(self.dtype)[()] for value in self.values])

    def pixels(self, axes: Axes) -> Pixels:
        return HeldPixels(self.values, axes)


def _is_sliced(value: Any) -> bool:
    """Whether it is an array that would be copied, or lose its mask, if it were made a NumPy array."""
    if isinstance(value, np.ndarray):
        return has_mask(value) and value.ndim > 0
    in_memory = any(hasattr(type(value), name) for name in ("__array_interface__", "__dlpack__", "iloc"))
    is_array = hasattr(type(value), "__array__") and hasattr(type(value), "__getitem__")
    has_axes = is_array and bool(getattr(value, "shape", ()))
    return has_axes and not in_memory and isinstance(getattr(value, "dtype", None), np.dtype)


def _slice_of(array: Any, key: tuple[Any, ...]) -> Array:
    """`array[key]` in NumPy's native byte order, with NaN for what is masked."""
    try:
        with _SLICING:
            part = array[key[0] if len(key) == 1 else key]
            part = np.asarray(unmasked(part if has_mask(part) else np.asanyarray(part)))
    except Exception as error:
        error.add_note(f"while gd.arrays read a {type(array).__name__}, which must stay open. To copy it, pass its [:]")
        raise
    return part if part.dtype.isnative else part.astype(part.dtype.newbyteorder("="))


def _dtype_of(array: Any) -> np.dtype[Any]:
    """The dtype of an array's slices, which differs from its own where they are unpacked or converted."""
    return _slice_of(array, (slice(0, 0),)).dtype


def _rows_of(array: Any, rows: Array) -> Array:
    """`array[rows]`, with a slice for each run of neighbours."""
    wanted, places = np.unique(rows, return_inverse=True)
    runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1) if len(wanted) else []
    slices = [slice(int(run[0]), int(run[-1]) + 1) for run in runs] or [slice(0, 0)]
    return np.concatenate([_slice_of(array, (one,)) for one in slices])[places]


@dataclass(frozen=True)
class _SlicedArrays(Arrays):
    """A column whose sample k is `arrays[k][keys[k]]`: a whole array, or one place on its first axis."""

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
            return _rows_of(self.arrays[0], np.ravel(self.keys))
        return stacked_if_alike([_slice_of(array, (slice(None),)).astype(self.dtype) for array in self.arrays])

    def pixels(self, axes: Axes) -> Pixels:
        return SlicedPixels(self.sample_shapes, self.dtype, axes, self._box)

    def _box(self, number: int, key: tuple[slice, ...]) -> tuple[Array, int]:
        box = _slice_of(self.arrays[number], (*self.keys[number], *key))
        return box, box.nbytes


def _picklable(array: Any) -> Any:
    """The array itself, or for one of h5py's, which cannot be pickled, a stand-in that opens it again."""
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
