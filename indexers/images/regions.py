"""Regions of sequential JPEGs, by the libjpeg-turbo that Pillow has loaded.

Its `jpeg_crop_scanline` and `jpeg_skip_scanlines` spare the inverse DCT and the colour conversion around a region, and
no Python package offers them. This is only a short cut: at the first error or warning it leaves the picture to others.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from indexers.access.syscalls import address_in
from indexers.arena import Arena, Array, Bytes, address_of
from indexers.compiled import inline, intrinsic, routine
from indexers.images.facts import BY_TURBO, CUT_AT, FACTOR, HEIGHT, ORIENTATION, WIDTH
from indexers.words import array_at

_FUNCTIONS = (
    *("std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "destroy_decompress"),
)
_STD_ERROR, _CREATE, _MEM_SRC, _READ_HEADER, _START, _CROP, _SKIP, _READ, _DESTROY, _VERSION, _STRUCT_BYTES = range(11)
_STRUCT_BYTES_BY_VERSION = {"6.2": (62, 632), "8.0": (80, 656)}  # jpeg_CreateDecompress checks both

# One block holds jpeg_decompress_struct, jpeg_error_mgr, a jmp_buf and arguments passed by address, at these bytes.
_ERRORS, _JUMP, _ARGUMENTS, _STATE_BYTES = 1024, 1536, 2048, 2064
# The fields that we touch lie at the same bytes in every 64-bit libjpeg.
_ERR, _IMAGE_WIDTH, _IMAGE_HEIGHT, _OUT_COLOR_SPACE, _SCALE_NUM, _SCALE_DENOM = 0, 48, 52, 64, 68, 72
_ERROR_EXIT, _OUTPUT_MESSAGE = _ERRORS, _ERRORS + 16
_JCS_GRAYSCALE, _JCS_RGB = 1, 2

_NARROWEST = 8  # below this libjpeg may change its way of upsampling
_EXTRA_COLUMNS = _NARROWEST + 32  # libjpeg widens a crop to the left, to the edge of an MCU


def decode_regions(
    data: Bytes, starts: Array, sizes: Array, facts: Array, regions: Array, channels: int, arena: Arena
) -> Array:
    """A table for Views, with an address of 0 where a picture was left."""
    views = np.zeros((len(facts), 4), np.int64)
    library = _library()
    if library is not None and np.count_nonzero(facts[:, CUT_AT]):
        out = arena.take(_STATE_BYTES + int(regions[:, 2] @ (regions[:, 3] + _EXTRA_COLUMNS)) * channels)
        _decode_all(library, address_of(data), len(data), starts, sizes, facts, regions, channels, out, views)
    return views


@functools.cache
def _library() -> Array | None:
    """The functions' addresses and the version of their interface, if Pillow has a libjpeg-turbo that we know."""
    from PIL import _imaging

    interface = _STRUCT_BYTES_BY_VERSION.get(getattr(_imaging, "jpeglib_version", ""))
    if interface is None or not str(getattr(_imaging, "libjpeg_turbo_version", "")).startswith("3."):
        return None
    try:
        pillow = ctypes.CDLL(_imaging.__file__)  # a look-up goes on to the libraries that it links
        addresses = [ctypes.cast(pillow[f"jpeg_{name}"], ctypes.c_void_p).value for name in _FUNCTIONS]
    except (OSError, AttributeError):
        return None
    return np.array([*addresses, *interface], np.int64)


_INT, _WORD = ir.IntType(32), ir.IntType(64)


