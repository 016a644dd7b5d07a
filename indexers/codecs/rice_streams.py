"""Rice's code, in compiled loops: one stream at a time, or sixteen side by side in the lanes of vectors.

A stream starts with its first value. Each block then says how many low bits of a difference are stored plainly (the
split), and the rest of each difference is in unary. Positions and limits count bits from the start of `data`, which
goes on for PADDING bytes after any limit. A stream that is unsound ends at a position beyond its limit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.cpython.unsafe.numbers import leading_zeros

from indexers.base.arena import Array, Bytes
from indexers.base.intrinsics import element_pointer, load_be64
from indexers.base.jit import inline, intrinsic, routine
from indexers.codecs.bits import prefetch_line
from indexers.codecs.records import PADDING
from indexers.storage.syscalls import int64

LANES = 16
POSITION, LIMIT, LAST = 0, LANES, 2 * LANES  # where each row of the lanes' int64 state starts

U = np.uint64
_SURE_BITS = 57  # of a word that is loaded from any bit position
_SUMMED = 8  # differences at a time
_BLOCK = 32  # the only size that the lanes take; writers use no other by default
_MOST_SPLIT_OF_FOUR = 10  # so that four differences nearly always fit into a word
_BYTES_AHEAD = 192
_INT, _WORD = ir.IntType(32), ir.IntType(64)
_INTS, _WORDS = ir.VectorType(_INT, LANES), ir.VectorType(_WORD, LANES)

# Few streams are quicker one by one. So are any, on an x86 that cannot shift each lane by its own count.
_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_COUNTS_ZEROS = "+avx512cd" in _FEATURES or not _TRIPLE.startswith("x86")
_FEWEST_LANES = 5 if _COUNTS_ZEROS else 9 if "+avx2" in _FEATURES else LANES + 1


@inline
def _coding(bytepix: int) -> tuple[int, int]:
    """The bits that give a block's split, and the split which means that differences are stored whole."""
    return (3, 6) if bytepix == 1 else (4, 14) if bytepix == 2 else (5, 25)


@inline
def _wrap(out: Array, count: int, bytepix: int) -> None:
    """Wrap sums around at the pixel's width."""
    if bytepix < 4:
        sign, mask = (0, 0xFF) if bytepix == 1 else (0x8000, 0xFFFF)
        for k in range(count):
            out[k] = ((out[k] + sign) & mask) - sign


@inline
def _bits_at(data: Bytes, position: int) -> Any:
    return load_be64(data, position >> 3) << U(position & 7)


