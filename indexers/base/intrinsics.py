"""Unaligned loads and stores, and raw addresses, for compiled code. They honour NUMBA_BOUNDSCHECK."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from indexers.base.jit import intrinsic


def element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, count: int = 1) -> Any:
    """While building an intrinsic: a pointer to `count` elements of a contiguous 1-D array, from `index` on."""
    fields = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        last = builder.add(index, index.type(count - 1))
        for edge in (index, last):
            cgutils.do_boundscheck(context, builder, edge, fields.nitems)
    return builder.gep(fields.data, [index])


def _word_pointer(context: Any, builder: Any, signature: Any, args: Any, bits: int) -> Any:
    pointer = element_pointer(context, builder, signature.args[0], args[0], args[1], bits // 8)
    return builder.bitcast(pointer, ir.IntType(bits).as_pointer())


def _loader(bits: int, swap: bool) -> Callable[..., Any]:
    def load(_typing: Any, data: Any, _offset: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            word = builder.load(_word_pointer(context, builder, signature, args, bits), align=1)
            word = builder.bswap(word) if swap else word
            return builder.zext(word, ir.IntType(64)) if bits < 64 else word

        return types.uint64(data, types.int64), build

    return intrinsic(load)


# Each takes (uint8 array, byte offset) and gives a uint64.
load_le32, load_le64, load_be64 = _loader(32, swap=False), _loader(64, swap=False), _loader(64, swap=True)


@intrinsic
def array_at(_typing: Any, _address: Any, _count: Any, dtype: Any) -> Any:
    """(address, count, dtype): a 1-D view of memory that the caller keeps alive."""
    array_type = types.Array(dtype.dtype, 1, "C")

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        itemsize = args[1].type(array_type.dtype.bitwidth // 8)
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(array, data=data, shape=[args[1]], strides=[itemsize], itemsize=itemsize, meminfo=None)
        return array._getvalue()

    return array_type(types.int64, types.int64, dtype), build
