"""The rows of FITS tables, binary or ASCII, with the values that astropy gives. Only the rows asked for are read."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array, Bytes
from indexers.base.errors import DataError, Unavailable
from indexers.base.gaps import with_gaps
from indexers.codecs.cards import COPY_AGAIN, Header, Value
from indexers.contract import TEXT, Catalog, Column, Feature, Options
from indexers.formats.arrays.series import NO_CHECKSUM
from indexers.formats.catalogs import groups, leave_out, unsound_index
from indexers.formats.columnar.rows import (
    ONE_SCHEMA,
    WOULD_ROUND,
    RowTable,
    common_features,
    distinct_names,
    first_rounded,
    joined,
)
from indexers.formats.fits.hdus import (
    CELL_TYPES,
    POINTER_TYPES,
    RENEW_DATASUM,
    Hdu,
    cell_bytes,
    column_form,
    datasum_fault,
    hdus_of,
)
from indexers.formats.fits.scanning import Choice, list_hdus, table_number
from indexers.formats.keywords import Keywords

_ASCII = re.compile(r"([AIFED])(\d{1,9})(?:\.(\d{1,2}))?")
_SHAPE = re.compile(r"\(\s*\d{1,12}\s*(,\s*\d{1,12}\s*){0,30}\)")


@dataclass(frozen=True)
class _Column:
    """Where a column lies in a row, and what its bytes mean.

    code: the letter of its TFORM. In an ASCII table, numbers are `written` and have so many `decimals`.
    shape: of a cell; the last length of text is that of each string. A `pointer` leads to a cell of any length.
    """

    start: int
    nbytes: int
    code: str
    shape: tuple[int, ...]
    scale: float
    zero: float
    null: Any
    pointer: str = ""
    written: bool = False
    decimals: int = 0

    def feature(self) -> Feature:
        if self.code == "A":
            return Feature("value", TEXT, self.shape[:-1])
        dtype = self.cells(np.empty((0, 0 if self.pointer else self.nbytes), np.uint8))[0].dtype
        return Feature("value", dtype, (None,) if self.pointer else self.shape)

    def cells(self, data: Bytes) -> tuple[Array, Array]:
        """The values in some cells, given as rows of bytes, and which of those are null."""
        if self.written:
            return self._read(_texts(data, self.nbytes))
        shape = self.shape if not self.pointer else (data.shape[1] // np.dtype(CELL_TYPES[self.code]).itemsize,)
        if self.code == "A":
            return _texts(data, shape[-1]).reshape(len(data), *shape[:-1]), np.zeros(len(data), bool)
        if self.code == "X":
            bits = np.unpackbits(data, axis=1, count=None if self.pointer else math.prod(shape)).astype(bool)
            return bits if self.pointer else bits.reshape(len(data), *shape), np.zeros(len(data), bool)
        stored = (
            np.ascontiguousarray(data).view(CELL_TYPES[self.code])[:, : math.prod(shape)].reshape(len(data), *shape)
        )
        if self.code == "L":
            return stored == ord("T"), stored == 0
        stored = stored.astype(stored.dtype.newbyteorder("="))
        return self._scaled(stored), np.isnan(stored) if stored.dtype.kind in "fc" else stored == self.null

    def _read(self, texts: Array) -> tuple[Array, Array]:
        """The numbers that the cells of an ASCII table spell, and which of them are null."""
        words = [text.strip() for text in texts.tolist()]
        missing = np.array([word in ("", self.null) for word in words], bool)
        words = ["0" if lacks else word.upper().replace("D", "E") for word, lacks in zip(words, missing, strict=True)]
        if self.code == "I":
            return self._scaled(np.array(list(map(int, words)), np.int64)), missing
        numbers = [float(word) / (10**self.decimals if word.lstrip("+-").isdigit() else 1) for word in words]
        return self._scaled(np.array(numbers, np.float64)), missing

    def _scaled(self, stored: Array) -> Array:
        size, kind = stored.dtype.itemsize, stored.dtype.kind
        if (self.scale, self.zero) == (1, 0):
            return stored
        if self.scale == 1 and kind in "iu" and self.zero == (-128 if kind == "u" else 2 ** (8 * size - 1)):
            flipped = stored.view(f"u{size}") ^ np.array(2 ** (8 * size - 1), f"u{size}")
            return np.asarray(flipped.view(f"{'i' if kind == 'u' else 'u'}{size}"))
        return np.asarray(stored.astype(np.result_type(stored.dtype, np.float64)) * self.scale + self.zero)


def _texts(data: Bytes, width: int) -> Array:
    strings = np.ascontiguousarray(data).view(f"S{width}").ravel().tolist() if width else [b""] * len(data)
    return np.array([string.partition(b"\0")[0].rstrip().decode(errors="replace") for string in strings], object)


@dataclass(frozen=True)
class _Table:
    """The table of one file. `heap` is the range of the file that holds cells of any length."""

    hdu: Hdu
    primary: Header
    count: int
    row_nbytes: int
    heap: range
    columns: dict[str, _Column]


def _described(hdu: Hdu, primary: Header, file_size: int) -> _Table:
    header, offset = hdu.header, hdu.data_offset
    if header.get("ZTABLE") is True:
        raise header.error("compressed tables are not supported", "Unpack the file with funpack.")
    count, row_nbytes = header.integer("NAXIS2"), header.integer("NAXIS1", least=1)
    end = offset + count * row_nbytes + header.integer("PCOUNT", 0)
    if end > file_size:
        raise header.error(f"cut short: expected {end:,} bytes, found {file_size:,}")
    columns, start = [], 0
    numbers = range(1, header.integer("TFIELDS", least=1, most=999) + 1)
    for number in numbers:
        columns.append(column := _column(header, number, start))
        if (start := column.start + column.nbytes) > row_nbytes:
            raise header.error(f"column {number} ends at byte {start:,} of a row of {row_nbytes:,}")
    names = distinct_names(str(header.get(f"TTYPE{number}", "")).strip() for number in numbers)
    heap = range(offset + header.integer("THEAP", count * row_nbytes), end)
    return _Table(hdu, primary, count, row_nbytes, heap, dict(zip(names, columns, strict=True)))


def _column(header: Header, number: int, start: int) -> _Column:
    null = header.get(f"TNULL{number}")
    scaling = header.real(f"TSCAL{number}", 1), header.real(f"TZERO{number}", 0)
    if header.text("XTENSION") == "TABLE":
        if not (found := _ASCII.fullmatch(form := header.text(f"TFORM{number}"))):
            raise header.error(f"TFORM{number} cannot be {form!r}")
        code, width, start = found[1], int(found[2]), header.integer(f"TBCOL{number}", least=1) - 1
        shape: tuple[int, ...] = (width,) if code == "A" else ()
        return _Column(start, width, code, shape, *scaling, str(null).strip(), "", code != "A", int(found[3] or 0))
    repeat, pointer, code = column_form(header, number)
    shape, null = (repeat,) if repeat != 1 or code == "A" else (), null if type(null) is int else None
    if pointer and repeat:
        return _Column(start, cell_bytes(1, pointer), code, shape, *scaling, null, pointer)
    if _SHAPE.fullmatch(stated := header.text(f"TDIM{number}")):
        lengths = tuple(map(int, reversed(stated[1:-1].split(","))))
        fits = math.prod(lengths) == repeat or (0 < math.prod(lengths) < repeat and code != "A")
        shape = lengths if fits and repeat > 1 else shape
    return _Column(start, cell_bytes(repeat, code), code, shape, *scaling, null)


def _header_values(tables: dict[int, _Table], file_count: int, keyword: str) -> list[Value]:
    """Each file's value of a keyword, from the header of its table or else from the primary one."""
    found = (tables.get(number) for number in range(file_count))
    return [table.hdu.header.get(keyword, table.primary.get(keyword)) if table else None for table in found]


