"""The inverse DCT, of two blocks at once, in libjpeg's integer arithmetic: "islow", and its reduced sizes."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numba import types

from indexers.base.arena import Array, Bytes
from indexers.base.jit import inline, intrinsic
from indexers.codecs.jpeg.simd import Memory, Vector

_CONSTANT_BITS, _SPARE_BITS = 13, 2

# No encoder's blocks reach this between the two passes. Beyond it, libjpeg's own versions overflow in different ways.
_LARGEST = 2**13

# One instruction weighs two neighbouring 16-bit values and adds them, so a block is stored in pairs of these rows.
# Its columns have the same order, which makes them neighbours for the second pass.
_ORDER = (0, 4, 2, 6, 1, 3, 5, 7)
_ZIGZAG = sorted(np.ndindex(8, 8), key=lambda place: (sum(place), place[1 - sum(place) % 2]))
# Where each coefficient of the zigzag order lies in its block.
PLACES = np.array([_ORDER.index(y) // 2 * 16 + _ORDER.index(x) * 2 + _ORDER.index(y) % 2 for y, x in _ZIGZAG])

# By size: the weights of coefficients 1, 3, 5 and 7 in each sample of the first half. libjpeg's products, summed.
_ODD_WEIGHTS = {
    8: [
        (11363, 9633, 6437, 2260),
        (9633, -2259, -11362, -6436),
        (6437, -11362, 2261, 9633),
        (2260, -6436, 9633, -11363),
    ],
    4: [(20995, 7373, -4926, -4176), (8697, -17799, 11893, -1730)],
    2: [(29692, -10426, 6967, -5906)],
}


def _pass(pairs: list[Vector], size: int, shift: int, centre: int = 0) -> list[Vector]:
    """Turn 8 coefficients, paired as in _ORDER, into `size` samples, divided by `2**shift`, with `centre` added."""
    x04, x26, x13, x57 = pairs
    extra_bits = {8: 0, 4: 1, 2: 2, 1: 0}[size]
    shift += extra_bits
    mean = (x04.viewed(32) << 16 >> 16 - _CONSTANT_BITS - extra_bits) + ((2 * centre + 1) << shift - 1)
    if size == 1:
        return [mean >> shift]
    if size == 2:
        even = [mean]
    elif size == 4:
        turned = x26.weighed(15137, -6270)
        even = [mean + turned, mean - turned]
    else:
        middle, outer, inner = (
            x04.viewed(32) >> 16 << _CONSTANT_BITS,
            x26.weighed(10703, 4433),
            x26.weighed(4433, -10704),
        )
        even = [mean + middle + outer, mean - middle + inner, mean - middle - inner, mean + middle - outer]
    odd = [x13.weighed(*weights[:2]) + x57.weighed(*weights[2:]) for weights in _ODD_WEIGHTS[size]]
    halves = list(zip(even, odd, strict=True))
    return [(e + o) >> shift for e, o in halves] + [(e - o) >> shift for e, o in reversed(halves)]


def _as_pairs(rows: list[Vector]) -> list[Vector]:
    """The first pass's rows as the second pass's pairs of columns. Each step is one instruction of AVX2."""
    packed = [rows[y].packed(rows[y + 1]).viewed(32) for y in range(0, 8, 2)]
    upper, lower = ([packed[y].packed(packed[y + 1], 32, parity) for parity in (0, 1)] for y in (0, 2))
    count = len(upper[0])
    places = [block + side + y for block in range(0, count, 8) for side in (0, count) for y in range(4)]
    return [upper[k].picked((half + place for place in places), lower[k]).viewed(16) for half in (0, 4) for k in (0, 1)]


def _as_bytes(columns: list[Vector]) -> Vector:
    """Four columns as pixels. Those of a row share a word, so that only words are left to transpose."""
    left, right = (columns[x].packed(columns[x + 1]).clipped(0, 255) for x in (0, 2))
    pixels = left.packed(right, 8)
    return pixels.picked(start + 4 * x + y for start in range(0, len(pixels), 16) for y in range(4) for x in range(4))


def _transformed(pairs: list[Vector], size: int) -> tuple[list[Vector], Any]:
    """The rows of pixels of some blocks side by side, and an int64 that is 0 unless their values are too large."""
    rows = _pass(pairs, size, _CONSTANT_BITS - _SPARE_BITS)
    too_large = reduce(or_, (row + _LARGEST for row in rows)).where(">=", 2 * _LARGEST)
    columns = _pass(_as_pairs(rows * (8 // size)), size, _CONSTANT_BITS + _SPARE_BITS + 3, 128) * (8 // size)
    left, right = _as_bytes(columns[:4]), _as_bytes(columns[4:])
    row = [block + x // 4 * len(left) + x % 4 for block in range(0, len(left), 32) for x in range(size)]
    pixels = left.picked([4 * y + place for y in range(size) for place in row], right)
    return [pixels.picked(range(len(row) * y, len(row) * (y + 1))) for y in range(size)], too_large


def _pair_drawer(size: int) -> Callable[..., Any]:
    def draw_pair(
        _typing: Any, values: Any, _left: Any, _right: Any, steps: Any, _at: Any, planes: Any, _to: Any, _stride: Any
    ) -> Any:
        """Draw two blocks side by side. The result is 0 unless their values are too large."""

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            source, quantiser, out = (Memory(context, builder, signature.args[k], args[k]) for k in (0, 3, 5))

            def draw(blocks: list[Any], to: Any) -> Any:
                pairs = []
                for at in range(0, 64, 16):
                    coefficients = reduce(Vector.joined, (source.load(block, 16, at) for block in blocks))
                    pairs.append(coefficients * quantiser.load(args[4], 16, at).picked([*range(16)] * len(blocks)))
                rows, too_large = _transformed(pairs, size)
                for row in rows:
                    out.store(to, row)
                    to = builder.add(to, args[7])
                return too_large

            left, right, to = args[1], args[2], args[6]
            if "+avx512bw" in context.codegen().magic_tuple()[2]:  # elsewhere two blocks overflow the registers
                return draw([left, right], to)
            return builder.or_(draw([left], to), draw([right], builder.add(to, to.type(size))))

        word = types.int64
        return word(values, word, word, steps, word, planes, word, word), build

    return intrinsic(draw_pair)


_draw_8, _draw_4, _draw_2, _draw_1 = map(_pair_drawer, (8, 4, 2, 1))


@inline
def draw_blocks(
    values: Array,
    at: int,
    to_second: int,
    to_third: int,
    count: int,
    steps: Array,
    steps_at: int,
    size: int,
    planes: Bytes,
    to: int,
    stride: int,
) -> bool:
    """Draw a row of blocks, `size` pixels wide each. If their count is odd, the last is drawn once more to its right.

    They lie in `values` in pairs, from `at` on. False if their values are more than a picture can have.
    """
    too_large = 0
    while count > 0:
        second = at + to_second if count > 1 else at
        if size == 8:
            too_large |= _draw_8(values, at, second, steps, steps_at, planes, to, stride)
        elif size == 4:
            too_large |= _draw_4(values, at, second, steps, steps_at, planes, to, stride)
        elif size == 2:
            too_large |= _draw_2(values, at, second, steps, steps_at, planes, to, stride)
        else:
            too_large |= _draw_1(values, at, second, steps, steps_at, planes, to, stride)
        at, to, count = at + to_third, to + 2 * size, count - 2
    return too_large == 0
