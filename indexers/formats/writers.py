"""What an export asks of a format: how a field is stored, the bytes of its files, and the way back to the values.

A writer derives from the class of its layout. Writers keep no state, so threads may share them.

- "files" has a file for each sample and field.
- "stacks" has a file for each field of each part.
- "shards" has a file for each part, with all its fields.
- "grids" has one chunked array for each field, to which each part adds files.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.lib.format import drop_metadata, dtype_to_descr

from indexers.base.arena import Arena, Array, Bytes
from indexers.codecs.cards import Cards
from indexers.contract import TEXT, Arrays, Blobs, Column, Feature, Table
from indexers.formats.catalogs import stored_dtype

RECORD = "record"  # the feature that gives a sample's whole payload, in formats that have one
NAMES = "\0names"  # among the columns for a writer that `keeps_names`: each sample's, as a relative path
AS_FOUND = "?"  # after a further feature's name: each array in its own dtype and shape, or None where there is none

Shape = tuple[int | None, ...] | None
Buffers = Sequence[bytes | Bytes]
Additions = Iterator[tuple[str, Buffers]]  # bytes to append to files, by their paths in the export
Further = Mapping[tuple[str, bool], bytes]  # a sample's encoded values beyond its fields, by name and by `stepped`

_MEMBERS = ("kind", "dtype", "shape", "axes", "frames", "encoded", "classes", "of", "labels", "max_count")
_RARE_MEMBERS = ("per", "flip_pairs")  # stored only if they are set


@dataclass(frozen=True)
class StoredField:
    """One field of an export, as its manifest has it.

    declared: the arguments of the `gd.Field` that it is opened as. The manifest spells the dtype as a npy header does,
        and has null in the shape for a length that varies.
    encoding: how a value is stored, as listed below.
    folder: where its files lie, unless it is in shards.
    feature: in shards and grids, what their writer needs to find it. Each writer says what that is.
    headers: whether FITS headers go with it.

    The encodings are these:

    - "array" is a npy array, the first image of a FITS file, or a slice of a Zarr array.
    - "scalar" is a FITS image of one pixel, a number in Parquet, or a decimal integer in WebDataset.
    - "list" is an Example's list, nested lists in Parquet, or byte strings as JSON in WebDataset.
    - "bytes" and "text" are one byte string, which npy holds as uint8. Text is UTF-8, and "texts" is a list of it.
    - "tensor" is a byte string for `tf.io.parse_tensor`.
    - "picture" is a picture file, in which grey stays one channel unless the field is `encoded`.
    - "planes" is a list of picture files, one for each instance mask.
    - "folder" is a class number, which the part lists and the file's folder is named for.
    - "record", "raw" and "zlib" occur in copied records: the whole payload, and tensors as TFDS stores them.
    """

    declared: dict[str, Any]
    encoding: str
    folder: str = ""
    feature: dict[str, Any] | None = None
    headers: bool = False

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        members = {name: stored["field"][name] for name in _MEMBERS}
        declared: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in members.items()
        }
        declared["dtype"], declared["per"] = stored_dtype(stored["field"]["dtype"]), stored["field"].get("per")
        if declared["dtype"].hasobject and stored["encoding"] in ("text", "texts"):
            declared["dtype"] = TEXT
        declared["flip_pairs"] = tuple((one, other) for one, other in stored["field"].get("flip_pairs", ()))
        return cls(declared, stored["encoding"], stored["folder"], stored["feature"], stored["headers"])

    def to_json(self) -> dict[str, Any]:
        declared = {name: self.declared[name] for name in _MEMBERS}
        declared["dtype"] = dtype_to_descr(drop_metadata(self.declared["dtype"]))
        declared |= {name: self.declared[name] for name in _RARE_MEMBERS if self.declared[name]}
        storage = {"encoding": self.encoding, "folder": self.folder, "feature": self.feature, "headers": self.headers}
        return {"field": declared, **storage}

    def as_feature(self) -> Feature:
        """The feature of the export's table that holds this field."""
        declared = self.declared
        if self.encoding == "planes":
            return Feature("value", np.dtype(object), (None,))
        return Feature("picture" if declared["encoded"] else "value", declared["dtype"], declared["shape"])

    def restored(self, column: Column) -> Any:
        """The values that were exported, from the column that their files give."""
        dtype, encoding = self.declared["dtype"], self.encoding
        if encoding == "picture" and isinstance(column, Blobs) and not self.declared["encoded"]:
            from indexers.codecs.pictures.column import Pictures

            shape = self.declared["shape"]
            channels = 1 if len(shape) == 2 else shape[2 if self.declared["axes"] == "HWC" else 0]
            return Pictures(column, mask=True, expected=(dtype, channels))  # as a mask is read, so that grey stays grey
        if encoding == "scalar" and isinstance(column, Arrays):
            return np.reshape(column.load(), len(column))
        if encoding == "texts":
            rows: Any = column
            return [None if row is None else [one.decode(errors="surrogatepass") for one in row] for row in rows]
        if encoding == "text" or (encoding == "bytes" and (isinstance(column, Arrays) or dtype.kind == "S")):
            strings: Any = column.tolist() if isinstance(column, Blobs) else column
            if isinstance(column, Arrays):
                strings = [array.tobytes() for array in column.load()]
            if encoding == "text":
                strings = [None if string is None else string.decode(errors="surrogatepass") for string in strings]
            return strings if dtype.hasobject or None in strings else np.array(strings, dtype)
        return column


