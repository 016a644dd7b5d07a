"""What the host tells the JPEG kernels: a task for each region, once its header and its entry are checked."""

from typing import NamedTuple

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.intrinsics import array_at
from indexers.base.jit import brief, inline, routine
from indexers.codecs.jpeg.colour import PLANES, lay_out
from indexers.codecs.jpeg.decoder import span_of
from indexers.codecs.jpeg.header import HEADER, Record, integers, read_header
from indexers.codecs.jpeg.points import stride_of
from indexers.codecs.pictures.headers import FACTOR, FIRST_SWAPPED, FLIPS_COLUMNS, FLIPS_ROWS, ORIENTATION
from indexers.codecs.raw_kernels import copy
from indexers.contract import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE

QUICK_BITS = 10  # that one look-up decodes
TABLE_BYTES = 3 * 128 + 6 * ((2 << QUICK_BITS) + 128)  # a picture's quantisers and Huffman tables
BLOCK_BYTES = 128
PAINTED_ROWS = 8  # by one thread
BLOCKS_A_ROUND = 2**29 // BLOCK_BYTES  # unless one region has more. They hold about 1,100 ImageNet crops

_MOST_BLOCKS = 2**32 // BLOCK_BYTES  # under a region, since the kernels' offsets have 32 bits
_MOST_TURNS = 16  # of a thread in a round's largest picture

# A region of the stored picture, which is decoded `factor` times smaller. A picture that is left to others has 0 in all
# fields from `nbytes` to `strips`.
# - `stride` is its entry's, and `pairs` counts its distinct pairs of Huffman tables.
# - It has `runs` from point to point, `runs_across` in each row of MCUs. They give `blocks`, from `first_block` on.
# - It is painted in `strips`. Its first pixel goes to the offset `corner`, and others lie `down` and `across` it.
TASK = np.dtype(
    [
        ("header", HEADER),
        ("planes", PLANES),
        *integers("top left height width factor orientation address entry_address"),
        *integers("nbytes entry_bytes stride pairs runs_across runs blocks strips first_block corner down across"),
    ]
)

_Strings = tuple[Bytes, Array, Array]  # as `unpacked` gives them
_Wanted = tuple[Array, ...]  # the rows, regions and facts of several `JpegPixels`, one after another


class Round(NamedTuple):
    """The tasks from `first` to before `end`, which the kernels take at once. All but huge batches are one round.

    blocks: of all those tasks.
    runs, drawers, painters: the threads that each task gets, for its runs, its blocks and its strips.
    """

    first: int
    end: int
    blocks: int
    runs: int
    drawers: int
    painters: int


def place(tasks: Array, channels: int) -> tuple[Array, int, list[Round]]:
    """Give the tasks their places. The result is rasters with offsets for addresses, their bytes, and the rounds."""
    rasters, rounds = np.empty((len(tasks), 4), np.int64), [Round(0, 0, 0, 0, 0, 0)]
    while (first := rounds[-1].end) < len(tasks):
        rounds.append(Round(first, *_place_blocks(tasks, first, BLOCKS_A_ROUND)))
    return rasters, _place_pixels(tasks, channels, rasters), [one for one in rounds if one.blocks]


@routine
def gather(data: Bytes, starts: Array, sizes: Array, out: Bytes, places: Array) -> None:
    """Copy string k to `out[places[k]:]`."""
    for k in range(len(starts)):
        if sizes[k]:
            copy(data, starts[k], out, places[k], sizes[k])


@inline
def _set_region(task: Record, region: Array) -> None:
    """Find a region of the turned picture in the stored one."""
    swap = int(task.orientation >= FIRST_SWAPPED)
    task.top, task.left, task.height, task.width = region[swap], region[1 - swap], region[2 + swap], region[3 - swap]
    if task.orientation in FLIPS_ROWS:
        task.top = task.header.height - task.top - task.height
    if task.orientation in FLIPS_COLUMNS:
        task.left = task.header.width - task.left - task.width


