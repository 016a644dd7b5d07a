"""An export's TFRecord shards, read as its manifest says rather than as a sample of them suggests."""

from collections.abc import Mapping, Sequence
from typing import Any

from indexers.base.arena import Arena, Array
from indexers.contract import Column, Feature
from indexers.formats.tfrecord import examples
from indexers.formats.tfrecord.examples import Key
from indexers.formats.tfrecord.records import RECORD, RecordTable
from indexers.formats.tfrecord.schema import Spec
from indexers.index.exports.manifest import StoredField
from indexers.index.exports.tables import SideHeaders, restored

_LISTS = {"bytes": examples.BYTES, "float": examples.FLOATS, "int64": examples.INTEGERS, "unknown": examples.NO_KIND}
_IN_BYTE_STRINGS = ("picture", "tensor", "raw", "zlib")


class ExportedRecords(RecordTable):
    """The records of `table`. With no `fields`, "record" is the payload whatever the features are called."""

    def __init__(self, table: RecordTable, fields: Mapping[str, StoredField], headers: SideHeaders | None) -> None:
        vars(self).update(vars(table))
        self.stored, self._headers, self._unsurveyed = fields, headers, self._unsurveyed if fields else []
        self.features = {name: stored.as_feature() for name, stored in fields.items()}
        declared = {name: _spec(stored, stored.feature) for name, stored in fields.items() if stored.feature}
        keys = {spec.key for spec in declared.values()}
        self._specs = {name: spec for name, spec in self._specs.items() if keys and spec.key not in keys} | declared

    def feature(self, name: str) -> Feature | None:
        header = self._headers.feature(name) if self._headers and name not in self.stored else None
        return header or super().feature(name)

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        headers, nbytes = self._headers, 0
        columns: dict[str, Column] = {
            name: headers.read(name, indices)
            for name in names
            if headers and name not in self.stored and headers.feature(name)
        }
        if others := [name for name in names if name not in columns]:
            found, nbytes = super().read(indices, others, arena)
            for name, column in found.items():
                columns[name] = restored(column, self.stored[name]) if name in self.stored else column
        return columns, nbytes


def _spec(stored: StoredField, feature: Mapping[str, Any]) -> Spec:
    encoding: Any = stored.encoding if stored.encoding in _IN_BYTE_STRINGS else "bytes"
    key = Key(feature["key"], feature["stepped"])
    return Spec(key, _LISTS[feature["list"]], tuple(feature["shape"]), stored.as_feature(), encoding)


def keys_of_fields(table: RecordTable) -> frozenset[str] | None:
    """The stored names of the features that a table lists. None if its records are known to have no others."""
    known = frozenset(spec.key.name for name in table.features if (spec := table.spec(name)))
    may_hold_more = table._unsurveyed or table._specs.keys() - table.features.keys()
    return known if may_hold_more and RECORD not in table.features else None


def storage_in(table: RecordTable, name: str) -> tuple[str, dict[str, Any] | None]:
    """The `encoding` and `feature` of a StoredField for records that are copied from this table."""
    if isinstance(table, ExportedRecords):
        return table.stored[name].encoding, table.stored[name].feature
    if (spec := table.spec(name)) is None:
        return "record", None
    listed = next(word for word, kind in _LISTS.items() if kind == spec.kind)
    feature = {"key": spec.key.name, "stepped": spec.key.stepped, "list": listed, "shape": spec.shape}
    return ("list" if spec.encoding == "bytes" else spec.encoding), feature