@intrinsic
def _call(_typing: Any, _address: Any, _a: Any, _b: Any, _c: Any) -> Any:
    """Call a C function of at most three integers or pointers, for its unsigned result."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        address, *arguments = args
        function = builder.inttoptr(address, ir.FunctionType(_INT, [_WORD] * 3).as_pointer())
        return builder.zext(builder.call(function, arguments), _WORD)

    return types.int64(*[types.int64] * 4), build


@intrinsic
def _setjmp(_typing: Any, _address: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        setjmp = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT, [_WORD]), "_setjmp")
        setjmp.attributes.add("returns_twice")
        return builder.call(setjmp, args)

    return types.int32(types.int64), build


@intrinsic
def _give_up_address(_typing: Any) -> Any:
    """The address of `void give_up(j_common_ptr)`, which jumps back, as libjpeg requires of an error handler."""

    def build(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        void, module = ir.VoidType(), builder.module
        give_up = ir.Function(module, ir.FunctionType(void, [_WORD]), module.get_unique_name("give_up"))
        give_up.linkage = "internal"
        body = ir.IRBuilder(give_up.append_basic_block())
        longjmp = cgutils.get_or_insert_function(module, ir.FunctionType(void, [_WORD, _INT]), "_longjmp")
        body.call(longjmp, [body.add(give_up.args[0], _WORD(_JUMP)), _INT(1)])
        body.ret_void()
        return builder.ptrtoint(give_up, _WORD)

    return types.int64(), build


@inline
def _decode_one(
    library: Array, state: int, address: int, nbytes: int, facts: Array, region: Array, channels: int, out: int
) -> int:
    """The column of `out` at which the region starts, or -1."""
    words, ints = array_at(state, _STATE_BYTES // 8, np.int64), array_at(state, _STATE_BYTES // 4, np.uint32)
    _call(library[_STD_ERROR], state + _ERRORS, 0, 0)
    words[_ERR // 8] = state + _ERRORS
    words[_ERROR_EXIT // 8] = words[_OUTPUT_MESSAGE // 8] = _give_up_address()
    if _setjmp(state + _JUMP):
        return -1
    height, width = facts[HEIGHT], facts[WIDTH]
    top, left, region_height, region_width = region[0], region[1], region[2], region[3]
    _call(library[_CREATE], state, library[_VERSION], library[_STRUCT_BYTES])
    _call(library[_MEM_SRC], state, address, nbytes)
    _call(library[_READ_HEADER], state, 1, 0)
    if ints[_IMAGE_HEIGHT // 4] != height or ints[_IMAGE_WIDTH // 4] != width:
        return -1
    ints[_OUT_COLOR_SPACE // 4] = _JCS_RGB if channels == 3 else _JCS_GRAYSCALE
    ints[_SCALE_NUM // 4], ints[_SCALE_DENOM // 4], width = 1, facts[FACTOR], -(-width // facts[FACTOR])
    _call(library[_START], state, 0, 0)

    # Chroma is interpolated from the next column, so a crop's own edges must lie outside the region.
    first = max(0, min(left - 1, width - _NARROWEST))
    crop = ints[_ARGUMENTS // 4 :]
    crop[0], crop[1] = first, min(width, max(left + region_width + 1, first + _NARROWEST)) - first
    _call(library[_CROP], state, state + _ARGUMENTS, state + _ARGUMENTS + 4)
    if crop[1] > region_width + _EXTRA_COLUMNS or _call(library[_SKIP], state, top, 0) != top:
        return -1
    for row in range(region_height):
        words[_ARGUMENTS // 8 + 1] = out + row * (region_width + _EXTRA_COLUMNS) * channels
        if _call(library[_READ], state, state + _ARGUMENTS + 8, 1) != 1:
            return -1
    return int(left - crop[0])


@routine
def _decode_all(
    library: Array,
    address: int,
    nbytes: int,
    starts: Array,
    sizes: Array,
    facts: Array,
    regions: Array,
    channels: int,
    memory: Bytes,
    views: Array,
) -> None:
    data, state = array_at(address, nbytes, np.uint8), address_in(memory)
    out = state + _STATE_BYTES
    for k in range(len(facts)):
        start, end = starts[k], starts[k] + sizes[k]
        if facts[k, BY_TURBO] == 0 or facts[k, CUT_AT] == 0 or facts[k, ORIENTATION] != 1:
            continue
        # The rows under a region are never looked at, so it is the end marker that shows a file to be whole.
        if not (0 <= start < end - 2 and end <= nbytes and data[end - 2] == 0xFF and data[end - 1] == 0xD9):
            continue
        column = _decode_one(library, state, address + start, sizes[k], facts[k], regions[k], channels, out)
        _call(library[_DESTROY], state, 0, 0)
        row_stride = (regions[k, 3] + _EXTRA_COLUMNS) * channels
        if column >= 0:
            views[k, 0], views[k, 1], views[k, 2], views[k, 3] = out + column * channels, row_stride, channels, 1
        out += regions[k, 2] * row_stride
