"""From a file to the text of its cells, by column.

The text may be UTF-8, with or without a BOM, or UTF-16, and have any line ends. Titles, notes and comments above the
header are left out, as are blank rows, spaces around cells, and empty columns without a name. A row of units under the
header and a total in the last row are left out with a warning.

DuckDB parses the rows. It is told the delimiter and where they begin, since its own guess drops the header of a file
with semicolons and decimal commas, and takes a file with one ragged row for a single column.
"""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, repeat
from operator import is_not
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from indexers.base.errors import DataError, Unavailable, warn
from indexers.base.extras import import_extra
from indexers.base.limits import TABLE_BYTES, TABLE_COLUMNS
from indexers.formats.columnar.rows import distinct_names
from indexers.formats.csv.values import filled, is_number
from indexers.storage.files import File

_DELIMITERS = "\t;,|"  # of those that fit equally well, the first
_HEAD_ROWS, _LONGEST_ROW = 100, 2**24
_COMMENTS = re.compile(r"(?:\s*\n)?(?:#(?![\w,;\t]).*\n+)*(?=#)")  # all but the last, which may be the header
_END = "\x02"  # a last row of ours. If a quote is never closed, DuckDB drops the rest without a word
_KEY_NAMES = {"id", "name", "file", "filename", "path", "image", "index", "key"}
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|totaal|totale):?", re.IGNORECASE)
_CHECK_ROW = "Give it a cell for each column, and put a cell in quotes if it holds the delimiter."


@dataclass(frozen=True)
class Cells:
    """The rows of a file that are not blank, without spaces around their cells. `damage` has those left out."""

    delimiter: str
    columns: dict[str, list[str]]
    count: int
    damage: list[DataError]


class _Row(NamedTuple):
    cells: list[str]
    start: int  # in the text
    end: int


def read_cells(file: File, skip_bad: bool) -> Cells:
    """A file's cells. The names are those of its header, or `column0` and so on if it has none."""
    text = _text_of(file)
    heads = {delimiter: list(islice(_rows(text, delimiter), _HEAD_ROWS)) for delimiter in _DELIMITERS}
    delimiter = max(heads, key=lambda delimiter: _fit(heads[delimiter]))
    if not _fit(heads[delimiter]):
        delimiter = "\x1f"  # a single column
        heads[delimiter] = list(islice(_rows(text, delimiter), _HEAD_ROWS))
    if not (head := heads[delimiter]):
        raise DataError("the table has no header and no rows", path=file.path, advice="Save it again.")
    names, start = _header(head, file.path)
    width = max(len(row.cells) for row in head)
    TABLE_COLUMNS.check(width, path=file.path)
    body = "\n" * text.count("\n", 0, start) + text[start:]  # so that DuckDB counts the file's lines
    del text
    return _checked(_parsed(body, delimiter, width, file.path), names, delimiter, file.path, skip_bad)


def _text_of(file: File) -> str:
    TABLE_BYTES.check(file.size, path=file.path)
    file.will_read_through()
    data = file.read(0, file.size)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        place = f"line {error.object.count(10, 0, error.start) + 1}"
        advice = 'Save the file as UTF-8, which Excel calls "CSV UTF-8".'
        raise DataError("this is not UTF-8 text", path=file.path, place=place, advice=advice) from None
    if (at := text.find("\0")) >= 0:
        place = f"line {text.count(chr(10), 0, at) + 1}"
        raise DataError("the text has a zero byte", path=file.path, place=place, advice="Copy or save the file again.")
    text = text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").removesuffix("\x1a")
    comments = _COMMENTS.match(text)
    return "\n" * comments[0].count("\n") + text[comments.end() :] if comments else text


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """The first rows that are not blank."""
    lines, start = io.StringIO(text[:_LONGEST_ROW]), 0
    with suppress(csv.Error):  # DuckDB reads a longer cell, or says what is wrong with it
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            if any(cells := [cell.strip() for cell in cells]):
                yield _Row(cells, start, lines.tell())
            start = lines.tell()


def _fit(rows: list[_Row]) -> int:
    """How many rows have the usual number of cells, or 0 if that is one."""
    counts = Counter(len(row.cells) for row in rows)
    usual = max(counts, key=lambda width: counts[width] * min(width, 3), default=1)
    return counts[usual] if usual > 1 else 0