class FitsRows(RowTable):
    """The rows of the chosen table of each file, and on request "header/KEYWORD".

    A single value that equals TNULL or is NaN is an empty cell. Within arrays of integers, TNULL stays as it is.
    """

    def __init__(self, catalog: Catalog, choice: Choice, options: Options) -> None:
        self.files, self._catalog, self._choice, self.narrowed = catalog.files, catalog, choice, choice is not None
        found = self.files.map(self._found, range(len(self.files)))
        self._tables = {number: table for number, table in enumerate(found) if isinstance(table, _Table)}
        counts = np.array([table.count if isinstance(table, _Table) else 0 for table in found], np.int64)
        problems = {number: error for number, error in enumerate(found) if isinstance(error, DataError)}
        self.damage = leave_out(problems, counts, options.skip_bad)
        self.first_samples = np.append(0, counts.cumsum())
        self.features = common_features(
            (self.files.paths[number], {name: column.feature() for name, column in table.columns.items()})
            for number, table in self._tables.items()
        )
        self._keywords = Keywords(partial(_header_values, self._tables, len(self.files)))
        self._summed = {number for number, table in self._tables.items() if table.hdu.checksum != NO_CHECKSUM}
        self._faults: dict[int, str | None] = {}  # of the sums that have been compared, so that each is read once

    def feature(self, name: str) -> Feature | None:
        return self.features.get(name) or self._keywords.feature(name)

    def has_sums(self) -> bool:
        return self.files.has_sums or bool(self._summed)

    def check_sums(self, file_number: int) -> None:
        self.files.check_sum(file_number)
        if file_number not in self._summed:
            return
        hdu = self._tables[file_number].hdu
        if file_number not in self._faults:
            with self.files.open(file_number) as file:
                self._faults[file_number] = datasum_fault(file, hdu.data_offset, hdu.nbytes, hdu.checksum)
        if fault := self._faults[file_number]:
            raise hdu.header.error(f"the table is damaged: {fault}", f"{RENEW_DATASUM}.")

    def further_features(self) -> dict[str, bool]:
        """The other HDUs with data, which no row can take along."""
        return {
            f"hdu/{hdu['name'] or number}": False
            for layout in self._catalog.layouts
            for number, hdu in enumerate(layout["hdus"])
            if hdu["kind"] != "empty" and number != table_number(layout, self._choice)
        }

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        numbers, rows = self.locate(indices)
        stored = [name for name in names if name in self.features]
        pieces: dict[str, list[Any]] = {name: [] for name in stored}
        order, nbytes = list[Array](), 0
        for number, picks in groups(numbers) if stored else ():
            data = self._rows(number, rows[picks])
            order, nbytes = [*order, picks], nbytes + data.nbytes
            for name in stored:
                pieces[name].append(self._cells(name, number, data, indices[picks]))
        places = np.concatenate(order).argsort() if order else indices[:0]
        columns = {name: joined(pieces[name], places) for name in stored}
        columns |= {name: self._keywords.read(name, numbers) for name in names if name not in columns}
        return columns, nbytes

    def _found(self, number: int) -> _Table | DataError:
        layout = self._catalog.layouts[self._catalog.layout_ids[number]]
        if (wanted := table_number(layout, self._choice)) is None:
            cause = f"no table in HDU {self._choice!r} ({list_hdus(layout['hdus'])})"
            advice = "Choose one with hdu=, or leave the file out."
            return DataError(cause, path=self.files.paths[number], advice=advice)
        try:
            with self.files.open(number) as file:
                hdus = list(islice(hdus_of(file), wanted + 1))
                if len(hdus) <= wanted:
                    raise unsound_index(self._catalog, number)
                return _described(hdus[wanted], hdus[0].header, file.size)
        except Unavailable:
            raise
        except DataError as error:
            return error

    def _rows(self, number: int, rows: Array) -> Bytes:
        """Some rows of a file's table as bytes. Neighbours take one read."""
        table = self._tables[number]
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        sizes = np.diff(firsts, append=len(rows)) * table.row_nbytes
        data = self._ranges(number, table.hdu.data_offset + rows[firsts] * table.row_nbytes, sizes)
        return data.reshape(len(rows), table.row_nbytes)

    def _ranges(self, number: int, offsets: Array, sizes: Array) -> Bytes:
        data = np.empty(sizes.sum(), np.uint8)
        self.files.read_ranges(np.full(len(sizes), number), offsets, sizes, data, sizes.cumsum() - sizes)
        return data

    def _cells(self, name: str, number: int, data: Bytes, indices: Array) -> Array | list[Any]:
        if (column := self._tables[number].columns.get(name)) is None:
            return [None] * len(data)
        data, dtype = data[:, column.start : column.start + column.nbytes], self.features[name].dtype
        if column.pointer:
            return self._from_heap(column, number, data, indices, dtype)
        try:
            values, missing = column.cells(data)
        except (ValueError, OverflowError) as error:
            cause = f"the column {name!r} holds what is no number, in this row or soon after: {error}"
            raise self.blame(int(indices[0]), cause, COPY_AGAIN) from None
        if dtype.hasobject:
            return list(values.tolist())
        values = self._widened(values, missing, dtype, indices)
        return with_gaps(values, missing) if values.ndim == 1 and dtype.kind != "c" else _with_nan(values, missing)

    def _widened(self, values: Array, missing: Array, dtype: np.dtype[Any], indices: Array) -> Array:
        """The values of some samples in the dtype that their column has over all files."""
        is_widened = dtype.kind == "f" and values.dtype.kind in "iu"
        if is_widened and (at := first_rounded(np.where(missing, 0, values))) is not None:
            raise self.blame(int(indices[at // values[0].size]), WOULD_ROUND, ONE_SCHEMA)
        return values.astype(dtype)

    def _from_heap(self, column: _Column, number: int, data: Bytes, indices: Array, dtype: np.dtype[Any]) -> list[Any]:
        heap = self._tables[number].heap
        counts, offsets = np.ascontiguousarray(data).view(POINTER_TYPES[column.pointer]).astype(np.float64).T
        sizes = np.ceil(counts / 8) if column.code == "X" else counts * np.dtype(CELL_TYPES[column.code]).itemsize
        if (outside := (sizes > 0) & (offsets + sizes > len(heap))).any():
            raise self.blame(int(indices[outside.argmax()]), "a cell lies outside the table's heap", COPY_AGAIN)
        sizes, offsets = sizes.astype(np.int64), np.where(sizes > 0, heap.start + offsets, 0).astype(np.int64)
        found = []
        for row, cell in enumerate(np.split(self._ranges(number, offsets, sizes), sizes.cumsum()[:-1])):
            values, missing = column.cells(cell[np.newaxis])
            if column.code == "A":
                found.append(values[0])
            else:
                values = self._widened(values, missing, dtype, indices[row:])
                found.append(_with_nan(values, missing)[0, : int(counts[row])])
        return found


def _with_nan(values: Array, missing: Array) -> Array:
    """Arrays with NaN for their nulls. Among integers, those keep the value of TNULL."""
    return np.where(missing, np.nan, values) if values.dtype.kind == "f" and missing.any() else values
