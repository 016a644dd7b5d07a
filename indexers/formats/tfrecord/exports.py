"""Exports to TFRecord: their records, written or copied, and the table that reads them back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array, Bytes
from indexers.base.limits import RECORD_BYTES
from indexers.contract import Column, Feature, Table
from indexers.formats.tfrecord.examples import Examples, read_lists
from indexers.formats.tfrecord.records import RecordTable
from indexers.formats.tfrecord.schema import FeatureSpec
from indexers.formats.tfrecord.signature import FRAME_SIZE, HEADER_SIZE
from indexers.formats.tfrecord.wire import BYTES, FLOATS, INTEGERS, NO_KIND, Key
from indexers.formats.tfrecord.writing import TENSOR_CODES, encode_feature, encode_tensor, example_of, frame
from indexers.formats.writers import (
    Copier,
    Further,
    Shape,
    SideFeatures,
    SideWriter,
    StoredField,
    Unlisted,
    holds_strings,
    strings_encoding,
)

_LISTS = {"bytes": BYTES, "float": FLOATS, "int64": INTEGERS, "unknown": NO_KIND}
_IN_BYTE_STRINGS = ("picture", "tensor", "raw", "zlib")


class RecordWriter(SideWriter):
    """The writer of shards with an Example for each sample.

    Scalars and vectors of float32, of integers that fit int64, and of times as counts of their unit are an Example's
    lists. Other arrays are serialised tensors. A field's `feature` has its "key", the kind of its "list" (bytes, float,
    int64 or unknown), that list's "shape", and whether it is a "stepped" feature list.
    """

    keeps_pictures = keeps_planes = keeps_missing = is_general = True
    suffix = ".tfrecord"

    def encoding(self, kind: str, dtype: np.dtype[Any], shape: Shape, value: Any) -> str | None:
        if holds_strings(dtype, shape):
            return strings_encoding(shape, value)
        listed = dtype == np.float32 or (dtype.kind in "biumM" and dtype != np.uint64)
        if listed and shape is not None and len(shape) <= 1:
            return "list"
        return "tensor" if dtype in TENSOR_CODES else None

    def feature(self, name: str, dtype: np.dtype[Any], shape: Shape, encoding: str) -> dict[str, Any]:
        kind = "bytes" if encoding != "list" or dtype.hasobject else "float" if dtype.kind == "f" else "int64"
        several = encoding in ("planes", "texts") or (encoding == "list" and (shape != () or dtype.hasobject))
        return {"key": name, "stepped": False, "list": kind, "shape": [None] if several else []}

    def records(
        self, fields: Mapping[str, StoredField], columns: Mapping[str, Any], further: Mapping[int, Further]
    ) -> bytes:
        columns = dict(columns)
        for name, values in columns.items():
            if fields[name].encoding == "tensor":
                columns[name] = [None if value is None else encode_tensor(np.asarray(value)) for value in values]
            elif fields[name].declared["dtype"].kind in "mM":
                columns[name] = [None if value is None else np.asarray(value).view(np.int64) for value in values]
        records = []
        for row, sample in enumerate(zip(*columns.values(), strict=True)):
            present = ((name, value) for name, value in zip(columns, sample, strict=True) if value is not None)
            entries = {(name, False): encode_feature(name, value) for name, value in present}
            records.append(frame(example_of({**further.get(row, {}), **entries})))
        return b"".join(records)

    def read_back(self, table: Table, fields: Mapping[str, StoredField], side: SideFeatures | None) -> Table:
        assert isinstance(table, RecordTable)
        return _ExportedRecords(table, fields, side)

    def copier(self, table: Table) -> Copier | None:
        return _RecordCopier(table) if isinstance(table, RecordTable) else None

    def encoded(self, name: str, value: Any) -> bytes | None:
        if not isinstance(value, np.ndarray):
            return encode_feature(name, value)
        if value.dtype not in TENSOR_CODES or value.nbytes > RECORD_BYTES.value / 2:
            return None
        return encode_feature(name, encode_tensor(value))

    def unlisted(self, payloads: Sequence[bytes], listed: frozenset[str]) -> Iterator[Unlisted]:
        # Examples are parsed in their frames, but these need not be true ones.
        data = np.frombuffer(bytearray(FRAME_SIZE).join([b"", *payloads, b""]), np.uint8)[FRAME_SIZE - HEADER_SIZE :]
        bounds = np.cumsum([0, *map(len, payloads)]) + FRAME_SIZE * np.arange(len(payloads) + 1)
        examples = Examples(data, bounds, len(listed) + 1)
        numbers = [number for number, key in enumerate(examples.keys) if key.name not in listed]
        for entry in np.flatnonzero(np.isin(examples.key_numbers, numbers)).tolist():
            key, span = examples.keys[examples.key_numbers[entry]], examples.spans[:, entry : entry + 1]
            numeric = not key.stepped and read_lists(data, span, NO_KIND).kinds[0] != BYTES
            encoded = data[slice(*span[:, 0])].tobytes()
            yield Unlisted(int(examples.rows[entry]), key.name, key.stepped, numeric, encoded)

    def side_record(self, further: Further) -> bytes:
        return frame(example_of(further))


@dataclass(frozen=True)
class _RecordCopier(Copier):
    table: RecordTable

    def records(self, indices: Array, arena: Arena) -> Bytes:
        return self.table.checked_records(indices, arena)[0]

    def sizes(self, indices: Array) -> Array:
        return self.table.extents(indices)[2]

    def storage(self, name: str) -> tuple[str, dict[str, Any] | None]:
        if isinstance(self.table, _ExportedRecords):
            return self.table.stored[name].encoding, self.table.stored[name].feature
        if (spec := self.table.spec(name)) is None:
            return "record", None
        listed = next(word for word, kind in _LISTS.items() if kind == spec.kind)
        feature = {"key": spec.key.name, "stepped": spec.key.stepped, "list": listed, "shape": spec.shape}
        return ("list" if spec.encoding == "bytes" else spec.encoding), feature


class _ExportedRecords(RecordTable):
    """The records of `table`, with an export's fields for features."""

    def __init__(self, table: RecordTable, fields: Mapping[str, StoredField], side: SideFeatures | None) -> None:
        vars(self).update(vars(table))
        self.stored, self._side = fields, side
        self.features = {name: stored.as_feature() for name, stored in fields.items()}
        declared = {name: _spec(stored, stored.feature) for name, stored in fields.items() if stored.feature}
        keys = {spec.key for spec in declared.values()}
        self._specs = {name: spec for name, spec in self._specs.items() if keys and spec.key not in keys} | declared

    def feature(self, name: str) -> Feature | None:
        return self._side_feature(name) or super().feature(name)

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        columns: dict[str, Column] = {}
        nbytes = 0
        if self._side:
            columns = {name: self._side.read(name, indices) for name in names if self._side_feature(name)}
        if others := [name for name in names if name not in columns]:
            found, nbytes = super().read(indices, others, arena)
            for name, column in found.items():
                columns[name] = self.stored[name].restored(column) if name in self.stored else column
        return columns, nbytes

    def _side_feature(self, name: str) -> Feature | None:
        return self._side.feature(name) if self._side and name not in self.stored else None


def _spec(stored: StoredField, feature: Mapping[str, Any]) -> FeatureSpec:
    encoding: Any = stored.encoding if stored.encoding in _IN_BYTE_STRINGS else "bytes"
    key = Key(feature["key"], feature["stepped"])
    return FeatureSpec(key, _LISTS[feature["list"]], tuple(feature["shape"]), stored.as_feature(), encoding)