class Writer(ABC):
    """What the writers of all layouts have in common."""

    keeps_pictures = False  # whether it can hold picture files as they are
    keeps_planes = False  # whether it can hold instance masks as a list of picture files
    keeps_arrays = True  # whether it can hold arrays, and so decoded pixels
    keeps_missing = False  # whether a sample may lack a value
    keeps_uneven = False  # whether a value may be a list of arrays that differ in length, such as polygons
    keeps_names = False  # whether it stores the names of samples
    keeps_headers = False  # whether its own files hold FITS headers and other HDUs. Else headers lie beside them
    is_general = False  # whether messages suggest it for what others cannot hold
    quantising: str | None = None  # the compression that can quantise floats
    limits = ""  # for messages, the kinds of value that it takes, if they are few

    @abstractmethod
    def encoding(self, kind: str, dtype: np.dtype[Any], shape: Shape, value: Any) -> str | None:
        """The `StoredField.encoding` of a field that is no picture, judged by one of its values.

        None means that this writer cannot hold the field.
        """

    def completed(self, fields: Mapping[str, StoredField], example_of: Callable[[str], Any]) -> dict[str, StoredField]:
        """The fields with their final `feature`, where that depends on the other fields or on a value.

        `example_of` gives one stored value of the field with a name.
        """
        return dict(fields)

    def holds_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether a value of the encoding "array" may have this shape."""
        return True


class Trimmings(NamedTuple):
    """What goes into a sample's file besides its value, and how that is compressed."""

    header: Cards
    other_hdus: bytes
    compress: str | None
    quantize: float | None


class FileWriter(Writer):
    """The writer of the layout "files"."""

    keeps_names = True

    @abstractmethod
    def file(self, value: Array | bytes, trimmings: Trimmings) -> tuple[str, Buffers]:
        """The suffix and the content of one value's file."""


class StackWriter(Writer):
    """The writer of the layout "stacks". A file is a header, and then values in C order, end to end."""

    suffix: str

    @abstractmethod
    def header(self, dtype: np.dtype[Any], shape: tuple[int, ...], least: int = 0) -> bytes:
        """The start of a file with such an array, padded to at least `least` bytes."""

    @abstractmethod
    def shapes_in(self, data: bytes, path: str, count: int) -> Array:
        """The int64 table in a file that has a shape for each of `count` samples, or a ValueError."""


class Slab(ABC):
    """One part of one array that is being written. Its calls come in order, from one thread."""

    @abstractmethod
    def add(self, samples: Array) -> Additions:
        """The bytes that are ready to be written, after these samples of one shape. Strings come as uint8."""

    @abstractmethod
    def end(self) -> Additions: ...


class GridWriter(Writer):
    """The writer of the layout "grids". All parts but the last hold equally many samples, and are compressed.

    *Runs* are an int64 table with a row for each run of samples of one shape: their count, and the shape.
    """

    keystone: str  # of the finished export

    @abstractmethod
    def reserved(self, folders: Sequence[str]) -> list[str]:
        """The names of files and folders that it needs for itself, if the fields have these folders."""

    @abstractmethod
    def feature(self, dtype: np.dtype[Any], shape: Shape, values: Sequence[Any]) -> dict[str, Any]:
        """The `feature` of a field's StoredField, judged by a few values. Its "room" has a length for each axis."""

    @abstractmethod
    def part_size(self, wanted: int) -> int:
        """The count of samples in a part that suits it, which is the wanted one or a little more."""

    @abstractmethod
    def slab(self, field: StoredField, number: int, part_size: int) -> Slab: ...

    @abstractmethod
    def description(self, fields: Mapping[str, StoredField], runs: Mapping[str, Array], part_size: int) -> Additions:
        """The files that can be written only when all samples have been seen."""

    @abstractmethod
    def read_back(self, table: Table, field: StoredField, runs: Array, kept: Array | None) -> Table:
        """A table with one field's samples, or with those at the places `kept`.

        `table` is what the format makes of the export's folder, in which it sees a single sample.
        """


