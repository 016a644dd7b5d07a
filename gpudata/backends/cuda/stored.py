"""npy and FITS cross the bus as they are stored. The GPU decodes them, in one launch for each kind."""

from collections.abc import Sequence

import numpy as np

from gpudata.backends.cuda.schedule import DECODE, Schedule
from gpudata.backends.cuda.sources import VALUES_A_THREAD
from indexers.arena import Array
from indexers.arrays.raw import KEEP, RawPixels, aligned
from indexers.errors import DataError
from indexers.fits.rice import RicePixels, dither_table
from indexers.fits.tiling import DITHER_1

_WARP = 32  # a block of tiles: even a large batch has so few that larger blocks would leave multiprocessors idle


def unpack(schedule: Schedule, parts: Sequence[RawPixels]) -> Array:
    """Views of all the parts' regions, on the device."""
    slot, table, itemsize = schedule.slot, _joined([part.table for part in parts]), parts[0].dtype.itemsize
    table["offset"] += np.repeat([slot.send(part.data) for part in parts], [len(part.table) for part in parts])
    lengths, grows = _lengths(table), (table["itemsize"] != itemsize).any()
    targets = scratch_for(schedule, lengths * itemsize) if grows else table["offset"]
    if grows or table["swap"].any() or (table["conversion"] != KEEP).any():
        args = (slot.send(table), slot.send(targets), len(table), itemsize)
        schedule.launch("unpack", int(lengths.max()) // VALUES_A_THREAD + 1, len(table), *args, stage=DECODE)
    return np.column_stack((targets, table["row_stride"], table["column_stride"], table["channel_stride"]))


def expand_rice(schedule: Schedule, parts: Sequence[RicePixels]) -> Array:
    """The same for Rice tiles. A damaged one is raised when the schedule runs."""
    slot, itemsize = schedule.slot, parts[0].dtype.itemsize
    regions, tiles = _joined([part.regions for part in parts]), _joined([part.tiles for part in parts])
    tile_counts, region_counts = np.array([(len(part.tiles), len(part.regions)) for part in parts]).T
    addresses = np.repeat([slot.send(part.data) for part in parts], tile_counts)
    tiles["start"] += addresses
    tiles["end"] += addresses
    tiles["region"] += np.repeat(region_counts.cumsum() - region_counts, tile_counts)

    def damaged(tile: int) -> DataError:
        part = int(tile_counts.cumsum().searchsorted(tile, "right"))
        return parts[part].damaged(tile - int(tile_counts[:part].sum()))

    targets = scratch_for(schedule, _lengths(regions) * itemsize)
    randoms = slot.send(dither_table()) if (regions["quantisation"] >= DITHER_1).any() else 0
    args = (slot.send(tiles), len(tiles), slot.send(regions), slot.send(targets), itemsize, randoms)
    schedule.launch("expand_rice", len(tiles), 1, *args, schedule.flags(len(tiles), damaged), stage=DECODE, block=_WARP)
    height, width = regions["height"], regions["width"]
    return np.column_stack((targets, width, np.ones_like(width), height * width))


def scratch_for(schedule: Schedule, nbytes: Array) -> Array:
    """The addresses of pieces of these sizes."""
    spans = aligned(nbytes)
    addresses: Array = schedule.slot.scratch(int(spans.sum())) + spans.cumsum() - spans
    return addresses


def _lengths(regions: Array) -> Array:
    lengths: Array = regions["height"] * regions["width"] * regions["channels"]
    return lengths


def _joined(tables: Sequence[Array]) -> Array:
    """As words, since NumPy joins records slowly."""
    return np.concatenate([table.view(np.int64) for table in tables]).view(tables[0].dtype)
