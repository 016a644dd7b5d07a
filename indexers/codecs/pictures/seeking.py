"""Finding, learning and looking up the seek points of pictures. Importing this does not import numba."""

from functools import partial
from typing import cast

import numpy as np

from indexers.base.arena import Arena, Array, Bytes
from indexers.base.errors import BadPicture
from indexers.codecs.pictures.headers import read_header
from indexers.contract import (
    FOUND_PER_MILLE,
    NOT_LOOKED_AT,
    Blobs,
    Entries,
    Forecast,
    Learnt,
    Notebook,
    Subject,
    Table,
    room_for,
)

_JPEG_FIRST_BYTE = 0xFF
_CROPS = "random training crops"
_SAVING = 0.3  # of the time that decoding takes, for RandomResizedCrop's usual regions of photographs
_SECONDS_A_BYTE = 4e-9
_LEAST_BYTES = 2**13  # a smaller picture has room for too few points to gain much


class PictureSubject(Subject):
    """The pictures of one feature of a table. Each sample is an item, and has one entry."""

    noun = part_noun = "picture"

    def __init__(self, table: Table, name: str) -> None:
        self._table, self.name = table, name

    def items(self) -> tuple[Array, Array, Array]:
        return self._locate(np.arange(len(self._table)))

    def _locate(self, items: Array) -> tuple[Array, Array, Array]:
        table = self._table
        numbers, slots = table.locate(items)
        return numbers, slots, table.files.sizes[numbers] // np.diff(table.first_samples)[numbers]

    def read(self, items: Array, blobs: Blobs, arena: Arena) -> Entries | None:
        """The `seek_points` of a column of these pictures. Found ones come before learnt ones."""
        found, learnt = self.directory, self.learnt
        if not (source := found or learnt):
            return None
        zeros = np.zeros(len(items), np.int64)
        is_learnt = found.pack_numbers[items] == NOT_LOOKED_AT if found else np.ones(len(items), bool)
        found_sizes = found.sizes[items].astype(np.int64) if found else zeros
        learnt_sizes = learnt.sizes(items) * is_learnt if learnt else zeros
        sizes, notebook = found_sizes + learnt_sizes, None
        data, starts = arena.take(int(sizes.sum())), sizes.cumsum() - sizes
        if found and not found.read_into(items, zeros, found_sizes, data, starts):
            sizes = learnt_sizes
        if learnt and is_learnt.any():
            learnt.read_into(items, zeros, learnt_sizes, data, starts)
            if learnt.takes_notes:
                rooms = room_for(blobs.sizes, learnt.per_mille) * is_learnt
                notebook = Notebook(rooms, partial(_keep, learnt, items, learnt_sizes > 0))
        return Entries(data, starts, sizes, source.tally, notebook)

    def find(self, items: Array, arena: Arena) -> list[Bytes]:
        from indexers.codecs.jpeg.decoder import find_points

        blobs = self._read(items, arena)
        notes = find_points(blobs, np.arange(len(blobs)), room_for(blobs.sizes))
        return [notes.data[start : start + size] for start, size in zip(notes.starts, notes.sizes, strict=True)]

    def forecast(self, items: Array, learnt_per_mille: int) -> Forecast:
        if learnt_per_mille:  # denser points gain next to nothing
            return Forecast(0, 0, 0, 0, _CROPS)
        # One at a time, since a file alone needs no kernel.
        pictures = [self._read(item, Arena()).tolist()[0] or b"" for item in items[:, np.newaxis]]
        cut = [len(picture) for picture in pictures if _may_be_cut(picture)]
        share = sum(nbytes for nbytes in cut if nbytes >= _LEAST_BYTES) / max(sum(map(len, pictures)), 1)
        room = sum(cut) * FOUND_PER_MILLE / 1000 / max(int(self._locate(items)[2].sum()), 1)  # records may hold more
        return Forecast(share, room, _SECONDS_A_BYTE, _SAVING, _CROPS)

    def _read(self, items: Array, arena: Arena) -> Blobs:
        return cast(Blobs, self._table.read(items, [self.name], arena)[0][self.name])


def entries_of(blobs: Blobs, entries: Entries) -> list[bytes]:
    """Each picture's entry, for a cache that keeps it with the bytes. What a loader would learn is noted now."""
    found = [entries.data[at : at + size].tobytes() for at, size in zip(entries.starts, entries.sizes, strict=True)]
    if notebook := entries.notebook:
        rows = np.flatnonzero((notebook.rooms > 0) & (entries.sizes == 0))
        if len(rows := rows[blobs.data[blobs.starts[rows]] == _JPEG_FIRST_BYTE]):
            from indexers.codecs.jpeg.decoder import decode

            notes = decode(blobs, rows, np.zeros((len(rows), 4), np.int64), Arena(), rooms=notebook.rooms[rows]).notes
            notebook.keep(rows, notes.data, notes.starts, notes.sizes)
            for row, at, size in zip(rows.tolist(), notes.starts, notes.sizes, strict=True):
                found[row] = notes.data[at : at + size].tobytes()
    return found


def shared_out(rooms: Array, needs: Array) -> Array:
    """The bytes that the entries of pictures may take, once the large pictures have given the small ones enough.

    A GPU decodes no picture without points, however small it is. So the large pictures that are learnt with it give up
    to half of what they can spare.
    """
    lacking, spare = (needs - rooms).clip(0), (rooms - needs).clip(0)
    order, available = lacking.argsort(), int(spare.sum())
    lacking[order[lacking[order].cumsum() > available // 2]] = 0
    return np.asarray(rooms + lacking + spare * -lacking.sum() // max(available, 1))


def _keep(
    learnt: Learnt, items: Array, had_entry: Array, rows: Array, data: Bytes, starts: Array, sizes: Array
) -> None:
    """Keep the entries that a decoder has noted. A note for a picture that had an entry replaces that stale one."""
    if np.count_nonzero(sizes):
        noted = sizes > 0
        learnt.keep(items[rows[noted]], data, starts[noted], sizes[noted], replace=had_entry[rows[noted]])


def _may_be_cut(picture: bytes) -> bool:
    try:
        header = read_header(picture)
    except BadPicture:
        return False
    return header.by_turbo and header.cut_at > 0