@intrinsic
def _add_up_vector(_typing: Any, out: Any, _index: Any, _last: Any) -> Any:
    """Apply `_add_up` to the int32 vector at `out[index]`, and give its last value."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(32), _SUMMED)
        first = element_pointer(context, builder, signature.args[0], args[0], args[1], _SUMMED)
        pointer, zeros, ones = builder.bitcast(first, vector.as_pointer()), vector(None), vector([1] * _SUMMED)
        codes = builder.load(pointer, align=4)
        sums = builder.xor(builder.lshr(codes, ones), builder.sub(zeros, builder.and_(codes, ones)))
        for step in (1, 2, 4):
            earlier = [lane // step * step - 1 if lane & step else _SUMMED for lane in range(_SUMMED)]
            sums = builder.add(sums, builder.shuffle_vector(sums, zeros, vector(earlier)))
        last = builder.shuffle_vector(builder.insert_element(zeros, args[2], ir.IntType(32)(0)), zeros, zeros)
        builder.store(builder.add(sums, last), pointer, align=4)
        return builder.add(args[2], builder.extract_element(sums, ir.IntType(32)(_SUMMED - 1)))

    return types.int32(out, types.int64, types.int32), build


@inline
def _add_up(out: Array, count: int, last: Any) -> None:
    """Turn codes into values, each a difference from the last. Even ones go up, and odd ones down."""
    for index in range(0, count - _SUMMED + 1, _SUMMED):
        last = _add_up_vector(out, index, last)
    for index in range(count - count % _SUMMED, count):
        code = int64(out[U(index)]) & 0xFFFFFFFF
        out[U(index)] = last = np.int32(last + (code >> 1 ^ -(code & 1)))


@inline
def _take_groups(
    data: Bytes, position: int, limit: int, split: Any, out: Array, index: int, stop: int, count: int
) -> tuple[int, int]:
    """Take `count` differences at a time from one word, without a branch, for as long as they fit into it."""
    word = _bits_at(data, position)
    while (index + count <= stop) & (position + _SURE_BITS <= limit):
        ahead, used = _bits_at(data, position + _SURE_BITS), count * (split + 1)  # loaded before it is waited for
        for k in range(count):
            zeros = int64(leading_zeros(word))
            word <<= U(zeros & 63)
            out[U(index + k)] = int64(word >> U(63 - split)) + (zeros - 1 << split)
            word <<= U(split + 1)
            used += zeros
        if used > _SURE_BITS:
            break
        word, position, index = word | ahead >> U(_SURE_BITS - used), position + used, index + count
    return position, index


@routine
def _expand_stream(
    data: Bytes, position: int, limit: int, last: int, bytepix: int, block: int, out: Array, count: int
) -> int:
    """Decode `count` values from the block at `position`, which follows the value `last`. Give where they end."""
    if (position > limit) | (count > len(out)) | (block < 1):
        return limit + 1
    (code_bits, verbatim), width = _coding(bytepix), 8 * bytepix
    index = int64(0)
    while index < count:
        stop = index + block if block < count - index else count
        split = int64(_bits_at(data, position) >> U(64 - code_bits)) - 1
        position += code_bits
        if (split > verbatim) | (position > limit):
            return limit + 1
        if split < 0:
            for k in range(index, stop):
                out[U(k)] = 0
            index = stop
        while index < stop:
            if split == verbatim:
                out[U(index)], position = _bits_at(data, position) >> U(64 - width), position + width
            else:
                if split <= _MOST_SPLIT_OF_FOUR:
                    position, index = _take_groups(data, position, limit, split, out, index, stop, int64(4))
                else:
                    position, index = _take_groups(data, position, limit, split, out, index, stop, int64(2))
                if index == stop:
                    break
                word, zeros = _bits_at(data, position), 0
                while word >> U(32) == 0:
                    zeros, position = zeros + 32, position + 32
                    if position > limit:
                        return limit + 1
                    word = _bits_at(data, position)
                more = int64(leading_zeros(word))
                out[U(index)] = (zeros + more - 1 << split) + int64(word << U(more) >> U(63 - split))
                position += more + split + 1
            index += 1
            if position > limit:
                return limit + 1
    _add_up(out, count, np.int32(last))
    return position


def _ints(number: int) -> Any:
    return _INTS([number] * LANES)


def _words(number: int) -> Any:
    return _WORDS([number] * LANES)


class _Lanes:
    """Emits the instructions that decode one block of each stream. They compile for any CPU."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        self._context, self._builder, self._types, self._args = context, builder, signature.args, args
        self._limits = builder.load(self._state(LIMIT), align=8)
        self._codes = cgutils.alloca_once(builder, _INTS, _BLOCK)  # a vector for each place in the block

    def block(self) -> Any:
        """A bit for each stream whose block is unusual or unsound. Only the others move on."""
        b, (code_bits, verbatim) = self._builder, self._args[2:4]
        before = b.load(self._state(POSITION), align=8)
        marks = b.lshr(self._halves(self._load(before))[0], b.sub(_ints(32), self._repeated(b.trunc(code_bits, _INT))))
        failed = b.icmp_signed(">", marks, self._repeated(b.trunc(verbatim, _INT)))
        marks = b.select(failed, _ints(0), marks)  # the split and one, or 0 if all differences are 0
        position = cgutils.alloca_once_value(b, b.add(before, self._repeated(code_bits)))
        words, excess = (cgutils.alloca_once_value(b, one) for one in (self._load(b.load(position)), _ints(0)))
        long = self._bits(b.icmp_signed(">", marks, _ints(_MOST_SPLIT_OF_FOUR + 1)))
        with b.if_else(cgutils.is_not_null(b, long)) as branches:
            for branch, count in zip(branches, (2, 4), strict=True):
                with branch, cgutils.for_range_slice(b, _INT(0), _INT(_BLOCK), _INT(count)) as (place, _):
                    self._take(place, count, marks, position, words, excess)
        after, lasts = b.load(position), b.load(self._state(LAST), align=8)
        failed = b.or_(failed, b.icmp_unsigned(">", b.load(excess), _ints(31)))
        failed = b.or_(failed, b.icmp_signed(">", after, self._limits))
        values = b.sext(self._write_values(b.trunc(lasts, _INTS)), _WORDS)
        b.store(b.select(failed, before, after), self._state(POSITION), align=8)
        b.store(b.select(failed, lasts, values), self._state(LAST), align=8)
        return self._bits(failed)

    def _take(self, place: Any, count: int, marks: Any, position: Any, words: Any, excess: Any) -> None:
        """Take `count` codes from one word of each stream. `excess` passes 31 where they did not fit."""
        b = self._builder
        coded = b.sext(b.icmp_signed(">", marks, _ints(0)), _INTS)
        split, mask = b.and_(b.sub(marks, _ints(1)), coded), b.and_(coded, _ints(31))
        ahead = self._load(b.add(b.load(position), _words(_SURE_BITS)))  # loaded before it is waited for
        (high, low), used, lengths = self._halves(b.load(words)), _ints(0), _ints(0)
        for k in range(count):
            zeros = self._leading_zeros(high)
            length = b.add(zeros, marks)
            taken = b.and_(length, mask)
            code = b.add(b.lshr(high, b.and_(b.neg(length), _ints(31))), b.shl(b.sub(zeros, _ints(1)), split))
            b.store(b.and_(code, coded), b.gep(self._codes, [b.add(place, _INT(k))]))
            high, low = self._call("fshl.v16i32", high, low, taken), b.shl(low, taken)
            used, lengths = b.add(used, taken), b.or_(lengths, length)
        lengths = b.or_(lengths, b.lshr(b.add(used, _ints(63 - _SURE_BITS)), _ints(1)))
        b.store(b.or_(b.load(excess), b.and_(lengths, coded)), excess)
        used = b.zext(used, _WORDS)
        b.store(b.add(b.load(position), used), position)
        gone, kept = (b.and_(bits, _words(63)) for bits in (used, b.sub(_words(_SURE_BITS), used)))
        b.store(b.or_(b.shl(b.load(words), gone), b.lshr(ahead, kept)), words)

    def _leading_zeros(self, values: Any) -> Any:
        """Their count in each value, or a larger number if it is over 23."""
        if _COUNTS_ZEROS:
            return self._call("ctlz.v16i32", values, ir.IntType(1)(0))
        b = self._builder
        floats = b.sitofp(b.lshr(values, _ints(8)), ir.VectorType(ir.FloatType(), LANES))  # exact, in 24 bits
        return b.sub(_ints(127 + 23), b.lshr(b.bitcast(floats, _INTS), _ints(23)))

    def _write_values(self, lasts: Any) -> Any:
        """Add up the codes, write each stream's values to its own row, and give the last ones."""
        b, (start, stride) = self._builder, self._args[5:]
        total = cgutils.alloca_once_value(b, lasts)
        halves = [_INTS([half + k // 2 + k % 2 * LANES for k in range(LANES)]) for half in (0, LANES // 2)]
        with cgutils.for_range_slice(b, _WORD(0), _WORD(_BLOCK), _WORD(LANES)) as (first, _):
            rows = [b.load(total)]
            for k in range(LANES):
                code = b.load(b.gep(self._codes, [b.add(first, _WORD(k))]))
                rows.append(b.add(rows[-1], b.xor(b.lshr(code, _ints(1)), b.neg(b.and_(code, _ints(1))))))
            b.store(rows[-1], total)
            del rows[0]
            for _ in range(4):  # four perfect shuffles transpose sixteen rows
                rows = [b.shuffle_vector(rows[k], rows[k + 8], half) for k in range(8) for half in halves]
            for lane, row in enumerate(rows):
                index = b.add(b.add(start, first), b.mul(stride, _WORD(lane)))
                b.store(row, self._pointer(4, index, _INTS, LANES), align=4)
        return b.load(total)

    def _load(self, positions: Any) -> Any:
        """A word of each stream. No load starts beyond a stream's limit."""
        b = self._builder
        offsets, words = b.lshr(self._call("umin.v16i64", positions, self._limits), _words(3)), _WORDS(None)
        for lane in map(_INT, range(LANES)):
            pointer = self._pointer(0, b.extract_element(offsets, lane), _WORD, 8)
            words = b.insert_element(words, b.load(pointer, align=1), lane)
        return b.shl(self._call("bswap.v16i64", words), b.and_(positions, _words(7)))

    def _halves(self, words: Any) -> tuple[Any, Any]:
        b = self._builder
        return b.trunc(b.lshr(words, _words(32)), _INTS), b.trunc(words, _INTS)

    def _state(self, row: int) -> Any:
        return self._pointer(1, _WORD(row), _WORDS, LANES)

    def _pointer(self, argument: int, index: Any, kind: Any, count: int) -> Any:
        first = element_pointer(self._context, self._builder, self._types[argument], self._args[argument], index, count)
        return self._builder.bitcast(first, kind.as_pointer())

    def _repeated(self, scalar: Any) -> Any:
        single = self._builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _INT(0))
        return self._builder.shuffle_vector(single, single, _INTS(None))

    def _bits(self, truths: Any) -> Any:
        return self._builder.zext(self._builder.bitcast(truths, ir.IntType(LANES)), _WORD)

    def _call(self, name: str, *operands: Any) -> Any:
        kind = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
        return self._builder.call(cgutils.get_or_insert_function(self._builder.module, kind, f"llvm.{name}"), operands)


@intrinsic
def _expand_blocks(
    _typing: Any, data: Any, state: Any, _code_bits: Any, _verbatim: Any, out: Any, _start: Any, _stride: Any
) -> Any:
    """Decode a block of each lane to `out[start + lane * stride:]`, and give a bit for each lane that was not."""
    number = types.int64
    return number(data, state, number, number, out, number, number), lambda *building: _Lanes(*building).block()


@inline
def begin(data: Bytes, state: Array, lane: int, tile: Any, bytepix: int) -> None:
    """Put a tile's stream into a lane: from its start, or from the seek point that it names."""
    if (tile.start < 0) | (tile.end - tile.start < bytepix) | (tile.end > len(data) - PADDING) | (tile.bit < 0):
        state[POSITION + lane], state[LIMIT + lane] = 1, 0
        return
    state[POSITION + lane], state[LIMIT + lane] = 8 * tile.start + (tile.bit or 8 * bytepix), 8 * tile.end
    state[LAST + lane] = tile.last if tile.bit else int64(_bits_at(data, 8 * tile.start) >> U(64 - 8 * bytepix))


@inline
def spare_bits(state: Array, lane: int) -> int:
    """The bits that a lane's stream has left, which are below 0 if it is unsound."""
    return int(state[LIMIT + lane] - state[POSITION + lane])


@inline
def _advance(data: Bytes, state: Array, lane: int, bytepix: int, block: int, out: Array, count: int) -> None:
    position, limit, last = state[POSITION + lane], state[LIMIT + lane], state[LAST + lane]
    state[POSITION + lane] = _expand_stream(data, position, limit, last, bytepix, block, out, count)
    state[LAST + lane] = out[count - 1]


@routine
def expand(
    data: Bytes, state: Array, lanes: int, bytepix: int, block: int, out: Array, stride: int, count: int
) -> None:
    """Decode the next `count` values of the first `lanes` streams, as int32, to `out[lane * stride:]`."""
    if (count < 1) | (count > stride) | (lanes * stride > len(out)):
        raise ValueError("the values do not fit their array")
    done = 0
    if (lanes >= _FEWEST_LANES) & (block == _BLOCK) & (LANES * stride <= len(out)) & (len(data) >= PADDING):
        state[LIMIT + lanes : LIMIT + LANES] = 0  # idle lanes read the first word again and again
        code_bits, verbatim = _coding(bytepix)
        while done + _BLOCK <= count:
            for lane in range(lanes):  # the processor does not foresee so many streams
                prefetch_line(data, (state[POSITION + lane] >> 3) + _BYTES_AHEAD)
            left = _expand_blocks(data, state, code_bits, verbatim, out, done, stride) & (1 << lanes) - 1
            while left:
                lane = 63 - int64(leading_zeros(left))
                _advance(data, state, lane, bytepix, block, out[lane * stride + done :], block)
                left ^= 1 << lane
            done += _BLOCK
    for lane in range(lanes):
        if done < count:
            _advance(data, state, lane, bytepix, block, out[lane * stride + done :], count - done)
        _wrap(out[lane * stride :], count, bytepix)


@routine
def expand_whole(data: Bytes, state: Array, tile: Any, bytepix: int, block: int, out: Array) -> int:
    """Fill `out` from one tile, and give its `spare_bits`."""
    begin(data, state, 0, tile, bytepix)
    expand(data, state, 1, bytepix, block, out, len(out), len(out))
    return spare_bits(state, 0)
