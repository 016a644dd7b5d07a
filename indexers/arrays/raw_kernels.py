"""The compiled side of `indexers.arrays.raw`."""

from typing import Any

import numpy as np

from indexers.access.syscalls import acquire, address_in, fill, release
from indexers.arena import ALIGNMENT, Array, Bytes
from indexers.arrays.conversion import convert, copy
from indexers.arrays.raw import KEEP, STREAM_BYTES, STRIP_BYTES
from indexers.compiled import inline, routine
from indexers.pixels import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE
from indexers.words import array_at

# A call to pread costs about as much as copying this many bytes, so a smaller gap between rows is read with them.
WIDEST_GAP_READ = 12 * 1024


@inline
def checked_region(regions: Array, k: int, height: int, width: int) -> tuple[Any, Any, Any, Any]:
    top, left, rows, columns = regions[k, 0], regions[k, 1], regions[k, 2], regions[k, 3]
    if (top < 0) | (left < 0) | (rows < 1) | (columns < 1) | (rows > height - top) | (columns > width - left):
        raise ValueError("a region is empty or outside its image")
    return top, left, rows, columns


@routine
def lay_out(images: Array, regions: Array, table: Array) -> int:
    """Fill in the sizes, offsets and strides of a table of REGION, and give the bytes that it needs."""
    nbytes = 0
    for k in range(len(images)):
        image, region = images[k], table[k]
        _, _, height, width = checked_region(regions, k, image.height, image.width)
        pixel = image.channels if image.interleaved else 1
        region.height, region.width, region.offset = height, width, nbytes
        region.row_stride = pixel if image.transposed else pixel * width
        region.column_stride = pixel * height if image.transposed else pixel
        region.channel_stride = 1 if image.interleaved else height * width
        nbytes += (height * width * image.channels * image.itemsize + ALIGNMENT - 1) & -ALIGNMENT
    return nbytes


@routine
def read_regions(
    handles: Array,
    names: Bytes,
    images: Array,
    regions: Array,
    flips: Array,
    out: Bytes,
    starts: Array,
    itemsize: int,
    strips: Bytes,
) -> int:
    """Read each region to `out[starts[k]:]`, converted to values of `itemsize`, or as stored if that is 0.

    A region that `flips` marks along (y, x) must be stored a channel at a time, in rows that fit into a strip.
    """
    total, strip, spare = 0, strips[:STRIP_BYTES], strips[STRIP_BYTES:]
    stream = (itemsize != 0) & (len(out) >= STREAM_BYTES)
    for k in range(len(images)):
        image, upside_down, mirrored = images[k], flips[k, 0], flips[k, 1]
        flipped = upside_down | mirrored
        first, planes, plane_stride, lines, stride, run = _runs(image, regions, k, flipped)
        size, room = image.itemsize, len(strip) // image.itemsize
        converting = (itemsize != 0) & ((image.swap != 0) | (image.conversion != KEEP))
        out_size = itemsize if converting else size
        together = max(room // stride, 1) if (stride - run) * size <= WIDEST_GAP_READ else 1

        descriptor, succeeded = acquire(handles, k, names), True
        for plane in range(planes):
            line = 0
            while (line < lines) & succeeded:
                offset = image.offset + (first + plane * plane_stride + line * stride) * size
                count = _least(lines - line, together)
                at = starts[k] + (plane * lines + (lines - line - count if upside_down else line)) * run * out_size
                nbytes = ((count - 1) * stride + run) * size
                if flipped | (count > 1):
                    in_place = (stride == run) & (not converting)  # the kernel's copy is the quickest way in
                    source, start = (out, at) if in_place else (strip, 0)
                    succeeded &= fill(descriptor, offset, source, start, nbytes)
                    for index in range(count):
                        to = (count - 1 - index if upside_down else index) * run * size
                        if mirrored:
                            _mirror(source, start + index * stride * size, spare, to, run, size)
                        else:
                            copy(source, start + index * stride * size, spare, to, run * size)
                    if (itemsize != 0) & (not in_place):
                        convert(spare, 0, out, at, count * run, image, stream)
                    else:
                        copy(spare, 0, out, at, count * run * size)
                elif converting:
                    for done in range(0, run, room):
                        values = _least(run - done, room)
                        succeeded &= fill(descriptor, offset + done * size, strip, 0, values * size)
                        convert(strip, 0, out, at + done * out_size, values, image, stream)
                else:
                    succeeded &= fill(descriptor, offset, out, at, nbytes)
                line, total = line + count, total + nbytes
        release(handles, k, names, descriptor, succeeded)
    return total


@inline
def _mirror_words(source: Array, out: Array) -> None:
    last = len(source) - 1
    for i in range(len(source)):
        out[i] = source[np.uint64(last - i)]


@routine
def _mirror(source: Bytes, start: int, out: Bytes, out_start: int, count: int, size: int) -> None:
    """Copy `count` values of `size` bytes, last first."""
    if (start + count * size > len(source)) | (out_start + count * size > len(out)):
        raise ValueError("the values do not fit their arrays")
    origin, target = address_in(source) + start, address_in(out) + out_start
    if size == 4:
        _mirror_words(array_at(origin, count, np.uint32), array_at(target, count, np.uint32))
    elif size == 2:
        _mirror_words(array_at(origin, count, np.uint16), array_at(target, count, np.uint16))
    elif size == 8:
        _mirror_words(array_at(origin, count, np.uint64), array_at(target, count, np.uint64))
    else:
        _mirror_words(array_at(origin, count, np.uint8), array_at(target, count, np.uint8))


@inline
def _runs(image: Any, regions: Array, k: int, keep_lines: bool) -> tuple[Any, ...]:
    """A region in values: its start, planes and their stride, lines and their stride, and the length of a line."""
    top, left, lines, run = checked_region(regions, k, image.height, image.width)
    all_lines, stride = image.height, image.width
    if image.transposed:
        top, left, lines, run, all_lines, stride = left, top, run, lines, stride, all_lines
    planes, pixel = (1, image.channels) if image.interleaved else (image.channels, 1)
    first, plane_stride, run, stride = (
        (top * stride + left) * pixel,
        all_lines * stride * pixel,
        run * pixel,
        stride * pixel,
    )
    if (run == stride) & (not keep_lines):
        run, stride, lines = run * lines, run * lines, 1
    if (run == plane_stride) & (not keep_lines):
        run, stride, plane_stride, planes = run * planes, run * planes, run * planes, 1
    return first, planes, plane_stride, lines, stride, run


@inline
def _least(one: int, other: int) -> Any:
    return one if one < other else other


@routine
def convert_regions(table: Array, data: Bytes, out: Bytes, growth: int, views: Array) -> None:
    """Convert each region to `growth` times its offset in `out`, which may be `data` if that is 1."""
    for k in range(len(table)):
        region = table[k]
        if (region.swap != 0) | (region.conversion != KEEP) | (growth != 1):
            count = region.height * region.width * region.channels
            stream = (growth != 1) & (count * region.itemsize * growth >= STREAM_BYTES)
            convert(data, region.offset, out, region.offset * growth, count, region, stream)
        views[k, ADDRESS], views[k, ROW_STRIDE] = address_in(out) + region.offset * growth, region.row_stride
        views[k, COLUMN_STRIDE], views[k, CHANNEL_STRIDE] = region.column_stride, region.channel_stride
