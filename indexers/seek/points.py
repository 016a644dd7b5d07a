"""The seek points of an opened source."""

import os
import zlib
from collections import defaultdict
from dataclasses import replace

import numpy as np

from indexers.access.paths import file_set
from indexers.arena import Arena, Array
from indexers.columns import Blobs, Column
from indexers.images.seeking import PictureSubject
from indexers.indexing.store import Home
from indexers.seek import packs
from indexers.seek.subjects import NOT_LOOKED_AT, Directory, Subject, Tally
from indexers.table import Table

_ODD = np.uint64(0x9E3779B97F4A7C15)


class SeekPoints:
    """It holds where each item's entry lies, and reads entries as they are needed."""

    def __init__(self, table: Table, cache: Home, disk_cache: int = 0) -> None:
        self.files, self.cache, self.tally = table.files, cache, Tally()
        self.disk_cache = disk_cache
        pictures = [name for name, feature in table.features.items() if feature.kind == "picture"]
        self._pictures = {name: PictureSubject(table, name) for name in pictures}
        self.subjects: list[Subject] = [*self._pictures.values(), *table.seek_subjects()]
        if self.subjects and (isinstance(cache, str) or os.path.isdir(packs.home_of(cache))):
            self.look_up()

    def attach(self, columns: dict[str, Column], indices: Array, arena: Arena) -> int:
        """Give columns of pictures their seek points, and return the bytes read."""
        nbytes = 0
        for name, subject in self._pictures.items():
            if subject.directory and isinstance(blobs := columns.get(name), Blobs):
                entries = subject.directory.read(indices, arena)
                columns[name], nbytes = replace(blobs, seek_points=entries), nbytes + len(entries.data)
        return nbytes

    def folders(self) -> tuple[list[str], Array]:
        """The folders of the source, and the number of each file's."""
        known: dict[str, int] = defaultdict(lambda: len(known))
        numbers = np.array([known[path.rpartition(os.sep)[0] or os.sep] for path in self.files.paths], np.int64)
        return list(known), numbers

    def stamps(self, numbers: Array) -> Array:
        """A pack's row for each of these files, with a key that stands for the file alone."""
        rows, paths = np.zeros(len(numbers), packs.ROW), self.files.paths
        rows["name"] = [hash_name(paths[number].rpartition(os.sep)[2]) for number in numbers.tolist()]
        rows["key"] = _mix(rows["key"], rows["name"], self.files.sizes[numbers], self.files.mtimes_ns[numbers])
        rows["file"] = rows["key"] >> np.uint64(32)
        return rows

    def rows_of(self, subject: Subject) -> Array:
        """A pack's row for each item. A key only finds an entry: its checksums decide whether it is used."""
        numbers, slots, _ = subject.items()
        rows = self.stamps(np.arange(len(self.files)))[numbers]
        folders, folder_of = self.folders()
        names = (os.path.basename(packs.home_of(self.cache, folder)) for folder in folders)
        homes = np.array([hash_name(name + subject.name) for name in names])
        rows["key"] = _mix(rows["key"], homes[folder_of[numbers]], slots)
        return rows

    def look_up(self) -> None:
        """Give each subject a directory of what is stored now, if anything is."""
        stored = packs.load_all(self.cache, self.folders()[0])
        found = [pack for inside in stored for pack in inside.values() if pack and len(pack.rows)]
        for subject in self.subjects:
            subject.directory = self._directory(found, self.rows_of(subject)["key"]) if found else None

    def _directory(self, found: list[packs.Pack], keys: Array) -> Directory | None:
        rows = np.concatenate([pack.rows for pack in found])
        order = rows["key"].argsort()
        places = order[rows["key"][order].searchsorted(keys).clip(max=len(rows) - 1)]
        known = rows["key"][places] == keys
        if not known.any():
            return None
        numbers = np.arange(len(found), dtype=np.int32).repeat([len(pack.rows) for pack in found])
        offsets = np.concatenate([pack.rows["nbytes"].cumsum(dtype=np.int64) for pack in found]) - rows["nbytes"]
        paths, sizes, mtimes_ns, _ = zip(*found, strict=True)
        files = file_set(paths, np.array(sizes, np.int64), np.array(mtimes_ns, np.int64), None, self.disk_cache)
        numbers = np.where(known, numbers[places], NOT_LOOKED_AT)
        return Directory(files, numbers, offsets[places], rows["nbytes"][places] * known, self.tally)


def hash_name(name: str) -> int:
    return zlib.crc32(os.fsencode(name))


def _mix(keys: Array, *parts: Array) -> Array:
    for part in parts:
        keys = (keys ^ keys >> np.uint64(32) ^ part.astype(np.uint64)) * _ODD
    return keys
