"""The fused kernels. Each makes its output a row at a time: sample the source, run the value steps, write.

They take `views` of the source regions for some `rows` of a Pass. `like` is an array of the working dtype and
`source_like` one of the source's.
"""

import numpy as np

from gpudata.backends.cpu.conversion import gather
from gpudata.backends.cpu.finishing import Pass, finish_row
from gpudata.backends.cpu.tracing import trace
from gpudata.backends.cpu.vectors import BLOCK, QUAD, add_weighted, store, transposed, zero_block, zero_quad
from gpudata.backends.cpu.weights import most_taps, weigh
from gpudata.steps import MATRIX
from indexers.arena import Array
from indexers.compiled import inline, kernel, routine
from indexers.pixels import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE
from indexers.words import array_at


@kernel
def render_exact(work: Pass, views: Array, rows: Array, like: Array) -> None:
    """For steps without a filter: each output pixel comes from one source pixel, or from a fill."""
    for k in range(len(rows)):
        row, view = rows[k], views[k]
        steps, region, area = work.table[row], work.regions[row], work.areas[row]
        width, extent = area[3], source_extent(view, region, work.source_channels)
        planes, pixels = _row_buffers(work.channels, width, like)
        ys, xs, stops, offsets = np.empty(width), np.empty(width), np.empty(width, np.int64), np.empty(width, np.int64)
        start = 0
        for y in range(area[2]):
            if y == 0 or not work.plain:
                trace(steps, area[0] + y, area[1], False, ys, xs, stops)
                for x in range(width):
                    down = min(max(np.int32(ys[x]) - region[0], 0), region[2] - 1)
                    across = min(max(np.int32(xs[x]) - region[1], 0), region[3] - 1)
                    offsets[x] = down * view[ROW_STRIDE] + across * view[COLUMN_STRIDE]
            else:  # every row is the one before it, moved along
                start += int(steps[0, MATRIX]) * view[ROW_STRIDE] + int(steps[0, MATRIX + 3]) * view[COLUMN_STRIDE]
            for channel in range(work.channels):
                first = start + min(channel, work.source_channels - 1) * view[CHANNEL_STRIDE]
                gather(view[ADDRESS], extent, work.source_code, offsets, first, planes[channel])
            finish_row(work, row, y, planes, stops, pixels)


@kernel
def render_upright(work: Pass, views: Array, rows: Array, source_like: Array, like: Array) -> None:
    """For a first step with a filter, where rows stay rows: weigh source rows into a line, then weigh along it.

    A source pixel's channels must lie side by side.
    """
    for k in range(len(rows)):
        row, view = rows[k], views[k]
        steps, region, height, width = work.table[row], work.regions[row], work.areas[row, 2], work.areas[row, 3]
        source = array_at(view[ADDRESS], source_extent(view, region, work.channels), source_like.dtype)
        pitch, length = view[COLUMN_STRIDE], (region[3] - 1) * view[COLUMN_STRIDE] + work.channels
        planes, pixels = _row_buffers(work.channels, width, like)
        ys, xs, stops = np.empty(width), np.empty(width), np.empty(width, np.int64)
        row_ys, unused_xs, unused_stops = np.empty(height), np.empty(height), np.empty(height, np.int64)
        trace(steps, 0, 0, True, row_ys, unused_xs, unused_stops)
        trace(steps, 0, 0, False, ys, xs, stops)

        starts = np.zeros(planes.shape[1], np.int64)
        x_weights, taps = np.zeros((len(starts), most_taps(steps[0], 1)), like.dtype), 1
        for x in range(width):
            first, count = weigh(steps[0], 1, xs[x], region, x_weights[x])
            starts[x], taps = first * pitch, max(taps, count)
        line, y_weights = (
            np.zeros(length + taps * pitch + QUAD, like.dtype),
            np.zeros(most_taps(steps[0], 0), like.dtype),
        )

        for y in range(height):
            first, count = weigh(steps[0], 0, row_ys[y], region, y_weights)
            _weigh_rows(source, first * view[ROW_STRIDE], view[ROW_STRIDE], y_weights, count, line, length)
            _weigh_columns(line, starts, pitch, x_weights, taps, planes, source)
            if work.fills:
                trace(steps, y, 0, False, ys, xs, stops)
            finish_row(work, row, y, planes, stops, pixels)


