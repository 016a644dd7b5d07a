"""Pictures as a subject of seek points. Importing this does not import numba."""

from typing import cast

import numpy as np

from indexers.base.arena import Arena, Array, Bytes
from indexers.codecs.pictures.headers import read_header
from indexers.codecs.pictures.readers import BadPicture
from indexers.contract import Blobs, Forecast, Subject, Table
from indexers.index.packs import MOST_PERCENT, room_for

_SAVING = 0.3  # of the time that decoding takes, for RandomResizedCrop's usual regions of photographs
_SECONDS_A_BYTE = 4e-9
_LEAST_BYTES = 2**13  # a smaller picture has room for too few points to gain much


class PictureSubject(Subject):
    """An item is a sample."""

    noun = "picture"

    def __init__(self, table: Table, name: str) -> None:
        self._table, self.name = table, name

    def items(self) -> tuple[Array, Array, Array]:
        return self._locate(np.arange(len(self._table)))

    def _locate(self, items: Array) -> tuple[Array, Array, Array]:
        table = self._table
        numbers, slots = table.locate(items)
        return numbers, slots, table.files.sizes[numbers] // np.diff(table.first_samples)[numbers]

    def find(self, items: Array, arena: Arena) -> list[Bytes]:
        from indexers.codecs.jpeg.decoder import find_points

        blobs = self._read(items, arena)
        rooms = np.array([room_for(size) for size in blobs.sizes.tolist()], np.int64)
        notes = find_points(blobs, np.arange(len(blobs)), rooms)
        return [notes.data[start : start + size] for start, size in zip(notes.starts, notes.sizes, strict=True)]

    def forecast(self, items: Array) -> Forecast:
        # One at a time, since a file alone needs no kernel.
        pictures = [self._read(item, Arena()).tolist()[0] or b"" for item in items[:, np.newaxis]]
        cut = [len(picture) for picture in pictures if _may_be_cut(picture)]
        share = sum(nbytes for nbytes in cut if nbytes >= _LEAST_BYTES) / max(sum(map(len, pictures)), 1)
        room = sum(cut) * MOST_PERCENT / 100 / max(int(self._locate(items)[2].sum()), 1)  # records may hold much else
        return Forecast(share, room, _SECONDS_A_BYTE, _SAVING, "random training crops")

    def _read(self, items: Array, arena: Arena) -> Blobs:
        return cast(Blobs, self._table.read(items, [self.name], arena)[0][self.name])


def _may_be_cut(picture: bytes) -> bool:
    try:
        header = read_header(picture)
    except BadPicture:
        return False
    return header.by_turbo and header.cut_at > 0
