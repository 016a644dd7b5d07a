"""The arrays of an HDF5 file, and where their chunks lie. Nothing that leads to another file is followed."""

import math
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.format import drop_metadata

from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.base.extras import import_extra
from indexers.contract import Scan
from indexers.formats.base import COPY_AGAIN
from indexers.formats.chunked.conventions import ATTRIBUTES
from indexers.formats.chunked.grid import strides_of
from indexers.formats.chunked.series import ABSENT, ChunkedArray, check_value_size, scan_of
from indexers.storage.files import File

FAILURES = (OSError, ValueError, LookupError, RuntimeError, TypeError, OverflowError)  # what h5py makes of damage

_FILTERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32000: "lzf", 32001: "blosc", 32015: "zstd"}
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_NO_COORDINATE = "_nc4_non_coord_"  # before the name of a variable that is called like a dimension
_LEAST_RUN = 2**13  # bytes of a line that is worth a read of its own


class _Unread(Exception):
    """The reason why an array is not read."""


def library() -> Any:
    return import_extra("h5py", "hdf5", "HDF5 and NetCDF-4 files")


@contextmanager
def opened(file: File) -> Iterator[Any]:
    """The root group. The library is given no path, so it takes no lock on the file and can read from a store."""
    with file.stream() as stream, library().File(stream, "r") as root:
        yield root


def scan_file(file: File) -> Scan:
    try:
        with opened(file) as root:
            return _scan_root(root, file)
    except FAILURES as error:
        raise DataError(f"the file is cut short or damaged: {error}", path=file.path, advice=COPY_AGAIN) from None


def _scan_root(root: Any, file: File) -> Scan:
    h5py, paths = library(), list[bytes]()
    root.id.links.visit(paths.append)  # which enters each group once, and by hard links alone
    datasets, aliases, unread, attributes = {}, {}, {}, set(root.attrs)
    for path in paths:
        name, kind = path.decode(errors="surrogateescape"), root.id.links.get_info(path).type
        if kind == h5py.h5l.TYPE_SOFT:
            target = root.id.links.get_val(path).decode(errors="surrogateescape")
            aliases[name] = posixpath.normpath(posixpath.join("/", posixpath.dirname(name), target)).lstrip("/")
        elif kind != h5py.h5l.TYPE_HARD:
            unread[name] = "it is a link to another file"
        else:
            attributes.update((found := root[path]).attrs)
            if isinstance(found, h5py.Dataset):
                datasets[name] = found
    scales = {one.id: name for name, one in datasets.items() if _attribute(one, "CLASS") == "DIMENSION_SCALE"}
    bare = {name for name in scales.values() if str(_attribute(datasets[name], "NAME")).startswith(_BARE_DIMENSION)}
    arrays = {}
    for name, dataset in datasets.items():
        try:
            if name not in bare:
                arrays[name] = _array(name, dataset, _dimensions(dataset, scales), bare, file)
        except _Unread as error:
            unread[name] = str(error)
    if "_NCProperties" in root.attrs:
        _lengthen(list(arrays.values()))
    for name, target in aliases.items():
        if target in arrays:
            arrays[name] = replace(arrays[target], name=name)
        else:
            unread[name] = f"it is a link to {target!r:.200}: use that path"
    return scan_of(list(arrays.values()), unread, map(str, attributes), file.path)


def _array(name: str, dataset: Any, dimensions: list[str | None], bare: set[str], file: File) -> ChunkedArray:
    h5py, creation = library(), dataset.id.get_create_plist()
    if creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count():  # even its shape may open others
        raise _Unread("its values lie in other files")
    try:
        dtype, shape = dataset.dtype, dataset.shape
        check_value_size(dtype)
    except (TypeError, ValueError) as error:
        raise _Unread(f"its type has no use here: {error}") from None
    if shape is None:
        raise _Unread("it has no values")
    attributes = {key: _attribute(dataset, key) for key in ATTRIBUTES if key in dataset.attrs}
    stored, plain_name = drop_metadata(dtype), name.replace(_NO_COORDINATE, "")
    array = ChunkedArray(plain_name, stored, shape, [max(n, 1) for n in shape], b"", None, dimensions, attributes)
    array.own["path"] = name
    if dtype.hasobject:
        array.own |= _objects(dtype)
    elif dtype.subdtype:  # h5py gives its axes after the array's own
        array.stored, array.shape, array.chunks = dtype.base, shape + dtype.shape, [*array.chunks, *dtype.shape]
        array.dimensions += [None] * dtype.ndim
        array.own["axes"] = len(shape)
    elif dtype == "S1" and shape and shape[-1] and dimensions[-1] in bare:  # netCDF's way to store strings
        array.shape, array.chunks, array.dimensions = shape[:-1], array.chunks[:-1], dimensions[:-1]
        array.stored = np.dtype(object if "_Encoding" in dataset.attrs else f"S{shape[-1]}")
        array.own["letters"] = shape[-1]
    elif h5py.h5t.py_create(dtype, logical=True) == dataset.id.get_type():  # so the bytes are NumPy's
        _locate(array, dataset, creation, file)
    if array.steps is None and dataset.chunks:
        array.chunks = [*dataset.chunks, *array.chunks[len(shape) :]][: len(array.shape)]
    elif array.steps is None:
        array.own["contiguous"] = 0 < dataset.id.get_storage_size() <= file.size
    return array


