"""Zip archives of folders. The standard library reads their directories, and their members are read where they lie."""

import os
import re
import stat
import zipfile
from contextlib import suppress
from typing import Any

from indexers.base.errors import despite_damage
from indexers.base.limits import EXPANDED_BYTES
from indexers.contract import Catalog, Options, Scan, Table
from indexers.formats.archives.base import ArchiveFormat
from indexers.formats.archives.listing import Listing, new_members
from indexers.formats.archives.records import DAMAGED, FOLDER
from indexers.formats.archives.zips import (
    ENCRYPTED,
    LOCAL_HEADER,
    MEMBER_SIGNATURE,
    SIGNATURES,
    data_offset,
    directory_of,
    without_directory,
)
from indexers.formats.arrays.series import DEFLATE_GROWTH
from indexers.storage.files import File
from indexers.storage.members import COMPRESSIONS, DEFLATE, member_file

_OF_A_PROGRAM = re.compile(rb"[^/]*/data\.pkl|\[Content_Types|_rels/|docProps/|xl/|mimetype")  # the first member's name
_METHODS = {zipfile.ZIP_STORED: 0, zipfile.ZIP_DEFLATED: DEFLATE, zipfile.ZIP_BZIP2: COMPRESSIONS.index("bzip2")}
_UTF_8 = 1 << 11  # a flag
_LONGEST_LINK = 4096


class ZipFormat(ArchiveFormat):
    """Zip archives, zip64 too, with stored, deflated or bzip2 members. Links within an archive are followed.

    A member that is encrypted or packed another way is an error only for a source that takes it.
    """

    name = "zip"
    suffixes = (".zip",)

    def matches(self, head: bytes) -> bool:
        return head.startswith(SIGNATURES) and not _OF_A_PROGRAM.match(head, LOCAL_HEADER.size)

    def matches_by_name(self, head: bytes, path: str) -> bool:
        """Whether it is a zip archive by content and by name. Without the name, one of npy files is an npz file."""
        return head.startswith(SIGNATURES) and self.is_named_like(path)

    def scan(self, file: File, salvage: bool) -> Scan:
        infos = sorted(directory_of(file), key=lambda info: info.header_offset)
        is_own = infos[0].header_offset == 0 if infos else file.read(0, 4) != MEMBER_SIGNATURE
        if not is_own:
            raise without_directory(file, "the one that was found is of an archive inside")
        names = list(map(_name, infos))
        listing = Listing(new_members(len(infos)), os.fsencode("".join(f"{name}\0" for name in names)))
        ends, links = [*(info.header_offset for info in infos[1:]), file.size], {}
        for number, (info, name) in enumerate(zip(infos, names, strict=True)):
            member = listing.members[number]
            if name.endswith("/"):
                member["kind"] = FOLDER
            elif cause := _place(file, info, min(ends[number], file.size), member):
                member["kind"], listing.refused[number] = DAMAGED, cause
            elif stat.S_ISLNK(info.external_attr >> 16):
                target = b""
                with despite_damage():
                    target = member_file(file, f"{file.path}/{name}", member).read(0, _LONGEST_LINK)
                links[number] = os.path.join(os.path.dirname(name), os.fsdecode(target))
        listing.follow(links)
        listing.look_inside(file, list(self.peers.values()))
        return listing.as_scan()

    def holds_folders(self, catalog: Catalog, options: Options) -> bool:
        return True

    def table(self, catalog: Catalog, options: Options) -> Table:
        raise NotImplementedError("the members of a zip archive are read by their own format")


def _name(info: zipfile.ZipInfo) -> str:
    """A member's name. Many tools write UTF-8 without saying so, and some on Windows write backslashes."""
    name = info.filename.replace("\\", "/")
    if not info.flag_bits & _UTF_8:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name or "."


def _place(file: File, info: zipfile.ZipInfo, end: int, member: Any) -> str | None:
    """Note in a MEMBER record where its data lies, which must be before `end`, or return why it cannot be read."""
    if info.flag_bits & ENCRYPTED:
        return "it is encrypted"
    if (method := _METHODS.get(info.compress_type)) is None:
        return f"it is compressed with {zipfile.compressor_names.get(info.compress_type, 'an unknown method')}"  # type: ignore[attr-defined]
    if info.header_offset >= end or (start := data_offset(file, info)) is None:
        return "its zip header is damaged"
    if start + info.compress_size > end:
        return "it is damaged: it runs on into what follows it in the archive"
    most = {0: info.compress_size, DEFLATE: info.compress_size * DEFLATE_GROWTH}.get(method, EXPANDED_BYTES.value)
    if info.file_size > most or (not method and info.file_size < most):
        return f"it is damaged: its {info.compress_size:,} bytes cannot hold the {info.file_size:,} that are listed"
    member["offset"], member["stored"], member["method"] = start, info.compress_size, method
    member["nbytes"], member["size"], member["crc"], member["has_crc"] = info.file_size, info.file_size, info.CRC, 1
    return None


FORMAT = ZipFormat()
