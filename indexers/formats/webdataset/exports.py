"""Exports to WebDataset: a member for each field of a sample, and the table that reads them back."""

import json
import re
import tarfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.names import is_side_folder
from indexers.codecs.cards import Cards
from indexers.codecs.pictures.writing import suffix_of
from indexers.contract import Arrays, Blobs, Column, Feature, Table
from indexers.formats.base import Format
from indexers.formats.webdataset.table import Shards
from indexers.formats.writers import (
    NAMES,
    RECORD,
    Buffers,
    FileWriter,
    Further,
    Shape,
    Shard,
    ShardWriter,
    SideFeatures,
    StoredField,
    Trimmings,
    holds_strings,
    strings_encoding,
)

_BLOCK = 512
_ENDINGS = {"scalar": "cls", "text": "txt", "list": "json", "texts": "json", "bytes": "bin"}
_LISTS = ("list", "texts")
_CUSTOMARY = {("image", "picture"), ("label", "scalar")}  # fields whose members other loaders know by the ending alone
_NOTHING = "none"  # the suffix of the empty member that keeps a sample which lacks every field
_ESCAPED_IN_KEY = re.compile(r"%|\.(?!.*/)|^_(?=_)")
_NO_TRIMMINGS = Trimmings(Cards(), b"", None, None)


class _Archive(Shard):
    def end(self) -> Buffers:
        return [bytes(2 * _BLOCK)]


class SampleWriter(ShardWriter):
    """The writer of tar shards. A field's `feature` has the "suffix" of its members.

    Integers become `NAME.cls`, text `NAME.txt`, lists of strings `NAME.json`, and other arrays and numbers `NAME.npy`.
    Bytes become `NAME`, or `NAME.bin` if that suffix has a meaning. "image" and "label" go without their names, as
    other loaders expect, and a field that is named as its suffix would be keeps that name. A missing value has no
    member.
    """

    keeps_pictures = keeps_missing = keeps_names = True
    suffix = ".tar"

    def __init__(self, formats: Mapping[str, Format]) -> None:
        writers = (format.writer("files") for format in formats.values() if "files" in format.export_layouts)
        self._arrays = next(writer for writer in writers if isinstance(writer, FileWriter) and writer.is_general)
        self._formats = list(formats.values())

    def shard(self, fields: Mapping[str, StoredField], compress: str | None) -> Shard:
        return _Archive()

    def encoding(self, kind: str, dtype: np.dtype[Any], shape: Shape, value: Any) -> str | None:
        if holds_strings(dtype, shape):
            return strings_encoding(shape, value)
        if dtype.kind in "iu" and dtype != np.uint64 and shape == ():
            return "scalar"
        return self._arrays.encoding(kind, dtype, shape, value)

    def feature(self, name: str, dtype: np.dtype[Any], shape: Shape, encoding: str) -> dict[str, Any]:
        return {}

    def completed(self, fields: Mapping[str, StoredField], example_of: Callable[[str], Any]) -> dict[str, StoredField]:
        """Each field with its members' suffix. It is one for all samples, since loaders look members up by it."""
        suffixes: dict[str, str] = {}
        for name, stored in fields.items():
            suffix = self._suffix(name, stored.encoding, example_of(name))
            while suffix in (*suffixes.values(), _NOTHING):
                suffix = f"f{len(suffixes)}_{suffix}" if "." in suffix else f"f{len(suffixes)}.{suffix}"
            suffixes[name] = suffix
        return {name: replace(stored, feature={"suffix": suffixes[name]}) for name, stored in fields.items()}

    def _suffix(self, name: str, encoding: str, example: Any) -> str:
        """The suffix for a field's members. A picture's comes from the `example`, which is one stored value."""
        word = re.sub(r"[^a-z0-9_.-]", "_", name.lower())[:60].strip("_.") or "field"
        stem, _, own = word.rpartition(".")
        named_like = next((format for format in self._formats if format.is_named_like(f"key.{word}")), None)
        if encoding == "picture":
            ending = suffix_of(example)[1:] if isinstance(example, bytes) else "png"
            if named_like and named_like.is_pictures:
                return word if ending in (own, own.replace("e", "")) else f"{stem}.{ending}".lstrip(".")
        elif encoding == "array":
            ending = self._arrays.file(np.zeros(1), _NO_TRIMMINGS)[0][1:]
        elif encoding == "bytes" and not named_like and own not in _ENDINGS.values():
            return word  # as mp3 or pth, which its readers know
        else:
            ending = own if (encoding, own) == ("text", "json") else _ENDINGS[encoding]
        return ending if (name, encoding) in _CUSTOMARY else word if own == ending else f"{word}.{ending}"

    def records(
        self, fields: Mapping[str, StoredField], columns: Mapping[str, Any], further: Mapping[int, Further]
    ) -> bytes:
        parts: list[Any] = []
        for row, name in enumerate(columns[NAMES]):
            key, before = _key(name), len(parts)
            for field, stored in fields.items():
                column = columns[field]
                if (value := column[row, ...] if isinstance(column, np.ndarray) else column[row]) is not None:
                    parts += _member(f"{key}.{_suffix_of(stored)}", self._content(stored.encoding, value))
            if len(parts) == before:
                parts += _member(f"{key}.{_NOTHING}", [])
        return b"".join(parts)

    def _content(self, encoding: str, value: Any) -> Buffers:
        if encoding == "scalar":
            return [b"%d" % value]
        if encoding in _LISTS:
            return [json.dumps([one.decode(errors="surrogateescape") for one in value]).encode()]
        return self._arrays.file(value, _NO_TRIMMINGS)[1] if encoding == "array" else [value]

    def stored_names(self, fields: Mapping[str, StoredField]) -> tuple[str, ...]:
        return (*map(_name_of, fields.values()), _NOTHING)

    def read_back(self, table: Table, fields: Mapping[str, StoredField], side: SideFeatures | None) -> Table:
        assert isinstance(table, Shards)
        return _ExportedSamples(table, fields, side)


