"""Exports to Parquet, as pyarrow and `datasets` read them, and the table that reads them back."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError
from indexers.base.gaps import gaps_in
from indexers.contract import Column, Feature, Table
from indexers.formats.parquet.arrow import arrow
from indexers.formats.parquet.table import ParquetTable
from indexers.formats.writers import (
    RECORD,
    Buffers,
    Further,
    Shape,
    Shard,
    ShardWriter,
    SideFeatures,
    StoredField,
    holds_strings,
    strings_encoding,
)

_GROUP_BYTES = 2**20  # a shuffled read decodes a whole group for each row
_TIME_UNITS = ("s", "ms", "us", "ns")
_COARSE_UNITS = {"M": ("Y", "M", "W", "D", "h", "m"), "m": ("W", "D", "h", "m")}  # which seconds hold


class _Records(bytes):
    """The bytes of some samples' values, with their Arrow `batch`.

    The batch is what is written. The bytes serve to estimate an export's size, and to tell it from another.
    """

    batch: Any


class ParquetWriter(ShardWriter):
    """The writer of shards that pyarrow and `datasets` read. A field's `feature` has its "column".

    A picture is Hugging Face's struct of bytes and path, a label with names is its ClassLabel, and an array is nested
    lists. Every page has a checksum.
    """

    keeps_pictures = keeps_missing = keeps_uneven = True
    suffix = ".parquet"
    limits = "pictures, text, bytes, and real numbers or times with one number of axes"

    def encoding(self, kind: str, dtype: np.dtype[Any], shape: Shape, value: Any) -> str | None:
        if holds_strings(dtype, shape):
            return strings_encoding(shape, value)
        if shape is None or _stored_dtype(dtype) is None:
            return None
        return "list" if shape else "scalar"

    def feature(self, name: str, dtype: np.dtype[Any], shape: Shape, encoding: str) -> dict[str, Any]:
        return {"column": name}

    def records(
        self, fields: Mapping[str, StoredField], columns: Mapping[str, Any], further: Mapping[int, Further]
    ) -> bytes:
        arrays = [_array(name, stored, columns[name]) for name, stored in fields.items()]
        records = _Records(b"".join(buffer for array in arrays for buffer in array.buffers() if buffer))
        records.batch = arrow().record_batch(arrays, schema=_schema(fields))
        return records

    def shard(self, fields: Mapping[str, StoredField], compress: str | None) -> Shard:
        return _Groups(fields, compress)

    def read_back(self, table: Table, fields: Mapping[str, StoredField], side: SideFeatures | None) -> Table:
        assert isinstance(table, ParquetTable)
        return _ExportedRows(table, fields, side)


def _stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The dtype in which Parquet holds all values of another, if there is one."""
    if dtype.kind not in "mM":
        return dtype if dtype.kind in "biuf" and dtype.itemsize <= 8 else None
    unit = np.datetime_data(dtype)[0]
    if unit in _TIME_UNITS or (dtype.kind, unit) == ("M", "D"):
        return np.dtype(f"{dtype.kind}8[{unit}]")
    return np.dtype(f"{dtype.kind}8[s]") if unit in _COARSE_UNITS[dtype.kind] else None


def _is_label(stored: StoredField) -> bool:
    """Whether `datasets` can take it for a ClassLabel, which is always int64."""
    dtype = stored.declared["dtype"]
    return bool(stored.declared["classes"]) and dtype.kind in "iu" and np.can_cast(dtype, np.int64)


def _type_of(stored: StoredField) -> Any:
    pa, dtype = arrow(), stored.declared["dtype"]
    if stored.encoding == "picture":
        return pa.struct({"bytes": pa.binary(), "path": pa.string()})
    if dtype.kind in "OSU":
        kind = pa.string() if stored.encoding in ("text", "texts") else pa.binary()
        return pa.list_(kind) if stored.encoding in ("list", "texts") else kind
    kind = pa.int64() if _is_label(stored) else pa.from_numpy_dtype(_stored_dtype(dtype))
    for _ in stored.declared["shape"]:
        kind = pa.list_(kind)
    return kind


def _schema(fields: Mapping[str, StoredField]) -> Any:
    """The columns, with a note for `datasets` on those whose type does not say all."""
    features: dict[str, Any] = {}
    for name, stored in fields.items():
        if stored.encoding == "picture":
            features[name] = {"_type": "Image"}
        elif _is_label(stored):
            features[name] = {"names": stored.declared["classes"], "_type": "ClassLabel"}
            for _ in stored.declared["shape"]:
                features[name] = {"feature": features[name], "_type": "Sequence"}
    note = {"huggingface": json.dumps({"info": {"features": features}})}
    return arrow().schema({name: _type_of(stored) for name, stored in fields.items()}, note)


