"""A series is the same chunked array of every file, from which boxes are read.

A file's layout has a *form* for each array, and its numbers have the array's shape, that of its chunks, and whatever
else its format needs. An array without axes is stored as one of length one.
"""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import dtype_to_descr

from indexers.base.arena import Arena, Array, Bytes
from indexers.base.errors import DataError
from indexers.base.limits import EXPANDED_BYTES, HEADER_BYTES, PIXELS, RECORD_BYTES, Limit
from indexers.contract import Catalog, Scan
from indexers.formats.arrays.series import MOST_BYTES, Form
from indexers.formats.base import COPY_AGAIN, SIZE, conforms, maybe
from indexers.formats.catalogs import commonest_dtype, groups, stored_dtype, unsound_index, unusual_dtype, words_at
from indexers.formats.chunked import steps
from indexers.formats.chunked.conventions import Convention, convention_of, delivered, inherit_time_units
from indexers.formats.chunked.grid import Boxes, Cover, counts_under, strides_of
from indexers.storage.files import FileSet

CHUNKS = Limit("chunks under one sample", "GPUDATA_MAX_CHUNKS", 2**20)
PLANES = replace(CHUNKS, what="frames and planes in one sample")
ABSENT = -1

_SLAB_BYTES = 2**26  # of chunks, decoded, whose stored bytes are held at once
_STRUCTURAL = re.compile(r"_.*|CLASS|NAME|(DIMENSION|REFERENCE)_LIST|missing_value|scale_factor|add_offset|dtype")

_FORM = {
    "name": str,
    "at": SIZE,
    "ndim": range(33),
    "stored": lambda description: stored_dtype(description).itemsize > 0,
    "fill": lambda text: bytes.fromhex(text) is not None,
    "steps": maybe([(set(steps.NAMES), SIZE[1:])]),
    "dimensions": [maybe(str)],
    "convention": dict,
}


@dataclass
class ChunkedArray:
    """One array of a file, as a scan finds it.

    fill: the bytes of a value that no chunk holds.
    steps: a name and an argument for each step of decoding, or None if only the format's library can take them.
    dimensions: the name of each axis, where it has one.
    own: more of its form. "order" is that of the axes within a chunk, and "contiguous" says that a chunk's values
        can be read apart.
    details: more numbers.
    """

    name: str
    stored: np.dtype[Any]
    shape: Sequence[int]
    chunks: Sequence[int]
    fill: bytes
    steps: list[list[Any]] | None
    dimensions: list[str | None]
    attributes: dict[str, Any]
    own: Form = field(default_factory=dict)
    details: Array = field(default_factory=lambda: np.empty(0, np.int64))

    def check(self) -> None:
        """Raise a ValueError if its numbers are no array's."""
        if len(self.shape) > 32 or len(self.chunks) != len(self.shape) or min([*self.chunks, self.stored.itemsize]) < 1:
            raise ValueError(f"it has the shape {self.shape}, chunks of {self.chunks} and values of {self.stored}")
        for lengths in (self.shape, self.chunks):
            if math.prod(max(length, 1) for length in lengths) * self.stored.itemsize > MOST_BYTES:
                raise ValueError(f"it claims the shape {lengths}, which nothing can hold")


def scan_of(arrays: Sequence[ChunkedArray], unread: dict[str, str], attributes: Iterable[str], path: str) -> Scan:
    """The scan of a file with these arrays.

    unread: why each further array cannot be read, by its name. Arrays that turn out to be unsound are added.
    attributes: the names of all attributes in the file, so that an export can tell that it leaves some behind.
    """
    inherit_time_units({array.name: array.attributes for array in arrays})
    forms, numbers, at = [], [], 0
    for array in arrays:
        try:
            array.check()
            convention = convention_of(array.stored, array.attributes)
        except ValueError as error:
            unread[array.name] = str(error)
            continue
        form = {"name": array.name, "at": at, "ndim": len(array.shape), "stored": dtype_to_descr(array.stored)}
        form |= {"fill": array.fill.hex(), "steps": array.steps, "dimensions": array.dimensions}
        forms.append(form | {"convention": convention} | array.own)
        numbers += [np.array([*(array.shape or [1]), *(array.chunks or [1])], np.int64), array.details]
        at += len(numbers[-2]) + len(numbers[-1])
    if not forms and unread:
        raise unreadable_array(path, *next(iter(unread.items())))
    if not forms:
        raise DataError("it holds no array", path=path, advice="Leave it out of the source.")
    layout = {"arrays": forms, "unread": unread, "has_attributes": not all(map(_STRUCTURAL.fullmatch, attributes))}
    return Scan(json.loads(json.dumps(layout)), np.concatenate(numbers))


