"""The values of FITS keywords as features."""

from collections.abc import Callable, Sequence
from typing import Any

from indexers.base.arena import Array
from indexers.codecs.cards import Value, as_column
from indexers.contract import Feature
from indexers.formats.catalogs import column_at


class Keywords:
    """The features "header/KEYWORD" of some headers. The first use of a keyword reads them all, and keeps its values.

    values_of: it takes a keyword in upper case, and returns its value in each header, or None where there is none.
    """

    def __init__(self, values_of: Callable[[str], Sequence[Value]]) -> None:
        self._values_of = values_of
        self._columns: dict[str, tuple[Feature, Array] | None] = {}

    def feature(self, name: str) -> Feature | None:
        """The feature of that name, or None if it is no keyword's or no header has it."""
        group, _, key = name.partition("/")
        if group == "header" and key and name not in self._columns:
            values = self._values_of(key.strip().upper().removeprefix("HIERARCH "))
            self._columns[name] = as_column(values) if any(value is not None for value in values) else None
        return column[0] if (column := self._columns.get(name)) else None

    def read(self, name: str, numbers: Array) -> Array | list[Any]:
        """The column of a feature for the headers with these numbers."""
        if not (self.feature(name) and (column := self._columns[name])):
            raise KeyError(name)
        return column_at(column[1], numbers)
