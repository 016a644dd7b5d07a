"""The inverse DCT, of two blocks at once, in libjpeg's integer arithmetic: "islow", and its reduced sizes."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

from numba import types

from indexers.base.arena import Array, Bytes
from indexers.base.jit import inline, intrinsic
from indexers.codecs.jpeg.simd import Memory, Vector

_CONSTANT_BITS, _SPARE_BITS = 13, 2

# No encoder's blocks reach this between the two passes. Beyond it, libjpeg's own versions overflow in different ways.
_LARGEST = 2**13


def _pass(x: list[Vector], size: int, shift: int, centre: int = 0) -> list[Vector]:
    """Turn 8 coefficients into `size` samples, divided by `2**shift`, with `centre` added."""
    extra_bits = {8: 0, 4: 1, 2: 2, 1: 0}[size]
    shift += extra_bits
    mean = (x[0] << _CONSTANT_BITS + extra_bits) + ((2 * centre + 1) << shift - 1)
    if size == 1:
        return [mean >> shift]
    if size == 2:
        even, odd = [mean], [x[1] * 29692 - x[3] * 10426 + x[5] * 6967 - x[7] * 5906]
    elif size == 4:
        turned = x[2] * 15137 - x[6] * 6270
        even = [mean + turned, mean - turned]
        odd = [
            x[1] * 20995 + x[3] * 7373 - x[5] * 4926 - x[7] * 4176,
            x[1] * 8697 - x[3] * 17799 + x[5] * 11893 - x[7] * 1730,
        ]
    else:  # Loeffler, Ligtenberg and Moschytz
        both, middle = (x[2] + x[6]) * 4433, x[4] << _CONSTANT_BITS
        outer, inner = both + x[2] * 6270, both - x[6] * 15137
        even = [mean + middle + outer, mean - middle + inner, mean - middle - inner, mean + middle - outer]
        total = (x[7] + x[3] + (x[5] + x[1])) * 9633
        s, t = (x[7] + x[1]) * -7373, (x[5] + x[3]) * -20995
        u, v = total - (x[7] + x[3]) * 16069, total - (x[5] + x[1]) * 3196
        odd = [x[1] * 12299 + s + v, x[3] * 25172 + t + u, x[5] * 16819 + t + v, x[7] * 2446 + s + u]
    pairs = list(zip(even, odd, strict=True))
    return [(e + o) >> shift for e, o in pairs] + [(e - o) >> shift for e, o in reversed(pairs)]


def _transposed(rows: list[Vector]) -> list[Vector]:
    """Of both blocks, by swapping ever smaller squares across the diagonal."""
    for step in (4, 2, 1):
        upper = [place + 16 - step if place & step else place for place in range(16)]
        rows = [rows[k & ~step].picked([place + (k & step) for place in upper], rows[k | step]) for k in range(8)]
    return rows


def _pair_drawer(size: int) -> Callable[..., Any]:
    def draw_pair(
        _typing: Any, values: Any, _left: Any, _right: Any, steps: Any, _at: Any, planes: Any, _to: Any, _stride: Any
    ) -> Any:
        """Draw two blocks side by side. The result is 0 unless their values are too large."""

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            source, quantiser, out = (Memory(context, builder, signature.args[k], args[k]) for k in (0, 3, 5))
            rows = []
            for at in range(0, 64, 8):
                both = source.load(args[1], 8, at).joined(source.load(args[2], 8, at))
                rows.append((both * quantiser.load(args[4], 8, at).picked([*range(8)] * 2)).resized(32))
            rows = _pass(rows, size, _CONSTANT_BITS - _SPARE_BITS)
            too_large = reduce(or_, (row + _LARGEST for row in rows)).where(">=", 2 * _LARGEST)
            columns = _pass(_transposed(rows * (8 // size)), size, _CONSTANT_BITS + _SPARE_BITS + 3, 128)

            # Four pixels of a row share a word, so that only words are left to transpose.
            shifted = [column.clipped(0, 255) << 8 * (x % 4) for x, column in enumerate(columns)]
            left, right = reduce(or_, shifted[:4]).viewed(8), reduce(or_, shifted[-4:]).viewed(8)
            order = [(y, block, x) for y in range(size) for block in (0, 1) for x in range(size)]
            pixels = left.picked([x // 4 * 64 + block * 32 + y * 4 + x % 4 for y, block, x in order], right)
            to = args[6]
            for y in range(size):
                out.store(to, pixels.picked(range(2 * size * y, 2 * size * (y + 1))))
                to = builder.add(to, args[7])
            return too_large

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
