"""The writers of npy files: one for each sample, or stacks of many."""

import functools
from typing import Any, Literal

import numpy as np
from numpy.lib.format import dtype_to_descr

from indexers.base.arena import Array
from indexers.base.buffers import bytes_of
from indexers.formats.npy.header import MAGIC, read_header
from indexers.formats.writers import (
    Buffers,
    FileWriter,
    Shape,
    StackWriter,
    Trimmings,
    Writer,
    as_array,
    string_encoding,
)

_ALIGNMENT = 64


class _NpyWriter(Writer):
    is_general = True
    suffix = ".npy"

    def encoding(self, kind: str, dtype: np.dtype[Any], shape: Shape, value: Any) -> str | None:
        if dtype.hasobject:
            return string_encoding(shape, value)
        return "array" if dtype.isbuiltin != 2 and dtype.kind != "T" else None  # another package's has no spelling


class NpyFiles(_NpyWriter, FileWriter):
    def file(self, value: Array | bytes, trimmings: Trimmings) -> tuple[str, Buffers]:
        array = as_array(value)
        return self.suffix, [_header_of(array.dtype, array.shape), bytes_of(array)]


class NpyStacks(_NpyWriter, StackWriter):
    def header(self, dtype: np.dtype[Any], shape: tuple[int, ...], least: int = 0) -> bytes:
        return _header_of(dtype, shape, least)

    def shapes_in(self, data: bytes, path: str, count: int) -> Array:
        header = read_header(lambda nbytes: data[:nbytes], path, None)
        if header.description != "<i8" or len(header.shape) != 2 or header.shape[0] != count:
            raise ValueError(f"it should have a row of int64 for each of {count:,} samples")
        order: Literal["C", "F"] = "F" if header.fortran else "C"
        return np.ndarray(header.shape, np.int64, data, header.nbytes, order=order).copy()


@functools.lru_cache(1024)
def _header_of(dtype: np.dtype[Any], shape: tuple[int, ...], least: int = 0) -> bytes:
    """A header for values in C order, padded to at least `least` bytes. Equal arguments always give equal bytes."""
    text = repr({"descr": dtype_to_descr(dtype), "fortran_order": False, "shape": shape}).encode()
    version, width = (1, 2) if text.isascii() and max(len(text), least) < 2**16 - 2 * _ALIGNMENT else (3, 4)
    size = max(-(-(8 + width + len(text) + 1) // _ALIGNMENT) * _ALIGNMENT, least) - 8 - width
    return MAGIC + bytes([version, 0]) + size.to_bytes(width, "little") + text.ljust(size - 1) + b"\n"
