"""Exports as a store of version 3: an array for each field, with a sample at each place on its first axis.

A part is a shard of each array. Samples that differ in shape are padded, and a further array has their shapes.
"""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from crc32c import crc32c

from indexers.base.arena import Arena, Array
from indexers.base.buffers import bytes_of
from indexers.base.errors import DataError
from indexers.contract import Column, Table
from indexers.formats.chunked.series import ABSENT
from indexers.formats.chunked.table import ChunkedArrays, ChunkedTable
from indexers.formats.writers import Additions, GridWriter, Shape, Slab, StoredField, string_encoding
from indexers.formats.zarr.scanning import DOCUMENT, library
from indexers.formats.zarr.series import ZarrSeries
from indexers.storage.files import FileSet

_LARGEST_CHUNK, _SMALLEST_CHUNK = 2**18, 2**14  # bytes: a large sample is cut up, and small ones share a chunk
_LEAST_FREE_LENGTH = 64  # that a shard has room for along an axis that varies
_MOST_SHARDS = 256  # of one array in one part
_SHAPES_A_CHUNK = 2**16
_ZSTD: dict[str, Any] = {"level": 1, "checksum": True}
_SAMPLE, _SHAPES = "sample", "_shape"


class ZarrWriter(GridWriter):
    """The writer of stores with consolidated metadata, compressed with Zstandard and its checksum.

    A field's `feature` has the "room" that a shard has for a sample along each axis, and the "itemsize". Class names go
    into the array's attribute "classes". Padding is NaN, NaT or 0, and `FIELD_shape` then has each sample's shape. The
    root's document is written last, so that other tools cannot open a store that is unfinished.
    """

    keystone = DOCUMENT

    def encoding(self, kind: str, dtype: np.dtype[Any], shape: Shape, value: Any) -> str | None:
        if dtype.hasobject:
            return string_encoding(shape, value)
        return "array" if dtype.char in "?bBhHiIlLqQefdFDMmSU" and dtype.itemsize else None

    def reserved(self, folders: Sequence[str]) -> list[str]:
        return [DOCUMENT, *(folder + _SHAPES for folder in folders)]

    def feature(self, dtype: np.dtype[Any], shape: Shape, values: Sequence[Any]) -> dict[str, Any]:
        library()
        if dtype.hasobject:
            return {"room": [], "itemsize": max(len(one) if isinstance(one, bytes | str) else 0 for one in values) + 64}
        shapes = [np.shape(value) for value in values if np.ndim(value) == np.ndim(values[0])]
        declared = shape if shape is not None and len(shape) == len(shapes[0]) else shapes[0]
        room = []
        for length, seen in zip(declared, zip(*shapes, strict=True), strict=True):
            is_fixed = length and min(seen) == max(seen) > 0
            room.append(max(seen) if is_fixed else max(2 ** (max(seen) * 3 // 2).bit_length(), _LEAST_FREE_LENGTH))
        return {"room": room, "itemsize": dtype.itemsize}

    def part_size(self, wanted: int) -> int:
        step = 1 << max(wanted.bit_length() - 4, 0)
        return -(-wanted // step) * step

    def slab(self, field: StoredField, number: int, part_size: int) -> Slab:
        return _Shards(field, number, part_size)

    def description(self, fields: Mapping[str, StoredField], runs: Mapping[str, Array], part_size: int) -> Additions:
        nodes = {}
        for name, field in fields.items():
            counts, shapes, folder = runs[name][:, 0], runs[name][:, 1:], field.folder
            (chunks, shards), shape = _grid(field, part_size), (int(counts.sum()), *shapes.max(axis=0).tolist())
            dimensions = [_SAMPLE, *(f"{folder}_{axis}" for axis in range(shapes.shape[1]))]
            attributes = {"classes": field.declared["classes"]} if field.declared["classes"] else {}
            if (shapes != shapes[0]).any():
                attributes["shapes"] = beside = folder + _SHAPES
                table, block = shapes.repeat(counts, axis=0), (min(shape[0], _SHAPES_A_CHUNK), shapes.shape[1])
                for number, first in enumerate(range(0, len(table), block[0])):
                    yield f"{beside}/c/{number}/0", [_compressed(_padded(table[first:][: block[0]], block))]
                nodes[beside] = _document(table.dtype, table.shape, block, None, [_SAMPLE, f"{folder}_axis"], {})
            dtype = {"text": "string", "bytes": "variable_length_bytes"}.get(field.encoding, field.declared["dtype"])
            nodes[folder] = _document(dtype, shape, chunks, shards, dimensions, attributes)
        summary = {"kind": "inline", "must_understand": False, "metadata": nodes}
        root = {"zarr_format": 3, "node_type": "group", "attributes": {}}
        for folder, node in (*nodes.items(), ("", root | {"consolidated_metadata": summary})):  # the root comes last
            yield f"{folder}/{DOCUMENT}".lstrip("/"), [json.dumps(node, indent=1).encode()]

    def read_back(self, table: Table, field: StoredField, runs: Array, kept: Array | None) -> Table:
        assert isinstance(table, ChunkedTable)
        return _Exported(table, field, runs, kept)


def _grid(field: StoredField, part_size: int) -> tuple[list[int], list[int]]:
    """The shapes of a field's chunks and of its shards."""
    assert field.feature is not None
    room, itemsize = field.feature["room"], field.feature["itemsize"]
    tile = list(room)
    while math.prod(tile) * itemsize > _LARGEST_CHUNK and max(tile, default=1) > 1:
        tile[tile.index(max(tile))] = -(-max(tile) // 2)
    most = max(_SMALLEST_CHUNK // (math.prod(tile) * itemsize), 1)
    together = next(count for count in range(most, 0, -1) if part_size % count == 0)
    return [together, *tile], [part_size, *(-(-whole // part) * part for whole, part in zip(room, tile, strict=True))]


def _document(
    dtype: Any,
    shape: tuple[int, ...],
    chunks: Sequence[int],
    shards: Sequence[int] | None,
    dimensions: list[str],
    attributes: dict[str, Any],
) -> Any:
    zarr, files = library(), dict[str, Any]()
    with warnings.catch_warnings(action="ignore"):  # of types that the specification does not have yet
        zarr.create_array(
            zarr.storage.MemoryStore(files),
            shape=shape,
            dtype=dtype,
            chunks=tuple(chunks),
            shards=shards and tuple(shards),
            compressors=zarr.codecs.ZstdCodec(**_ZSTD),
            fill_value=np.nan if getattr(dtype, "kind", "") == "f" else None,
            dimension_names=dimensions,
            attributes=attributes,
            zarr_format=3,
        )
    return json.loads(files[DOCUMENT].to_bytes())


def _padded(values: Array, shape: Sequence[int]) -> Array:
    if values.shape == tuple(shape):
        return values
    padded = _blank(shape, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    return padded


def _blank(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An array of the fill value."""
    if fill := {"f": "nan", "M": "NaT", "m": "NaT"}.get(dtype.kind):
        return np.full(shape, np.array(fill, dtype))
    return np.full(shape, b"", object) if dtype.hasobject else np.zeros(shape, dtype)


def _compressed(chunk: Array) -> bytes:
    import numcodecs

    data = numcodecs.VLenBytes().encode(chunk) if chunk.dtype.hasobject else bytes_of(chunk)
    return bytes(numcodecs.Zstd(**_ZSTD).encode(data))


class _Shards(Slab):
    """One part of an array. A sample that is larger than was foreseen goes on in further shards."""

    def __init__(self, field: StoredField, number: int, part_size: int) -> None:
        self._prefix, self._is_string = f"{field.folder}/c/{number}", field.encoding != "array"
        self._chunks, shards = _grid(field, part_size)
        self._counts = [whole // part for whole, part in zip(shards, self._chunks, strict=True)]
        self._waiting: list[Array] = []
        self._row = 0  # of chunks
        self._indexes: dict[str, Array] = {}
        self._sizes: dict[str, int] = {}

    def add(self, samples: Array) -> Additions:
        if self._is_string:
            samples = np.array([sample.tobytes() for sample in samples], object)
        while len(samples):
            room = self._chunks[0] - sum(map(len, self._waiting))
            self._waiting.append(samples[:room])
            if len(samples) >= room:
                yield from self._flush()
            else:  # the caller's memory is used again
                self._waiting[-1] = samples.copy()
            samples = samples[room:]

    def end(self) -> Additions:
        if self._waiting:
            yield from self._flush()
        for path, index in self._indexes.items():
            yield path, [data := index.tobytes(), crc32c(data).to_bytes(4, "little")]

    def _flush(self) -> Additions:
        """Compress the samples that wait into one row of chunks, and give the bytes to add to each shard."""
        shape = np.max([some.shape for some in self._waiting], axis=0).tolist()[1:]
        padded = [_padded(some, (len(some), *shape)) for some in self._waiting]
        block, tile = np.concatenate(padded) if padded[1:] else padded[0], self._chunks[1:]
        for cell in product(*(range(-(-whole // part)) for whole, part in zip(shape, tile, strict=True))):
            key = (slice(at * part, (at + 1) * part) for at, part in zip(cell, tile, strict=True))
            values = block[:, *key]
            places = [divmod(at, count) for at, count in zip(cell, self._counts[1:], strict=True)]
            path = "/".join([self._prefix, *(str(shard) for shard, _ in places)])
            if path not in self._indexes:
                if len(self._indexes) == _MOST_SHARDS:
                    cause = f"a sample of the shape {tuple(shape)} is far larger than those that were tried first"
                    advice = "Declare None for the lengths that vary, or export to npy."
                    raise DataError(cause, place=self._prefix, advice=advice)
                self._indexes[path], self._sizes[path] = np.full((*self._counts, 2), ABSENT, "<i8"), 0
            data = _compressed(_padded(values, self._chunks))
            self._indexes[path][(self._row, *(inner for _, inner in places))] = self._sizes[path], len(data)
            self._sizes[path] += len(data)
            yield path, [data]
        self._waiting, self._row = [], self._row + 1


class _Exported(Table):
    """One field of an export, without its padding. `kept` has the rows that are left, if some are not."""

    def __init__(self, table: ChunkedTable, field: StoredField, runs: Array, kept: Array | None) -> None:
        series = table.series[field.folder]
        assert isinstance(series, ZarrSeries)
        self._table, self._series, self._is_text = table, series, field.encoding == "text"
        self._firsts, self._shapes, self._kept = runs[:, 0].cumsum() - runs[:, 0], runs[:, 1:], kept
        count = int(runs[:, 0].sum())
        if self._series.shapes[0].tolist() != [count, *self._shapes.max(axis=0).tolist()] or (runs < 0).any():
            raise ValueError(f"the array {field.folder!r} does not have the shape that was written")
        self._series.is_complete = True
        self.files, self.features = table.files, {"data": field.as_feature()}
        self.first_samples = np.array([0, count if kept is None else len(kept)])

    def place(self, index: int) -> str:
        return f"row {index if self._kept is None else self._kept[index]}"

    def file_sets(self) -> list[FileSet]:
        return self._table.file_sets()

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        rows = indices if self._kept is None else self._kept[indices]
        ends = np.column_stack((rows + 1, self._shapes[self._firsts.searchsorted(rows, "right") - 1]))
        arrays = ChunkedArrays(self._series, np.zeros_like(rows), rows, ends)
        if not self._series.dtype.hasobject:
            return {"data": arrays}, 0
        strings: Any = arrays.load()
        return {"data": [one.encode(errors="surrogatepass") if self._is_text else one for one in strings]}, 0