def _array(name: str, stored: StoredField, values: Array | list[Any]) -> Any:
    pa, kind, dtype = arrow(), _type_of(stored), stored.declared["dtype"]
    if stored.encoding == "picture":
        return pa.array([None if value is None else {"bytes": value} for value in values], kind)
    if dtype.kind in "OSU":
        try:
            return pa.array(values, kind)
        except (pa.ArrowInvalid, UnicodeError):
            advice = "Export to tfrecord, or encode it as bytes with an op."
            raise DataError(f"the field {name!r} has text that is not valid Unicode", advice=advice) from None
    if isinstance(values, list) and any(isinstance(value, list) for value in values):
        return pa.array([None if value is None else _as_lists(value) for value in values], kind)
    ndim, missing = len(stored.declared["shape"]), np.zeros(len(values), bool)
    if isinstance(values, np.ndarray):
        flat, shapes = values.ravel(), np.full((len(values), ndim), values.shape[1:], np.int64)
    else:
        missing = np.array([value is None for value in values])
        arrays = [np.zeros((0,) * ndim, dtype) if value is None else value for value in values]
        flat = np.concatenate([array.ravel() for array in arrays])
        shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), ndim)
    nulls = gaps_in(flat) if ndim else gaps_in(flat) | missing
    flat = flat.astype(np.int64 if _is_label(stored) else _stored_dtype(dtype), copy=False)
    array = pa.array(flat, mask=nulls if nulls.any() else None)
    for axis in reversed(range(ndim)):
        offsets = np.append(0, shapes[:, axis].repeat(shapes[:, :axis].prod(1)).cumsum())
        mask = pa.array(missing) if axis == 0 and missing.any() else None
        array = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), array, mask=mask)
    return array


def _as_lists(value: Array | list[Any]) -> Any:
    return list(value) if isinstance(value, np.ndarray) and value.ndim == 1 else list(map(_as_lists, value))


class _Groups(Shard):
    """A file whose row groups have about _GROUP_BYTES. Pictures are compressed already, and so are left alone."""

    def __init__(self, fields: Mapping[str, StoredField], compress: str | None) -> None:
        parquet, schema = arrow(".parquet"), _schema(fields)
        parquet.write_metadata(schema, footer := io.BytesIO())
        leaves = [column.path for column in parquet.read_metadata(footer).schema]
        pictures = {f"{name}.bytes" for name, stored in fields.items() if stored.encoding == "picture"}
        others = [leaf for leaf in leaves if leaf not in pictures]
        self._sink, self._waiting, self._nbytes = _Sink(), list[Any](), 0
        self._writer = parquet.ParquetWriter(
            self._sink,
            schema,
            compression=dict.fromkeys(others, compress or "snappy"),
            use_dictionary=others,
            write_statistics=others,
            write_page_checksum=True,
        )

    def add(self, records: Buffers) -> Buffers:
        for one in records:
            assert isinstance(one, _Records)
            self._waiting.append(one.batch)
            self._nbytes += len(one)
        if self._nbytes >= _GROUP_BYTES:
            self._write()
        return self._sink.drained()

    def end(self) -> Buffers:
        if self._waiting:
            self._write()
        self._writer.close()
        return self._sink.drained()

    def _write(self) -> None:
        table = arrow().Table.from_batches(self._waiting)
        self._writer.write_table(table, math.ceil(len(table) / max(self._nbytes // _GROUP_BYTES, 1)))
        self._waiting, self._nbytes = [], 0


class _Sink(io.RawIOBase):
    """What pyarrow has written, until it is taken away."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(self._pieces[-1])

    def drained(self) -> Buffers:
        pieces, self._pieces = self._pieces, []
        return [b"".join(pieces)]


class _ExportedRows(ParquetTable):
    """The rows of `table`, with an export's fields for features."""

    def __init__(self, table: ParquetTable, fields: Mapping[str, StoredField], side: SideFeatures | None) -> None:
        vars(self).update(vars(table))
        self._stored, self._side = fields, side
        self.features = {name: stored.as_feature() for name, stored in fields.items()}
        self._features = self._features | self.features
        self._blobs = {name for name, stored in fields.items() if stored.encoding in ("picture", "bytes", "text")}

    def feature(self, name: str) -> Feature | None:
        return self.features.get(name) or (self._side.feature(name) if self._side else None)

    def listed_keys(self) -> frozenset[str] | None:
        return frozenset() if RECORD not in self.features and self.feature(RECORD) else None

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        columns, nbytes = super().read(indices, [name for name in names if name in self._stored], arena)
        for name in (name for name in columns if self._stored[name].encoding != "texts"):  # which are text already
            columns[name] = self._stored[name].restored(columns[name])
        if self._side:
            columns |= {name: self._side.read(name, indices) for name in names if name not in self._stored}
        return columns, nbytes
