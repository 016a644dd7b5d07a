"""An export with a folder for each field, as one table."""

from collections.abc import Mapping, Sequence

from indexers.access.files import FileSet
from indexers.arena import Arena, Array
from indexers.columns import Column, Feature
from indexers.exports.further import SideRecords
from indexers.exports.headers import SideHeaders, header_feature
from indexers.exports.manifest import StoredField
from indexers.exports.values import restored
from indexers.table import Table


class FolderTable(Table):
    """`tables` has one for each field that has files. Its files and places are the first one's.

    Without `headers`, they are in the tables themselves.
    """

    def __init__(
        self,
        fields: Mapping[str, StoredField],
        tables: Mapping[str, Table],
        labels: Array,
        headers: SideHeaders | None,
        further: SideRecords | None,
    ) -> None:
        self.tables, self._fields, self._labels, self._headers, self.further = tables, fields, labels, headers, further
        self._lead = next(iter(tables.values()))
        self.files, self.first_samples = self._lead.files, self._lead.first_samples
        self.features = {name: stored.as_feature() for name, stored in fields.items()}

    def place(self, index: int) -> str | None:
        return self._lead.place(index)

    def feature(self, name: str) -> Feature | None:
        if name in self.features:
            return self.features[name]
        if found := header_feature(name, self._fields):
            return self._headers.feature(name) if self._headers else self.tables[found[0]].feature(found[1])
        if self.further and (feature := self.further.feature(name)):
            return feature
        return hdu[0].feature(hdu[1]) if (hdu := self._hdu(name)) else None

    def further_features(self) -> dict[str, bool]:
        """The other HDUs in the files of a FITS export."""
        return {
            self._prefix(owner) + name: readable
            for owner, table in self.tables.items()
            for name, readable in table.further_features().items()
        }

    def check_sums(self, file_number: int) -> None:
        for table in self.tables.values():
            table.check_sums(file_number)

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
        if found := header_feature(name, self._fields):
            if self._headers:
                return self._headers.read(name, indices), 0
            return self.tables[found[0]].read(indices, [found[1]], arena)[0][found[1]], 0
        if self.further and self.further.feature(name):
            return self.further.read(name, indices, arena), 0
        if not (hdu := self._hdu(name)):
            raise KeyError(name)
        return hdu[0].read(indices, [hdu[1]], arena)[0][hdu[1]], 0

    def _prefix(self, owner: str) -> str:
        return f"{owner}/" if len(self.tables) > 1 else ""

    def _hdu(self, name: str) -> tuple[Table, str] | None:
        """The table whose files have the HDU that a name is about, and its name there."""
        for owner, table in self.tables.items():
            if name.startswith(f"{self._prefix(owner)}hdu/"):
                return table, name.removeprefix(self._prefix(owner))
        return None


def file_sets_of(table: Table) -> list[FileSet]:
    """All files that a table's features are read from."""
    return [one.files for one in table.tables.values()] if isinstance(table, FolderTable) else [table.files]
