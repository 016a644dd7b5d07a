"""An export's fields, headers and further values as one table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.axes import Axes
from indexers.base.errors import DataError
from indexers.codecs.cards import Header, Value
from indexers.codecs.raw import RawPixels, read_plain_box
from indexers.codecs.records import IMAGE
from indexers.codecs.sliced import SlicedPixels
from indexers.contract import TEXT, Arrays, Blobs, Column, Feature, Pixels, Stored, Table
from indexers.formats.keywords import Keywords
from indexers.formats.writers import RECORD, StoredField
from indexers.index.exports.manifest import EXPORT_AGAIN, understood
from indexers.storage.files import FileSet
from indexers.storage.paths import RecentFiles

NO_AXIS = -1  # pads the shapes of samples with fewer axes than others


def _header_feature(name: str, fields: Mapping[str, StoredField]) -> tuple[str, str] | None:
    """The field whose header a name is about, and the name without that field.

    The names are "header" and "header/KEYWORD", alone or after "FIELD/".
    """
    owners = [owner for owner, stored in fields.items() if stored.headers]
    for owner, prefix in [*((owner, f"{owner}/") for owner in owners), *((owner, "") for owner in owners[:1])]:
        if f"{name}/".startswith(f"{prefix}header/"):
            return owner, name.removeprefix(prefix)
    return None


class SideHeaders:
    """The FITS headers in `gpudata-headers/`, whose files have a line of JSON for each sample.

    first_lines: the number of each file's first line among those of all files, and then their count.
    positions: each sample's line, if some samples were lost to damage.
    """

    def __init__(
        self, fields: Mapping[str, StoredField], paths: Sequence[str], first_lines: Array, positions: Array | None
    ) -> None:
        self._fields, self._paths, self._first_lines, self._positions = fields, paths, first_lines, positions
        self._keywords = {owner: Keywords(partial(self._values, owner)) for owner in fields}
        self._line_starts: dict[int, Array] = {}
        self._files = RecentFiles()

    def feature(self, name: str) -> Feature | None:
        if (found := _header_feature(name, self._fields)) is None:
            return None
        owner, inner = found
        return Feature("value", TEXT, ()) if inner == "header" else self._keywords[owner].feature(inner)

    def read(self, name: str, indices: Array) -> Array | list[Any]:
        if (found := _header_feature(name, self._fields)) is None:
            raise KeyError(name)
        (owner, inner), lines = found, indices if self._positions is None else self._positions[indices]
        if inner == "header":
            return [self._text(owner, line) for line in lines.tolist()]
        return self._keywords[owner].read(inner, lines)

    def _values(self, owner: str, keyword: str) -> list[Value]:
        texts = (self._text(owner, line) for line in range(self._first_lines[-1]))
        return [Header(text.encode(), "", None).get(keyword) for text in texts]

    def _text(self, owner: str, line: int) -> str:
        number = int(self._first_lines.searchsorted(line, "right")) - 1
        path, place = self._paths[number], line - self._first_lines[number]
        with understood(path), self._files.open(path) as file:
            if number not in self._line_starts:
                self._line_starts[number] = np.cumsum([0, *map(len, file)])
            file.seek(self._line_starts[number][place])
            return str(json.loads(file.readline())[owner])


@dataclass(frozen=True)
class SideRecords:
    """The records in `gpudata-further/`: what an export keeps beyond its fields, where its format has no place.

    owners: the ascending places of the samples that have a record in `table`.
    kept: the places of the samples that are left, if some were lost to damage.
    """

    table: Table
    owners: Array
    kept: Array | None

    def feature(self, name: str) -> Feature | None:
        return self.table.feature(name)

    def read(self, name: str, indices: Array) -> list[Any]:
        """A value for each sample, or None."""
        indices = indices if self.kept is None else self.kept[indices]
        records = self.owners.searchsorted(indices).clip(max=len(self.owners) - 1)
        rows = np.flatnonzero(self.owners[records] == indices)
        values: list[Any] = [None] * len(indices)
        if len(rows):
            column: Any = self.table.read(records[rows], [name], Arena())[0][name]
            found = column.tolist() if isinstance(column, Blobs) else column
            for row, value in zip(rows.tolist(), found.load() if isinstance(found, Arrays) else found, strict=True):
                values[row] = value
        return values


@dataclass(frozen=True)
class Sides:
    """The headers and further values that lie beside an export's data, as `SideFeatures`."""

    headers: SideHeaders | None
    further: SideRecords | None

    def feature(self, name: str) -> Feature | None:
        found = self.headers.feature(name) if self.headers else None
        return found or (self.further.feature(name) if self.further else None)

    def read(self, name: str, indices: Array) -> Array | list[Any]:
        if self.headers and self.headers.feature(name):
            return self.headers.read(name, indices)
        assert self.further is not None
        return self.further.read(name, indices)


