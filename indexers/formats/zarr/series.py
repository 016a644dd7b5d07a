"""Reading the chunks of Zarr arrays: each from its own file, or from a shard by the index in it."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from crc32c import crc32c

from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError, is_shortage
from indexers.base.extras import import_extra
from indexers.base.limits import RECORD_BYTES
from indexers.contract import Catalog
from indexers.formats.arrays.series import Form
from indexers.formats.base import COPY_AGAIN
from indexers.formats.chunked.grid import Boxes, Cover, slices, strides_of
from indexers.formats.chunked.series import ABSENT, ChunkedSeries, Fetched, read_chunks, room_for
from indexers.storage import loose
from indexers.storage.files import FileSet, Stamp, stamp_of
from indexers.storage.urls import below

_INDEX_BYTES = 2**26  # that a series keeps of its shards' indexes
_AT_ONCE = 16  # chunks that are fetched to be decoded in Python

_Shard = tuple[Stamp, Array]  # with the offset and size of each chunk


class ZarrSeries(ChunkedSeries):
    """An array of some stores. Its files are the stores' keystones, and its chunks are looked for by name."""

    is_complete = False  # whether every chunk is known to have been written, so that an absent one is damage

    def __init__(self, catalog: Catalog, name: str, forms: dict[int, Form]) -> None:
        super().__init__(catalog, name, forms)
        self._shards: dict[str, _Shard] = {}
        # An array's own document is its guide: if that changes, the array has been written anew. It is checked with
        # each read, except in an object store, where that would cost a request.
        self._guides = None if self.files.remote else self._guides_now()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shards": {}}

    def is_text(self, form: Form) -> bool:
        return bool(form["codecs"][-1]["id"] == "vlen-utf8")

    def fetch(self, form: Form, numbers: Array, cells: Array, spans: Array, arena: Arena) -> Fetched:
        most = room_for(int(spans[:, 1].max()))
        if "shard" in form:
            fetched = self._from_shards(form, numbers, cells, most, arena)
        elif form["stored"] == "|O":  # whose chunks may have any size, so each is a shard of one
            fetched = self._from_shards(form | {"shard": None}, numbers, cells, most, arena)
        else:
            fetched = Fetched(*loose.read_whole(*self._paths(form, numbers, cells), most, self.files, arena))
        if self._guides is not None:
            stores = np.unique(numbers)
            zeros = np.zeros_like(stores)
            self._guides.read_ranges(stores, zeros, zeros, fetched.data, zeros)
        if self.is_complete and ABSENT in fetched.sizes:
            k = int(fetched.sizes.argmin())
            raise self.error(numbers[k], "the chunk is missing", "Run the same export again, to restore it.", cells[k])
        return fetched

    def slice_into(self, form: Form, boxes: Boxes, outs: Sequence[Array]) -> int:
        cover, nbytes = Cover(boxes, self.chunks[boxes.numbers, : boxes.lows.shape[1]], shares_chunks=True), 0
        dtype = outs[0].dtype
        sizes = cover.lengths.prod(1) * dtype.itemsize
        if dtype.hasobject:  # strings may take any room
            sizes[:] = RECORD_BYTES.value
        for first in range(0, len(sizes), _AT_ONCE):
            some = slice(first, first + _AT_ONCE)
            spans = np.column_stack((np.zeros_like(sizes[some]), sizes[some]))
            data, starts, found, _ = self.fetch(form, cover.numbers[some], cover.cells[some], spans, Arena())
            for k, (start, size) in enumerate(zip(starts.tolist(), found.tolist(), strict=True), first):
                try:
                    chunk = _decoded(form, dtype, cover.lengths[k], None if size == ABSENT else data[start:][:size])
                except Exception as error:  # each codec has its own
                    if is_shortage(error) or isinstance(error, ImportError):
                        raise
                    cause = f"the chunk is damaged: {error}"
                    raise self.error(cover.numbers[k], cause, COPY_AGAIN, cover.cells[k]) from None
                for piece in range(cover.bounds[k], cover.bounds[k + 1]):
                    values = chunk[slices(cover.in_chunk[piece], cover.extents[piece])]
                    outs[cover.boxes[piece]][slices(cover.in_box[piece], cover.extents[piece])] = values
                nbytes += max(size, 0)
        return nbytes

    def _guides_now(self) -> FileSet:
        """The document of the array in each store, with its present stamp."""
        names = [form["folder"] + form["guide"] for form in self.forms]
        paths = [f"{store}/{names[form_id]}" for store, form_id in zip(self.files.paths, self.form_ids, strict=True)]
        stamps = [stamp_of(path) if here else (0, 0, 0) for path, here in zip(paths, self.present, strict=True)]
        return FileSet(paths, *np.array(stamps, np.int64).T[:2].copy())

    def _paths(self, form: Form, numbers: Array, cells: Array) -> tuple[list[str], list[str]]:
        """The files at some cells of the grid, and the document of each one's array."""
        owners = numbers.tolist()
        folders = {number: below(self.files.paths[number], form["folder"]) for number in set(owners)}
        digits = ["{}"] * cells.shape[1] if form["ndim"] or not form["prefix"] else []
        key = form["separator"].join(filter(None, (form["prefix"], *digits))).format
        paths = [folders[number] + key(*cell) for number, cell in zip(owners, cells.tolist(), strict=True)]
        return paths, [folders[number] + form["guide"] for number in owners]

    def _from_shards(self, form: Form, numbers: Array, cells: Array, most: int, arena: Arena) -> Fetched:
        counts = np.array([form["shard"]["counts"]]) if form["shard"] else np.ones_like(cells[:1])
        keys, owners = np.unique(np.column_stack((numbers, cells // counts)), axis=0, return_inverse=True)
        paths, guides = self._paths(form, keys[:, 0], keys[:, 1:])
        shards, places = self._opened(paths, guides, form["shard"]), (cells % counts) @ strides_of(counts)[0]
        offsets, sizes = np.full((2, len(cells)), ABSENT)
        for k, (owner, place) in enumerate(zip(owners.tolist(), places.tolist(), strict=True)):
            if shard := shards[owner]:
                offsets[k], sizes[k] = shard[1][place]
        if (wrong := sizes > most).any():
            cause = f"the chunk is damaged: it claims {sizes[wrong][0]:,} bytes"
            raise self.error(numbers[wrong][0], cause, COPY_AGAIN, cells[wrong][0])
        files = loose.set_of(paths, [shard[0] if shard else Stamp(0, 0, 0) for shard in shards], self.files)
        return read_chunks(files, owners, offsets, sizes, arena)

    def _opened(self, paths: list[str], guides: list[str], sharding: Form | None) -> list[_Shard | None]:
        """Each shard, or None if it is absent."""
        shards = [self._shards.get(path) for path in paths]
        if unknown := [k for k, shard in enumerate(shards) if shard is None]:
            looked_at = loose.stamps_among([paths[k] for k in unknown], [guides[k] for k in unknown])
            stamps = {k: stamp for k, stamp in zip(unknown, looked_at, strict=True) if stamp}
            indexes = self._indexes([paths[k] for k in stamps], list(stamps.values()), sharding)
            for (k, stamp), index in zip(stamps.items(), indexes, strict=True):
                shards[k] = (stamp, index)
                if len(self._shards) * (index.nbytes + 512) < _INDEX_BYTES:  # shuffled, any choice hits as often
                    self._shards[paths[k]] = (stamp, index)
        return shards

    def _indexes(self, paths: list[str], stamps: list[Stamp], sharding: Form | None) -> list[Array]:
        """The offset and size of each chunk in some shards. Without `sharding`, a file is a single chunk."""
        if sharding is None:
            return [np.array([[0, stamp.size]]) for stamp in stamps]
        files, nbytes = loose.set_of(paths, stamps, self.files), 16 * math.prod(sharding["counts"])
        length, numbers = nbytes + 4 * sharding["has_sum"], np.arange(len(paths))
        if (is_short := files.sizes < length).any():
            raise DataError("the shard is cut short", path=paths[int(is_short.argmax())], advice=COPY_AGAIN)
        data, offsets = np.empty((len(paths), length), np.uint8), (files.sizes - length) * sharding["at_end"]
        files.read_ranges(numbers, offsets, np.full(len(paths), length), data.ravel(), numbers * length)
        indexes = [row[:nbytes].copy().view("<i8").reshape(-1, 2) for row in data]
        for path, size, row, index in zip(paths, files.sizes.tolist(), data, indexes, strict=True):
            is_inside = (index >= 0).all(axis=1) & (index[:, 1] <= size - index[:, 0])
            stated = int.from_bytes(row[nbytes:].data, "little")
            has_its_sum = not sharding["has_sum"] or crc32c(row[:nbytes].data) == stated
            if not (has_its_sum and (is_inside | (index == ABSENT).all(axis=1)).all()):
                raise DataError("the shard is cut short, or its index is damaged", path=path, advice=COPY_AGAIN)
        return indexes


def _decoded(form: Form, dtype: np.dtype[Any], lengths: Array, data: Any) -> Array:
    """The values of a chunk with these stored bytes, or of one that is absent."""
    is_text = dtype.hasobject and form["codecs"][-1]["id"] == "vlen-utf8"
    if data is None:
        fill = bytes.fromhex(form["fill"])
        if dtype.hasobject:
            value = np.array(fill.decode(errors="surrogatepass") if is_text else fill, object)
        else:
            value = np.frombuffer(fill.ljust(dtype.itemsize, b"\0"), dtype)
        return np.broadcast_to(value, tuple(lengths))
    for options in form["codecs"][: -1 if dtype.hasobject else None]:
        data = _codec(json.dumps(options)).decode(data)
    if dtype.hasobject:
        values = _strings(bytes(data), int(lengths.prod()), is_text)
    else:
        values = np.frombuffer(np.ravel(data, "K") if isinstance(data, np.ndarray) else data, dtype)
    order = form["order"] or [0]
    return np.reshape(values, lengths[order]).transpose(np.argsort(order))


def _strings(data: bytes, count: int, is_text: bool) -> Array:
    if int.from_bytes(data[:4], "little") != count or 4 * count > len(data):  # numcodecs would make room for them all
        raise ValueError("it has another count of strings")
    strings: Array = _codec('{"id": "vlen-bytes"}').decode(data)
    return np.array([one.decode(errors="surrogatepass") for one in strings], object) if is_text else strings


@functools.cache
def _codec(options: str) -> Any:
    return import_extra("numcodecs", "zarr", "Zarr stores").get_codec(json.loads(options))
