"""Encode pictures for tests, and decode them the way the library does."""

import ctypes
import io

import numpy as np
from PIL import Image

from indexers.base.arena import Arena
from indexers.base.errors import DataError
from indexers.codecs.pictures.column import Pictures
from indexers.contract import Blobs


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def encode(image, format, **options):
    out = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(out, format, **options)
    return out.getvalue()


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGBA").convert("RGB"))


def blobs_of(*items):
    sizes = np.array([-1 if item is None else len(item) for item in items], np.int64)
    data = np.frombuffer(b"".join(item or b"" for item in items), np.uint8).copy()
    starts = sizes.clip(0).cumsum() - sizes.clip(0)
    return Blobs(data, starts, sizes, lambda row, cause, advice: DataError(cause, place=f"row {row}", advice=advice))


def regions_of(pictures, rows, regions):
    arena, rasters = Arena(), np.zeros((len(rows), 4), np.int64)
    for stored in pictures.read(np.array(rows), np.array(regions), arena):
        rasters[stored.picks] = stored.decode(arena).table
    arrays = []
    for (address, *strides), (_, _, *size) in zip(rasters.tolist(), regions, strict=True):
        shape, strides = (*size, pictures.channels), np.array(strides) * pictures.dtype.itemsize
        nbytes = int((np.array(shape) - 1) @ strides) + pictures.dtype.itemsize
        memory = (ctypes.c_uint8 * nbytes).from_address(address)
        arrays.append(np.ndarray(shape, pictures.dtype, memory, strides=tuple(strides)).copy())
    return arrays


def decoded(data, region=None, **options):
    blobs = blobs_of(data)
    pictures = Pictures(blobs, **options)
    try:
        return regions_of(pictures, [0], [region or (0, 0, *pictures.sizes[0].tolist())])[0]
    finally:
        assert blobs.tolist() == [data]