class SideFeatures(Protocol):
    """Features of an export that lie beside its shards."""

    def feature(self, name: str) -> Feature | None: ...

    def read(self, name: str, indices: Array) -> Array | list[Any]: ...


class Copier(ABC):
    """The records of a table, to be copied into new shards as they are."""

    @abstractmethod
    def records(self, indices: Array, arena: Arena) -> Bytes:
        """The records end to end, with their checksums checked."""

    @abstractmethod
    def sizes(self, indices: Array) -> Array:
        """The bytes that each takes in a shard."""

    @abstractmethod
    def storage(self, name: str) -> tuple[str, dict[str, Any] | None]:
        """The `encoding` and `feature` of a field's StoredField."""


class Shard:
    """One file that is being written. This one is its records end to end; a subclass may rework them or add a footer.

    Its calls come in order, from one thread, and what they return is appended to the file.
    """

    def add(self, records: Buffers) -> Buffers:
        """What is ready to be written, now that one more result of `ShardWriter.records` has come."""
        return records

    def end(self) -> Buffers:
        """The rest of the file, which may have got no records."""
        return []


class ShardWriter(Writer):
    """The writer of the layout "shards". A file is what its `Shard` makes of the records."""

    suffix: str

    def shard(self, fields: Mapping[str, StoredField], compress: str | None) -> Shard:
        """A new file. The export itself applies the compression "gzip", to the whole of it."""
        return Shard()

    @abstractmethod
    def feature(self, name: str, dtype: np.dtype[Any], shape: Shape, encoding: str) -> dict[str, Any]:
        """The `feature` of a field's StoredField."""

    @abstractmethod
    def records(
        self, fields: Mapping[str, StoredField], columns: Mapping[str, Any], further: Mapping[int, Further]
    ) -> bytes:
        """The records of some samples. `further` goes by row, and is empty except for the registry's side writer."""

    @abstractmethod
    def read_back(self, table: Table, fields: Mapping[str, StoredField], side: SideFeatures | None) -> Table:
        """An export's shards, read as its manifest says rather than as a sample of them suggests."""

    def stored_names(self, fields: Mapping[str, StoredField]) -> tuple[str, ...]:
        """The features that `read_back` needs of the shards, as `Options.wanted`."""
        return tuple(fields)

    def copier(self, table: Table) -> Copier | None:
        """The records of a table, if they can go into this writer's shards as they are."""
        return None


class Unlisted(NamedTuple):
    """A feature of one payload that the index does not list.

    It is `numeric` if it is a plain list of numbers, and so no picture or mask.
    """

    row: int
    name: str
    stepped: bool
    numeric: bool
    encoded: bytes


class SideWriter(ShardWriter):
    """A writer whose records can hold values beyond the fields. Exports in other formats keep theirs in its files."""

    @abstractmethod
    def encoded(self, name: str, value: Any) -> bytes | None:
        """A further value as a record holds it, or None if none can."""

    @abstractmethod
    def unlisted(self, payloads: Sequence[bytes], listed: frozenset[str]) -> Iterator[Unlisted]:
        """The features in some payloads other than the `listed` ones."""

    @abstractmethod
    def side_record(self, further: Further) -> bytes:
        """The record of a sample's further values alone."""


def string_encoding(shape: Shape, value: Any) -> str | None:
    """The encoding of a field that has one string in each sample, or None for any other."""
    if shape != () or not isinstance(value, bytes | str | None):
        return None
    return "text" if isinstance(value, str) else "bytes"


def holds_strings(dtype: np.dtype[Any], shape: Shape) -> bool:
    """Whether a field's values are objects or single strings, so that `strings_encoding` decides how to store it."""
    return dtype.hasobject or (dtype.kind in "SU" and shape == ())


def strings_encoding(shape: Shape, value: Any) -> str | None:
    """The encoding of a field that has one string or a list of them in each sample, or None for any other."""
    entries = [] if value is None and len(shape or ()) == 1 else value
    if isinstance(entries, list | np.ndarray):
        for encoding, kind in (("list", bytes), ("texts", str)):
            if all(isinstance(one, kind) for one in entries):
                return encoding
    return string_encoding(shape, value)


def as_array(value: Array | bytes) -> Array:
    return np.frombuffer(value, np.uint8) if type(value) is bytes else np.asarray(value)
