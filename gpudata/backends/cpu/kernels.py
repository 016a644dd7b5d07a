"""The fused kernels. Each makes its output a row at a time: sample the source, run the value steps, write.

They take `rasters` of the source regions for some `rows` of a Pass. `like` is an array of the working dtype, and
`source_like` one of the source's. Filter weights are Pillow's.
"""

import math
from typing import Any

import numpy as np

from gpudata.backends.cpu.conversion import gather
from gpudata.backends.cpu.rows import Pass, fills, finish_row, trace
from gpudata.backends.cpu.vectors import (
    BAND,
    BLOCK,
    LINE_BYTES,
    QUAD,
    add_weighted,
    store,
    transpose,
    zero_band,
    zero_block,
    zero_quad,
    zero_single,
)
from gpudata.plans.steps import (
    BICUBIC,
    BILINEAR,
    BORDER,
    BOX,
    CONTINUOUS,
    EDGE,
    FILTER,
    FILTER_RADII,
    MATRIX,
    OPERATION,
    SUPPORT,
    WARP,
    ZERO_WEIGHT,
)
from indexers.base.arena import Array
from indexers.base.intrinsics import array_at
from indexers.base.jit import inline, kernel, routine
from indexers.codecs.bits import prefetch_line
from indexers.contract import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE

U = np.uint64
_ROWS_AHEAD = 3  # that are fetched early, since a source has left the nearer caches by the time that it is weighed


@kernel
def render_exact(work: Pass, rasters: Array, rows: Array, like: Array) -> None:
    """Render steps without a filter: each output pixel comes from one source pixel, or from a fill."""
    for k in range(len(rows)):
        row, raster = rows[k], rasters[k]
        steps, region, area = work.table[work.spans[row, 0] : work.spans[row, 1]], work.regions[row], work.areas[row]
        width, extent = area[3], _source_extent(raster, region, work.source_channels)
        planes, pixels = _row_buffers(work.channels, width, like)
        ys, xs, stops, offsets = np.empty(width), np.empty(width), np.empty(width, np.int64), np.empty(width, np.int64)
        plain, start, shift = _is_plain(steps, region, area), 0, 0
        for y in range(area[2]):
            if y < 2 or not plain:
                before = offsets[0]
                trace(steps, area[0] + y, area[1], False, ys, xs, stops)
                for x in range(width):
                    down = min(max(np.int32(ys[x]) - region[0], 0), region[2] - 1)
                    across = min(max(np.int32(xs[x]) - region[1], 0), region[3] - 1)
                    offsets[x] = down * raster[ROW_STRIDE] + across * raster[COLUMN_STRIDE]
                shift = offsets[0] - before
            else:  # every row is the one before it, moved along
                start += shift
            for channel in range(work.channels):
                first = start + min(channel, work.source_channels - 1) * raster[CHANNEL_STRIDE]
                gather(raster[ADDRESS], extent, work.source_code, offsets, plain, first, planes[channel])
            finish_row(work, row, y, planes, stops, pixels)


@inline
def _is_plain(steps: Array, region: Array, area: Array) -> bool:
    """Whether the only geometry is crops, flips and quarter turns. Repeated edges would make the area the larger."""
    plain = region[2] * region[3] == area[2] * area[3]
    for place in range(len(steps)):
        plain &= not fills(steps[place])
        if steps[place, OPERATION] == WARP:
            plain &= steps[place, BORDER] == EDGE and steps[place, FILTER] == CONTINUOUS
    return bool(plain)