def check_value_size(dtype: np.dtype[Any]) -> None:
    """Raise a ValueError if a single value, such as the fill value, would be too large to hold."""
    if dtype.itemsize > HEADER_BYTES.value:
        raise ValueError(f"each of its values claims {dtype.itemsize:,} bytes, which is over {HEADER_BYTES.variable}")


def is_layout(layout: Any) -> bool:
    return conforms(layout, {"arrays": [_FORM], "unread": dict, "has_attributes": bool}) and bool(layout["arrays"])


def unreadable_array(path: str, name: str, reason: str) -> DataError:
    advice = "Choose other arrays with fields=, or read this one with its own library through gd.source."
    return DataError(f"it is not read, since {reason}", path=path, place=f"array {name!r}", advice=advice)


class Fetched(NamedTuple):
    """Stored chunks. Chunk k is `data[starts[k]:][:sizes[k]]`, unless its size is ABSENT.

    skipped: for each, a bit for each step that it has not been through, the last step's lowest.
    """

    data: Bytes
    starts: Array
    sizes: Array
    skipped: Array | int = 0


def read_chunks(files: FileSet, numbers: Array, offsets: Array, sizes: Array, arena: Arena) -> Fetched:
    """The chunks at some ranges of some files, end to end. Nothing is read where the size is ABSENT."""
    here, held = sizes != ABSENT, sizes.clip(0)
    data, starts = arena.take(int(held.sum())), held.cumsum() - held
    files.read_ranges(numbers[here], offsets[here], sizes[here], data, starts[here])
    return Fetched(data, starts, sizes)


