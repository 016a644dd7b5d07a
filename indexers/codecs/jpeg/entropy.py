"""Huffman decoding, with four streams in flight.

One stream keeps a core waiting: each code's place depends on the code before it. So four *lanes* are stepped in turn,
with no branch on the data but for rare long codes. A lane decodes a *span* of MCUs, which stays in the first cache.
It counts the span's coefficients up to END, and the count alone says which table comes next and where a value goes.

A span whose pixels nobody needs is *skipped*: its AC tables take several codes at a step, and give no values.

For any bits that are codes of the tables, the coefficients are libjpeg's.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros

from indexers.base.arena import Array, Bytes
from indexers.base.intrinsics import load_be64
from indexers.base.jit import inline, intrinsic, routine
from indexers.codecs.jpeg.header import Record, integers
from indexers.codecs.jpeg.simd import Memory
from indexers.codecs.jpeg.transform import PLACES
from indexers.storage.syscalls import int64

U = np.uint64
LANES = 4
END, SPAN_BLOCKS = 4096, 48  # END is a power of two, so one test serves all lanes
SKIPPING = 2 * END  # is added to the count in a span that is skipped
LANE_VALUES = END + 64
_COUNTS = SKIPPING + END + 64  # a lane that has finished steps on into a spare block
_STRETCH = 64  # bytes that are searched for 0xFF at once
OVERRUN_BYTES = SPAN_BLOCKS * 64 * 4 + 2 * _STRETCH  # how far a lane may get past its stream's end within a span

_QUICK_BITS = 10
_STEPS, _MOST_QUICK_BITS = 3, 18  # a word has at least 56 bits when it is filled

# A picture has six tables. After those of all pictures come two that take no bits: one for a lane that has finished
# its span, and one for a lane without work, which stays at its count.
TABLES = 6
_FINISHED, _IDLE = LANES * TABLES, LANES * TABLES + 1
_FOR_SKIPPING = 32  # is added to the number of an AC table
_MOST_SKIPPED = 10  # coefficients at a step. A block may end without a code, so its last ones are taken singly

# An entry of `quick` is bias << 16 | coefficients passed << 8 | bits taken, and the value is those bits plus the bias.
# Or else it is the least length of the code << 8 | _SLOW.
_SLOW = 0x80
_END_OF_BLOCK = 64

# All that the inner loop touches is one record, which takes one register. A lane's `word` holds its next bits from
# the top, then a 1, then as many zeros as it has taken bits since the byte `at`. Its arrays are flat.
STATE = np.dtype(
    [
        ("values", np.int16, (LANES * LANE_VALUES,)),
        ("schedule", np.uint16, (LANES * _COUNTS,)),  # by count: where the next code's table starts in `quick`
        ("places", np.uint16, (_COUNTS,)),  # by count: where the last value belongs
        ("quick", np.uint32, (_FOR_SKIPPING + _FINISHED << _QUICK_BITS,)),
        ("lengths", np.uint8, (1 << _QUICK_BITS,)),  # of the codes in the table that was built last
        ("joined", np.uint16, (2 << _QUICK_BITS,)),  # by a 1 and some bits: the codes that start within those
        ("limits", np.int32, (_FINISHED * 18,)),  # by length: the first 16 bits that start a longer code
        ("offsets", np.int32, (_FINISHED * 18,)),  # by length: from a code to its symbol
        ("symbols", np.uint8, (_FINISHED * 256,)),
        ("word", np.uint64, (LANES,)),
        *integers("at count lost", LANES),  # `lost` is set by bits that are no code
    ]
)


def prepare(state: Array) -> None:
    """Fill in the constant parts of a STATE."""
    counts, places = np.arange(END), state["places"][0]
    places[:] = 0  # where no span's values lie
    places[1 : END + 1] = counts // 64 * 64 + PLACES[counts % 64]
    places[SKIPPING + 1 : SKIPPING + END : 64] = counts[::64]
    state["quick"].reshape(-1, 1 << _QUICK_BITS)[[_FINISHED, _IDLE]] = [[1 << 8], [0]]
    schedule = state["schedule"].reshape(LANES, -1)
    schedule[:], schedule[:, 0] = _FINISHED << _QUICK_BITS, _IDLE << _QUICK_BITS


@inline
def _passed(symbol: int, table: int) -> int:
    """How many coefficients a symbol stands for."""
    return (symbol >> 4) + 1 if (symbol & 15 > 0) | (symbol == 0xF0) | (table & 1 == 0) else _END_OF_BLOCK


@inline
def build_table(state: Record, table: int, data: Bytes, at: int) -> bool:
    """Build a table, for DC if `table` is even, from the counts and symbols at `at`. False if they are no code."""
    code = codes = 0
    filled = first = table << _QUICK_BITS
    for length in range(1, 17):
        code <<= 1
        state.offsets[U(table * 18 + length)] = table * 256 + codes - code
        for _ in range(data[U(at + length - 1)]):
            symbol = int64(data[U(at + 16 + codes)])
            if (code + 1 >= 1 << length) | ((table & 1 == 0) & (symbol > 15)):
                return False
            state.symbols[U(table * 256 + codes)] = symbol
            size = symbol & 15
            positive = negative = length << 8 | _SLOW
            if (length + (size > 0) <= _QUICK_BITS) & (length + size <= _MOST_QUICK_BITS):
                positive = -(code << size) << 16 | _passed(symbol, table) << 8 | length + size
                negative = positive - ((1 << size) - 1 << 16)
            # The bit after the code is the value's sign.
            middle = first + (2 * code + 1 << _QUICK_BITS >> length + 1)
            end = first + (code << _QUICK_BITS >> length) + ((1 << _QUICK_BITS) - 1 >> length) + 1
            for place in range(filled, end):
                state.quick[U(place)] = negative if place < middle else positive
                state.lengths[U(place - first)] = length
            filled, code, codes = end, code + 1, codes + 1
        state.limits[U(table * 18 + length)] = code << 16 - length
    state.limits[U(table * 18 + 17)] = 1 << 16
    for place in range(filled, first + (1 << _QUICK_BITS)):
        state.quick[U(place)] = 17 << 8 | _SLOW
    return True


@inline
def build_skipping_table(state: Record, table: int) -> None:
    """Build the skipping twin of the AC table that was built last.

    Ever more bits are looked at, so what follows a code is known already.
    """
    state.joined[1] = 0
    for bits in range(1, _QUICK_BITS + 1):
        for start in range(1 << bits):
            place = start << _QUICK_BITS - bits
            entry = int64(state.quick[U((table << _QUICK_BITS) + place)]) & 0xFFFF
            spare = 1 << max(bits - (entry & 0xFF), 0)
            both = entry + state.joined[U(spare | start & spare - 1)]
            fits = (entry >> 8 < _END_OF_BLOCK) & (both >> 8 & 63 <= _MOST_SKIPPED) & (both & 0xFF <= _MOST_QUICK_BITS)
            is_known = (entry & _SLOW == 0) & (state.lengths[U(place)] <= bits)
            joined = state.joined[U(1 << bits | start)] = (both if fits else entry) if is_known else 0
            if bits == _QUICK_BITS:
                state.quick[U((_FOR_SKIPPING + table << _QUICK_BITS) + place)] = joined if is_known else entry


@inline
def schedule_block(state: Record, lane: int, count: int, dc_table: int, ac_table: int) -> None:
    """Give its tables to the block that starts at `count`, in both kinds of span."""
    at, single = lane * _COUNTS + count, ac_table << _QUICK_BITS
    for k in range(64):
        state.schedule[U(at + k)] = single
    for k in range(64):
        state.schedule[U(SKIPPING + at + k)] = single + (_FOR_SKIPPING << _QUICK_BITS if k + _MOST_SKIPPED < 64 else 0)
    state.schedule[U(at)] = state.schedule[U(SKIPPING + at)] = dc_table << _QUICK_BITS


@intrinsic
def _copy_stretch(_typing: Any, data: Any, _at: Any, streams: Any, _to: Any) -> Any:
    """Copy _STRETCH bytes, and give a bit for each that is 0xFF."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        stretch = Memory(context, builder, data, args[0]).load(args[1], _STRETCH)
        Memory(context, builder, streams, args[2]).store(args[3], stretch)
        return stretch.where("==", 0xFF)

    return types.int64(data, types.int64, streams, types.int64), build