@kernel
def render_turned(work: Pass, views: Array, rows: Array, source_like: Array, like: Array) -> None:
    """For a first step with a filter, under any matrix: each output pixel weighs its own neighbourhood."""
    for k in range(len(rows)):
        row, view = rows[k], views[k]
        steps, region, height, width = work.table[row], work.regions[row], work.areas[row, 2], work.areas[row, 3]
        source = array_at(view[ADDRESS], source_extent(view, region, work.channels), source_like.dtype)
        planes, pixels = _row_buffers(work.channels, width, like)
        ys, xs, stops = np.empty(width), np.empty(width), np.empty(width, np.int64)
        step = steps[0]
        y_weights, x_weights = np.zeros(most_taps(step, 0), like.dtype), np.zeros(most_taps(step, 1), like.dtype)
        for y in range(height):
            trace(steps, y, 0, False, ys, xs, stops)
            for x in range(width):
                if stops[x] >= 0:
                    continue
                top, y_taps = weigh(step, 0, ys[x], region, y_weights)
                left, x_taps = weigh(step, 1, xs[x], region, x_weights)
                corner = top * view[ROW_STRIDE] + left * view[COLUMN_STRIDE]
                for channel in range(work.channels):
                    total = like.dtype.type(0)
                    for i in range(y_taps):
                        first = corner + i * view[ROW_STRIDE] + channel
                        for j in range(x_taps):
                            weight = y_weights[i] * x_weights[j]
                            if weight != 0:
                                total += weight * source[np.uint64(first + j * view[COLUMN_STRIDE])]
                    planes[channel, x] = total
            finish_row(work, row, y, planes, stops, pixels)


@inline
def source_extent(view: Array, region: Array, channels: int) -> int:
    last = (region[2] - 1) * view[ROW_STRIDE] + (region[3] - 1) * view[COLUMN_STRIDE]
    return int(last + (channels - 1) * view[CHANNEL_STRIDE] + 1)


@kernel
def _row_buffers(channels: int, width: int, like: Array) -> tuple[Array, Array]:
    """A plane for each channel, in whole quads both ways, and room for the row with its channels side by side."""
    planes = np.zeros((-(-channels // QUAD) * QUAD, -(-width // QUAD) * QUAD), like.dtype)
    return planes, np.zeros(planes.size, like.dtype)


@routine
def _weigh_rows(source: Array, start: int, stride: int, weights: Array, count: int, line: Array, length: int) -> None:
    if length < BLOCK:
        for i in range(length):
            line[i] = 0
            for tap in range(count):
                if weights[tap] != 0:
                    line[i] += weights[tap] * source[start + tap * stride + i]
        return
    for block in range(0, length, BLOCK):
        at = min(block, length - BLOCK)  # the last block overlaps the one before, so as to stay within the row
        total = zero_block(line)
        for tap in range(count):
            total = add_weighted(total, source, start + tap * stride + at, weights[tap], source)
        store(line, at, total)


@routine
def _weigh_columns(
    line: Array, starts: Array, pitch: int, weights: Array, taps: int, planes: Array, source: Array
) -> None:
    """Four channels of four pixels at a time. Lanes beyond the last channel fill planes that nobody reads."""
    for channel in range(0, len(planes), QUAD):
        first, second, third, fourth = planes[channel], planes[channel + 1], planes[channel + 2], planes[channel + 3]
        for quad in range(len(starts) // QUAD):
            x = quad * QUAD
            a = b = c = d = zero_quad(line)
            for tap in range(taps):
                at = channel + tap * pitch
                a = add_weighted(a, line, starts[x] + at, weights[x, tap], source)
                b = add_weighted(b, line, starts[x + 1] + at, weights[x + 1, tap], source)
                c = add_weighted(c, line, starts[x + 2] + at, weights[x + 2, tap], source)
                d = add_weighted(d, line, starts[x + 3] + at, weights[x + 3, tap], source)
            a, b, c, d = transposed(a, b, c, d)
            store(first, x, a)
            store(second, x, b)
            store(third, x, c)
            store(fourth, x, d)