class PackedTable(Table):
    """Arrays of unequal shapes that lie end to end in stacks. A crop reads only the rows under it.

    `table` has a sample for each file. `shapes` has a table for each file, with a row for each array in it.
    """

    def __init__(self, table: Table, shapes: Sequence[Array]) -> None:
        self.files, self.features, self.dtype = table.files, table.features, table.features["data"].dtype
        self.first_samples = np.cumsum([0, *map(len, shapes)])
        self.shapes = np.full((len(self), max(one.shape[1] for one in shapes)), NO_AXIS, np.int64)
        self.offsets = np.empty(len(self), np.int64)
        stored = table.read(np.arange(len(table)), ["data"], Arena())[0]["data"]
        assert isinstance(stored, Arrays)
        for number, (lengths, whole) in enumerate(zip(shapes, stored.shapes(), strict=True)):
            # Compiled code reads by these numbers, so they must add up in floats too, which do not wrap around.
            if (lengths < NO_AXIS).any() or np.abs(lengths).prod(1, np.float64).sum() != np.prod(whole):
                cause = "the arrays in it do not have the shapes that the export lists"
                raise DataError(cause, path=self.files.paths[number], advice=EXPORT_AGAIN)
            sizes, rows = np.abs(lengths).prod(1) * self.dtype.itemsize, slice(*self.first_samples[number:][:2])
            self.shapes[rows, : lengths.shape[1]] = lengths
            self.offsets[rows] = self.files.sizes[number] - sizes[::-1].cumsum()[::-1]

    def place(self, index: int) -> str:
        return f"array {self.locate(np.array([index]))[1][0]}"

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        numbers = self.locate(indices)[0]
        return {"data": _PackedArrays(self.files, self.dtype, numbers, self.offsets[indices], self.shapes[indices])}, 0


@dataclass
class _PackedArrays(Arrays):
    files: FileSet
    dtype: np.dtype[Any]
    numbers: Array
    offsets: Array
    lengths: Array

    def __len__(self) -> int:
        return len(self.numbers)

    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(length for length in shape if length != NO_AXIS) for shape in self.lengths.tolist()]

    def load(self) -> Array | list[Array]:
        sizes, shapes = np.abs(self.lengths).prod(1) * self.dtype.itemsize, self.shapes()
        data, starts = np.empty(sizes.sum(), np.uint8), sizes.cumsum() - sizes
        self.files.read_ranges(self.numbers, self.offsets, sizes, data, starts)
        if len(set(shapes)) == 1:
            return np.ndarray((len(shapes), *shapes[0]), self.dtype, data)
        return [np.ndarray(shape, self.dtype, data, at) for shape, at in zip(shapes, starts.tolist(), strict=True)]

    def pixels(self, axes: Axes) -> Pixels | None:
        if not (axes.frames or axes.depth):
            return _PackedPixels(self, axes.channels_first)
        shapes = self.shapes()
        return SlicedPixels(shapes, self.dtype, axes, partial(self._box, shapes)) if axes.fits_all(shapes) else None

    def _box(self, shapes: list[tuple[int, ...]], row: int, key: tuple[slice, ...]) -> tuple[Array, int]:
        image = np.zeros(1, IMAGE)[0]
        image["offset"], image["itemsize"] = self.offsets[row], self.dtype.itemsize
        return read_plain_box(self.files, self.numbers[row], image, shapes[row], key, self.dtype)


