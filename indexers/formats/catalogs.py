"""What the tables of several formats do with the scans of many files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.contract import Arrays, Catalog, Column

_MOST_ABSENT = 2**22  # arrays that files may lack, in all: each costs memory


def groups(keys: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct key in ascending order, with the places where it occurs."""
    order = keys.argsort(kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        if len(places):
            yield int(keys[places[0]]), places


def words_at(catalog: Catalog, numbers: Array, at: int | Array, count: int) -> Array:
    """A row for each of some files, with `count` numbers of its scan from the `at`-th on."""
    starts: Array = catalog.number_starts[numbers] + at
    if (starts + count > catalog.number_starts[numbers + 1]).any():
        raise unsound_index(catalog, numbers[0])
    return np.asarray(catalog.numbers[starts[:, None] + np.arange(count)])


def unsound_index(catalog: Catalog, number: int) -> DataError:
    """The error for a file whose stored numbers no scan could have given."""
    advice = "Delete the index, so that it is made again."
    return DataError("the index does not fit the file", path=catalog.files.paths[number], advice=advice)


def leave_out(problems: dict[int, DataError], counts: Array, skip_bad: bool) -> list[DataError]:
    """Set the counts of samples to 0 for the files that have a problem, and return those errors.

    The first is raised instead, unless bad files may be skipped and others remain.
    """
    if problems and (not skip_bad or len(problems) == len(counts)):
        raise problems[min(problems)]
    counts[list(problems)] = 0
    return list(problems.values())


def check_shared_names(catalog: Catalog, name_count: int) -> None:
    """Raise a DataError if the files' arrays go by so many names that a table with all of them would be huge."""
    held = np.array([len(layout["arrays"]) for layout in catalog.layouts])[catalog.layout_ids]
    if (name_count - held).sum() > _MOST_ABSENT:
        cause = f"the files have {name_count:,} different names for their arrays, and few in common"
        raise DataError(cause, path=catalog.files.paths[0], advice="Give like arrays the same name in every file.")


def stored_dtype(description: Any) -> np.dtype[Any]:
    """The dtype of a npy header's `descr`, also after JSON has turned its tuples into lists."""
    return np.dtype(descr_to_dtype(_with_tuples(description)))


def _with_tuples(description: Any) -> Any:
    if isinstance(description, str):
        return description
    return [
        (name if isinstance(name, str) else tuple(name), _with_tuples(kind), *map(tuple, shape))
        for name, kind, *shape in description
    ]


def commonest_dtype(dtypes: Sequence[np.dtype[Any]], uses: Array) -> np.dtype[Any]:
    """The dtype that most files have, where `uses` has each file's place in `dtypes`.

    Strings of all lengths count as one kind, and take the longest.
    """
    kinds = [dtype.kind if dtype.kind in "SU" else dtype for dtype in dtypes]
    votes: Counter[Any] = Counter()
    for kind, count in zip(kinds, np.bincount(uses).tolist(), strict=False):
        votes[kind] += count
    winner = votes.most_common(1)[0][0]
    alike = (dtype for dtype, kind in zip(dtypes, kinds, strict=True) if type(kind) is type(winner) and kind == winner)
    return max(alike, key=lambda dtype: dtype.itemsize)


def unusual_dtype(found: np.dtype[Any], usual: np.dtype[Any]) -> tuple[str, str]:
    """The cause and the advice of an error for an array that lacks the commonest dtype."""
    return f"the array is {found}, but most are {usual}", f"Save it as {usual}, or leave the file out."


def common_shape(lengths: Array, ndims: Array | None = None) -> tuple[int | None, ...] | None:
    """The shape of arrays with a row of `lengths` each, with None for a length that varies.

    `ndims` says how much of each row counts. If they differ, there is no such shape.
    """
    if ndims is not None:
        return common_shape(lengths[:, : ndims[0]]) if (ndims == ndims[0]).all() else None
    return tuple(int(axis[0]) if (axis == axis[0]).all() else None for axis in lengths.T)


def column_at(values: Array, rows: Array) -> Array | list[Any]:
    """Some rows of an array as a column, which is a list if the array holds objects."""
    some: Array = values[rows]
    return list(some) if some.dtype.hasobject else some


def with_missing(column: Array | list[Any] | Arrays, present: Array) -> Column:
    """A list with the values of a column in the places that are `present`, and None in the others."""
    found = column.load() if isinstance(column, Arrays) else column
    values = iter(found if isinstance(found, list) else [found[row, ...] for row in range(len(found))])
    return [next(values) if here else None for here in present.tolist()]
