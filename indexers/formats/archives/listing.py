"""One archive's members as a scan: where each lies, its name, and what its own format's scan says of it.

The numbers are the counts of members and of details, the MEMBER records, the details, and the names with a zero after
each. What is wrong inside a member is only marked, since it matters only to a source that takes that member.
"""

import json
import os
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from indexers.base.arena import Array
from indexers.base.errors import DataError, Unavailable, despite_damage
from indexers.base.limits import EXPANDED_BYTES
from indexers.base.names import is_side_file, is_side_folder
from indexers.base.tasks import is_abandoned
from indexers.contract import Scan
from indexers.formats.archives.records import DAMAGED, MEMBER, SIDE, UNKNOWN, UNSEEN
from indexers.formats.base import HEAD_BYTES, Format, sniff
from indexers.storage.compression import compression_of, expand, expanded_head
from indexers.storage.files import File
from indexers.storage.members import COMPRESSIONS, member_file, plain_name

_MOST_LINKS = 8  # in a chain


@dataclass
class Listing:
    """The members of an archive, as they are found by a scan.

    members: a MEMBER record for each.
    names: their names, with a zero byte after each.
    details: the numbers of those members' scans that are known so far.
    kinds: the format's name and the layout that each `kind` of member has.
    refused: by number, why the archive does not give a member's bytes.
    """

    members: Array
    names: bytes
    details: Array = field(default_factory=lambda: np.empty(0, np.int64))
    kinds: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    refused: dict[int, str] = field(default_factory=dict)
    damage: list[DataError] = field(default_factory=list)

    def follow(self, links: dict[int, str]) -> None:
        """Make each link stand for the member that it leads to. `links` has their targets' names, by number."""
        names = os.fsdecode(self.names).split("\0")[:-1] if links else []
        numbers = {plain_name(name): number for number, name in enumerate(names) if number not in links}
        numbers = {plain_name(names[number]): number for number in links} | numbers
        for number, target in links.items():
            found: int | None = number
            for _ in range(_MOST_LINKS):
                found = numbers.get(os.path.normpath(links[found]).lstrip("/")) if found in links else found
            if found is None or found in links:
                cause = f"this link to {target} leads to no file in the archive"
                self.members["kind"][number], self.refused[number] = DAMAGED, cause
            else:
                self.members[number] = self.members[found]
                if found in self.refused:
                    self.refused[number] = self.refused[found]

    def look_inside(self, archive: File, formats: Sequence[Format]) -> None:
        """Scan the members that are UNSEEN."""
        unseen = np.flatnonzero(self.members["kind"] == UNSEEN)
        names = os.fsdecode(self.names).split("\0") if len(unseen) else []
        numbers = {json.dumps(kind): number for number, kind in enumerate(self.kinds)}
        details, at, previous, kind_id = [self.details], len(self.details), None, 0
        for number in unseen[self.members["offset"][unseen].argsort()].tolist():
            if is_abandoned():
                raise CancelledError
            member, name = self.members[number], plain_name(names[number])
            if not is_data(name, tables=True):
                member["kind"] = SIDE
                continue
            try:
                found = scan_member(archive, f"{archive.path}/{name}", member, formats)
            except Unavailable:
                raise
            except (DataError, ImportError):  # the second is for an extra that this member needs
                member["kind"] = DAMAGED
                continue
            if found is None:
                member["kind"] = UNKNOWN
                continue
            if (kind := (found[0].name, found[1].layout)) != previous:
                kind_id, previous = numbers.setdefault(json.dumps(kind), len(numbers)), kind
                if kind_id == len(self.kinds):
                    self.kinds.append(kind)
            member["kind"], member["details_at"], member["details"] = kind_id, at, len(found[1].numbers)
            details.append(found[1].numbers)
            at += len(found[1].numbers)
        self.details = np.concatenate(details, dtype=np.int64)

    def as_scan(self, **layout: Any) -> Scan:
        names = np.frombuffer(self.names + bytes(-len(self.names) % 8), np.int64)
        counts = np.array([len(self.members), len(self.details)])
        numbers = np.concatenate([counts, self.members.view(np.int64), self.details, names])
        layout |= {"kinds": list(map(list, self.kinds)), "refused": list(map(list, self.refused.items()))}
        return Scan(layout, numbers, tuple(self.damage))


def is_hidden(name: str) -> bool:
    """Whether a member is hidden, or lies in a folder that a tool keeps for itself, such as __MACOSX."""
    *folders, last = name.split("/")
    return not last or last.startswith(".") or any(map(is_side_folder, folders))


def is_data(name: str, tables: bool) -> bool:
    """Whether a listing of the unpacked archive would give a member. `tables` makes CSV and TSV files data."""
    return not (is_hidden(name) or is_side_file(name.rpartition("/")[2], tables))


def scan_member(archive: File, path: str, member: Any, formats: Sequence[Format]) -> tuple[Format, Scan] | None:
    """The format and the scan of a member, or None if it is in no known format or is an archive itself.

    If the member is a compressed file, as `a.fits.gz` is, that and its expanded size are noted in its MEMBER record.
    """
    file = member_file(archive, path, member)
    format = sniff(formats, head := file.read(0, HEAD_BYTES), path)
    if format is None and (compression := compression_of(head)):
        with despite_damage():  # the signature may be chance
            format = sniff(formats, expanded_head(file, compression, HEAD_BYTES), path)
        if format:
            size = 0
            for piece in expand(file, compression):
                EXPANDED_BYTES.check(size := size + len(piece), path=path)
            member["compression"], member["size"] = COMPRESSIONS.index(compression), size
            file = member_file(archive, path, member)
    return (format, format.scan(file, False)) if format and not format.is_archive else None


def new_members(count: int) -> Array:
    members = np.zeros(count, MEMBER)
    members["kind"] = UNSEEN
    return members
