"""What the kernels of JPEG and Rice seek points share. All of it honours NUMBA_BOUNDSCHECK."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from indexers.base.arena import Bytes
from indexers.base.crc import masked_crc
from indexers.base.intrinsics import element_pointer
from indexers.base.jit import inline, intrinsic


@intrinsic
def store_be64(_typing: Any, data: Any, _offset: Any, _word: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, signature.args[0], args[0], args[1], 8)
        builder.store(builder.bswap(args[2]), builder.bitcast(pointer, args[2].type.as_pointer()), align=1)

    return types.void(data, types.int64, types.uint64), build


@intrinsic
def prefetch_line(_typing: Any, data: Any, _offset: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, number = context.make_array(signature.args[0])(context, builder, args[0]).data, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [first.type, number, number, number])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [builder.gep(first, [args[1]]), number(0), number(2), number(1)])  # to read, soon, as data

    return types.void(data, types.int64), build


@inline
def prefetch(data: Bytes, start: int, end: int) -> None:
    """Ask the processor to load some bytes, which may lie out of bounds. It cannot foresee what a checksum reads."""
    for offset in range(start, end, 64):
        prefetch_line(data, offset)


@inline
def checksums(data: Bytes, entry: Bytes) -> Any:
    """The first word of an entry of seek points: the CRC of its data, and the CRC of its other words."""
    return np.uint64(masked_crc(data, 0, len(data)) << 32 | masked_crc(entry, 8, len(entry)))