class ChunkedSeries(ABC):
    """The same array of every file. `forms` has its form in each layout that has the array, by the layout's number.

    form_ids: by file, which of the distinct `forms` it has, or ABSENT.
    ndims, shapes, chunks: by file. The last two are padded with ones.
    details: by file, where the further numbers start in the catalog.
    """

    def __init__(self, catalog: Catalog, name: str, forms: Mapping[int, Form]) -> None:
        self.catalog, self.files, self.name = catalog, catalog.files, name
        distinct: dict[str, int] = {}
        ids, places = np.full((2, len(catalog.layouts)), ABSENT)
        for layout_id, form in forms.items():
            ids[layout_id] = distinct.setdefault(json.dumps(form | {"at": 0}), len(distinct))
            places[layout_id] = form["at"]
        self.forms: list[Form] = list(map(json.loads, distinct))
        self.form_ids = ids[catalog.layout_ids]
        self.present = self.form_ids != ABSENT
        self.ndims = np.array([*(form["ndim"] for form in self.forms), 0])[self.form_ids]
        widths = np.maximum(self.ndims, 1)
        self.shapes, self.chunks = np.ones((2, len(widths), int(widths.max())), np.int64)
        self.details = catalog.number_starts[:-1] + places[catalog.layout_ids] + 2 * widths
        for width, numbers in groups(widths * self.present):
            if width:
                words = words_at(catalog, numbers, places[catalog.layout_ids[numbers]], 2 * width)
                self.shapes[numbers, :width], self.chunks[numbers, :width] = np.hsplit(words, 2)
        spans = np.maximum(*(lengths.clip(1).prod(axis=1, dtype=np.float64) for lengths in (self.shapes, self.chunks)))
        self._may_be_sparse = np.array([*(not form.get("contiguous") for form in self.forms), True])
        wrong = (self.shapes < 0).any(axis=1) | (self.chunks < 1).any(axis=1) | (spans > MOST_BYTES)
        wrong |= ~self._may_be_sparse[self.form_ids] & (self.shapes.prod(axis=1) > self.files.sizes)
        if wrong.any():
            raise unsound_index(catalog, int(wrong.argmax()))
        self.stored_dtypes = [stored_dtype(form["stored"]) for form in self.forms]
        self.dtypes = [
            np.dtype(form["convention"].get("delivered") or stored.newbyteorder("="))
            for form, stored in zip(self.forms, self.stored_dtypes, strict=True)
        ]
        self.dtype = commonest_dtype(self.dtypes, self.form_ids[self.present])

    def error(self, number: int, cause: str, advice: str, cell: Array | None = None) -> DataError:
        place = f"array {self.name!r}" + ("" if cell is None else f", chunk {tuple(cell.tolist())}")
        return DataError(cause, path=self.files.paths[number], place=place, advice=advice)

    def bound(self, limit: Limit, numbers: Array, amounts: Array) -> None:
        """Raise a DataError if a sample's amount is over a limit. `numbers` has each sample's file."""
        limit.check(int(amounts.max()), path=self.files.paths[numbers[amounts.argmax()]], place=f"array {self.name!r}")

    def bound_values(self, numbers: Array, counts: Array) -> None:
        """Raise a DataError if a sample reads too many values from chunks, which may be absent and cost no bytes.

        A contiguous array needs no limit, since its file is as large as it claims.
        """
        counts = counts * self._may_be_sparse[self.form_ids[numbers]]
        self.bound(PIXELS, numbers, counts)
        self.bound(EXPANDED_BYTES, numbers, counts * float(self.dtype.itemsize))

    def is_direct(self, form_id: int) -> bool:
        """Whether compiled code makes a form's chunks into values that are delivered as they are."""
        form = self.forms[form_id]
        is_as_stored = self.stored_dtypes[form_id] == self.dtype and not form["convention"]
        return is_as_stored and steps.compiled(form["steps"]) is not None

    def read(self, boxes: Boxes, arena: Arena | None, out: Array | None = None) -> "Unpacking":
        """Fetch the chunks under boxes of files that have one form, and return what will decode them.

        Their stored values go to `out`, or else to the arena, or without one to new memory.
        """
        first, form_id = int(boxes.numbers[0]), self.form_ids[boxes.numbers[0]]
        dtype, lengths = self.dtypes[form_id], self.chunks[boxes.numbers, : boxes.lows.shape[1]]
        if dtype != self.dtype and not (dtype.kind == self.dtype.kind and dtype.kind in "SU"):
            raise self.error(first, *unusual_dtype(dtype, self.dtype))
        self.bound(CHUNKS, boxes.numbers, counts_under(boxes, lengths).prod(axis=1))
        self.bound_values(boxes.numbers, boxes.sizes.prod(axis=1))
        if not self.forms[form_id].get("contiguous"):
            self.bound(RECORD_BYTES, boxes.numbers, lengths.prod(axis=1) * float(self.stored_dtypes[form_id].itemsize))
        stored, count = self.stored_dtypes[form_id], int(boxes.sizes.prod(axis=1).sum())
        if out is None:
            out = arena.take(count * stored.itemsize).view(stored) if arena else np.empty(count, stored)
        return Unpacking(self, boxes, lengths, arena or Arena(), out)

    @abstractmethod
    def is_text(self, form: Form) -> bool:
        """Whether the objects in an array of this form are `str`."""

    @abstractmethod
    def fetch(self, form: Form, numbers: Array, cells: Array, spans: Array, arena: Arena) -> Fetched:
        """The chunks at these cells of these files' grids.

        spans: for each, the offset and the size of what is wanted once it is decoded. That is all of it, unless
            the form is contiguous.
        """

    @abstractmethod
    def slice_into(self, form: Form, boxes: Boxes, outs: Sequence[Array]) -> int:
        """Fill an array for each box with its stored values, through the format's library. Gives the bytes read."""


