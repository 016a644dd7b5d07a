"""The steps that turn a stored chunk into values, and the C functions that compiled code calls for them."""

import ctypes
import functools
import importlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from indexers.base.arena import Array

NAMES = ("zlib", "gzip", "zstd", "blosc", "lz4", "lzf", "shuffle", "crc32c", "fletcher32")
ZLIB, GZIP, ZSTD, BLOSC, LZ4, LZF, SHUFFLE, CRC32C, FLETCHER32, CHECK_BLOSC, NEW_INFLATER, FREE_INFLATER = range(12)

# The modules of imagecodecs link to these libraries. Its own functions would need the GIL for each chunk.
_FUNCTIONS = {
    ZLIB: ("_deflate", "libdeflate_zlib_decompress"),
    GZIP: ("_deflate", "libdeflate_gzip_decompress"),
    NEW_INFLATER: ("_deflate", "libdeflate_alloc_decompressor"),
    FREE_INFLATER: ("_deflate", "libdeflate_free_decompressor"),
    ZSTD: ("_zstd", "ZSTD_decompress"),
    BLOSC: ("_blosc", "blosc_decompress_ctx"),
    CHECK_BLOSC: ("_blosc", "blosc_cbuffer_validate"),
    LZ4: ("_lz4", "LZ4_decompress_safe"),
    LZF: ("_lzf", "lzf_decompress"),
}


@functools.cache
def functions() -> Array:
    """The address of each C function in this process, or 0 where it is not to be had."""
    addresses = np.zeros(FREE_INFLATER + 1, np.int64)
    for code, (module, name) in _FUNCTIONS.items():
        with suppress(ImportError, AttributeError):
            library = ctypes.CDLL(importlib.import_module(f"imagecodecs.{module}").__file__)
            addresses[code] = ctypes.cast(library[name], ctypes.c_void_p).value or 0
    return addresses


def compiled(steps: Sequence[Sequence[Any]] | None) -> Array | None:
    """A row of code and argument for each step, or None unless compiled code can take them all."""
    if steps is None:
        return None
    table = np.array([(NAMES.index(name), argument) for name, argument in steps], np.int64).reshape(-1, 2)
    return table if all(functions()[code] for code in table[:, 0].tolist() if code in _FUNCTIONS) else None
