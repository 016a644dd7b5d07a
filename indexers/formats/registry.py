"""The formats, and which of them a file's first bytes belong to."""

import functools
import importlib
import os
import re
from collections.abc import Callable
from typing import cast

from indexers.base.errors import DataError
from indexers.codecs.pictures.readers import is_picture
from indexers.contract import Format
from indexers.formats.tfrecord.signature import is_tfrecord

HEAD_BYTES = 512


def _is_npy(head: bytes) -> bool:
    if head.startswith(b"PK\x03\x04"):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return first_member.endswith(b".npy")
    return head.startswith((b"\x93NUMPY", b"PK\x05\x06"))


# A name is a folder here. TFRecord is first: it starts with a length, which can look like any signature.
FORMATS: dict[str, Callable[[bytes], bool]] = {
    "tfrecord": is_tfrecord,
    "npy": _is_npy,
    "fits": lambda head: head.startswith(b"SIMPLE  ="),
    "images": is_picture,
}

_SHARD_NAME = re.compile(r"\.(tfrec|records?\b)|\d-of-\d", re.IGNORECASE)
_OTHER_NAME = re.compile(r"\.(np[yz]|fits?|fts|fz|jpe?g|png|gif|bmp|tiff?|webp)(\.(gz|bz2|zz|zlib))?$", re.IGNORECASE)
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
    (rb"\x89HDF", "this is an HDF5 file, which is not supported", "Convert it to npy."),
    (rb"\0+\Z", "the file starts with nothing but zeros", _FETCH_AGAIN),
)


class UnknownContent(DataError):
    """A file that is in none of the formats."""

    empty = False


def sniff(head: bytes) -> str | None:
    for name, matches in FORMATS.items():
        if matches(head):
            return name
    return None


@functools.cache
def load(name: str) -> Format:
    return cast(Format, importlib.import_module(f"indexers.formats.{name}"))


def unknown_content(head: bytes, path: str) -> UnknownContent:
    """Name a file that `sniff` does not know for what it is."""
    cause = f"this is no TFRecord, npy, npz, FITS or picture file: it starts with {head[:16]!r}"
    advice = "If it should be one, its start is damaged: copy it again. If not, leave it out of the source."
    cause, advice = next((known[1:] for known in _STRANGERS if re.match(known[0], head)), (cause, advice))
    error = UnknownContent(cause, path=path, advice=advice)
    error.empty = not head
    return error


def is_named_like_shard(path: str) -> bool:
    return _SHARD_NAME.search(os.path.basename(path)) is not None


def is_named_like_other_data(path: str) -> bool:
    return _OTHER_NAME.search(path) is not None


def is_named_like_data(path: str) -> bool:
    return is_named_like_shard(path) or is_named_like_other_data(path)
