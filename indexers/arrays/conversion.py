"""Stored values to delivered ones, in compiled code. `indexers.arrays.raw` says what the conversions are."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from indexers.arena import Bytes
from indexers.arrays.raw import CONVERSION, FLIP_SIGN, SCALE_FLOAT, SCALE_INTEGER
from indexers.compiled import inline, intrinsic, routine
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
    """(source, start, out, out_start, count, record, stream): apply `step(builder, words, field)` to `count` values.

    It is written in vectors, since LLVM would not vectorise work in place, and since that compiles much faster.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        record, count, word = signature.args[5], args[4], args[4].type

        @functools.cache
        def field(name: str) -> Any:
            kind = context.get_value_type(record.typeof(name))
            return builder.load(cgutils.get_record_member(builder, args[5], record.offset(name), kind))

        def pointer(at: int, index: Any, size: int, lanes: int) -> Any:
            byte = builder.add(args[at + 1], builder.mul(index, word(size)))
            return element_pointer(context, builder, signature.args[at], args[at], byte, lanes * size)

        for name, _ in CONVERSION:  # before the loops, whose stores might alias them
            field(name)
        swap = builder.icmp_signed("!=", field("swap"), word(0))
        whole = builder.and_(count, word(-_LANES))
        for lanes, first, stop in ((_LANES, word(0), whole), (1, whole, count)):
            with cgutils.for_range_slice(builder, first, stop, word(lanes)) as (index, _):
                kind = ir.VectorType(ir.IntType(bits), lanes) if lanes > 1 else ir.IntType(bits)
                words = builder.load(builder.bitcast(pointer(0, index, bits // 8, lanes), kind.as_pointer()), align=1)
                values = step(builder, builder.select(swap, _reversed(builder, words, bits), words), field)
                target = builder.bitcast(pointer(2, index, out_bits // 8, lanes), values.type.as_pointer())
                _store(builder, values, target, args[6] if lanes * out_bits >= 512 else None)
        return context.get_dummy_value()

    def define(_typing: Any, source: Any, _at: Any, out: Any, _to: Any, _count: Any, record: Any, _stream: Any) -> Any:
        return types.none(source, types.int64, out, types.int64, types.int64, record, types.boolean), build

    return intrinsic(define)


def _store(builder: Any, values: Any, target: Any, stream: Any) -> None:
    """Only whole cache lines can be streamed."""
    if stream is not None:
        word = ir.IntType(64)
        aligned = builder.icmp_signed("==", builder.and_(builder.ptrtoint(target, word), word(63)), word(0))
        with builder.if_else(builder.and_(stream, aligned)) as (streamed, cached):
            with streamed:
                store = builder.store(values, target, align=64)
                store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
                # An empty instruction keeps LLVM from merging the two stores into a plain one.
                builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
            with cached:
                builder.store(values, target, align=1)
    else:
        builder.store(values, target, align=1)


@intrinsic
def _finish_streaming(_typing: Any) -> Any:
    """Streamed stores are not ordered with others, so another thread might miss them."""

    def build(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), build


@intrinsic
def copy(_typing: Any, source: Any, _start: Any, out: Any, _out_start: Any, _nbytes: Any) -> Any:
    """(source, start, out, out_start, nbytes): memcpy."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        origin, target = (
            element_pointer(context, builder, signature.args[at], args[at], args[at + 1]) for at in (0, 2)
        )
        cgutils.raw_memcpy(builder, target, origin, args[4], 1)
        return context.get_dummy_value()

    return types.none(source, types.int64, out, types.int64, types.int64), build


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


def _for_any_size(make_loop: Callable[[int], Callable[..., Any]]) -> Callable[..., None]:
    of_one, of_two, of_four, of_eight = map(make_loop, (8, 16, 32, 64))

    @inline
    def loop(source: Bytes, start: int, out: Bytes, out_start: int, count: int, record: Any, stream: bool) -> None:
        if record.itemsize == 1:
            of_one(source, start, out, out_start, count, record, stream)
        elif record.itemsize == 2:
            of_two(source, start, out, out_start, count, record, stream)
        elif record.itemsize == 4:
            of_four(source, start, out, out_start, count, record, stream)
        elif record.itemsize == 8:
            of_eight(source, start, out, out_start, count, record, stream)

    return loop


_copy_values, _scale_integers = _for_any_size(_copying), _for_any_size(_scaling_integers)
_scale_float32, _scale_float64 = map(_scaling_floats, (32, 64))


@inline
def delivered_itemsize(record: Any) -> Any:
    if record.conversion == SCALE_INTEGER:
        return 4 if record.itemsize <= 2 else 8
    return record.itemsize


@routine
def convert(source: Bytes, start: int, out: Bytes, out_start: int, count: int, record: Any, stream: bool) -> None:
    """Convert `count` values as a record with the CONVERSION fields says. In place, if their size stays the same."""
    size = record.itemsize
    if (start + count * size > len(source)) | (out_start + count * delivered_itemsize(record) > len(out)):
        raise ValueError("the values do not fit their arrays")
    if record.conversion == SCALE_INTEGER:
        _scale_integers(source, start, out, out_start, count, record, stream)
    elif record.conversion != SCALE_FLOAT:
        _copy_values(source, start, out, out_start, count, record, stream)
    elif size == 4:
        _scale_float32(source, start, out, out_start, count, record, stream)
    elif size == 8:
        _scale_float64(source, start, out, out_start, count, record, stream)
    if stream:
        _finish_streaming()