def _header(head: list[_Row], path: str) -> tuple[list[str], int]:
    """The names of the columns, and where the rows begin. A title or a note above the header fills few of its cells."""
    counts = [sum(map(bool, row.cells)) for row in head]
    usual = max(Counter(counts).items(), key=lambda seen: seen[1] * min(seen[0], 3))[0]
    width = Counter(len(row.cells) for row in head).most_common(1)[0][0]

    def is_title(at: int) -> bool:
        cells = head[at].cells
        is_comment = cells[0].startswith("#") and head[at + 1 :] and not any(map(is_number, head[at + 1].cells))
        if is_comment and (cells[0][1:2] == " " or len(cells) != width):
            return True
        if head[at + 3 :] and head[at].end < head[at + 1].start and _is_names(head[at + 1].cells, head[at + 2 :]):
            return True  # it stands apart, above a header
        return 2 * (counts[at] + (not cells[0])) <= usual or (counts[at] == 1 < width - 1 and usual > 1)

    at = next((at for at in range(len(head)) if not is_title(at)), 0)
    first, below = head[at], [row.cells for row in head[at + 1 :]]
    if _is_data(first.cells, below):
        names = [f"column{number}" for number in range(len(first.cells))]
        warn(f"{path}: its first row reads like data and not like a header, so the columns are column0 and so on.")
        return names, first.start
    names = [first.cells[0].removeprefix("# "), *first.cells[1:]]
    if below[1:] and _is_units(below[0], below[1:]):
        warn(f"{path}: the row under the header is left out, since it reads like units: {below[0]!r:.100}.")
        return names, head[at + 1].end
    return names, first.end


def _beside_columns(cells: list[str], below: list[list[str]]) -> list[tuple[str, list[str]]]:
    """Each cell of a row with the cells below it, without the empty ones."""
    columns = ([row[at] for row in below if row[at:] and row[at]] for at in range(len(cells)))
    return [(cell, column) for cell, column in zip(cells, columns, strict=True) if cell and column]


def _is_names(cells: list[str], below: list[_Row]) -> bool:
    """Whether a row is full, and has only words above the columns of numbers, of which there are some."""
    pairs = _beside_columns(cells, [row.cells for row in below])
    above_numbers = [cell for cell, column in pairs if all(map(is_number, column))]
    words = [cell for cell in filled(cells) if cell[0].isalpha() and not is_number(cell)]
    return bool(above_numbers) and words == cells