@routine
def check(pictures: _Strings, entries: _Strings, chosen: Array, wanted: _Wanted, channels: int, tasks: Array) -> int:
    """Fill in the `chosen` tasks, but for their addresses and places, and count those that the kernels can take.

    They take a picture if our CPU decoder would, and if its entry of seek points bears its checksum.
    """
    rows, regions, facts = wanted
    count = 0
    for k in chosen:
        task, header, planes = tasks[k], tasks[k].header, tasks[k].planes
        address, nbytes = span_of(*pictures, rows[k])
        entry_address, entry_bytes = span_of(*entries, rows[k])
        picture = array_at(address, nbytes, np.uint8)
        if not entry_bytes or not read_header(picture, header) or header.components > channels:
            continue
        task.factor, task.orientation = facts[k, FACTOR], facts[k, ORIENTATION]
        _set_region(task, regions[k])
        lay_out(planes, header, task, 0)
        inside = (task.top >= 0) & (task.height > 0) & (task.height <= planes.height - task.top)
        inside &= (task.left >= 0) & (task.width > 0) & (task.width <= planes.width - task.left)
        blocks = (planes.bottom - planes.top) * (planes.right - planes.left) * header.blocks
        stride = min(stride_of(picture, array_at(entry_address, entry_bytes, np.uint8), header), header.columns)
        if inside & (blocks < _MOST_BLOCKS) & (stride > 0):
            tables = header.huffman_at
            shared = (header.components == 3) & (tables[2] == tables[4]) & (tables[3] == tables[5])
            task.nbytes, task.entry_bytes, task.stride, task.blocks = nbytes, entry_bytes, stride, blocks
            task.pairs = header.components - shared
            task.runs_across = (planes.right - 1) // stride - planes.left // stride + 1
            task.runs = task.runs_across * (planes.bottom - planes.top)
            task.strips = -(-task.height // PAINTED_ROWS) * task.width
            count += 1
    return count


@brief
def _place_blocks(tasks: Array, first: int, room: int) -> tuple[int, int, int, int, int]:
    """Place the blocks of the Round that starts at task `first`, and give the Round's other members.

    A picture of the mean size has a thread for each block and strip, since one huge picture would make the grid too
    large.
    """
    end, blocks, strips, most_runs, most_blocks, most_strips = first, 0, 0, 0, 0, 0
    while end < len(tasks) and (blocks == 0 or blocks + tasks[end].blocks <= room):
        task = tasks[end]
        task.first_block, most_runs = blocks, max(most_runs, task.runs)
        most_blocks, most_strips = max(most_blocks, task.blocks), max(most_strips, task.strips)
        end, blocks, strips = end + 1, blocks + task.blocks, strips + task.strips
    drawers = max(blocks // (end - first), most_blocks // _MOST_TURNS + 1)
    painters = max(strips // (end - first), most_strips // _MOST_TURNS + 1)
    return end, blocks, most_runs, drawers, painters


@brief
def _place_pixels(tasks: Array, channels: int, rasters: Array) -> int:
    """Give each task and its raster a place in the output, and give the output's bytes."""
    nbytes = 0
    for k in range(len(tasks)):
        task = tasks[k]
        is_swapped = task.orientation >= FIRST_SWAPPED
        line = (task.height if is_swapped else task.width) * channels
        rasters[k, ADDRESS], rasters[k, ROW_STRIDE] = nbytes, line
        rasters[k, COLUMN_STRIDE], rasters[k, CHANNEL_STRIDE] = channels, 1
        task.corner = nbytes
        task.down, task.across = (channels, line) if is_swapped else (line, channels)
        if task.orientation in FLIPS_ROWS:
            task.corner, task.down = task.corner + (task.height - 1) * task.down, -task.down
        if task.orientation in FLIPS_COLUMNS:
            task.corner, task.across = task.corner + (task.width - 1) * task.across, -task.across
        nbytes += task.height * task.width * channels if task.runs else 0
    return nbytes
