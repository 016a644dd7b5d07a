"""Keeping the lanes busy: which of them decodes which MCUs, and what becomes of a finished span.

A lane works on a *run* of MCUs. A picture with seek points has a run for each row of MCUs under its region. One without
is read from its start to the region's last row, or to its own if it is to note points. That is a single run, unless
restart markers lie between its rows.
"""

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.intrinsics import array_at
from indexers.base.jit import inline, routine
from indexers.codecs.jpeg.colour import PLANES, lay_out, paint
from indexers.codecs.jpeg.entropy import (
    END,
    LANE_VALUES,
    LANES,
    SKIPPING,
    SPAN_BLOCKS,
    TABLES,
    build_skipping_table,
    build_table,
    position_of,
    run_lanes,
    run_two_lanes,
    schedule_block,
    stuffed_size,
    unstuff,
)
from indexers.codecs.jpeg.header import HEADER, Record, be16, integers, read_header
from indexers.codecs.jpeg.markers import EOI, RST0
from indexers.codecs.jpeg.points import (
    entry_size,
    load_point,
    load_position,
    point_number,
    seal,
    store_point,
    stride_for,
    stride_of,
)
from indexers.codecs.jpeg.transform import PLACES, draw_blocks
from indexers.storage.syscalls import int64

U = np.uint64
_NONE = -1
_LARGEST_PREDICTOR = 2**15
_FEWEST_SKIPPED = 400  # blocks that repay the tables for skipping

# One region of one picture, which is decoded `factor` times smaller. The picture, its entry of seek points and the room
# for a new entry are given by address and size. Tasks of a low `rank` go first. The last three fields are results, and
# start as 0.
TASK = np.dtype(
    integers("address nbytes entry_address entry_bytes note_address note_at room top left height width factor out_at")
    + integers("rank pixels_address used_entry noted_bytes")
)

# A picture under way. It has `runs` in lanes, and no lane has taken the rows from `next_row` to before `end_row` yet.
# `stride` is that of the entry that it reads, and `note_stride` that of the one that it writes; each may be 0. It
# `skips` if it has tables for that. If it `splits` at restart markers, the latest run ends at `read_to` in the file.
PICTURE = np.dtype(
    [
        ("header", HEADER),
        ("planes", PLANES),
        ("steps", np.int16, (3 * 64,)),  # each component's quantiser
        *integers("tables", TABLES),
        *integers("task runs next_row end_row stride note_stride skips splits read_to failed"),
    ]
)

# A lane's span is `mcus` MCUs from `row` and `column` on, and its run has `remaining` ones, these included. Its stream
# is the file up to `read_to`, unstuffed from `start` to `end`; `mark` in the stream is `mark_in_file` in the file.
LANE = np.dtype(
    integers("picture scheduled row column mcus remaining limit read_to start end mark mark_in_file")
    + integers("predictors", 3)
)


@inline
def _marker_after(data: Bytes, at: int) -> tuple[int, int]:
    """The marker at `at`, or 0 if there is none, and the offset after it."""
    first = at
    while at < len(data) and data[U(at)] == 0xFF:
        at += 1
    return (int64(data[U(at)]) if first < at < len(data) else 0), at + 1


@inline
def _is_whole(data: Bytes, at: int, streams: Bytes, spare: int) -> bool:
    """Whether an end marker ends the file or the scan. Nothing else shows that the rows under a region are there."""
    if be16(data, len(data) - 2) == 0xFF00 | EOI:
        return True
    marker = RST0
    while marker & 0xF8 == RST0:
        marker, at = _marker_after(data, unstuff(data, at, len(data), streams, spare)[0])
    return marker == EOI