def _is_units(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row has words above numbers, and nothing of its own above text."""
    pairs = [(cell, all(map(is_number, column))) for cell, column in _beside_columns(cells, below)]
    words = [cell for cell, is_above_numbers in pairs if is_above_numbers]
    others = [cell for cell, is_above_numbers in pairs if not is_above_numbers]
    is_blank = not filled(word for word in words if word != "-") and "-" not in words
    return not (is_blank or any(map(is_number, words))) and all(cell[0] in "-([" for cell in others)


def _is_total(row: list[str], columns: list[list[str]]) -> bool:
    """Whether a last row is a spreadsheet's total: it says so, and has an empty cell or a column's sum."""
    if not _TOTAL.fullmatch(next(filter(None, row))):
        return False
    for column in columns:
        with suppress(ValueError):
            *numbers, last = (float(cell.replace(",", ".")) for cell in column if cell)
            if numbers[1:] and math.isclose(sum(numbers), last, rel_tol=1e-3):
                return True
    return any(not cell and all(column[:-1]) for cell, column in zip(row, columns, strict=True))


def _is_data(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row is like those below it: numbers above all columns of numbers, or a file's name above others."""
    named = [cell for cell in cells if cell]
    if not below or cells[0].lower() in _KEY_NAMES or (named[1:] and named == list(map(str, range(len(named))))):
        return False  # pandas numbers the columns that have no names
    pairs = _beside_columns(cells, below)
    if above_numbers := [cell for cell, column in pairs if all(map(is_number, column))]:
        is_rising = above_numbers[1:] and above_numbers == sorted(set(above_numbers))
        are_years = is_rising and all(re.fullmatch(r"(19|20)\d\d", cell) for cell in above_numbers)
        return all(map(is_number, above_numbers)) and not are_years
    suffixes = ((re.search(r"\.\w{3,4}$", cell), column) for cell, column in pairs)
    return any(suffix and all(other.endswith(suffix[0]) for other in column) for suffix, column in suffixes)


def _parsed(body: str, delimiter: str, width: int, path: str) -> Iterator[list[Any]]:
    """Each column's cells, with None where a row has ended. One column more shows the rows that are too long."""
    duckdb = import_extra("duckdb", "tables", "CSV and TSV files")
    with TemporaryDirectory(prefix="gpudata-table-") as folder:
        settings = {"temp_directory": folder, "autoinstall_known_extensions": False, "threads": 1}
        Path(copy := f"{folder}/rows.csv").write_bytes(f"{body}\n{_END}\n".encode(errors="replace"))
        with duckdb.connect(config=settings) as database:
            try:
                database.read_csv(
                    copy,
                    columns={f"c{number}": "VARCHAR" for number in range(width + 1)},
                    auto_detect=False,
                    header=False,
                    delimiter=delimiter,
                    quotechar='"',
                    escapechar='"',
                    na_values="\x01",  # so that an empty cell differs from none
                    null_padding=True,
                    parallel=False,
                    max_line_size=_LONGEST_ROW,
                ).create("cells")
            except (duckdb.OutOfMemoryException, duckdb.IOException) as error:  # it reads only our own copy
                cause = f"the table cannot be parsed now: {str(error).splitlines()[0]:.200}"
                advice = "The file may well be sound. Give the job more memory, open files or room in TMPDIR."
                raise Unavailable(cause, path=path, advice=advice) from None
            except duckdb.Error as error:
                raise _unparsed(str(error), path) from None
            for number in range(width + 1):
                column = database.execute(f"SELECT c{number} FROM cells").fetchnumpy()[f"c{number}"]
                *cells, last = column.tolist() or [None]
                if number == 0 and last != _END:
                    line = body.count("\n", 0, body.replace('""', "  ").rfind('"')) + 1
                    raise _unparsed(f"unterminated quote. Line: {line}", path)
                yield cells


def _unparsed(message: str, path: str) -> DataError:
    line = re.search(r"Line: (\d+)", message)
    cause, advice = f"the table cannot be parsed: {message.splitlines()[0]:.200}", "Save it again as CSV."
    if "Expected Number of Columns" in message:
        cause, advice = "this row has more cells than the header", _CHECK_ROW
    elif "unterminated quote" in message:
        cause, advice = "a quote is not closed where its cell ends", 'Close it, and write a quote within a cell as "".'
    return DataError(cause, path=path, place=line and f"line {line[1]}", advice=advice)


def _checked(parsed: Iterator[list[Any]], names: list[str], delimiter: str, path: str, skip_bad: bool) -> Cells:
    """The cells of the parsed columns, without blank rows and a total. A row of the wrong length is damage."""
    columns, lengths, used = [], np.zeros(1, np.int64), np.zeros(1, np.int64)
    for number, cells in enumerate(parsed, 1):
        if None in cells:
            lengths = lengths + np.fromiter(map(is_not, cells, repeat(None)), bool, len(cells))
            cells = [cell or "" for cell in cells]
        else:
            lengths = lengths + 1
        cells, shared = list(map(str.strip, cells)), dict[str, str]()
        columns.append(list(map(shared.setdefault, cells, cells)))  # so that equal cells take their memory once
        used = np.where(np.fromiter(map(bool, columns[-1]), bool, len(cells)), number, used)
    needed = max(number for number, name in enumerate(names, 1) if name)
    lengths = np.broadcast_to(lengths, used.shape)
    wrong = (used > 0) & ((lengths < needed) | (used > len(names)))
    damage = []
    for at, row in zip(np.flatnonzero(wrong).tolist(), (np.cumsum(used > 0) - 1)[wrong].tolist(), strict=True):
        spelled = delimiter.join(column[at] for column in columns[: lengths[at]])
        cause = f"the header has {len(names)} cells, but this row has {lengths[at]}: {spelled!r:.100}"
        damage.append(DataError(cause, path=path, place=f"row {row}", advice=_CHECK_ROW))
        if not skip_bad:
            raise damage[0]
    kept = np.flatnonzero((used > 0) & ~wrong).tolist()
    if len(kept) < len(used):
        columns = [[column[at] for at in kept] for column in columns]
    if kept[1:] and _is_total(last := [column[-1] for column in columns], columns):
        warn(f"{path}: the last row is left out, since it is a total: {last[: len(names)]!r:.100}.")
        columns, kept = [column[:-1] for column in columns], kept[:-1]
    named = zip(distinct_names(names), names, columns, strict=False)
    return Cells(delimiter, {new: column for new, name, column in named if name or any(column)}, len(kept), damage)