@intrinsic
def _count_ff(_typing: Any, streams: Any, _at: Any, _mask: Any) -> Any:
    """How many bytes of a stretch are 0xFF, among those that have a bit in `mask`."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        found = Memory(context, builder, streams, args[0]).load(args[1], _STRETCH).where("==", 0xFF)
        return builder.ctpop(builder.and_(found, args[2]))

    return types.int64(streams, types.int64, types.int64), build


@inline
def unstuff(data: Bytes, at: int, limit: int, streams: Bytes, to: int) -> tuple[int, int]:
    """Copy without the zero after each 0xFF, up to a marker or a little past `limit`. Give the new `at` and `to`."""
    while at < limit:
        if at + _STRETCH <= len(data):
            found = _copy_stretch(data, at, streams, to)
            if not found:
                at, to = at + _STRETCH, to + _STRETCH
                continue
            plain = trailing_zeros(found)
            at, to = at + plain, to + plain
        byte = streams[U(to)] = data[U(at)]
        if byte == 0xFF:
            if at + 1 == len(data) or data[U(at + 1)]:
                break
            at += 1
        at, to = at + 1, to + 1
    return at, to


@inline
def stuffed_size(streams: Bytes, start: int, end: int) -> int:
    """How many bytes of the file became `streams[start:end]`."""
    nbytes = end - start
    while start < end:
        nbytes += _count_ff(streams, start, -1 if end - start >= _STRETCH else (1 << end - start) - 1)
        start += _STRETCH
    return nbytes


@inline
def position_of(state: Record, lane: int) -> int:
    """A lane's place in the streams, in bits."""
    return int(8 * state.at[U(lane)] + int64(trailing_zeros(state.word[U(lane)])))


