"""The compiled side of `indexers.raw`."""

from typing import Any

import numpy as np

from indexers.arena import ALIGNMENT, Array, Bytes
from indexers.compiled import inline, routine
from indexers.conversion import convert
from indexers.pixels import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE
from indexers.raw import KEEP
from indexers.syscalls import acquire, address_in, fill, release

# A call to pread costs about as much as copying this many bytes, so a smaller gap between rows is read with them.
WIDEST_GAP_READ = 2048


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
    handles: Array, names: Bytes, images: Array, regions: Array, out: Bytes, starts: Array, itemsize: int, strip: Bytes
) -> int:
    """Read each region to `out[starts[k]:]`, converted to values of `itemsize`, or as stored if that is 0."""
    total = 0
    for k in range(len(images)):
        image = images[k]
        top, left, lines, run = checked_region(regions, k, image.height, image.width)
        all_lines, stride = image.height, image.width
        if image.transposed:
            top, left, lines, run, all_lines, stride = left, top, run, lines, stride, all_lines
        planes, pixel = (1, image.channels) if image.interleaved else (image.channels, 1)
        size = image.itemsize
        converting = (itemsize != 0) & ((image.swap != 0) | (image.conversion != KEEP))
        out_size = itemsize if converting else size
        # From here on, in values.
        first, plane_stride, run, stride = (
            (top * stride + left) * pixel,
            all_lines * stride,
            run * pixel,
            stride * pixel,
        )
        if run == stride:
            run, stride, lines = run * lines, run * lines, 1
        room = len(strip) // size
        together = room // stride if (lines > 1) & ((stride - run) * size <= WIDEST_GAP_READ) else 0

        descriptor, succeeded, at = acquire(handles, k, names), True, starts[k]
        for plane in range(planes):
            line = 0
            while (line < lines) & succeeded:
                offset = image.offset + (first + plane * plane_stride + line * stride) * size
                count = 1
                if together > 1:
                    count = together if together < lines - line else lines - line
                    nbytes = ((count - 1) * stride + run) * size
                    succeeded &= fill(descriptor, offset, strip, np.int64(0), nbytes)
                    for index in range(count):
                        if converting:
                            convert(strip, index * stride * size, out, at + index * run * out_size, run, image)
                        else:
                            _copy(strip, index * stride * size, out, at + index * run * size, run * size)
                    total += nbytes
                elif converting:
                    for done in range(0, run, room):
                        values = room if room < run - done else run - done
                        succeeded &= fill(descriptor, offset + done * size, strip, np.int64(0), values * size)
                        convert(strip, np.int64(0), out, at + done * out_size, values, image)
                    total += run * size
                else:
                    succeeded &= fill(descriptor, offset, out, at, run * size)
                    total += run * size
                line, at = line + count, at + count * run * out_size
        release(handles, k, names, descriptor, succeeded)
    return total


@inline
def _copy(source: Bytes, start: int, out: Bytes, out_start: int, nbytes: int) -> None:
    for index in range(nbytes):
        out[np.uint64(out_start + index)] = source[np.uint64(start + index)]


@routine
def convert_regions(table: Array, data: Bytes, out: Bytes, growth: int, views: Array) -> None:
    """Convert each region to `growth` times its offset in `out`, which may be `data` if that is 1."""
    for k in range(len(table)):
        region = table[k]
        if (region.swap != 0) | (region.conversion != KEEP) | (growth != 1):
            count = region.height * region.width * region.channels
            convert(data, region.offset, out, region.offset * growth, count, region)
        views[k, ADDRESS], views[k, ROW_STRIDE] = address_in(out) + region.offset * growth, region.row_stride
        views[k, COLUMN_STRIDE], views[k, CHANNEL_STRIDE] = region.column_stride, region.channel_stride
