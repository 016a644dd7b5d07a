"""The rows of CSV and TSV files as one table, which is held in memory."""

from collections.abc import Sequence
from itertools import chain, filterfalse, repeat
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError, Unavailable, warn
from indexers.base.gaps import with_gaps
from indexers.contract import TEXT, Column, Feature, Options
from indexers.formats.columnar.rows import RowTable
from indexers.formats.csv import values
from indexers.formats.csv.cells import Cells, read_cells
from indexers.storage.files import FileSet

_STRAYS = 0.05  # the share of a column's cells that may be words, for it to have been meant as numbers


class TextTable(RowTable):
    """The rows of some files, which must have the same columns in any order.

    A column's type is one that holds its cells in all files. One that can be read in two ways is an error, unless
    `fields=` leaves it out.
    """

    def __init__(self, files: FileSet, options: Options) -> None:
        self.files, self.damage = files, []
        parts = self._parts(options.skip_bad)
        counts = [parts[number].count if number in parts else 0 for number in range(len(files))]
        self.first_samples = np.cumsum([0, *counts])
        names = next(iter(parts.values())).columns
        cells = {name: list(chain.from_iterable(part.columns[name] for part in parts.values())) for name in names}
        filled = {name: values.filled(column) for name, column in cells.items()}
        marks = {name: values.decimal_marks(some) if some else set() for name, some in filled.items()}
        shown = {min(own) for own in marks.values() if len(own) == 1}
        delimiters = {part.delimiter for part in parts.values()}
        self._columns: dict[str, tuple[Array, Array]] = {}  # the values, and which of them are missing
        self._unclear: dict[str, DataError] = {}
        for name, column in cells.items():
            try:
                likely = _likely_marks(filled[name], marks[name], shown, delimiters)
                self._columns[name] = self._typed(name, column, filled[name], likely)
            except values.Ambiguous as doubt:
                cause = f"{doubt.cell!r} in the column {name!r} may be {doubt.readings}, and no other cell tells which"
                advice = f"{doubt.advice}, or leave the column out with fields=."
                self._unclear[name] = self.blame(column.index(doubt.cell), cause, advice)
        for name, error in self._unclear.items():
            if not options.wanted or name in options.wanted:
                raise error
        self.features = {name: Feature("value", column.dtype, ()) for name, (column, _) in self._columns.items()}

    def feature(self, name: str) -> Feature | None:
        if name in self._unclear:
            raise self._unclear[name]
        return self.features.get(name)

    def further_features(self) -> dict[str, bool]:
        return dict.fromkeys(self._unclear, False)

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        columns: dict[str, Column] = {}
        for name in names:
            column, missing = self._columns[name]
            some = column[indices]
            columns[name] = some.tolist() if some.dtype.hasobject else with_gaps(some, missing[indices])
        return columns, 0

    def has_sums(self) -> bool:
        """Never: a file's checksum was compared when it was read."""
        return False

    def _parts(self, skip_bad: bool) -> dict[int, Cells]:
        """The cells of each file that can be read, by its number."""
        parts: dict[int, Cells] = {}
        damage: list[DataError] = []
        for number, path in enumerate(self.files.paths):
            try:
                with self.files.open(number) as file:
                    part = read_cells(file, skip_bad)
                self.files.check_sum(number)
                first = next(iter(parts), number)
                if odd := part.columns.keys() ^ parts.get(first, part).columns.keys():
                    cause = f"only one of this file and {self.files.paths[first]} has the column {min(odd)!r}"
                    raise DataError(cause, path=path, advice="Open the files apart, or give them one header.")
                parts[number] = part
                damage += part.damage
            except DataError as error:
                if not skip_bad or isinstance(error, Unavailable):
                    raise
                damage.append(error)
        if not parts:
            raise damage[0]
        self.damage = damage
        return parts

    def _typed(self, name: str, cells: list[str], filled: list[str], marks: set[str]) -> tuple[Array, Array]:
        """A column's values, and a mask of those that are missing. `marks` has the decimal marks that it may have."""
        meanings = None
        if marks:
            meanings = values.numbers(filled, marks)
        elif filled:
            meanings = values.truths(filled) or values.dates(filled)
        if meanings is None:
            self._warn_of_strays(name, cells, filled)
            return np.fromiter(cells, TEXT, len(cells)), np.zeros(len(cells), bool)
        dtype, known = meanings
        blank: Any = "" if dtype.hasobject else 0
        column = np.fromiter(map(known.get, cells, repeat(blank)), dtype, len(cells))
        return column, ~np.fromiter(map(known.__contains__, cells), bool, len(cells))

    def _warn_of_strays(self, name: str, cells: list[str], filled: list[str]) -> None:
        """Warn if a few cells, such as a unit or a total, have made text of a column of numbers."""
        most, strays = max(1, int(_STRAYS * len(cells))), set[str]()
        for cell in filterfalse(str.isdigit, filled):
            if not values.is_number(cell):
                strays.add(cell)
                if len(strays) > min(most, 20):
                    return
        rows = [row for row, cell in enumerate(cells) if cell in strays] if strays else []
        others = [cell for cell in filled if cell not in strays] if rows else []
        if rows and len(rows) <= most and len(others) > 1 and values.decimal_marks(others):
            warn(str(self.blame(rows[0], f"{cells[rows[0]]!r} is no number, so the column {name!r} is text", "")))


def _likely_marks(cells: list[str], marks: set[str], shown: set[str], delimiters: set[str]) -> set[str]:
    """The decimal marks that a column is likely to have, among the `marks` with which it can be read.

    Other columns may have `shown` one. Otherwise it is a point between commas, and between tabs if no cell has a comma.
    """
    if len(marks) < 2 or shown:
        return marks & shown or marks
    has_commas = any(values.COMMA in cell for cell in cells)
    return {values.POINT} if delimiters == {","} or not (has_commas or ";" in delimiters) else marks