@kernel
def render_upright(work: Pass, rasters: Array, rows: Array, source_like: Array, like: Array) -> None:
    """Render steps whose first has a filter, where rows stay rows. A pixel's channels must lie side by side.

    It makes a BAND of output rows at a time. The source's rows are weighed into lines, which are transposed so that
    one vector holds a column of the band. Those columns are weighed, and transposed back.
    """
    for k in range(len(rows)):
        row, raster = rows[k], rasters[k]
        steps, region, area = work.table[work.spans[row, 0] : work.spans[row, 1]], work.regions[row], work.areas[row]
        first_y, first_x, height, width = area[0], area[1], area[2], area[3]
        source = array_at(raster[ADDRESS], _source_extent(raster, region, work.channels), source_like.dtype)
        pitch, length = raster[COLUMN_STRIDE], (region[3] - 1) * raster[COLUMN_STRIDE] + work.channels
        # An odd count of vectors in a line keeps the lines from competing for one set of the cache.
        padded, room = -(-width // BAND) * BAND, (-(-length // BAND) | 1) * BAND
        ys, xs, stops = np.empty(width), np.empty(width), np.empty(width, np.int64)
        row_ys, unused_xs, unused_stops = np.empty(height), np.empty(height), np.empty(height, np.int64)
        trace(steps, first_y, first_x, True, row_ys, unused_xs, unused_stops)
        may_fill = trace(steps, first_y, first_x, False, ys, xs, stops)

        tops, y_weights = _weight_buffers(steps[0], 0, region, height, like)
        lefts, x_weights = _weight_buffers(steps[0], 1, region, padded, like)
        _weigh(steps[0], 0, row_ys, region, tops, y_weights)
        _weigh(steps[0], 1, xs, region, lefts, x_weights)
        for x in range(width):
            lefts[x] *= pitch * BAND

        lines, columns = _aligned(BAND * room, like), _aligned(BAND * room, like)
        band, pixels = _aligned(BAND * work.channels * padded, like), _aligned(work.channels * padded, like)
        planes = band.reshape(BAND, work.channels, padded)
        for top in range(0, height, BAND):
            bottom = min(top + BAND, height)
            _weigh_rows(source, raster[ROW_STRIDE], length, tops, y_weights, top, bottom, lines, columns)
            _weigh_columns(columns, lefts, pitch * BAND, x_weights, work.channels, lines, band, source)
            for y in range(top, bottom):
                if may_fill:
                    trace(steps, first_y + y, first_x, False, ys, xs, stops)
                finish_row(work, row, y, planes[y - top], stops, pixels)


@kernel
def render_turned(work: Pass, rasters: Array, rows: Array, source_like: Array, like: Array) -> None:
    """Render steps whose first has a filter, under any matrix: each output pixel weighs its own neighbourhood."""
    for k in range(len(rows)):
        row, raster = rows[k], rasters[k]
        steps, region, area = work.table[work.spans[row, 0] : work.spans[row, 1]], work.regions[row], work.areas[row]
        first_y, first_x, height, width = area[0], area[1], area[2], area[3]
        source = array_at(raster[ADDRESS], _source_extent(raster, region, work.channels), source_like.dtype)
        planes, pixels = _row_buffers(work.channels, width, like)
        ys, xs, stops = np.empty(width), np.empty(width), np.empty(width, np.int64)
        tops, y_weights = _weight_buffers(steps[0], 0, region, width, like)
        lefts, x_weights = _weight_buffers(steps[0], 1, region, width, like)
        taps = len(y_weights), len(x_weights)
        unstretched = steps[0, FILTER] if steps[0, SUPPORT] == steps[0, SUPPORT + 1] == 1 else CONTINUOUS
        for y in range(height):
            trace(steps, first_y + y, first_x, False, ys, xs, stops)
            around = (source, raster, tops, lefts, y_weights, x_weights, stops)
            if unstretched == BILINEAR and taps == (2, 2):  # these two are spelled out, so that their loops unroll
                _weigh_two(0, ys, region, tops, y_weights)
                _weigh_two(1, xs, region, lefts, x_weights)
                _weigh_around(around, 2, 2, work.channels, len(planes), pixels)
            elif unstretched == BICUBIC and taps == (4, 4):
                _weigh_four(0, ys, region, tops, y_weights)
                _weigh_four(1, xs, region, lefts, x_weights)
                _weigh_around(around, 4, 4, work.channels, len(planes), pixels)
            else:
                _weigh(steps[0], 0, ys, region, tops, y_weights)
                _weigh(steps[0], 1, xs, region, lefts, x_weights)
                _weigh_around(around, taps[0], taps[1], work.channels, len(planes), pixels)
            _deal(pixels, planes, width)
            finish_row(work, row, y, planes, stops, pixels)


@inline
def _source_extent(raster: Array, region: Array, channels: int) -> int:
    last = (region[2] - 1) * raster[ROW_STRIDE] + (region[3] - 1) * raster[COLUMN_STRIDE]
    return int(last + (channels - 1) * raster[CHANNEL_STRIDE] + 1)


@kernel
def _row_buffers(channels: int, width: int, like: Array) -> tuple[Array, Array]:
    """A plane for each channel, in whole quads both ways, and room for the row with its channels side by side."""
    planes = np.zeros((-(-channels // QUAD) * QUAD, -(-width // QUAD) * QUAD), like.dtype)
    return planes, np.zeros(planes.size, like.dtype)


@kernel
def _aligned(count: int, like: Array) -> Array:
    """Room for values, which starts a cache line."""
    room = np.empty(count + LINE_BYTES, like.dtype)
    start = -np.int64(room.ctypes.data) % LINE_BYTES // room.itemsize
    return room[start : start + count]


@kernel
def _weight_buffers(step: Array, axis: int, region: Array, count: int, like: Array) -> tuple[Array, Array]:
    return np.zeros(count, np.int64), np.zeros((_tap_count(step, axis, region), count), like.dtype)


@inline
def _tap_count(step: Array, axis: int, region: Array) -> int:
    """The most pixels along an axis that can have a weight."""
    return int(min(math.ceil(2 * FILTER_RADII[int(step[FILTER])] * step[SUPPORT + axis] - 1e-9), region[axis + 2]))


@routine
def _weigh(step: Array, axis: int, positions: Array, region: Array, firsts: Array, weights: Array) -> None:
    """Set `weights[tap, i]` for the region's pixel `firsts[i] + tap` at position i. This uses up `positions`."""
    kind, support, count = int(step[FILTER]), step[SUPPORT + axis], len(positions)
    reach, last_first, low = FILTER_RADII[kind] * support, float(region[axis + 2] - len(weights)), region[axis]
    for i in range(count):
        first = min(max(np.floor(positions[i] - low - reach + 0.5), 0.0), last_first)
        firsts[i], positions[i] = np.int32(first), first + low + 0.5 - positions[i]
    for tap in range(len(weights)):
        row, shrink = weights[tap], 1 / support
        for i in range(count):
            weight = _filter(kind, abs(positions[i] + tap) * shrink)
            row[i] = weight if abs(weight) > ZERO_WEIGHT else 0.0
    totals = positions
    for tap in range(len(weights)):
        for i in range(count):
            totals[i] = weights[tap, i] + (totals[i] if tap else 0.0)
    for i in range(count):
        totals[i] = 1 / totals[i]
    for tap in range(len(weights)):
        for i in range(count):
            weights[tap, i] *= totals[i]


@inline
def _filter(kind: int, distance: float) -> float:
    if kind == BILINEAR:
        return max(1 - distance, 0.0)
    if kind == BOX:
        return 1.0 if distance < 0.5 else 0.0
    if distance < 1:  # Keys's cubic with a = -0.5
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((-0.5 * distance + 2.5) * distance - 4) * distance + 2 if distance < 2 else 0.0


@routine
def _weigh_two(axis: int, positions: Array, region: Array, firsts: Array, weights: Array) -> None:
    """`_weigh` for a bilinear filter that is not stretched, in one loop."""
    low, last, near, far = region[axis] + 0.5, region[axis + 2] - 1.0, weights[0], weights[1]
    for i in range(len(positions)):
        place = min(max(positions[i] - low, 0.0), last)
        first = min(np.floor(place), last - 1)
        share = place - first
        share = 0.0 if share <= ZERO_WEIGHT else 1.0 if 1 - share <= ZERO_WEIGHT else share
        firsts[i], near[i], far[i] = np.int32(first), 1 - share, share


@routine
def _weigh_four(axis: int, positions: Array, region: Array, firsts: Array, weights: Array) -> None:
    """The same for a bicubic one."""
    low, last_first = region[axis] + 0.5, region[axis + 2] - 4.0
    for i in range(len(positions)):
        first = min(max(np.floor(positions[i] - low) - 1, 0.0), last_first)
        firsts[i], positions[i] = np.int32(first), positions[i] - low - first
    for tap in range(4):
        for i in range(len(positions)):
            distance = abs(positions[i] - tap)
            near = (1.5 * distance - 2.5) * distance * distance + 1
            far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
            weight = near if distance < 1 else far
            weights[tap, i] = weight if (distance < 2) & (abs(weight) > ZERO_WEIGHT) else 0.0
    a, b, c, d = weights[0], weights[1], weights[2], weights[3]
    for i in range(len(positions)):
        scale = weights.dtype.type(1) / (a[i] + b[i] + c[i] + d[i])
        a[i], b[i], c[i], d[i] = a[i] * scale, b[i] * scale, c[i] * scale, d[i] * scale


@inline
def _weigh_around(around: Any, rows: int, columns: int, channels: int, pitch: int, pixels: Array) -> None:
    """Weigh each pixel's neighbourhood, four channels at a time unless the last would lie beyond the source."""
    source, raster, tops, lefts, y_weights, x_weights, stops = around
    down, across = raster[ROW_STRIDE], raster[COLUMN_STRIDE]
    last_with_room = len(source) - (rows - 1) * down - (columns - 1) * across - pitch
    for x in range(len(stops)):
        corner = tops[x] * down + lefts[x] * across
        if stops[x] >= 0:
            continue
        if corner <= last_with_room:
            for channel in range(0, channels, QUAD):
                total = zero_quad(pixels)
                for i in range(rows):
                    for j in range(columns):
                        weight = y_weights[i, x] * x_weights[j, x]
                        total = add_weighted(total, source, corner + i * down + j * across + channel, weight, source)
                store(pixels, x * pitch + channel, total)
        else:
            for channel in range(channels):
                single = zero_single(pixels)
                for i in range(len(y_weights)):
                    for j in range(len(x_weights)):
                        weight = y_weights[i, x] * x_weights[j, x]
                        single = add_weighted(single, source, corner + i * down + j * across + channel, weight, source)
                store(pixels, x * pitch + channel, single)


@routine
def _deal(pixels: Array, planes: Array, width: int) -> None:
    """From channels that lie side by side to a plane for each."""
    if len(planes) == QUAD:  # a constant stride lets LLVM use shuffles
        a, b, c, d = planes[0], planes[1], planes[2], planes[3]
        for x in range(width):
            at = U(QUAD * x)
            a[x], b[x], c[x], d[x] = pixels[at], pixels[at + U(1)], pixels[at + U(2)], pixels[at + U(3)]
    else:
        for x in range(width):
            for channel in range(len(planes)):
                planes[channel, x] = pixels[x * len(planes) + channel]


@routine
def _weigh_rows(
    source: Array,
    stride: int,
    length: int,
    tops: Array,
    weights: Array,
    top: int,
    bottom: int,
    lines: Array,
    columns: Array,
) -> None:
    """Fill `columns` for the output's rows from `top` to before `bottom`, by way of `lines`."""
    line_stride = len(lines) // BAND
    for y in range(top, bottom):
        start, line, taps = tops[U(y)] * stride, lines[(y - top) * line_stride :], len(weights)
        while taps > 1 and weights[U(taps - 1), U(y)] == 0:
            taps -= 1
        if length >= BLOCK:
            _weigh_row(source, start, stride, length, weights[:taps, y], line, zero_block(line), BLOCK)
        elif length >= BAND:
            _weigh_row(source, start, stride, length, weights[:taps, y], line, zero_band(line), BAND)
        else:
            _weigh_row(source, start, stride, length, weights[:taps, y], line, zero_single(line), 1)
    for at in range(0, length, BAND):
        transpose(lines, at, line_stride, columns, at * BAND, BAND)


@inline
def _weigh_row(
    source: Array, start: int, stride: int, length: int, weights: Array, line: Array, zero: Any, lanes: int
) -> None:
    """Add up rows of the source, in vectors like `zero`. The last overlaps the one before, to stay within the row."""
    for block in range(0, length, lanes):
        at, total = min(block, length - lanes), zero
        for tap in range(len(weights)):
            prefetch_line(source, start + (tap + _ROWS_AHEAD) * stride + at)
            total = add_weighted(total, source, start + tap * stride + at, weights[tap], source)
        store(line, at, total)


@routine
def _weigh_columns(
    columns: Array, starts: Array, pitch: int, weights: Array, channels: int, square: Array, band: Array, source: Array
) -> None:
    """Fill the `band`, which has a plane for each channel of each row. Four sums at a time hide their latency."""
    width = len(starts)
    for left in range(0, width, BAND):
        for channel in range(channels):
            for x in range(left, left + BAND, QUAD):
                a = b = c = d = zero_band(columns)
                for tap in range(len(weights)):
                    at = channel * BAND + tap * pitch
                    a = add_weighted(a, columns, starts[U(x)] + at, weights[tap, U(x)], source)
                    b = add_weighted(b, columns, starts[U(x + 1)] + at, weights[tap, U(x + 1)], source)
                    c = add_weighted(c, columns, starts[U(x + 2)] + at, weights[tap, U(x + 2)], source)
                    d = add_weighted(d, columns, starts[U(x + 3)] + at, weights[tap, U(x + 3)], source)
                to = (x - left) * BAND
                store(square, to, a)
                store(square, to + BAND, b)
                store(square, to + 2 * BAND, c)
                store(square, to + 3 * BAND, d)
            transpose(square, 0, BAND, band, channel * width + left, channels * width)


@routine
def render_copy(work: Pass, rasters: Array, rows: Array, like: Array) -> None:
    """Render crops, flips and quarter turns, which move bits. `like` is an array of unsigned words."""
    channels = work.channels
    for k in range(len(rows)):
        row, raster = rows[k], rasters[k]
        step, region = work.table[work.spans[row, 0]], work.regions[row]
        height, width = work.areas[row, 2], work.areas[row, 3]
        source = array_at(raster[ADDRESS], _source_extent(raster, region, channels), like.dtype)
        plane = work.channel_strides[row] if work.channels_first else height * width
        out = array_at(work.addresses[row], (channels - 1) * plane + height * width, like.dtype)
        down = int(step[MATRIX]) * raster[ROW_STRIDE] + int(step[MATRIX + 3]) * raster[COLUMN_STRIDE]
        across = int(step[MATRIX + 1]) * raster[ROW_STRIDE] + int(step[MATRIX + 4]) * raster[COLUMN_STRIDE]
        corner = max(-down, 0) * (height - 1) + max(-across, 0) * (width - 1)
        side_by_side = not work.channels_first and across == channels and raster[CHANNEL_STRIDE] == 1
        runs, count, stride = (1, width * channels, 1) if side_by_side else (channels, width, across)
        out_stride = 1 if work.channels_first else runs
        for y in range(height):
            for run in range(runs):
                at = run * plane + y * width if work.channels_first else y * width * channels + run
                _copy(source, corner + y * down + run * raster[CHANNEL_STRIDE], stride, out, at, out_stride, count)


@routine
def _copy(source: Array, start: int, stride: int, out: Array, at: int, out_stride: int, count: int) -> None:
    """Copy values between strided rows. The loops with constant strides vectorise."""
    if out_stride == 1 and stride == 1:
        for i in range(count):
            out[U(at + i)] = source[U(start + i)]
    elif out_stride == 1 and stride == -1:
        for i in range(count):
            out[U(at + i)] = source[U(start - i)]
    else:
        for i in range(count):
            out[U(at + i * out_stride)] = source[U(start + i * stride)]
