"""Importing pyarrow, explaining its errors, and making columns of its arrays."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError, is_shortage
from indexers.base.extras import import_extra
from indexers.base.gaps import with_gaps
from indexers.contract import Blame, Blobs, Feature
from indexers.formats.base import COPY_AGAIN
from indexers.formats.columnar.rows import ONE_SCHEMA, WOULD_ROUND, first_rounded


def arrow(part: str = "") -> Any:
    """pyarrow, or a part of it such as ".parquet"."""
    return import_extra(f"pyarrow{part}", "parquet", "Parquet files")


@contextmanager
def explained(path: str, place: str | None = None) -> Iterator[None]:
    """Make a DataError of what pyarrow raises for a file."""
    failures = (arrow().ArrowException, OSError, ValueError, OverflowError)
    try:
        yield
    except failures as error:
        if is_shortage(error):
            raise
        cause = f"the Parquet data cannot be read: {' '.join(str(error).split()).rstrip('.'):.200}"
        raise DataError(cause, path=path, place=place, advice=COPY_AGAIN) from None


def is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field") or arrow().types.is_map(kind)


def is_binary(kind: Any) -> bool:
    return "binary" in str(kind)


def dtype_of(kind: Any) -> np.dtype[Any]:
    """The dtype of the values of an Arrow type that holds no others. Times with a zone are in UTC."""
    types = arrow().types
    if types.is_timestamp(kind) or types.is_date(kind):
        return np.dtype(f"datetime64[{getattr(kind, 'unit', 'D')}]")
    if types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"timedelta64[{kind.unit}]")
    if types.is_decimal(kind):
        return np.dtype(np.float64 if kind.scale else np.int64)
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_floating(kind):
        return np.dtype(f"f{kind.bit_width // 8}")
    return np.dtype(str(kind) if types.is_integer(kind) else object)


def bare(array: Any) -> Any:
    """An array of one leaf of a file's schema, without the structs, extensions and dictionaries at its top."""
    pa = arrow()
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif isinstance(array, pa.StructArray):
            array = array.flatten()[0]
        elif isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        elif str(array.type) in ("string_view", "binary_view"):  # from which pyarrow cannot take rows
            array = array.cast(pa.large_binary() if is_binary(array.type) else pa.large_string())
        else:
            return array


def as_blobs(pieces: Sequence[Any], places: Array, blame: Blame, arena: Arena) -> Blobs:
    """A copy of some arrays of strings as one column, whose row r is row `places[r]` of them laid end to end."""
    strings, sizes = [np.empty(0, np.uint8)], [np.empty(0, np.int64)]
    for piece in (piece.cast(arrow().large_binary()) for piece in pieces):
        _, offsets, data = piece.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(piece) + 1, 8 * piece.offset)
        strings.append(np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]])
        sizes.append(np.diff(bounds))
    stored = np.concatenate(sizes)
    missing = np.concatenate([np.empty(0, bool), *map(_nulls, pieces)])
    whole = np.concatenate(strings, out=arena.take(int(stored.sum())))
    return Blobs(whole, (stored.cumsum() - stored)[places], np.where(missing, -1, stored)[places], blame)