class Unpacking:
    """The decoding of some boxes from their chunks. The boxes' values lie end to end, each in C order.

    Where the chunks are too many to be held at once, all but the last few are decoded as they are read.

    starts: the place of each box's first value.
    fallback: the name of the slower path that was taken, if one was.
    """

    def __init__(self, series: ChunkedSeries, boxes: Boxes, lengths: Array, arena: Arena, out: Array) -> None:
        self._series, self._arena, self._out, self._first = series, arena, out, int(boxes.numbers[0])
        self._form, counts = series.forms[series.form_ids[self._first]], boxes.sizes.prod(axis=1)
        self.starts, self.nbytes, self.fallback = counts.cumsum() - counts, 0, ""
        self._finish: Callable[[], None] | None = None
        if len(out) and (table := steps.compiled(self._form["steps"])) is not None:
            self._begin(table, boxes, lengths)
        elif len(out):
            outs = list(map(np.reshape, np.split(out, self.starts[1:]), boxes.sizes))
            self.nbytes, self.fallback = series.slice_into(self._form, boxes, outs), "chunks decoded in Python"

    def values(self) -> Array:
        """The delivered values of all boxes. It may be called once."""
        if self._finish:
            self._finish()
            self._finish = None
        convention: Convention = self._form["convention"]
        try:
            return delivered(self._out, convention).astype(self._series.dtype, copy=False)
        except OverflowError as error:
            raise self._series.error(self._first, str(error), "Choose the other arrays with fields=.") from None

    def _begin(self, table: Array, boxes: Boxes, lengths: Array) -> None:
        itemsize, is_contiguous = self._out.itemsize, bool(self._form.get("contiguous"))
        cover = Cover(boxes, lengths, shares_chunks=not is_contiguous)
        order = self._form.get("order") or list(range(lengths.shape[1]))
        from_strides = strides_of(lengths[:, order])[:, np.argsort(order)][cover.boxes] * itemsize
        to_strides = strides_of(boxes.sizes)[cover.boxes] * itemsize
        sources = (cover.in_chunk * from_strides).sum(axis=1)
        targets = (cover.in_box * to_strides).sum(axis=1) + self.starts[cover.boxes] * itemsize
        spans = np.zeros((len(cover.cells), 2), np.int64)
        if is_contiguous:
            spans[:, 0], spans[:, 1] = sources, ((cover.extents - 1) * from_strides).sum(axis=1) + itemsize
            sources = np.zeros_like(sources)
        else:
            spans[:, 1] = cover.lengths.prod(axis=1) * itemsize
        pieces = np.column_stack((sources, targets, cover.extents, from_strides, to_strides))
        rooms = room_for(spans[:, 1])
        cuts = np.flatnonzero(np.diff((rooms.cumsum() - rooms) // _SLAB_BYTES)) + 1
        arena = Arena() if len(cuts) else self._arena
        for first, stop in pairwise([0, *cuts.tolist(), len(spans)]):
            if self._finish:
                self._finish()
                arena.reset()
            some = slice(first, stop)
            fetched = self._series.fetch(self._form, cover.numbers[some], cover.cells[some], spans[some], arena)
            self.nbytes += int(fetched.sizes.clip(0).sum())
            self._finish = partial(self._decode, table, cover, pieces, first, fetched, spans[some, 1], arena)

    def _decode(
        self, table: Array, cover: Cover, pieces: Array, first: int, fetched: Fetched, sizes: Array, arena: Arena
    ) -> None:
        from indexers.formats.chunked.kernels import unpack

        out, skipped = self._out, np.broadcast_to(fetched.skipped, len(sizes))
        chunks = np.column_stack((fetched.starts, fetched.sizes, skipped, sizes))
        longest = int(cover.extents[:, -1].max()) if ABSENT in fetched.sizes else 0
        fill = np.tile(np.frombuffer(bytes.fromhex(self._form["fill"]).ljust(out.itemsize, b"\0"), np.uint8), longest)
        scratch = arena.take(2 * room_for(int(sizes.max())) if len(table) else 8)
        arguments = fetched.data, chunks, cover.bounds[first:], pieces, out.itemsize, fill, scratch, out.view(np.uint8)
        failed, step = unpack(steps.functions(), table, *arguments)
        if failed >= 0:
            name = self._form["steps"][step][0] if step < len(table) else None
            cause = f"{name} fails on it" if name else f"it does not hold the {sizes[failed]:,} bytes that are due"
            number, cell = cover.numbers[first + failed], cover.cells[first + failed]
            raise self._series.error(number, f"the chunk is damaged: {cause}", COPY_AGAIN, cell)


def room_for(nbytes: Any) -> Any:
    """The most that a chunk of so many bytes takes when it is stored, or on its way there."""
    return nbytes + nbytes // 16 + 1024
