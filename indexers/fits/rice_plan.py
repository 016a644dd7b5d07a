"""Which tiles lie under a region, and where their bytes are."""

from typing import Any

import numpy as np

from indexers.access.syscalls import int64
from indexers.arena import Array, Bytes
from indexers.arrays.raw_kernels import checked_region
from indexers.compiled import brief, inline
from indexers.fits.rice import RANDOM_COUNT
from indexers.words import load_be64

_MOST_BYTES_A_PIXEL = 8  # twice what a coder needs; without a bound, overlapping tiles could claim any memory


@inline
def _tile_number(tiling: Any, image: Any, plane: int, row: int, column: int) -> Any:
    down, across = -(-image.height // tiling.tile_height), -(-image.width // tiling.tile_width)
    return (plane * down + row) * across + column


@inline
def _extent(position: int, step: int, length: int) -> Any:
    """Tiles at an edge are smaller."""
    return step if (position + 1) * step <= length else length - position * step


@brief
def find_rows(
    tilings: Array, images: Array, first_planes: Array, regions: Array, grids: Array, offsets: Array, sizes: Array
) -> int:
    """Give the count of tiles. `grids` gets the first and last tile along each axis, the others their table's rows."""
    count = 0
    for k in range(len(tilings)):
        tiling, image = tilings[k], images[k]
        top, left, height, width = checked_region(regions, k, image.height, image.width)
        z0, z1 = first_planes[k] // tiling.tile_depth, (first_planes[k] + image.channels - 1) // tiling.tile_depth
        y0, y1 = top // tiling.tile_height, (top + height - 1) // tiling.tile_height
        x0, x1 = left // tiling.tile_width, (left + width - 1) // tiling.tile_width
        grids[k, 0], grids[k, 1], grids[k, 2], grids[k, 3], grids[k, 4], grids[k, 5] = z0, z1, y0, y1, x0, x1
        first, last = _tile_number(tiling, image, z0, y0, x0), _tile_number(tiling, image, z1, y1, x1)
        offsets[k], sizes[k] = tiling.table_offset + first * tiling.row_nbytes, (last - first + 1) * tiling.row_nbytes
        count += (z1 - z0 + 1) * (y1 - y0 + 1) * (x1 - x0 + 1)
    return count


@brief
def list_tiles(
    tilings: Array,
    images: Array,
    first_planes: Array,
    regions: Array,
    grids: Array,
    rows: Bytes,
    row_starts: Array,
    tiles: Array,
    runs: Array,
) -> tuple[int, int]:
    """Fill in `tiles`, and the (region, offset, size) rows of `runs` of tiles that touch in a file.

    Give the count of runs, and the first tile whose row is impossible or -1.
    """
    count = end = run_count = 0
    for k in range(len(tilings)):
        tiling, image = tilings[k], images[k]
        first, follows = _tile_number(tiling, image, grids[k, 0], grids[k, 2], grids[k, 4]), -1
        for z in range(grids[k, 0], grids[k, 1] + 1):
            for y in range(grids[k, 2], grids[k, 3] + 1):
                for x in range(grids[k, 4], grids[k, 5] + 1):
                    tile = tiles[count]
                    tile.region, tile.number = k, _tile_number(tiling, image, z, y, x)
                    tile.depth = _extent(z, tiling.tile_depth, tiling.planes)
                    tile.height = _extent(y, tiling.tile_height, image.height)
                    tile.width = _extent(x, tiling.tile_width, image.width)
                    tile.channel = z * tiling.tile_depth - first_planes[k]
                    tile.top, tile.left = y * tiling.tile_height - regions[k, 0], x * tiling.tile_width - regions[k, 1]
                    nbytes, start = _parse_row(
                        tiling, rows, row_starts[k] + (tile.number - first) * tiling.row_nbytes, tile
                    )
                    most = _MOST_BYTES_A_PIXEL * (tile.depth * tile.height * tile.width + 1)
                    outside = (start < 0) | (start > tiling.heap_nbytes - nbytes)
                    if (nbytes < 0) | (nbytes > most) | ((nbytes > 0) & outside):
                        return run_count, count
                    if (nbytes > 0) & (start != follows):
                        runs[0, run_count], runs[1, run_count], runs[2, run_count] = k, tiling.heap_offset + start, 0
                        run_count += 1
                    if nbytes > 0:
                        runs[2, run_count - 1] += nbytes
                        follows = start + nbytes
                    tile.start, tile.end = end, end + nbytes
                    count, end = count + 1, end + nbytes
    return run_count, -1


@inline
def _parse_row(tiling: Any, rows: Bytes, at: int, tile: Any) -> tuple[Any, Any]:
    """Fill in a tile's quantisation, and give its length and its offset in the heap."""
    tile.scale, tile.zero, tile.null = tiling.scale, tiling.zero, tiling.null
    tile.skipped = tile.bit = tile.last = 0
    tile.seed = (tile.number + tiling.seed - 1) % RANDOM_COUNT
    if tiling.scale_column >= 0:
        tile.scale = np.uint64(load_be64(rows, at + tiling.scale_column)).view(np.float64)
    if tiling.zero_column >= 0:
        tile.zero = np.uint64(load_be64(rows, at + tiling.zero_column)).view(np.float64)
    if tiling.null_column >= 0:
        tile.null = int64(load_be64(rows, at + tiling.null_column)) >> 32
    word = int64(load_be64(rows, at + tiling.data_column))
    if tiling.wide_pointers:
        return word, int64(load_be64(rows, at + tiling.data_column + 8))
    return word >> 32, word & 0xFFFFFFFF