def as_values(array: Any, feature: Feature, blame: Blame) -> Array | list[Any]:
    """An array as a column in memory of its own. Lists of numbers become arrays, as far as their lengths agree."""
    missing, levels = _nulls(array), []
    if missing.all() and not (len(array) and feature.shape == ()):
        return [None] * len(array)
    while is_list(array.type):
        lengths = array.value_lengths()
        levels.append(_numbers(lengths, np.dtype(np.int64)))
        array = bare(array.flatten())
    if feature.dtype.hasobject:
        flat = np.fromiter(array.to_pylist(), object, len(array))
    else:
        flat = _numbers(array, feature.dtype)
        is_widened = flat.dtype.kind == "f" and (own := dtype_of(array.type)).kind in "iu"
        if is_widened and (at := first_rounded(_numbers(array, own))) is not None:
            raise blame(_row_of(at, levels), WOULD_ROUND, ONE_SCHEMA)
    if not levels:
        return flat.tolist() if flat.dtype.hasobject else with_gaps(flat, missing)
    if array.null_count and not flat.dtype.hasobject:
        filled = with_gaps(flat, nulls := _nulls(array))
        if isinstance(filled, list):
            row, advice = _row_of(int(nulls.argmax()), levels), "Fill it, or leave the column out with fields=."
            raise blame(row, f"a list of {flat.dtype} has an empty entry", advice)
        flat = filled
    entries = _entries(flat, levels, feature.shape or (None,) * len(levels))
    if isinstance(entries, np.ndarray) and not (missing.any() or flat.dtype.hasobject):
        return entries
    return [None if lacks else _listed(entry) for entry, lacks in zip(entries, missing.tolist(), strict=True)]


def _row_of(place: int, levels: Sequence[Array]) -> int:
    """The row that a place among all values belongs to, where `levels` has the lengths of the lists at each depth."""
    for lengths in reversed(levels):
        place = int(lengths.cumsum().searchsorted(place, "right"))
    return place


def _entries(flat: Array, levels: Sequence[Array], shape: tuple[int | None, ...]) -> Array | list[Any]:
    """Nested lists from the lengths of those at each depth, and the values in all. Each entry should have `shape`."""
    if not levels:
        return flat
    if all((lengths == lengths[:1]).all() for lengths in levels):
        fixed = [length for length in shape if length is not None]
        if len(fixed) == len(shape) and len(flat) == len(levels[0]) * math.prod(fixed):  # a tensor is one flat list
            return flat.reshape(len(levels[0]), *fixed)
        axes = zip(levels, shape, strict=False)
        found = [int(lengths[0]) if len(lengths) else stated or 0 for lengths, stated in axes]
        return flat.reshape(len(levels[0]), *found)
    bounds = [np.arange(len(levels[0]) + 1)]
    for lengths in levels:
        bounds.append(np.append(0, lengths.cumsum())[bounds[-1]])
    entries = []
    for row in range(len(levels[0])):
        *own, values = (part[at[row] : at[row + 1]] for part, at in zip((*levels, flat), bounds, strict=True))
        is_even = all((lengths == lengths[:1]).all() for lengths in own)
        entries.append(_entries(values, own, shape)[0] if is_even else _entries(values, own[1:], shape[1:]))
    return entries


def _listed(entry: Any) -> Any:
    """An entry with its arrays of strings as lists. Arrays of numbers stay."""
    if isinstance(entry, list):
        return list(map(_listed, entry))
    return entry.tolist() if entry.dtype.hasobject else entry


def _nulls(array: Any) -> Array:
    return _numbers(array.is_null(), np.dtype(bool)) if array.null_count else np.zeros(len(array), bool)


def _numbers(array: Any, dtype: np.dtype[Any]) -> Array:
    """An array's values in new memory, with zeros for its nulls. pyarrow's own conversion would import pandas."""
    pa, own = arrow(), dtype_of(array.type)
    if array.null_count == len(array):
        return np.zeros(len(array), dtype)
    if pa.types.is_decimal(array.type):  # by way of text, the float is the nearest one
        array = (array.cast(pa.string()) if array.type.scale else array).cast(pa.from_numpy_dtype(own))
    elif pa.types.is_boolean(array.type):
        array = array.cast(pa.uint8())
    elif pa.types.is_date64(array.type):
        array = array.cast(pa.date32())
    stored = f"{'i' if own.kind in 'mM' else 'u' if own.kind == 'b' else own.kind}{array.type.bit_width // 8}"
    values = np.frombuffer(array.buffers()[1], stored, array.offset + len(array))[array.offset :]
    values = np.where(_nulls(array), 0, values) if array.null_count else values
    return values.astype(own, copy=False).astype(dtype)
