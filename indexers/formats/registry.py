"""The formats, and which of them a file belongs to. No other module outside a format's folder names one."""

import importlib
import re
from dataclasses import replace
from functools import partial

from indexers.base.errors import DataError
from indexers.contract import Options
from indexers.formats.base import Format
from indexers.formats.writers import SideWriter

HEAD_BYTES = 512

# Each is a folder here with a `FORMAT`. TFRecord is first: it starts with a length, which can look like any signature.
_FOLDERS = ("tfrecord", "npy", "fits", "images", "hdf5", "zarr")

FORMATS: dict[str, Format] = {name: importlib.import_module(f"indexers.formats.{name}").FORMAT for name in _FOLDERS}
KEYSTONES = {name: format for format in FORMATS.values() for name in format.keystones}

_FETCH_AGAIN = "Download or copy the file again."
_UNPACK = "Unpack it first."
_STRANGERS = (
    (rb"\Z", "the file is empty", _FETCH_AGAIN),
    (rb"version https://git-lfs", "this is a Git LFS pointer, not the data", "Run `git lfs pull` to fetch the data."),
    (rb"(?is)(\xef\xbb\xbf)?\s*<(.*<)?(!doctype html|html|head|body)", "this is an HTML page, not data", _FETCH_AGAIN),
    (rb"(\xef\xbb\xbf)?\s*<\?xml", "this is an XML document, not data", _FETCH_AGAIN),
    (rb"PK\x03\x04", "this is a zip archive, and no npz", _UNPACK),
    (rb"(?s).{257}ustar", "this is a tar archive", _UNPACK),
    (rb"\xfd7zXZ|\x28\xb5\x2f\xfd", "this is compressed with xz or Zstandard, which are not supported", _UNPACK),
    (rb"\0+\Z", "the file starts with nothing but zeros", _FETCH_AGAIN),
)


class UnknownContent(DataError):
    """A file that is in none of the formats."""

    empty = False


def sniff(head: bytes) -> Format | None:
    """The format that a file's first HEAD_BYTES belong to."""
    for format in FORMATS.values():
        if format.matches(head):
            return format
    return None


def unknown_content(head: bytes, path: str) -> UnknownContent:
    """The error for a file that `sniff` does not know, which says what it is instead."""
    cause = f"this is no TFRecord, npy, npz, FITS or picture file: it starts with {head[:16]!r}"
    advice = "If it should be one, its start is damaged: copy it again. If not, leave it out of the source."
    cause, advice = next((known[1:] for known in _STRANGERS if re.match(known[0], head)), (cause, advice))
    error = UnknownContent(cause, path=path, advice=advice)
    error.empty = not head
    return error


def is_named_like_data(path: str, other_than: Format | None = None) -> bool:
    return any(format.is_named_like(path) for format in FORMATS.values() if format is not other_than)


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