@inline
def _open_picture(state: Record, picture: Record, slot: int, task: Record, channels: int, planes_at: int) -> bool:
    """Read a picture's header and build its tables. False if it is not one for us."""
    data, header, planes = array_at(task.address, task.nbytes, np.uint8), picture.header, picture.planes
    if not read_header(data, header) or header.components > channels:
        return False
    lay_out(planes, header, task, planes_at)
    inside = (task.top >= 0) & (task.height >= 0) & (task.height <= planes.height - task.top)
    if not (inside & (task.left >= 0) & (task.width >= 0) & (task.width <= planes.width - task.left)):
        return False
    picture.stride = stride_of(data, array_at(task.entry_address, task.entry_bytes, np.uint8), header)
    picture.note_stride = 0 if picture.stride else stride_for(len(data), task.room, header)
    picture.next_row = planes.top if picture.stride else 0
    picture.end_row = header.rows if picture.note_stride else planes.bottom
    # Two lanes must not share a row, since a span may draw one block beyond its end.
    picture.splits = (picture.stride == 0) & (header.interval > 0) & (header.interval % header.columns == 0)
    rows, picture.failed = planes.bottom - planes.top, 0
    if picture.stride:
        skipped = rows * (planes.left % picture.stride)
    else:
        skipped = picture.end_row * header.columns - rows * (planes.right - planes.left)
    picture.skips = skipped * header.blocks >= _FEWEST_SKIPPED
    for k in range(2 * header.components):
        if k >= 2 and header.huffman_at[k] == header.huffman_at[k - 2]:
            picture.tables[k] = picture.tables[k - 2]
        else:
            picture.tables[k] = slot * TABLES + k
            if not build_table(state, slot * TABLES + k, data, header.huffman_at[k]):
                return False
            if picture.skips & k:
                build_skipping_table(state, slot * TABLES + k)
    for c in range(header.components):
        at = header.quantiser_at[c]
        for k in range(64):
            step = be16(data, at + 1 + 2 * k) if data[U(at)] >> 4 else data[U(at + 1 + k)]
            picture.steps[U(64 * c + PLACES[k])] = step
    return bool((task.height > 0) | (picture.note_stride > 0))


@inline
def _schedule(state: Record, number: int, picture: Record) -> None:
    """Give a lane the picture's tables, for each block of the longest span."""
    header = picture.header
    count = END - SPAN_BLOCKS // header.blocks * header.blocks * 64
    while count < END:
        for c in range(header.components):
            for _ in range(header.across[c] * header.down[c]):
                schedule_block(state, number, count, picture.tables[2 * c], picture.tables[2 * c + 1])
                count += 64


@inline
def _start_run(lane: Record, picture: Record, task: Record) -> int:
    """Give a lane the picture's next run, and return the position in the file at which that starts."""
    header, planes, stride = picture.header, picture.planes, picture.stride
    row = lane.row = picture.next_row
    picture.runs += 1
    if not stride:
        lane.column = lane.predictors[0] = lane.predictors[1] = lane.predictors[2] = 0
        lane.remaining, lane.limit = (picture.end_row - row) * header.columns, task.nbytes
        picture.next_row += header.interval // header.columns if picture.splits else header.rows
        data = array_at(task.address, task.nbytes, np.uint8)
        return int(8 * (_marker_after(data, picture.read_to)[1] if row else header.scan_at))
    entry = array_at(task.entry_address, task.entry_bytes, np.uint8)
    lane.column, picture.next_row = planes.left // stride * stride, row + 1
    lane.remaining = planes.right - lane.column
    end = load_position(entry, point_number(header, stride, row, planes.right - 1) + 1)
    lane.limit = min((end >> 3) + 1, task.nbytes)
    return load_point(entry, point_number(header, stride, row, lane.column), lane.predictors)


@inline
def _note_point(state: Record, number: int, lane: Record, picture: Record, task: Record, streams: Bytes) -> None:
    position = position_of(state, number)
    lane.mark_in_file += stuffed_size(streams, lane.mark, position >> 3)
    lane.mark = position >> 3
    point = point_number(picture.header, picture.note_stride, lane.row, lane.column)
    entry = array_at(task.note_address, task.room, np.uint8)
    if not store_point(entry, point, 8 * lane.mark_in_file + (position & 7), lane.predictors):
        picture.note_stride = 0


