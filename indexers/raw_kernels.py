"""The compiled side of `indexers.raw`."""

from typing import Any

from indexers.arena import ALIGNMENT, Array, Bytes
from indexers.compiled import inline, routine
from indexers.conversion import STREAM_BYTES, convert, copy
from indexers.pixels import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE
from indexers.raw import KEEP
from indexers.syscalls import acquire, address_in, fill, int64, release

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
    handles: Array, names: Bytes, images: Array, regions: Array, out: Bytes, starts: Array, itemsize: int, strip: Bytes
) -> int:
    """Read each region to `out[starts[k]:]`, converted to values of `itemsize`, or as stored if that is 0."""
    total = 0
    for k in range(len(images)):
        image = images[k]
        first, planes, plane_stride, lines, stride, run = _runs(image, regions, k)
        size, room = image.itemsize, len(strip) // image.itemsize
        converting = (itemsize != 0) & ((image.swap != 0) | (image.conversion != KEEP))
        out_size = itemsize if converting else size
        stream = planes * lines * run * out_size >= STREAM_BYTES
        together = room // stride if (stride - run) * size <= WIDEST_GAP_READ else 0

        descriptor, succeeded, at = acquire(handles, k, names), True, starts[k]
        for plane in range(planes):
            line = 0
            while (line < lines) & succeeded:
                offset = image.offset + (first + plane * plane_stride + line * stride) * size
                if (together > 1) & (lines > 1):
                    count = _least(lines - line, together)
                    nbytes = ((count - 1) * stride + run) * size
                    succeeded &= fill(descriptor, offset, strip, int64(0), nbytes)
                    for index in range(count):
                        if converting:
                            convert(strip, index * stride * size, out, at + index * run * out_size, run, image, stream)
                        else:
                            copy(strip, index * stride * size, out, at + index * run * size, run * size)
                    total += nbytes
                else:
                    count, step = 1, room if converting else run
                    for done in range(0, run, step):
                        target, start = (strip, 0) if converting else (out, at)
                        values = _least(run - done, step)
                        succeeded &= fill(descriptor, offset + done * size, target, start, values * size)
                        if converting:
                            convert(strip, start, out, at + done * out_size, values, image, stream)
                    total += run * size
                line, at = line + count, at + count * run * out_size
        release(handles, k, names, descriptor, succeeded)
    return total


@inline
def _runs(image: Any, regions: Array, k: int) -> tuple[Any, ...]:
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
    if run == stride:
        run, stride, lines = run * lines, run * lines, 1
    if run == plane_stride:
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
