"""SIMD values for the resampler's two inner loops, which LLVM does not vectorise well by itself.

They are LLVM's portable vectors, so they compile for any CPU.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, register_model

from indexers.base.intrinsics import element_pointer
from indexers.base.jit import intrinsic

BLOCK = 64  # lanes: enough registers to hide the latency of a multiply-add
QUAD = 4
# Rows that are resampled together: the floats in a register. numba files its cache under the same features.
BAND = 16 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 8
LINE_BYTES = 64


class _Floats(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        """numba's type for a vector of `lanes` floats."""
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Floats({dtype}, {lanes})")


@register_model(_Floats)
class _FloatsModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _Floats) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, lanes: int) -> Any:
    pointer = element_pointer(context, builder, array_type, array, index, lanes)
    return builder.bitcast(pointer, ir.VectorType(context.get_value_type(array_type.dtype), lanes).as_pointer())


def _shuffled(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes))


def _zeros(lanes: int) -> Callable[..., Any]:
    def zeros(_typing: Any, like: Any) -> Any:
        vector = _Floats(like.dtype, lanes)
        return vector(like), lambda context, *_: context.get_constant_null(vector)

    return intrinsic(zeros)


# Each takes an array, for its dtype.
zero_block, zero_band, zero_quad, zero_single = _zeros(BLOCK), _zeros(BAND), _zeros(QUAD), _zeros(1)


@intrinsic
def add_weighted(_typing: Any, total: _Floats, array: Any, _index: Any, _weight: Any, source: Any) -> Any:
    """`total + array[index : index + lanes] * weight`, for a uint8 or float array.

    Where `source` is a float array there may be NaN, and a weight of zero then adds nothing.
    """

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vector_type, weight = args[0].type, args[3]
        values = builder.load(_vector_pointer(context, builder, array, args[1], args[2], total.lanes), align=1)
        if isinstance(array.dtype, types.Integer):
            values = builder.sitofp(builder.zext(values, ir.VectorType(ir.IntType(32), total.lanes)), vector_type)
        zeros = ir.Constant(vector_type, None)
        weights = _shuffled(
            builder, builder.insert_element(zeros, weight, cgutils.int32_t(0)), zeros, [0] * total.lanes
        )
        if isinstance(source.dtype, types.Float):
            values = builder.select(builder.fcmp_ordered("==", weights, zeros), zeros, values)
        product = builder.fmul(values, weights, flags=["contract"])
        return builder.fadd(args[0], product, flags=["contract"])

    return total(total, array, types.int64, total.dtype, source), build


@intrinsic
def store(_typing: Any, array: Any, _index: Any, vector: _Floats) -> Any:
    def build(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_pointer(context, builder, array, args[0], args[1], vector.lanes), align=1)

    return types.void(array, types.int64, vector), build


@intrinsic
def stream_line(_typing: Any, values: Any, _index: Any, out: Any) -> Any:
    """Copy the cache line at `out[index]` from `values`, around the cache: the old line is then never fetched.

    Such stores are ordered with others by the next lock, which here is the GIL.
    """

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        lanes = LINE_BYTES * 8 // out.dtype.bitwidth
        line = builder.load(_vector_pointer(context, builder, values, args[0], args[1], lanes), align=1)
        stored = builder.store(line, _vector_pointer(context, builder, out, args[2], args[1], lanes), align=LINE_BYTES)
        stored.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))

    return types.void(values, types.int64, out), build


@intrinsic
def transpose(_typing: Any, source: Any, _start: Any, _stride: Any, out: Any, _to: Any, _out_stride: Any) -> Any:
    """Copy a square of BAND rows from `source`, with its columns as rows."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        def pointers(array_type: Any, array: Any, start: Any, stride: Any) -> list[Any]:
            starts = (builder.add(start, builder.mul(stride, stride.type(row))) for row in range(BAND))
            return [_vector_pointer(context, builder, array_type, array, at, BAND) for at in starts]

        rows = [builder.load(pointer, align=1) for pointer in pointers(source, *args[:3])]
        # Each round takes every other value of two rows, within 16 bytes at first and then 16 bytes at a time.
        for bit in range(BAND.bit_length() - 1):
            unit, group = (1, QUAD) if bit < 2 else (QUAD, BAND)
            starts = [side + start for start in range(0, BAND, group) for side in (0, BAND)]
            evens = [start + at + k for start in starts for at in range(0, group, 2 * unit) for k in range(unit)]
            step = 1 << bit
            rows = [
                _shuffled(builder, rows[k & ~step], rows[k | step], [at + unit if k & step else at for at in evens])
                for k in range(BAND)
            ]
        for row, pointer in zip(rows, pointers(out, *args[3:]), strict=True):
            builder.store(row, pointer, align=1)

    return types.void(source, types.int64, types.int64, out, types.int64, types.int64), build
