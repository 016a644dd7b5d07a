"""Stored values to delivered ones, in compiled code. `indexers.raw` says what the conversions are."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from indexers.arena import Bytes
from indexers.compiled import inline, intrinsic, routine
from indexers.raw import FLIP_SIGN, SCALE_FLOAT, SCALE_INTEGER
from indexers.words import element_pointer

_LANES = 16

Step = Callable[[Any, Any, Callable[[str], Any]], Any]


def _like(model: Any, element: Any) -> Any:
    """The type of one `element`, or of as many as `model` has."""
    return ir.VectorType(element, model.type.count) if isinstance(model.type, ir.VectorType) else element


def _spread(builder: Any, value: Any, model: Any) -> Any:
    if not isinstance(model.type, ir.VectorType):
        return value
    lanes, index = model.type.count, ir.IntType(32)
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, index(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(index, lanes), None))


def _reversed(builder: Any, words: Any, bits: int) -> Any:
    if bits == 8:
        return words
    lanes = f"v{words.type.count}" if isinstance(words.type, ir.VectorType) else ""
    signature = ir.FunctionType(words.type, [words.type])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, f"llvm.bswap.{lanes}i{bits}"), [words]
    )


def _loop(bits: int, out_bits: int, step: Step) -> Callable[..., Any]:
    """(source, start, out, out_start, count, record): apply `step(builder, words, field)` to `count` values.

    It is written in vectors, since LLVM would not vectorise work in place, and since that compiles much faster.
    """

    def define(_typing: Any, source: Any, _start: Any, out: Any, _out_start: Any, _count: Any, record: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            fields = {}
            for name in ("swap", "conversion", "has_blank", "blank", "scale", "zero"):
                kind = context.get_value_type(record.typeof(name))
                fields[name] = builder.load(cgutils.get_record_member(builder, args[5], record.offset(name), kind))
            count = args[4]
            whole = builder.and_(count, count.type(-_LANES))
            for lanes, first, stop in ((_LANES, count.type(0), whole), (1, whole, count)):
                with cgutils.for_range_slice(builder, first, stop, count.type(lanes)) as (index, _):
                    pointers = []
                    for at, size in ((0, bits // 8), (2, out_bits // 8)):
                        byte = builder.add(args[at + 1], builder.mul(index, index.type(size)))
                        pointers.append(
                            element_pointer(context, builder, signature.args[at], args[at], byte, lanes * size)
                        )
                    kind = ir.VectorType(ir.IntType(bits), lanes) if lanes > 1 else ir.IntType(bits)
                    words = builder.load(builder.bitcast(pointers[0], kind.as_pointer()), align=1)
                    swap = builder.icmp_signed("!=", fields["swap"], count.type(0))
                    words = builder.select(swap, _reversed(builder, words, bits), words)
                    values = step(builder, words, fields.__getitem__)
                    builder.store(values, builder.bitcast(pointers[1], values.type.as_pointer()), align=1)
            return context.get_dummy_value()

        return types.none(source, types.int64, out, types.int64, types.int64, record), build

    return intrinsic(define)


def _copying(bits: int) -> Callable[..., Any]:
    def step(builder: Any, words: Any, field: Callable[[str], Any]) -> Any:
        word = ir.IntType(bits)
        flip = builder.icmp_signed("==", field("conversion"), ir.IntType(64)(FLIP_SIGN))
        return builder.xor(words, _spread(builder, builder.select(flip, word(1 << bits - 1), word(0)), words))

    return _loop(bits, bits, step)


def _scaled(builder: Any, values: Any, real: Any, field: Callable[[str], Any]) -> Any:
    scale, zero = (_spread(builder, builder.fptrunc(field(name), real), values) for name in ("scale", "zero"))
    return builder.fadd(builder.fmul(values, scale), zero)


def _scaling_floats(bits: int) -> Callable[..., Any]:
    real = ir.FloatType() if bits == 32 else ir.DoubleType()

    def step(builder: Any, words: Any, field: Callable[[str], Any]) -> Any:
        return _scaled(builder, builder.bitcast(words, _like(words, real)), real, field)

    return _loop(bits, bits, step)


def _scaling_integers(bits: int) -> Callable[..., Any]:
    real = ir.FloatType() if bits <= 16 else ir.DoubleType()

    def step(builder: Any, words: Any, field: Callable[[str], Any]) -> Any:
        reals = _like(words, real)
        values = _scaled(builder, (builder.uitofp if bits == 8 else builder.sitofp)(words, reals), real, field)
        if bits == 64:
            unscaled = builder.fcmp_ordered("==", field("scale"), real(1))
            unsigned = builder.and_(unscaled, builder.fcmp_ordered("==", field("zero"), real(2.0**63)))
            flipped = builder.xor(words, _spread(builder, ir.IntType(64)(1 << 63), words))
            values = builder.select(unsigned, builder.uitofp(flipped, reals), values)
        blank = _spread(builder, builder.trunc(field("blank"), ir.IntType(bits)), words)
        nan = _spread(builder, real(np.nan), words)
        blanked = builder.select(builder.icmp_signed("==", words, blank), nan, values)
        return builder.select(builder.icmp_signed("!=", field("has_blank"), ir.IntType(64)(0)), blanked, values)

    return _loop(bits, 32 if bits <= 16 else 64, step)


_copy8, _copy16, _copy32, _copy64 = map(_copying, (8, 16, 32, 64))
_scale_uint8, _scale_int16, _scale_int32, _scale_int64 = map(_scaling_integers, (8, 16, 32, 64))
_scale_float32, _scale_float64 = map(_scaling_floats, (32, 64))


@inline
def delivered_itemsize(record: Any) -> Any:
    if record.conversion == SCALE_INTEGER:
        return 4 if record.itemsize <= 2 else 8
    return record.itemsize


@routine
def convert(source: Bytes, start: int, out: Bytes, out_start: int, count: int, record: Any) -> None:
    """Convert `count` values as a record with the CONVERSION fields says. In place, if their size stays the same."""
    size = record.itemsize
    if (start + count * size > len(source)) | (out_start + count * delivered_itemsize(record) > len(out)):
        raise ValueError("the values do not fit their arrays")
    if record.conversion == SCALE_INTEGER:
        if size == 1:
            _scale_uint8(source, start, out, out_start, count, record)
        elif size == 2:
            _scale_int16(source, start, out, out_start, count, record)
        elif size == 4:
            _scale_int32(source, start, out, out_start, count, record)
        elif size == 8:
            _scale_int64(source, start, out, out_start, count, record)
    elif record.conversion == SCALE_FLOAT:
        if size == 4:
            _scale_float32(source, start, out, out_start, count, record)
        elif size == 8:
            _scale_float64(source, start, out, out_start, count, record)
    elif size == 1:
        _copy8(source, start, out, out_start, count, record)
    elif size == 2:
        _copy16(source, start, out, out_start, count, record)
    elif size == 4:
        _copy32(source, start, out, out_start, count, record)
    elif size == 8:
        _copy64(source, start, out, out_start, count, record)
