"""Single values, such as labels and header keywords, of a whole dataset. No pixel is decoded for them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading, Samples
from gpudata.fields import Field
from indexers.base.arena import Array
from indexers.base.errors import printable, suggestion

HEADER = "header/"
_PLAIN = {str, int, float, bool, type(None)}
_CHUNK_BYTES = 2**25
_FIRST_CHUNK, _LONGEST_CHUNK = 16, 2**14


def value_name(dataset: Samples, written: str) -> tuple[str, Field]:
    """The field that a user means: "QUALITY" may be "header/QUALITY", and "hmi/QUALITY" "hmi/header/QUALITY"."""
    part, slash, keyword = written.rpartition("/")
    for name in (written, f"{part}{slash}{HEADER}{keyword}"):
        if (field := dataset.field(name)) is not None:
            return name, field
    known = [name.replace(HEADER, "") for name in (*dataset.fields, *dataset.unlisted())]
    longer = [name for name in known if written in re.split("[-/]", name) and not name.isidentifier()]
    advice = suggestion(written, known)
    if longer:
        advice = f"A name with other signs goes in backticks in a condition, as in `{longer[0]}`."
    raise ValueError(printable(f"there is no field or header keyword {written!r}. {advice}"))


def spread(count: int, most: int) -> Array:
    """Up to `most` indices, from the first sample to the last."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)


def scalar_chunks(dataset: Samples, names: Sequence[str], indices: Array) -> Iterator[dict[str, list[Any]]]:
    """Python values, with text as `str` and None for what is absent, a bounded amount of data at a time."""
    reading, start, length = Reading(), 0, _FIRST_CHUNK
    while start < len(indices):
        reading.nbytes = 0
        columns = dataset.read(indices[start : start + length], names, reading)
        yield {name: _python_values(column) for name, column in columns.items()}
        reading.arena.reset()
        start += length
        length = max(1, min(_LONGEST_CHUNK, 4 * length, length * _CHUNK_BYTES // max(1, reading.nbytes)))


def scalars(dataset: Samples, names: Sequence[str], indices: Array) -> dict[str, list[Any]]:
    """Whole columns, with the first frame's value for a window. An unknown name is absent from every sample."""
    known = [name for name in names if dataset.field(name) is not None]
    columns: dict[str, list[Any]] = {name: [] if name in known else [None] * len(indices) for name in names}
    if not known:
        return columns
    for chunk in scalar_chunks(dataset, known, indices):
        for name, values in chunk.items():
            columns[name] += (_python_value(one[0]) if isinstance(one, list | np.ndarray) else one for one in values)
    return columns


def single_values(dataset: Samples, written: str, option: str) -> list[Any]:
    """The value that each sample has in a field or header keyword, or None. The frames of a window must agree."""
    windows = dataset.places(np.arange(0)).windows
    name, field = value_name(dataset, written)
    if field.kind != "value":
        raise ValueError(f"{option} takes a field of single values, but {written!r} is {field}")
    values = [value for chunk in scalar_chunks(dataset, [name], np.arange(len(dataset))) for value in chunk[name]]
    if set(map(type, values)) <= _PLAIN:
        return values
    for index, value in enumerate(values):
        if not isinstance(value, list | np.ndarray):
            continue
        entries = list(map(_python_value, value))
        if not windows or any(isinstance(entry, list | np.ndarray) for entry in entries):
            raise ValueError(
                f"{option} needs a single {written!r} in every sample, but sample {index} has {value!r:.60}"
            )
        if len(set(entries)) > 1:
            raise ValueError(
                f"{option} needs a single {written!r}, but a window has one for each frame, and those of window "
                f"{index} differ: {entries!r:.60}. Make windows of one value with gd.windows(..., by={written!r})"
            )
        values[index] = entries[0]
    return values


def _python_values(column: Array | list[Any]) -> list[Any]:
    if isinstance(column, np.ndarray) and column.size == len(column) and _python_holds(column.dtype):
        return list(column.ravel().tolist())
    return list(column) if set(map(type, column)) <= _PLAIN else [_python_value(value) for value in column]


def _python_value(value: Any) -> Any:
    # An Example keeps single values in lists.
    while (isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)) and len(value) <= 1:
        value = next(iter(value), None)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        return value.item() if _python_holds(value.dtype) else np.asarray(value)[()]
    return value


def _python_holds(dtype: np.dtype[Any]) -> bool:
    """Whether Python has a type for it. A float32 stays one, since as a Python float its 0.1 would not equal 0.1."""
    return dtype.kind in "biuU" or dtype == np.float64