class _PackedPixels(Pixels):
    def __init__(self, arrays: _PackedArrays, channels_first: bool) -> None:
        lengths, self._arrays, self.dtype = arrays.lengths, arrays, arrays.dtype
        self.sizes = np.ascontiguousarray(lengths[:, -2:] if channels_first else lengths[:, :2])
        channels = (lengths[:, :-2] if channels_first else lengths[:, 2:]).prod(1)
        if (odd := (lengths < 1).any(1) | (channels != channels[0]) | (lengths.shape[1] < 2)).any():
            cause = f"an array of shape {arrays.shapes()[odd.argmax()]} is no image like the others"
            raise DataError(cause, path=arrays.files.paths[arrays.numbers[odd.argmax()]], advice="Read it as a value.")
        self.channels, self._images = int(channels[0]), np.zeros(len(lengths), IMAGE)
        self._images["height"], self._images["width"] = self.sizes.T
        self._images["channels"], self._images["offset"], self._images["plain"] = channels, arrays.offsets, 1
        self._images["itemsize"], self._images["interleaved"] = self.dtype.itemsize, not channels_first

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        arrays, images, regions = self._arrays, self._images.take(rows), np.array(regions, np.int64, order="C")
        picks = np.arange(len(rows))
        return [RawPixels.read(arrays.files, arrays.numbers[rows], images, regions, picks, self.dtype, arena)]


class FolderTable(Table):
    """An export with a folder for each field, as one table.

    tables: one for each field that has files. The files and places of this table are the first one's.
    labels: each sample's class, for the field that has no files.
    sides: what lies beside the files. FITS files hold their headers and their further HDUs themselves.
    """

    def __init__(
        self, fields: Mapping[str, StoredField], tables: Mapping[str, Table], labels: Array, sides: Sides
    ) -> None:
        self.tables, self._fields, self._labels, self._sides = tables, fields, labels, sides
        self._lead = next(iter(tables.values()))
        self.files, self.first_samples = self._lead.files, self._lead.first_samples
        self.features = {name: stored.as_feature() for name, stored in fields.items()}

    def place(self, index: int) -> str | None:
        return self._lead.place(index)

    def feature(self, name: str) -> Feature | None:
        if name in self.features:
            return self.features[name]
        if found := self._in_files(name):
            return found[0].feature(found[1])
        return self._sides.feature(name)

    def further_features(self) -> dict[str, bool]:
        """The other HDUs in the files of a FITS export."""
        return {
            self._prefix(owner) + name: readable
            for owner, table in self.tables.items()
            for name, readable in table.further_features().items()
        }

    def listed_keys(self) -> frozenset[str] | None:
        return frozenset() if self._sides.further is not None and RECORD not in self.features else None

    def file_sets(self) -> list[FileSet]:
        return [table.files for table in self.tables.values()]

    def has_sums(self) -> bool:
        return any(table.has_sums() for table in self.tables.values())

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
            return self._fields[name].restored(columns[feature]), nbytes
        if name in self._fields:
            return self._labels[indices].astype(self.features[name].dtype), 0
        if found := self._in_files(name):
            table, inner = found
            return table.read(indices, [inner], arena)[0][inner], 0
        if not self._sides.feature(name):
            raise KeyError(name)
        return self._sides.read(name, indices), 0

    def _prefix(self, owner: str) -> str:
        return f"{owner}/" if len(self.tables) > 1 else ""

    def _in_files(self, name: str) -> tuple[Table, str] | None:
        """The table whose files hold the header or the HDU that a name is about, and its name there."""
        if not self._sides.headers and (found := _header_feature(name, self._fields)):
            return self.tables[found[0]], found[1]
        for owner, table in self.tables.items():
            if name.startswith(f"{self._prefix(owner)}hdu/") and not self._sides.feature(name):
                return table, name.removeprefix(self._prefix(owner))
        return None