def _key(name: str) -> str:
    """The key for a sample's name. Characters that would end the key or hide the member are escaped, as `%2E`."""
    steps = _ESCAPED_IN_KEY.sub(lambda found: f"%{ord(found[0]):02X}", name).split("/")
    return "/".join(f"%{ord(step[0]):02X}{step[1:]}" if is_side_folder(step) else step for step in steps)


def _member(name: str, content: Buffers) -> Buffers:
    info = tarfile.TarInfo(name)
    info.size = sum(map(len, content))
    return [info.tobuf(tarfile.PAX_FORMAT, "utf-8"), *content, bytes(-info.size % _BLOCK)]


def _suffix_of(stored: StoredField) -> str:
    return str((stored.feature or {})["suffix"])


def _name_of(stored: StoredField) -> str:
    """The feature of the shards that a field is restored from."""
    return _suffix_of(stored) + ("" if stored.encoding in ("picture", "array", "scalar") else "/bytes")


def shards_of(table: Table) -> Shards:
    shards = table.shards if isinstance(table, _ExportedSamples) else table
    assert isinstance(shards, Shards)
    return shards


class _ExportedSamples(Table):
    """The samples of `shards`, with an export's fields for features."""

    def __init__(self, shards: Shards, fields: Mapping[str, StoredField], side: SideFeatures | None) -> None:
        self.shards, self._fields, self._side = shards, fields, side
        shards.files.paths.quoted = True
        self.files, self.first_samples = shards.files, shards.first_samples
        self.features = {name: stored.as_feature() for name, stored in fields.items()}

    def feature(self, name: str) -> Feature | None:
        known = self.features.get(name) or (self._side and self._side.feature(name))
        return known or (None if name.endswith("/header") else self.shards.feature(name))

    def listed_keys(self) -> frozenset[str] | None:
        return frozenset() if self._side and self._side.feature(RECORD) and RECORD not in self.features else None

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        found = {name: self._column(name, indices, arena) for name in names}
        return {name: column for name, (column, _) in found.items()}, sum(nbytes for _, nbytes in found.values())

    def _column(self, name: str, indices: Array, arena: Arena) -> tuple[Column, int]:
        stored = self._fields.get(name)
        if not stored and self._side and self._side.feature(name):
            return self._side.read(name, indices), 0
        if self.shards.feature(own := _name_of(stored) if stored else name) is None:  # no sample has it
            return [None] * len(indices), 0
        columns, nbytes = self.shards.read(indices, [own], arena)
        return _restored(stored, columns[own]) if stored else columns[own], nbytes


def _restored(stored: StoredField, column: Any) -> Any:
    dtype = stored.declared["dtype"]
    if stored.encoding == "scalar":
        if isinstance(column, list):
            return [None if value is None else value.astype(dtype) for value in column]
        return column.astype(dtype, copy=False)
    if stored.encoding in _LISTS:
        assert isinstance(column, Blobs)
        lists = (None if data is None else json.loads(data) for data in column.tolist())
        column = [texts and [text.encode(errors="surrogateescape") for text in texts] for texts in lists]
    return column if isinstance(column, Arrays) else stored.restored(column)