@inline
def _filled(state: Record, streams: Bytes, lane: int, word: Any) -> Any:
    taken = int64(trailing_zeros(word))
    at = state.at[U(lane)] = state.at[U(lane)] + (taken >> 3)
    return (load_be64(streams, at) | U(1)) << U(taken & 7)


@inline
def _step(state: Record, streams: Bytes, lane: int, word: Any, count: int) -> tuple[Any, int]:
    """Take one code and its value."""
    start = U(state.schedule[U(lane * _COUNTS + count)])
    entry = int64(state.quick[start + (word >> U(64 - _QUICK_BITS))])
    if _is_rare(entry & _SLOW != 0):
        word, length = _filled(state, streams, lane, word), entry >> 8
        table = int64(start) >> _QUICK_BITS & _FOR_SKIPPING - 1
        bits = int64(word >> U(48))
        while bits >= state.limits[U(table * 18 + length)]:
            length += 1
        symbol = 0
        if length > 16:
            state.lost[U(lane)] = 1
        else:
            symbol = int64(state.symbols[U(state.offsets[U(table * 18 + length)] + (bits >> 16 - length))])
        size, passed = symbol & 15, _passed(symbol, table)
        value = int64(word >> U(64 - length - size)) & (1 << size) - 1
        value -= 0 if 2 * value >> size else (1 << size) - 1
        word = _filled(state, streams, lane, word << U(length + size))
    else:
        value, passed = int64(word >> U(-entry & 63)) + (entry >> 16), entry >> 8 & 0xFF
        word <<= U(entry & 63)
    count, block_end = count + passed, (count | 63) + 1
    count = count if count < block_end else block_end
    state.values[U(lane * LANE_VALUES + state.places[U(count)])] = value
    return word, count


@intrinsic
def _is_rare(_typing: Any, _condition: Any) -> Any:
    """The condition itself. The code that it guards is laid out of the way."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        flag = args[0].type
        expect = builder.module.declare_intrinsic("llvm.expect", [flag], ir.FunctionType(flag, [flag, flag]))
        return builder.call(expect, [args[0], flag(0)])

    return types.boolean(types.boolean), build


@routine
def run_lanes(state: Record, streams: Bytes) -> None:
    """Step all lanes until one has finished its span. It is not inlined, since it needs every register."""
    a, b, c, d = state.word[0], state.word[1], state.word[2], state.word[3]
    i, j, k, m = state.count[0], state.count[1], state.count[2], state.count[3]
    while not (i | j | k | m) & END:
        a, b = _filled(state, streams, 0, a), _filled(state, streams, 1, b)
        c, d = _filled(state, streams, 2, c), _filled(state, streams, 3, d)
        for _ in range(_STEPS):
            a, i = _step(state, streams, 0, a, i)
            b, j = _step(state, streams, 1, b, j)
            c, k = _step(state, streams, 2, c, k)
            d, m = _step(state, streams, 3, d, m)
    state.word[0], state.word[1], state.word[2], state.word[3] = a, b, c, d
    state.count[0], state.count[1], state.count[2], state.count[3] = i, j, k, m


@routine
def run_two_lanes(state: Record, streams: Bytes, first: int, second: int) -> None:
    """`run_lanes` for when the others have no work, since an idle lane costs as much as a busy one."""
    a, b, i, j = state.word[U(first)], state.word[U(second)], state.count[U(first)], state.count[U(second)]
    while not (i | j) & END:
        a, b = _filled(state, streams, first, a), _filled(state, streams, second, b)
        for _ in range(_STEPS):
            a, i = _step(state, streams, first, a, i)
            b, j = _step(state, streams, second, b, j)
    state.word[U(first)], state.word[U(second)], state.count[U(first)], state.count[U(second)] = a, b, i, j
