"""The header of a npy file."""

import ast
import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from indexers.base.errors import DataError
from indexers.base.limits import HEADER_BYTES
from indexers.formats.arrays.series import MOST_BYTES

MAGIC = b"\x93NUMPY"
SAVE_AGAIN = "Copy or save the file again."

_MOST_AXES = 63  # NumPy's limit, less the axis of a batch
_PYTHON2_LONG = re.compile(r"(?<=\d)L(?=\s*[,)])")
_PARSER_GROWTH = 16  # parsing takes hundreds of times a text's size, so the text gets this share of the limit


class PickledError(DataError):
    """The array holds Python objects."""


@dataclass(frozen=True)
class NpyHeader:
    nbytes: int  # with the magic and the padding
    description: Any  # of the dtype, fit for JSON
    fortran: bool
    shape: tuple[int, ...]
    data_nbytes: int


def read_header(read: Callable[[int], bytes], path: str, place: str | None) -> NpyHeader:
    """The checked header of an array, whose first n bytes `read(n)` gives, or all that there are."""

    def refuse(cause: str, advice: str = SAVE_AGAIN) -> DataError:
        return DataError(cause, path=path, place=place, advice=advice)

    start = read(256)
    if not start.startswith(MAGIC):
        raise refuse(f"not a npy array: it starts with {start[:8]!r}")
    if len(start) < 12:
        raise refuse(f"cut short in its header: expected at least 12 bytes, found {len(start)}")
    if start[6] not in (1, 2, 3):
        raise refuse(f"npy version {start[6]}.{start[7]} is unknown")
    text_offset = 10 if start[6] == 1 else 12
    nbytes = text_offset + int.from_bytes(start[8:text_offset], "little")
    if nbytes > HEADER_BYTES.value // _PARSER_GROWTH:
        cause = f"{nbytes:,} bytes of header is over the limit of {HEADER_BYTES.value // _PARSER_GROWTH:,}"
        raise refuse(cause, f"If the file is sound, set {HEADER_BYTES.variable} to {nbytes * _PARSER_GROWTH} or more.")
    if nbytes > len(start) and len(start := read(nbytes)) < nbytes:
        raise refuse(f"cut short in its header: expected {nbytes:,} bytes, found {len(start):,}")
    try:
        dtype, description, fortran, shape = _parse(start[text_offset:nbytes], "utf-8" if start[6] == 3 else "latin-1")
    except (ValueError, TypeError, SyntaxError, LookupError, RecursionError, MemoryError, OverflowError) as error:
        raise refuse(f"the npy header is damaged ({str(error)[:100]})") from None
    if dtype.hasobject:
        cause = "the array holds pickled Python objects, which are never loaded, since that can run any code"
        raise PickledError(cause, path=path, place=place, advice="Save it again as numbers or strings.")
    return NpyHeader(nbytes, description, fortran, shape, math.prod(shape) * dtype.itemsize)


@functools.lru_cache(maxsize=16)  # most files of a dataset have one header
def _parse(raw: bytes, encoding: str) -> tuple[np.dtype[Any], Any, bool, tuple[int, ...]]:
    text = raw.decode(encoding).strip()
    try:
        fields = ast.literal_eval(text)
    except SyntaxError:
        fields = ast.literal_eval(_PYTHON2_LONG.sub("", text))
    if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
        raise ValueError("expected the keys descr, fortran_order and shape")
    shape, fortran = fields["shape"], fields["fortran_order"]
    if not isinstance(fortran, bool):
        raise ValueError(f"fortran_order is {fortran!r}")
    # Python 2 wrote objects with a size, which NumPy now warns of.
    dtype = np.dtype(object) if fields["descr"] in ("|O4", "|O8") else np.dtype(descr_to_dtype(fields["descr"]))
    if dtype.subdtype:
        raise ValueError(f"the dtype is {dtype}")
    if not isinstance(shape, tuple) or len(shape) > _MOST_AXES or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"the shape is {shape!r}")
    if math.prod(filter(None, shape)) * max(dtype.itemsize, 1) >= MOST_BYTES:
        raise ValueError(f"the shape {shape} is too large")
    description = None if dtype.hasobject else _plain(dtype_to_descr(dtype))
    return dtype, description, fortran and sum(n > 1 for n in shape) > 1, shape


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if not isinstance(value, str | int):
        raise ValueError(f"the dtype holds {value!r}")
    return value