def _objects(dtype: np.dtype[Any]) -> dict[str, Any]:
    """The members of the form of an array whose values vary in length: text, bytes or lists of numbers."""
    h5py = library()
    if text := h5py.check_string_dtype(dtype):
        return {"text": text.encoding == "utf-8"}
    element = h5py.check_vlen_dtype(dtype)
    if element is None or element.kind not in "biufc":
        raise _Unread("it holds references, or records that vary in length")
    return {} if element == np.uint8 else {"element": element.newbyteorder("=").str}


def _locate(array: ChunkedArray, dataset: Any, creation: Any, file: File) -> None:
    """Add what compiled code needs to read an array, if it can."""
    h5py, itemsize = library(), array.stored.itemsize
    filters = [creation.get_filter(number) for number in range(creation.get_nfilters())]
    if creation.get_layout() == h5py.h5d.COMPACT or any(code not in _FILTERS for code, *_ in filters):
        return
    array.steps = [[_FILTERS[code], itemsize] for code, *_ in reversed(filters)]
    is_defined = creation.fill_value_defined() != h5py.h5d.FILL_VALUE_UNDEFINED
    array.fill = np.asarray(dataset.fillvalue, array.stored).tobytes() if is_defined else b""
    if dataset.chunks:
        array.chunks = dataset.chunks
        array.details = _chunk_list(dataset, file)
        return
    # A chunk is as many of the last axes as make a line.
    lines = [axis for axis in range(len(array.shape)) if math.prod(array.shape[axis:]) * itemsize >= _LEAST_RUN]
    array.chunks = [1 if axis < max(lines, default=0) else length for axis, length in enumerate(array.chunks)]
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() else ABSENT
    if offset != ABSENT and offset + math.prod(array.shape) * itemsize > file.size:
        raise ValueError(f"the array {array.name!r} ends past the end of the file")
    array.own["contiguous"], array.details = offset != ABSENT, np.array([offset] if offset != ABSENT else [0], np.int64)


def _chunk_list(dataset: Any, file: File) -> Array:
    """The count of an array's chunks and its grid, and then their sorted cells, offsets, sizes and skipped filters."""
    found: list[Any] = []
    dataset.id.chunk_iter(found.append)
    grid = -(-np.array([dataset.shape], np.int64) // dataset.chunks)
    cells = np.array([chunk.chunk_offset for chunk in found], np.int64).reshape(-1, grid.size) // dataset.chunks
    table = np.array([(0, one.byte_offset, one.size, one.filter_mask) for one in found], np.int64).reshape(-1, 4)
    table[:, 0] = cells @ strides_of(grid)[0]
    if found and (before := dataset.file.userblock_size):  # which some versions of the library do not count
        _, stored = dataset.id.read_direct_chunk(found[0].chunk_offset)
        if file.read(found[0].byte_offset, len(stored)) != stored:
            table[:, 1] += before
    table = table[(cells < grid).all(axis=1)]
    return np.concatenate(([len(table)], grid[0], table[table[:, 0].argsort()].T.ravel()))


def _lengthen(arrays: list[ChunkedArray]) -> None:
    """Give each netCDF variable the lengths of its dimensions. It is stored only as far as it was written."""
    lengths: dict[str | None, int] = {}
    for array in arrays:
        for name, length in zip(array.dimensions, array.shape, strict=True):
            lengths[name] = max(length, lengths.get(name, 0)) if name else 0
    for array in arrays:
        if array.steps is not None and "contiguous" not in array.own:
            axes = zip(array.dimensions, array.shape, strict=True)
            array.shape = [max(length, lengths[name]) for name, length in axes]


def _dimensions(dataset: Any, scales: dict[Any, str]) -> list[str | None]:
    """The path of each axis's dimension scale."""
    names: list[str | None] = [None] * dataset.id.rank if not dataset.is_virtual else []
    if names and dataset.id in scales:
        names[0] = scales[dataset.id]
    elif scales and "DIMENSION_LIST" in dataset.attrs:
        for axis, references in zip(range(len(names)), dataset.attrs["DIMENSION_LIST"], strict=False):
            names[axis] = scales.get(dataset.file[references[0]].id) if len(references) else None
    return names


def _attribute(dataset: Any, name: str) -> Any:
    """An attribute's numbers or text, or None."""
    value = dataset.attrs.get(name)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.ravel()[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
