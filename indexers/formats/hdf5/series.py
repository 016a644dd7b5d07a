"""Reading the chunks of HDF5 arrays: by their places in the index, or else through h5py."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.formats.arrays.series import Form
from indexers.formats.base import COPY_AGAIN
from indexers.formats.catalogs import groups, unsound_index
from indexers.formats.chunked.grid import Boxes, slices, strides_of
from indexers.formats.chunked.series import ABSENT, ChunkedSeries, Fetched, read_chunks, room_for
from indexers.formats.hdf5.scanning import FAILURES, library, opened

_IMPORT_PLUGIN = "If its filter is not part of HDF5, install hdf5plugin and import it first. Else copy the file again."


class Hdf5Series(ChunkedSeries):
    """An array of some HDF5 files. Its details are its offset if it is contiguous, and else the list of its chunks."""

    def is_text(self, form: Form) -> bool:
        return bool(form.get("text")) or "letters" in form

    def fetch(self, form: Form, numbers: Array, cells: Array, spans: Array, arena: Arena) -> Fetched:
        if (self.details[numbers] >= self.catalog.number_starts[numbers + 1]).any():
            raise unsound_index(self.catalog, numbers[0])
        if form.get("contiguous"):
            shapes, lengths = (table[numbers, : cells.shape[1]] for table in (self.shapes, self.chunks))
            elements = (cells * lengths * strides_of(shapes)).sum(axis=1)
            offsets = elements * self.stored_dtypes[self.form_ids[numbers[0]]].itemsize + spans[:, 0]
            offsets += self.catalog.numbers[self.details[numbers]]
            sizes, skipped = spans[:, 1].copy(), np.array(0)
        else:
            offsets, sizes, skipped = self._listed(numbers, cells)
        here = sizes != ABSENT
        is_outside = (offsets < 0) | (sizes < 0) | (sizes > self.files.sizes[numbers] - offsets)
        if (wrong := here & (is_outside | (sizes > room_for(int(spans[:, 1].max()))))).any():
            cause = f"the chunk is damaged: it claims {sizes[wrong][0]:,} bytes at {offsets[wrong][0]:,}"
            raise self.error(numbers[wrong][0], cause, COPY_AGAIN, cells[wrong][0])
        return read_chunks(self.files, numbers, offsets, sizes, arena)._replace(skipped=skipped)

    def _listed(self, numbers: Array, cells: Array) -> tuple[Array, Array, Array]:
        """The offsets, sizes and skipped filters of some chunks."""
        from indexers.formats.chunked.kernels import find_cells

        words, details, ndim = self.catalog.numbers, self.details[numbers], cells.shape[1]
        counts, starts, places = words[details], details + 1 + ndim, np.empty(len(cells), np.int64)
        room = (self.catalog.number_starts[numbers + 1] - starts) // 4
        if (wrong := (counts < 0) | (counts > room.clip(0))).any():
            raise unsound_index(self.catalog, numbers[wrong.argmax()])
        grids = words.take(details[:, None] + 1 + np.arange(ndim), mode="clip")
        keys = np.where((cells < grids).all(axis=1), (cells * strides_of(grids)).sum(axis=1), ABSENT)
        find_cells(words, starts, counts, keys, places)
        offsets, sizes, skipped = (words[places + column * counts] for column in (1, 2, 3))
        return offsets, np.where(places < 0, ABSENT, sizes), skipped

    def slice_into(self, form: Form, boxes: Boxes, outs: Sequence[Array]) -> int:
        for number, picks in groups(boxes.numbers):
            try:
                with self.files.open(number) as file, opened(file) as root:
                    dataset = _own_dataset(root, form["path"])
                    _fill(dataset, form, boxes.lows[picks], boxes.sizes[picks], [outs[pick] for pick in picks])
            except FAILURES as error:
                with self.files.open(number):  # which tells if it has changed
                    raise self.error(number, f"h5py cannot read it: {error}", _IMPORT_PLUGIN) from None
        return sum(out.nbytes for out in outs)


def _own_dataset(root: Any, path: str) -> Any:
    """The array at a path, if its values are still the file's own."""
    node = root
    for name in path.encode(errors="surrogateescape").split(b"/"):
        if node.id.links.get_info(name).type != library().h5l.TYPE_HARD:
            raise ValueError("it has become a link")
        node = node[name]
    if node.is_virtual or node.external:
        raise ValueError("its values have moved to other files")
    return node


def _fill(dataset: Any, form: Form, lows: Array, sizes: Array, outs: Sequence[Array]) -> None:
    """Read some boxes, as one if they lie close together."""
    corner = lows.min(axis=0)
    extent = (lows + sizes).max(axis=0) - corner
    is_dense = extent.prod(dtype=np.float64) <= 2 * sizes.prod(axis=1).sum()
    around = _sliced(dataset, form, corner, extent) if is_dense else None
    for low, size, out in zip(lows, sizes, outs, strict=True):
        out[...] = _sliced(dataset, form, low, size) if around is None else around[slices(low - corner, size)]


def _sliced(dataset: Any, form: Form, low: Array, size: Array) -> Array:
    """A box of an array as its form describes it."""
    key = slices(low, size)[: form["ndim"]]
    axes = form.get("axes", len(key))
    values: Array = dataset[(*key[:axes], ...)][(..., *key[axes:])]
    if "letters" in form:
        values = np.ascontiguousarray(values).view(f"S{form['letters']}")
        values = np.strings.decode(values, errors="replace") if form["stored"] == "|O" else values
    elif values.dtype.hasobject and "element" not in form:
        strings = [bytes(value) for value in values.ravel()]
        found = [one.decode(errors="surrogateescape") for one in strings] if form.get("text") else strings
        values = np.array(found, object)
    return values.reshape(size)
