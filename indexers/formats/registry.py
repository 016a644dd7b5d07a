"""The formats, and which of them a file belongs to. No other module outside a format's folder names one."""

import importlib
import re
from dataclasses import replace
from functools import partial

from indexers.base.errors import DataError
from indexers.contract import Options
from indexers.formats import base
from indexers.formats.base import COPY_AGAIN, Format
from indexers.formats.columnar.rows import RowFormat
from indexers.formats.writers import SideWriter

# Each is a folder here with a `FORMAT`. TFRecord is first: it starts with a length, which can look like any signature.
_FOLDERS = ("tfrecord", "npy", "fits", "images", "hdf5", "zarr", "webdataset", "zip", "parquet", "csv")

FORMATS: dict[str, Format] = {name: importlib.import_module(f"indexers.formats.{name}").FORMAT for name in _FOLDERS}
Format.peers = FORMATS
KEYSTONES = {name: format for format in FORMATS.values() for name in format.keystones}

_UNPACK = "Unpack it first."
_ALONE = "Open it alone, after unpacking any archive around it."
_AS_CSV = "Save a spreadsheet as CSV."
_AS_ANNOTATIONS = "If it is COCO's, open the pictures and give it as annotations=. Read any other through gd.source."


def _not_read(what: str, library: str, other_way: str = "") -> tuple[str, str]:
    way_in = f"Open it with {library}, and give gd.source an object with len() and indexing that returns its samples."
    return f"this is {what}, which is not read directly", f"{way_in} {other_way}".strip()


# What files of other kinds start with, and the cause and the advice of the error for each.
_STRANGERS = (
    (rb"\Z", "the file is empty", COPY_AGAIN),
    (rb"version https://git-lfs", "this is a Git LFS pointer, not the data", "Run `git lfs pull` to fetch the data."),
    (rb"(?is)(\xef\xbb\xbf)?\s*<(.*<)?(!doctype html|html|head|body)", "this is an HTML page, not data", COPY_AGAIN),
    (rb"(\xef\xbb\xbf)?\s*<\?xml", "this is an XML document, not data", COPY_AGAIN),
    (rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', "this is JSON, which is not read as a dataset", _AS_ANNOTATIONS),
    (rb"(?s)PK\x03\x04.{26}[^/]*/data\.pkl", *_not_read("a file of torch.save", "torch")),
    (rb"(?s)PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|xl/|mimetype)", "this is an office document", _AS_CSV),
    (rb"(?s)PK\x03\x04|.{257}ustar", "this is an archive inside another, or beside other data", _ALONE),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", "this is a 7z or RAR archive, which is not supported", _UNPACK),
    (rb"CDF[\x01\x02\x05]", *_not_read("a NetCDF-3 file", "xarray", "`nccopy -k nc4` makes NetCDF-4 of it, which is.")),
    (rb"(?s).{344}n[+i]1\0|.{4}n[+i]2\0\r\n", *_not_read("a NIfTI file", "nibabel")),
    (rb"(?s)(.{12}|.{16})\xde\xc0\xef\xbe", *_not_read("an LMDB database", "lmdb")),
    (rb"(?s)ARROW1|FEA1|\xff{4}...\0\x10\0\0\0", *_not_read("an Arrow file", "pyarrow or datasets")),
    (rb"(?s).{128}DICM", *_not_read("a DICOM file", "pydicom")),
    (rb"MATLAB 5", *_not_read("a MATLAB file", "scipy.io")),
    (rb"SQLite format 3", *_not_read("an SQLite database", "sqlite3")),
    (rb"\x80[\x02-\x05][\x95}\](c]", *_not_read("a pickle", "pickle, if you trust it")),
    (rb"\xfd7zXZ|\x28\xb5\x2f\xfd", "this is compressed with xz or Zstandard, which are not supported", _UNPACK),
    (rb"\0+\Z", "the file starts with nothing but zeros", COPY_AGAIN),
)


class UnknownContent(DataError):
    """A file that is in none of the formats."""

    empty = False


def sniff(head: bytes, path: str = "") -> Format | None:
    """The format that a file's first HEAD_BYTES belong to."""
    return base.sniff(list(FORMATS.values()), head, path)


def unknown_content(head: bytes, path: str) -> UnknownContent:
    """The error for a file that `sniff` does not know, which says what it is instead."""
    cause = f"this is in no format that gpudata reads: it starts with {head[:16]!r}"
    advice = "If it should be, its start is damaged: copy it again. If not, leave it out of the source."
    if re.fullmatch(rb"[\t\n\r -\xff]{16,}", head):
        advice = "It is text. If it is a table, name it *.csv or *.tsv. If not, leave it out of the source."
    cause, advice = next((known[1:] for known in _STRANGERS if re.match(known[0], head)), (cause, advice))
    error = UnknownContent(cause, path=path, advice=advice)
    error.empty = not head
    return error


def is_named_like_data(path: str, other_than: Format | None = None) -> bool:
    """Whether a path is named like a file of some format, not counting `other_than`."""
    return any(format.is_named_like(path) for format in FORMATS.values() if format is not other_than)


def is_named_like_archive(path: str) -> bool:
    return any(format.is_archive and format.is_named_like(path) for format in FORMATS.values())


def is_named_like_table(path: str) -> bool:
    return any(isinstance(format, RowFormat) and format.is_named_like(path) for format in FORMATS.values())


def options_for(format: Format, options: Options) -> Options:
    """The options without those of other formats. The parts of a join share theirs, so these are no error."""
    return replace(options, given={name: value for name, value in options.given.items() if name in format.options})


def chosen_files(paths: list[str], options: Options) -> list[str]:
    """The files of a source that the formats' options leave."""
    for format in FORMATS.values():
        paths = format.choose(paths, options_for(format, options), partial(is_named_like_data, other_than=format))
    return paths


def targets() -> dict[str, Format]:
    """The formats that can be exported to."""
    return {name: format for name, format in FORMATS.items() if format.export_layouts}


def side_writer() -> SideWriter:
    """The writer of what any export keeps beyond its fields. Stored exports depend on this choice."""
    writer = FORMATS["tfrecord"].writer("shards")
    assert isinstance(writer, SideWriter)
    return writer
