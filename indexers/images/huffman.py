"""Stepping over a JPEG's Huffman codes without decoding the coefficients.

A position counts bits from the start of the file, the zero that is stuffed after each 0xFF included. Reading never
leaves the data: whatever goes wrong gives LOST, and from there nothing else is reached.
"""

from typing import Any

import numpy as np

from indexers.access.syscalls import int64
from indexers.arena import Array, Bytes
from indexers.compiled import inline
from indexers.words import load_be64

U = np.uint64
LOST = 2**40
CATEGORIES = 12  # of DC differences, by their count of bits
AC, SLOTS = 4, 8  # four DC tables, then four AC tables

# The int32 words of a slot. The first are the entries of short codes, by the bits that come next.
_QUICK_BITS = 10
_LIMIT = 1 << _QUICK_BITS  # by length: the first 16 bits that start a longer code
_OFFSET = _LIMIT + 17  # by length: from a code to its entry
_ENTRY = _OFFSET + 17
DC_CODE = _ENTRY + 256  # by category: code << 8 | length
MISSING = DC_CODE + CATEGORIES  # a bit for each category that had no code, and was given one of 16 bits
SLOT_WORDS = MISSING + 1

# An entry is coefficients passed << 16 | bits of the value << 8 | bits in all.
_END_OF_BLOCK, _NO_CODE = 128, 256 << 16
_MOST_AC_BITS = 10


@inline
def build_table(data: Bytes, at: int, tables: Array, slot: int) -> bool:
    """From the 16 counts and the symbols at `at`. False if they are no Huffman code, or leave no room for MISSING."""
    base, code, count, filled, missing = slot * SLOT_WORDS, 0, 0, 0, (1 << CATEGORIES) - 1 if slot < AC else 0
    for length in range(1, 17):
        code <<= 1
        tables[base + _OFFSET + length] = base + _ENTRY + count - code
        for _ in range(data[at + length - 1]):
            symbol = int64(data[at + 16 + count])
            run, size = symbol >> 4, symbol & 15
            entry = (run + 1 if (size > 0) | (run == 15) else _END_OF_BLOCK) << 16 | size << 8 | length + size
            if (code + 1 >= 1 << length) | ((slot < AC) & (run > 0)):
                return False
            if size > (CATEGORIES - 1 if slot < AC else _MOST_AC_BITS):
                entry = _NO_CODE
            elif slot < AC:
                tables[base + DC_CODE + size], missing = code << 8 | length, missing & ~(1 << size)
            tables[base + _ENTRY + count] = entry
            code, count = code + 1, count + 1
            while (length <= _QUICK_BITS) & (filled < code << _QUICK_BITS >> length):
                tables[U(base + filled)] = entry
                filled += 1
        tables[base + _LIMIT + length] = code << 16 - length
    for k in range(filled, _LIMIT):
        tables[U(base + k)] = 0
    tables[base + MISSING] = missing
    for size in range(CATEGORIES):
        if missing >> size & 1:
            tables[base + DC_CODE + size] = code << 8 | 16
            code, count = code + 1, count + 1
    return (code < 1 << 16) & (count < 256)


@inline
def ff_bytes(word: Any) -> Any:
    """The top bit of each byte that is 0xFF."""
    return ((word & U(0x7F7F7F7F7F7F7F7F)) + U(0x0101010101010101)) & word & U(0x8080808080808080)


@inline
def _peek(data: Bytes, position: int) -> Any:
    """A word that starts with the next 32 bits."""
    at, word = position >> 3, 0
    for _ in range(5):
        byte = int64(data[U(at)]) if at < len(data) else 0
        word, at = word << 8 | byte, at + 1 + (byte == 0xFF)
    return U(word << 24 + (position & 7))


@inline
def advance(data: Bytes, position: int, bits: int) -> int:
    at, bits = position >> 3, bits + (position & 7)
    while bits >= 8:
        if at + 2 >= len(data) or (data[U(at)] == 0xFF) & (data[U(at + 1)] != 0):
            return LOST
        at, bits = at + 1 + (data[U(at)] == 0xFF), bits - 8
    return at << 3 | bits


@inline
def _look_up(word: Any, tables: Array, base: int) -> int:
    entry = int64(tables[U(base) + (word >> U(64 - _QUICK_BITS))])
    if entry:
        return entry
    bits, length = int64(word >> U(48)), _QUICK_BITS + 1
    while bits >= tables[U(base + _LIMIT + length)]:
        length += 1
        if length > 16:
            return _NO_CODE
    return int64(tables[U(tables[U(base + _OFFSET + length)] + (bits >> 16 - length))])


@inline
def _word_at(data: Bytes, position: int) -> tuple[Any, bool]:
    """The next bits, and whether they are plain: 57 or more, with no stuffing among them."""
    if (position >> 3) + 8 <= len(data):
        word = load_be64(data, position >> 3)
        if not ff_bytes(word):
            return word << U(position & 7), True
    return _peek(data, position), False


@inline
def read_block(data: Bytes, position: int, tables: Array, dc_slot: int, ac_slot: int) -> tuple[int, int, int]:
    """A block's DC difference, and the positions at which its AC codes start and end."""
    word, plain = _word_at(data, position)
    entry = _look_up(word, tables, dc_slot * SLOT_WORDS)
    bits, size = entry & 0xFF, entry >> 8 & 0xFF
    value = int64(word >> U(32) >> U(32 - bits)) & (1 << size) - 1
    difference = value if 2 * value >> size else value + 1 - (1 << size)
    position = start = position + bits if plain else advance(data, position, bits)
    base, passed = ac_slot * SLOT_WORDS, _NO_CODE if entry == _NO_CODE else 1
    while passed < 64:
        word, plain = _word_at(data, position)
        entry = _look_up(word, tables, base)
        bits, passed = entry & 0x3F, passed + (entry >> 16)
        if not plain:
            position = advance(data, position, bits)
        elif passed >= 64:
            position += bits
        else:  # the word holds a second code too
            entry = _look_up(word << U(bits), tables, base)
            position, passed = position + bits + (entry & 0x3F), passed + (entry >> 16)
    sound = (passed == 64) | (passed >> 6 == _END_OF_BLOCK >> 6)
    return difference, start, position if sound else LOST


@inline
def past_marker(data: Bytes, position: int, marker: int) -> int:
    """Step over the rest of a byte and over the marker that must follow it."""
    first = at = advance(data, position, -position & 7) >> 3
    while at < len(data) and data[U(at)] == 0xFF:
        at += 1
    return at + 1 << 3 if first < at < len(data) and data[U(at)] == marker else LOST
