"""What an export keeps beyond its fields, where its own format has no place for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from indexers.arena import Arena, Array
from indexers.columns import Arrays, Blobs, Feature
from indexers.table import Table


@dataclass(frozen=True)
class SideRecords:
    """`table` has an Example for each sample in `owners`, which ascend. `kept` is as for a Timeline."""

    table: Table
    owners: Array
    kept: Array | None

    def feature(self, name: str) -> Feature | None:
        return self.table.feature(name)

    def read(self, name: str, indices: Array, arena: Arena) -> list[Any]:
        """A value for each sample, or None."""
        indices = indices if self.kept is None else self.kept[indices]
        records = self.owners.searchsorted(indices).clip(max=len(self.owners) - 1)
        rows = np.flatnonzero(self.owners[records] == indices)
        values: list[Any] = [None] * len(indices)
        if len(rows):
            column: Any = self.table.read(records[rows], [name], arena)[0][name]
            found = column.tolist() if isinstance(column, Blobs) else column
            for row, value in zip(rows.tolist(), found.load() if isinstance(found, Arrays) else found, strict=True):
                values[row] = value
        return values
