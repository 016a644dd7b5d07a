"""The members with one suffix as one feature: files of another format, integers, text or bytes."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError
from indexers.base.limits import RECORD_BYTES
from indexers.contract import TEXT, Blame, Blobs, Column, Feature, Table
from indexers.formats.catalogs import column_at, with_missing
from indexers.storage.members import Members

_AT_ONCE = 4096


class Reader(ABC):
    """The values of the members with one suffix. A *row* is a place among those members."""

    feature: Feature

    @abstractmethod
    def read(self, rows: Array, arena: Arena) -> tuple[Column, int]:
        """The column of some rows, and the bytes read."""

    def part(self, name: str) -> "Reader | None":
        """What SUFFIX/`name` stands for."""
        return None


class Files(Reader):
    """One feature of members that a format reads as its files."""

    def __init__(self, table: Table, name: str, feature: Feature) -> None:
        self.table, self._name, self.feature = table, name, feature

    def read(self, rows: Array, arena: Arena) -> tuple[Column, int]:
        columns, nbytes = self.table.read(rows, [self._name], arena)
        return columns[self._name], nbytes

    def part(self, name: str) -> Reader | None:
        feature = self.table.feature(name)
        return Files(self.table, name, feature) if feature else None


class Values(Reader):
    """Values that are known already."""

    def __init__(self, values: Array, feature: Feature) -> None:
        self._values, self.feature = values, feature

    def read(self, rows: Array, arena: Arena) -> tuple[Column, int]:
        return column_at(self._values, rows), 0


class Strings(Reader):
    """The members' bytes."""

    feature = Feature("value", np.dtype(object), ())

    def __init__(self, files: Members) -> None:
        self.files = files

    def read(self, rows: Array, arena: Arena) -> tuple[Column, int]:
        blobs = self._blobs(rows, arena)
        return blobs, len(blobs.data)

    def _blobs(self, rows: Array, arena: Arena) -> Blobs:
        sizes = self.files.sizes[rows]
        if sizes.max(initial=0) > RECORD_BYTES.value:
            RECORD_BYTES.check(int(sizes.max()), path=self.files.paths[int(rows[sizes.argmax()])])
        data, starts = arena.take(int(sizes.sum())), sizes.cumsum() - sizes
        self.files.read_ranges(rows, np.zeros_like(sizes), sizes, data, starts)
        return Blobs(data, starts, sizes, lambda row, *why: self._error(int(rows[row]), *why))

    def _error(self, row: int, cause: str, advice: str) -> DataError:
        return DataError(cause, path=self.files.paths[row], advice=advice)


class Texts(Strings):
    """The members' text, which must be UTF-8."""

    feature = Feature("value", TEXT, ())

    def read(self, rows: Array, arena: Arena) -> tuple[Column, int]:
        blobs, texts = self._blobs(rows, arena), list[str]()
        try:
            texts.extend((data or b"").decode() for data in blobs.tolist())
        except UnicodeDecodeError as error:
            suffix = self.files.paths[int(rows[len(texts)])].rpartition("/")[2].partition(".")[2].lower()
            advice = f'Save it as UTF-8, or take the bytes as they are with the field "{suffix}/bytes".'
            raise blobs.blame(len(texts), f"the text is not UTF-8 at byte {error.start:,}", advice) from None
        return texts, len(blobs.data)


class Documents(Texts):
    """JSON texts. To ask for a key reads them all once, since its type is what all its values have in common."""

    def __init__(self, files: Members, skip_bad: bool) -> None:
        super().__init__(files)
        self._skip_bad = skip_bad

    def part(self, name: str) -> Reader | None:
        values, arena = [], Arena()
        for first in range(0, len(self.files), _AT_ONCE):
            blobs = self._blobs(np.arange(first, min(first + _AT_ONCE, len(self.files))), arena)
            for row, data in enumerate(blobs.tolist()):
                values.append(_at(self._parsed(data or b"", row, blobs.blame), name))
            arena.reset()
        return Values(*_column_of(values)) if any(value is not None for value in values) else None

    def _parsed(self, data: bytes, row: int, blame: Blame) -> Any:
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            if self._skip_bad:  # its values are missing, so a loader that skips will leave it out
                return None
            raise blame(row, f"it is no valid JSON ({error})", 'Mend it, or open with on_error="skip".') from None


def _at(document: Any, key: str) -> Any:
    """The value of a key, in which a slash may lead into an object."""
    while isinstance(document, dict) and key not in document and "/" in key:
        first, _, key = key.partition("/")
        document = document.get(first)
    return document.get(key) if isinstance(document, dict) else None


def _column_of(values: Sequence[Any]) -> tuple[Array, Feature]:
    """JSON values as numbers or arrays of one dtype if all are such, and else as text. None stays None."""
    column = np.empty(len(values), object)
    arrays = {row: _numbers(value) for row, value in enumerate(values) if value is not None}
    numbers = [array for array in arrays.values() if array is not None]
    filled = [array for array in numbers if array.size] or numbers
    dtypes = {array.dtype for array in filled}
    dtype = np.result_type(*dtypes) if dtypes else np.dtype(bool)
    rounds = dtype.kind == "f" and any(one.dtype.kind in "iu" and np.abs(one).max() > 2**53 for one in filled)
    if len(numbers) < len(arrays) or len({array.ndim for array in filled}) > 1 or rounds:
        column[:] = [one if isinstance(one, str | None) else json.dumps(one, ensure_ascii=False) for one in values]
        return column, Texts.feature
    shapes = {array.shape for array in filled}
    shape = tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*shapes, strict=True))
    if len(filled) == len(values) and len(shapes) == 1:
        return np.array(filled, dtype), Feature("value", dtype, shape)
    empty = (0, *(length or 0 for length in shape[1:]))  # "[]" has lost its other axes
    for row, array in zip(arrays, numbers, strict=True):
        column[row] = array.astype(dtype) if array.size else np.empty(empty, dtype)
    return column, Feature("value", dtype, (None, *shape[1:]) if len(filled) < len(numbers) else shape)


def _numbers(value: Any) -> Array | None:
    try:
        array = np.asarray(value)
    except ValueError:  # lists of unequal lengths
        return None
    return array if array.dtype.kind in "biuf" else None


def spread_out(column: Column, present: Array, blame: Blame) -> Column:
    """A longer column, with the rows of this one where they are `present`. `blame` serves for the missing rows."""
    if not isinstance(column, Blobs):
        return with_missing(column, present)
    places, starts, sizes = np.flatnonzero(present), np.zeros(len(present), np.int64), np.full(len(present), -1)
    starts[places], sizes[places] = column.starts, column.sizes
    unread = {int(places[row]): file for row, file in column.unread.items()}

    def whose(row: int, cause: str, advice: str) -> DataError:
        return column.blame(int(places.searchsorted(row)), cause, advice) if present[row] else blame(row, cause, advice)

    return replace(column, starts=starts, sizes=sizes, blame=whose, unread=unread)
