"""From a picture's planes to its region's pixels: libjpeg's upsampling of chroma, and its conversion to RGB."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from indexers.base.arena import Bytes
from indexers.base.jit import inline, intrinsic
from indexers.codecs.jpeg.header import Record, integers
from indexers.codecs.jpeg.simd import Memory, Vector, repeated
from indexers.storage.syscalls import int64

RUN = 32  # pixels that are made at once. A row's last run reaches past its end, in the planes and in the output
MARGIN = 16  # bytes before each row of a plane

# The planes hold the MCUs from `top` and `left` to before `bottom` and `right`. Each has rows of `stride` bytes; the
# first starts at `at`, and the others `nbytes` apart. `height` and `width` are the whole picture's, once reduced.
# Chroma is halved across if `wide`, and down if `tall`. It is interpolated if `smooth`, and else repeated.
PLANES = np.dtype(
    integers("top left bottom right at stride nbytes height width mcu_height mcu_width wide tall smooth")
    + integers("block_size", 3)
)


@inline
def lay_out(planes: Record, header: Record, task: Record, at: int) -> None:
    """Fill in the PLANES for a task's region."""
    size, last = 8 // task.factor, header.components - 1
    wide, tall = header.across[0] > header.across[last], header.down[0] > header.down[last]
    planes.block_size[0] = planes.block_size[1] = planes.block_size[2] = size
    if wide & tall & (size < 8):  # libjpeg reduces such chroma less, and need not upsample it
        planes.block_size[1] = planes.block_size[2] = 2 * size
        wide = tall = False
    height, width = -(-header.height // task.factor), -(-header.width // task.factor)
    mcu_height, mcu_width = size * header.down[0], size * header.across[0]
    smooth = (size > 1) & ((width > 4) | (not wide))
    planes.height, planes.width, planes.mcu_height, planes.mcu_width = height, width, mcu_height, mcu_width
    planes.wide, planes.tall, planes.smooth = wide, tall, smooth

    # Interpolation takes from the next pixel on each side.
    down, across = int64(tall & smooth), int64(wide & smooth)
    planes.top, planes.left = max(task.top - down, 0) // mcu_height, max(task.left - across, 0) // mcu_width
    planes.bottom = -(-min(task.top + task.height + down, height) // mcu_height) if task.height else 0
    planes.right = -(-min(task.left + task.width + across, width) // mcu_width)
    planes.at, planes.stride = at + MARGIN, (planes.right - planes.left) * mcu_width + MARGIN
    planes.nbytes = (planes.bottom - planes.top) * mcu_height * planes.stride


def _interleaved(red: Vector, green: Vector, blue: Vector) -> Vector:
    return red.joined(green).picked([c * RUN + x for x in range(RUN) for c in range(3)], blue.joined(blue))


def _scaled(chroma: Vector, fraction: int) -> Vector:
    """`chroma * fraction / 2**16`, rounded. Only the product's upper half is needed, which is one instruction."""
    return (((chroma + chroma).resized(32) * fraction >> 16).resized(16) + 1) >> 1


def _rgb(luma: Vector, cb: Vector, cr: Vector) -> Vector:
    """Interleaved RGB, by libjpeg's 16-bit fixed point. Green's two terms are added before they are rounded."""
    cb, cr = cb - 128, cr - 128
    low, high = ((pairs.weighed(-22554, 18734) + 32768) >> 16 for pairs in cb.unpacked(cr))
    differences = _scaled(cr, 26345) + cr, low.packed(high) - cr, _scaled(cb, -14942) + cb + cb
    return _interleaved(*((luma + difference).clipped(0, 255).resized(8) for difference in differences))


def _painter(kind: str) -> Callable[..., Any]:
    def paint_run(_typing: Any, memory: Any, _places: Any, _rounding: Any, out: Any, _to: Any) -> Any:
        """Make RUN pixels of RGB.

        places: of the luma, of the nearer and the farther row of Cb, from Cb to Cr, and from a chroma sample to the
            neighbour that it takes from.
        rounding: what is added to the sixteenfold chroma of even and of odd pixels.
        """

        def build(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            source = Memory(context, builder, memory, args[0])
            luma_at, near, far, to_cr, reach = (builder.extract_value(args[1], k) for k in range(5))
            even, odd = (repeated(builder, builder.extract_value(args[2], k), RUN).resized(16) for k in range(2))

            def samples(at: Any, count: int) -> Vector:
                return source.load(at, count).resized(16, signed=False)

            def fourfold(offset: Any, count: int) -> Vector:
                return samples(builder.add(near, offset), count) * 3 + samples(builder.add(far, offset), count)

            def chroma(offset: Any) -> Vector:
                if kind == "whole":
                    return samples(builder.add(near, offset), RUN)
                if kind == "tall":
                    return ((fourfold(offset, RUN) << 2) + even) >> 4
                own = fourfold(offset, RUN // 2) * 3
                before, after = (own + fourfold(move(offset, reach), RUN // 2) for move in (builder.sub, builder.add))
                sums = before.picked([x // 2 + x % 2 * RUN // 2 for x in range(RUN)], after)
                return (sums + even.picked([x % 2 * RUN for x in range(RUN)], odd)) >> 4

            if kind == "grey":
                pixels = _interleaved(*[source.load(luma_at, RUN)] * 3)
            else:
                pixels = _rgb(samples(luma_at, RUN), chroma(to_cr.type(0)), chroma(to_cr))
            Memory(context, builder, out, args[3]).store(args[4], pixels)

        word = types.int64
        return types.void(memory, types.UniTuple(word, 5), types.UniTuple(word, 2), out, word), build

    return intrinsic(paint_run)


_paint_grey, _paint_whole, _paint_tall, _paint_wide = map(_painter, ("grey", "whole", "tall", "wide"))


@inline
def paint(planes: Record, memory: Bytes, components: int, task: Record, channels: int, out: Bytes) -> int:
    """Write a task's region in rows of `task.width + 1` pixels, and give the offset of its first pixel."""
    wide, tall, smooth, stride = planes.wide, planes.tall, planes.smooth, planes.stride
    top, left = planes.top * planes.mcu_height, planes.left * planes.mcu_width
    if wide:  # chroma repeats beyond the picture's edges, which may lie inside an MCU
        last = min(planes.width - 1 - left >> 1, stride - MARGIN - 1)
        for at in range(planes.at + planes.nbytes, planes.at + 3 * planes.nbytes, stride):
            memory[np.uint64(at - 1)] = memory[np.uint64(at)]
            memory[np.uint64(at + last + 1)] = memory[np.uint64(at + last)]

    extra = task.left & wide  # a run starts with an even pixel
    first, width, to = task.left - extra - left, task.width + extra, task.out_at
    for y in range(task.top - top, task.top - top + task.height):
        near = y >> tall
        far = min(max(near + (y & 1) * 2 - 1, 0), planes.height - 1 - top >> 1) if tall & smooth else near
        rounding = (8, 7) if wide & tall else (4, 8) if wide else (4 + 4 * (y & 1), 0)
        luma_at, chroma_at = planes.at + y * stride + first, planes.at + planes.nbytes + (first >> wide)
        near, far = chroma_at + near * stride, chroma_at + far * stride
        if channels == 1:
            for x in range(width):
                out[np.uint64(to + x)] = memory[np.uint64(luma_at + x)]
        else:
            for x in range(0, width, RUN):
                places = luma_at + x, near + (x >> wide), far + (x >> wide), planes.nbytes, smooth
                if components == 1:
                    _paint_grey(memory, places, rounding, out, to + 3 * x)
                elif wide:
                    _paint_wide(memory, places, rounding, out, to + 3 * x)
                elif tall:
                    _paint_tall(memory, places, rounding, out, to + 3 * x)
                else:
                    _paint_whole(memory, places, rounding, out, to + 3 * x)
        to += (task.width + 1) * channels
    return int(task.out_at + extra * channels)
