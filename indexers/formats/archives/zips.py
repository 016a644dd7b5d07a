"""The structure of zip archives, which npz files are too."""

import os
import struct
import zipfile

from indexers.base.errors import DataError
from indexers.formats.base import COPY_AGAIN
from indexers.storage.files import File

MEMBER_SIGNATURE, END_SIGNATURE = SIGNATURES = (b"PK\3\4", b"PK\5\6")  # an empty archive starts with the second
LOCAL_HEADER = struct.Struct("<6xH10xI4xHH")  # flags, stored bytes, and the lengths of the name and of extra fields
ENCRYPTED = 1  # a flag


def directory_of(file: File) -> list[zipfile.ZipInfo]:
    """The members that an archive's directory lists, or a DataError."""
    try:
        with file.stream() as stream, zipfile.ZipFile(stream) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, ValueError, OSError, OverflowError, NotImplementedError, struct.error) as error:
        raise without_directory(file, str(error)) from None


def without_directory(file: File, why: str) -> DataError:
    """The error for an archive whose directory is lost. It names the member in which the file ends, if it can."""
    cause = f"the zip archive is cut short or damaged: its directory cannot be read ({why})"
    return DataError(cause, path=file.path, place=_last_member(file), advice=COPY_AGAIN)


def data_offset(file: File, info: zipfile.ZipInfo) -> int | None:
    """Where a member's data starts, or None if the header before it is damaged. The directory does not tell."""
    if (header := _local_header(file, info.header_offset)) is None:
        return None
    return info.header_offset + LOCAL_HEADER.size + sum(header[2:])


def _local_header(file: File, offset: int) -> tuple[int, ...] | None:
    data = file.read(offset, LOCAL_HEADER.size) if 0 <= offset < file.size else b""
    return LOCAL_HEADER.unpack(data) if len(data) == LOCAL_HEADER.size and data.startswith(MEMBER_SIGNATURE) else None


def _last_member(file: File) -> str | None:
    at = 0
    while header := _local_header(file, at):
        flags, stored, name_bytes, extra_bytes = header
        if flags & 8 or stored == 0xFFFFFFFF:  # the size is told elsewhere
            return None
        name_at = at + LOCAL_HEADER.size
        if (at := name_at + name_bytes + extra_bytes + stored) > file.size:
            return f"member {os.fsdecode(file.read(name_at, name_bytes))!r}"
    return None
