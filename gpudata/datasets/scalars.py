"""Single values, such as labels and header keywords, of a whole dataset. No pixel is decoded for them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from indexers.arena import Array

HEADER = "header/"
_CHUNK_BYTES = 2**25
_FIRST_CHUNK, _LONGEST_CHUNK = 16, 2**14


def scalar_chunks(dataset: Dataset, names: Sequence[str], indices: Array) -> Iterator[dict[str, list[Any]]]:
    """Python values, with text as `str` and None for what is absent, a bounded amount of data at a time."""
    reading, start, length = Reading(), 0, _FIRST_CHUNK
    while start < len(indices):
        reading.nbytes = 0
        columns = dataset.read(indices[start : start + length], names, reading)
        yield {name: _python_values(column) for name, column in columns.items()}
        reading.arena.reset()
        start += length
        length = max(1, min(_LONGEST_CHUNK, 4 * length, length * _CHUNK_BYTES // max(1, reading.nbytes)))


def scalars(dataset: Dataset, names: Sequence[str], indices: Array) -> dict[str, list[Any]]:
    """Whole columns. A name that the dataset does not know is absent from every sample."""
    known = [name for name in names if dataset.field(name) is not None]
    columns: dict[str, list[Any]] = {name: [] if name in known else [None] * len(indices) for name in names}
    for chunk in scalar_chunks(dataset, known, indices) if known else ():
        for name, values in chunk.items():
            columns[name] += values
    return columns


def _python_values(column: Array | list[Any]) -> list[Any]:
    if isinstance(column, np.ndarray) and column.size == len(column) and column.dtype.kind in "biuf":
        return list(column.ravel().tolist())
    return [_python_value(value) for value in column]


def _python_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | list) and np.size(value) <= 1:  # an Example's list of one, or of none
        value = next(iter(value if isinstance(value, list) else value.flat), None)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.item() if isinstance(value, np.generic) and value.dtype.kind != "M" else value
