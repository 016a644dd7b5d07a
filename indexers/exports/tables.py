"""An export with a folder for each field, as one table."""

from collections.abc import Mapping, Sequence

from indexers.access.files import FileSet
from indexers.arena import Arena, Array
from indexers.columns import Column, Feature
from indexers.exports.headers import SideHeaders, header_feature
from indexers.exports.manifest import StoredField
from indexers.exports.values import restored
from indexers.table import Table


class FolderTable(Table):
    """`tables` has one for each field that has files. Its files and places are the first one's.

    Without `headers`, they are in the tables themselves.
    """

    def __init__(
        self, fields: Mapping[str, StoredField], tables: Mapping[str, Table], labels: Array, headers: SideHeaders | None
    ) -> None:
        self.tables, self._fields, self._labels, self._headers = tables, fields, labels, headers
        self._lead = next(iter(tables.values()))
        self.files, self.first_samples = self._lead.files, self._lead.first_samples
        self.features = {name: stored.as_feature() for name, stored in fields.items()}

    def place(self, index: int) -> str | None:
        return self._lead.place(index)

    def feature(self, name: str) -> Feature | None:
        if name in self.features or not (found := header_feature(name, self._fields)):
            return self.features.get(name)
        return self._headers.feature(name) if self._headers else self.tables[found[0]].feature(found[1])

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        found = {name: self._column(name, indices, arena) for name in names}
        return {name: column for name, (column, _) in found.items()}, sum(nbytes for _, nbytes in found.values())

    def _column(self, name: str, indices: Array, arena: Arena) -> tuple[Column, int]:
        if name in self.tables:
            table = self.tables[name]
            columns, nbytes = table.read(indices, [feature := next(iter(table.features))], arena)
            return restored(columns[feature], self._fields[name]), nbytes
        if name in self._fields:
            return self._labels[indices].astype(self.features[name].dtype), 0
        if self._headers:
            return self._headers.read(name, indices), 0
        if not (found := header_feature(name, self._fields)):
            raise KeyError(name)
        return self.tables[found[0]].read(indices, [found[1]], arena)[0][found[1]], 0


def file_sets_of(table: Table) -> list[FileSet]:
    """All files that a table's features are read from."""
    return [one.files for one in table.tables.values()] if isinstance(table, FolderTable) else [table.files]
