"""A table whose features are series of arrays."""

from collections.abc import Sequence

import numpy as np

from indexers.access.files import FileSet
from indexers.arena import Arena, Array
from indexers.arrays.column import SeriesArrays
from indexers.arrays.series import Series
from indexers.columns import Column
from indexers.errors import DataError
from indexers.table import Table


class ArrayTable(Table):
    passed_over: Sequence[str] = ()  # arrays of the files that cannot be features

    def __init__(self, files: FileSet, series: dict[str, Series], counts: Array, may_be_image: bool) -> None:
        self.files, self._series = files, series
        self.features = {name: one.feature(may_be_image) for name, one in series.items()}
        self.first_samples = np.concatenate(([0], counts.cumsum()))
        self._lead = next(iter(series.values()))

    def place(self, index: int) -> str | None:
        (number,), (slot,) = self.locate(np.array([index]))
        if len(self.features) == 1:
            return self._lead.place(number, slot)
        return f"row {slot}" if self._lead.rows else None

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        numbers, slots = self.locate(indices)
        return {name: self._column(name, numbers, slots) for name in names}, 0

    def further_features(self) -> dict[str, bool]:
        return dict.fromkeys(self.passed_over, False)

    def check_sums(self, file_number: int) -> None:
        for series in list(self._series.values()):
            series.check_sum_once(file_number)

    def _column(self, name: str, numbers: Array, slots: Array) -> Column:
        series = self._series[name]
        present = series.present[numbers]
        if np.count_nonzero(present) == len(present):
            return SeriesArrays(series, numbers, slots)
        arrays = SeriesArrays(series, numbers[present], slots[present]).load()
        places = present.cumsum() - 1
        found = (arrays[at] if isinstance(arrays, list) else arrays[at, ...] for at in places[present])
        return [next(found) if here else None for here in present]


def without_rows(series: Series, number: int) -> DataError:
    return series.error(number, None, "the array has no axes, so no rows", "Leave out rows=True, or this file.")


def leave_out(problems: dict[int, DataError], counts: Array, skip_bad: bool) -> list[DataError]:
    """Give no samples to the files with these numbers, if that is allowed and others remain."""
    if problems and (not skip_bad or len(problems) == len(counts)):
        raise problems[min(problems)]
    counts[list(problems)] = 0
    return list(problems.values())
