"""The rows of Parquet files as a table."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.codecs.cards import as_column
from indexers.contract import TEXT, Catalog, Column, Feature
from indexers.formats.catalogs import column_at, groups, unsound_index
from indexers.formats.columnar.rows import RowTable, common_features, joined
from indexers.formats.parquet.arrow import arrow, as_blobs, as_values, explained
from indexers.formats.parquet.blocks import Blocks, Chunk

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class ParquetTable(RowTable):
    """The rows of some files. A column that some of them lack is missing in their rows."""

    def __init__(self, catalog: Catalog, origins: Sequence[str]) -> None:
        self.files, self._layout_ids, self._blocks = catalog.files, catalog.layout_ids, Blocks(catalog.files)
        self._columns = [{one["name"]: one for one in layout["columns"]} for layout in catalog.layouts]
        self._row_bytes, counts = [], []
        for number, numbers in enumerate(np.split(catalog.numbers, catalog.number_starts[1:-1])):
            if not (len(numbers) and numbers[0] > 0 and numbers.min() >= 0):
                raise unsound_index(catalog, number)
            self._row_bytes.append(int(numbers[0]))
            counts.append(numbers[1:])
        self.first_samples = np.cumsum([0, *map(np.sum, counts)], dtype=np.int64)
        self._first_groups = np.cumsum([0, *map(len, counts)])
        self._first_rows = np.append(0, np.concatenate(counts).cumsum())  # of each group

        has_rows = np.diff(self.first_samples) > 0  # a file without any has no pictures to tell its kind of column
        numbers = np.flatnonzero(has_rows | ~has_rows.any())
        firsts = np.sort(numbers[np.unique(self._layout_ids[numbers], return_index=True)[1]]).tolist()
        in_use = [(self.files.paths[number], self._columns[self._layout_ids[number]]) for number in firsts]
        described = [column for _, columns in in_use for column in columns.values()]
        typed = {column["name"] for column in described if column["content"] != "nothing"}
        self._features = common_features([(path, _features(columns, typed)) for path, columns in in_use])
        listed = {column["name"] for column in described if column["listed"]}
        self.features = {name: feature for name, feature in self._features.items() if name in listed}
        partitions = _partitions(self.files.paths, origins)
        self._partitions = {name: column for name, column in partitions.items() if name not in self._features}
        self.features = {**self.features, **{name: feature for name, (feature, _) in self._partitions.items()}}
        strings = (column for column in described if column["content"] in ("picture", "bytes"))
        self._blobs = {column["name"] for column in strings if column["content"] == "picture" or not column["shape"]}

    def feature(self, name: str) -> Feature | None:
        return self.features.get(name) or self._features.get(name)

    def further_features(self) -> dict[str, bool]:
        return {name: True for columns in self._columns for name, column in columns.items() if column["unread"]}

    def rows_read_together(self) -> int:
        rows = np.sort(np.diff(self._first_rows))
        return int(rows[rows.cumsum().searchsorted(len(self) / 2)]) if len(self) else 1  # the median sample's group

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        order = indices.argsort(kind="stable")
        ascending, places = indices[order], order.argsort()
        runs = [(group, ascending[at]) for group, at in groups(self._first_rows.searchsorted(ascending, "right") - 1)]
        columns: dict[str, Column] = {}
        nbytes = 0
        for name in names:
            if name in self._partitions:
                columns[name] = column_at(self._partitions[name][1], self.locate(indices)[0])
                continue
            found = self.files.map(partial(self._pieces, name), runs)
            pieces, nbytes = [piece for some, _ in found for piece in some], nbytes + sum(read for _, read in found)
            if name in self._blobs:
                columns[name] = as_blobs(pieces, places, self.blame_among(indices), arena)
            else:
                columns[name] = joined(self._values(name, pieces, ascending), places)
        return columns, nbytes

    def _pieces(self, name: str, run: tuple[int, Array]) -> tuple[list[Any], int]:
        """A column's rows for some ascending indices in one group, and the bytes read."""
        group, indices = run
        number = int(self._first_groups.searchsorted(group, "right")) - 1
        if (column := self._columns[self._layout_ids[number]].get(name)) is None:
            return [arrow().nulls(len(indices))], 0
        first, stop = self._first_rows[group : group + 2].tolist()
        in_file = group - int(self._first_groups[number])
        chunk = Chunk(number, in_file, column["leaf"], stop - first, self._row_bytes[number])
        return self._blocks.take(chunk, indices - first)

    def _values(self, name: str, pieces: list[Any], indices: Array) -> list[Any]:
        if pieces[1:] and all(piece.type == pieces[0].type for piece in pieces):
            pieces = [arrow().concat_arrays(pieces)]
        values = []
        for piece, own in zip(pieces, np.split(indices, np.cumsum(list(map(len, pieces)))), strict=False):
            with explained(self.files.paths[self.locate(own[:1])[0][0]], f"column {name!r}"):
                values.append(as_values(piece, self._features[name], self.blame_among(own)))
        return values


def _partitions(paths: Sequence[str], origins: Sequence[str]) -> dict[str, tuple[Feature, Array]]:
    """The columns that Spark and others keep in the names of folders, as in "year=2020/", with each file's value."""
    tops = [re.sub(r"[^/]*[*?].*", "", origin, flags=re.DOTALL).rstrip("/") + "/" for origin in origins]
    below = (next((path.removeprefix(top) for top in tops if path.startswith(top)), "") for path in paths)
    found = [dict(re.findall(r"([^/=]+)=([^/]*)/", path)) for path in below]
    columns = {}
    for name in dict.fromkeys(name for pairs in found for name in pairs):
        texts = [None if pairs.get(name, _NO_VALUE) == _NO_VALUE else unquote(pairs[name]) for pairs in found]
        are_whole = all(text is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in texts)
        columns[name] = as_column([int(text) if text and are_whole else text for text in texts])
    return columns


def _features(columns: dict[str, dict[str, Any]], typed: set[str]) -> dict[str, Feature]:
    """The features of a file's columns. One that has only nulls here is left to the files in which it is `typed`."""
    return {
        name: Feature(
            "picture" if column["content"] == "picture" else "value",
            TEXT if column["content"] == "text" else np.dtype(column["dtype"]),
            tuple(column["shape"]),
            classes=column["classes"] and tuple(column["classes"]),
        )
        for name, column in columns.items()
        if column["content"] != "nothing" or name not in typed
    }