@inline
def _start_span(
    state: Record, number: int, lane: Record, picture: Record, task: Record, streams: Bytes, position: int
) -> bool:
    """Set a lane going, from a `position` in the file if its run is new. False at a wrong restart marker.

    If the picture splits, a marker ends the run, and nothing remains.
    """
    data, header = array_at(task.address, task.nbytes, np.uint8), picture.header
    mcus = min(SPAN_BLOCKS // header.blocks, header.columns - lane.column, lane.remaining)
    marker_due = 0
    if header.interval:
        intervals, done = divmod(lane.row * header.columns + lane.column, header.interval)
        mcus = min(mcus, header.interval - done)
        marker_due = RST0 + (intervals - 1 & 7) if intervals and not done else 0
    past_point = 1
    if picture.note_stride:
        past_point = lane.column % picture.note_stride
        mcus = min(mcus, picture.note_stride - past_point)
    if picture.splits & (position != _NONE) & (lane.row > 0):  # the run before sees to the marker and its point
        past_point, marker_due = 1, 0
    while True:
        if position != _NONE:
            lane.mark, lane.mark_in_file = lane.start, position >> 3
            lane.read_to, lane.end = unstuff(data, position >> 3, lane.limit, streams, lane.start)
            picture.read_to = lane.read_to
            state.at[number], state.word[number], state.lost[number] = lane.start, 1 << (position & 7), 0
        if not past_point:
            _note_point(state, number, lane, picture, task, streams)
        if not marker_due:
            break
        marker, after = _marker_after(data, lane.read_to)
        if (marker != marker_due) | (position_of(state, number) + 7 >> 3 != lane.end):
            return False
        if picture.splits:
            lane.remaining = 0
            return True
        lane.predictors[0] = lane.predictors[1] = lane.predictors[2] = 0
        position, past_point, marker_due = 8 * after, 1, 0

    planes = picture.planes
    drawn = (planes.top <= lane.row) & (lane.row < planes.bottom) & (lane.column < planes.right)
    if drawn & picture.skips:
        drawn = lane.column >= planes.left
        mcus = min(mcus, (planes.right if drawn else planes.left) - lane.column)
    count = END - mcus * header.blocks * 64
    lane.mcus, state.count[number] = mcus, count + (0 if drawn else SKIPPING * picture.skips)
    for at in range(number * LANE_VALUES + count, number * LANE_VALUES + END if drawn else 0):
        state.values[U(at)] = 0
    return True


@inline
def _finish_span(state: Record, number: int, lane: Record, picture: Record, memory: Bytes) -> bool:
    """Add up the DC differences, draw what lies under the region, and move on. False if the span is not sound."""
    header, planes = picture.header, picture.planes
    if state.lost[number] or position_of(state, number) > 8 * lane.end:
        return False
    mcu_values, mcus = header.blocks * 64, lane.mcus
    start = number * LANE_VALUES + END - mcus * mcu_values
    first, last = max(planes.left, lane.column), min(planes.right, lane.column + mcus)
    drawn, sound = (planes.top <= lane.row) & (lane.row < planes.bottom) & (first < last), True
    for c in range(header.components):
        across, down, size = header.across[c], header.down[c], planes.block_size[c]
        predictor, at, block = lane.predictors[c], start, 0
        for _ in range(mcus * across * down):
            predictor += state.values[U(at + 64 * block)]
            state.values[U(at + 64 * block)] = predictor
            at, block = (at, block + 1) if block + 1 < across * down else (at + mcu_values, 0)
        lane.predictors[c] = predictor
        sound &= abs(predictor) < _LARGEST_PREDICTOR
        to_second, to_third = (64, mcu_values) if across == 2 else (mcu_values, 2 * mcu_values)
        for y in range(down if drawn else 0):
            at = start + (first - lane.column) * mcu_values + y * across * 64
            to = ((lane.row - planes.top) * down + y) * size * planes.stride + (first - planes.left) * across * size
            to, count = planes.at + c * planes.nbytes + to, (last - first) * across
            sound &= draw_blocks(
                state.values, at, to_second, to_third, count, picture.steps, 64 * c, size, memory, to, planes.stride
            )
        start += across * down * 64
    if sound:
        lane.remaining, lane.column = lane.remaining - mcus, lane.column + mcus
        if lane.column == header.columns:
            lane.row, lane.column = lane.row + 1, 0
    return sound


@inline
def _end_scan(state: Record, number: int, lane: Record, picture: Record, task: Record, streams: Bytes) -> None:
    """Note the last point, and give up the entry unless the end marker follows."""
    _note_point(state, number, lane, picture, task, streams)
    if _marker_after(array_at(task.address, task.nbytes, np.uint8), lane.read_to)[0] != EOI:
        picture.note_stride = 0


@inline
def _close_picture(picture: Record, task: Record, memory: Bytes, channels: int, out: Bytes) -> None:
    """Give a task its results, once all runs have ended."""
    if picture.note_stride:
        task.noted_bytes = entry_size(picture.header, picture.note_stride)
        entry = array_at(task.note_address, task.noted_bytes, np.uint8)
        seal(array_at(task.address, task.nbytes, np.uint8), entry, picture.note_stride)
    task.pixels_address = int64(out.ctypes.data) + paint(
        picture.planes, memory, picture.header.components, task, channels, out
    )
    task.used_entry = picture.stride > 0


@routine
def decode_tasks(
    states: Array,
    lanes: Array,
    pictures: Array,
    tasks: Array,
    order: Array,
    channels: int,
    streams: Bytes,
    stream_bytes: int,
    memory: Bytes,
    plane_bytes: int,
    notes: Bytes,
    out: Bytes,
) -> None:
    """Do the tasks, in some `order`. Each lane has `stream_bytes` of `streams`, and each picture `plane_bytes`."""
    state, taken, newest, busy = states[0], 0, _NONE, LANES
    for number in range(LANES):
        lanes[number].picture, lanes[number].scheduled, lanes[number].start = _NONE, _NONE, number * stream_bytes
        pictures[number].runs, state.count[number] = 0, END
    while busy:
        busy = first = last = 0
        for number in range(LANES):
            lane = lanes[number]
            while state.count[number] & END:
                position, sound = _NONE, True
                if lane.picture != _NONE:
                    sound = _finish_span(state, number, lane, pictures[lane.picture], memory)
                elif newest != _NONE:
                    lane.picture, picture = newest, pictures[newest]
                    position = _start_run(lane, picture, tasks[picture.task])
                    newest = newest if picture.next_row < picture.end_row else _NONE
                    if lane.scheduled != picture.task:
                        lane.scheduled = picture.task
                        _schedule(state, number, picture)
                elif taken < len(order):
                    slot = 0
                    while pictures[slot].runs:  # the other lanes cannot hold all of them
                        slot += 1
                    picture, task = pictures[slot], tasks[order[taken]]
                    picture.task, taken = order[taken], taken + 1
                    task.note_address = int64(notes.ctypes.data) + task.note_at
                    if _open_picture(state, picture, slot, task, channels, slot * plane_bytes):
                        data = array_at(task.address, task.nbytes, np.uint8)
                        if picture.stride or _is_whole(data, picture.header.scan_at, streams, lane.start):
                            newest = slot
                    continue
                else:
                    state.count[number], state.at[number], state.word[number] = 0, lane.start, 1
                    break

                picture = pictures[lane.picture]
                task = tasks[picture.task]
                if sound and lane.remaining:
                    sound = _start_span(state, number, lane, picture, task, streams, position)
                    if sound and lane.remaining:
                        break
                if not sound:  # a fault below the region costs only the points
                    picture.failed |= lane.row < picture.planes.bottom
                    picture.note_stride, newest = 0, _NONE if newest == lane.picture else newest
                elif picture.note_stride and lane.row == picture.header.rows:
                    _end_scan(state, number, lane, picture, task, streams)
                picture.runs -= 1
                if (picture.runs == 0) & (newest != lane.picture) & (picture.failed == 0):
                    _close_picture(picture, task, memory, channels, out)
                lane.picture = _NONE
            if lane.picture != _NONE:
                first, last, busy = first if busy else number, number, busy + 1
        if busy > 2:
            run_lanes(state, streams)
        elif busy:
            run_two_lanes(state, streams, first, last if busy == 2 else first ^ 1)
