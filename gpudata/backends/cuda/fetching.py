"""Bringing the regions of a column of images to the device, as rasters.

npy, FITS and JPEG cross the bus as they are stored, and the GPU decodes them in a fixed number of launches for each
codec. `unpack` swaps bytes and applies BSCALE, BZERO and BLANK. `expand_rice` has a thread for each tile, or for each
piece of one between seek points. What the GPU has no decoder for, or refuses, is decoded on the host, straight into the
slot where the codec can, and is counted in the meter.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpudata.backends.cuda.schedule import DECODE, Schedule
from gpudata.backends.cuda.sources import VALUES_A_THREAD
from gpudata.datasets.columns import HeldPixels, MixedPixels, cropped
from gpudata.runtime.meter import JPEG_PATH, Meter
from gpudata.runtime.workers import Workers
from indexers.base.arena import Arena, Array, Bytes
from indexers.base.axes import Axes, Rows
from indexers.base.errors import DataError
from indexers.base.intrinsics import array_at
from indexers.base.jit import routine
from indexers.codecs.pictures.column import Pictures
from indexers.codecs.raw import RawPixels, aligned
from indexers.codecs.raw_kernels import copy
from indexers.codecs.records import DITHER_1, KEEP
from indexers.codecs.rice import RicePixels, dither_table
from indexers.contract import ADDRESS, CHANNEL_STRIDE, COLUMN_STRIDE, ROW_STRIDE, Pixels, Stored

# The meter's counts of images that the CPU decoded in the GPU's place, or had to fetch back from it.
JPEG_ON_CPU, ARRAYS_ON_CPU, READ_BACK = "jpeg_on_cpu", "arrays_on_cpu", "images_read_back"
BY_KERNELS, BY_LIBRARY, BY_CPU = (JPEG_PATH + name for name in ("kernels", "nvimgcodec", "cpu"))

_WARP = 32  # a block of tiles: even a large batch has so few that larger blocks would leave multiprocessors idle
_RICE_THREADS = 2**14  # for a chunk; each takes a record that crosses the bus, so more would cost more than they gain

_Part = tuple[Array, Stored]  # rows, and their bytes


class Decoder(NamedTuple):
    """How the device decodes one codec.

    decode: gives rasters of all the parts' regions, with an address of 0 for each that it refuses. None refuses all.
    counts: the meter's counts that a region adds to if the CPU decodes it instead.
    prepare: what a host thread does with a part when it has read it.
    """

    decode: Callable[[Schedule, Any], Array] | None
    counts: tuple[str, ...] = (ARRAYS_ON_CPU,)
    prepare: Callable[[Any], Stored] = lambda stored: stored


class Fetcher:
    """Brings regions to the device. Threads read straight into the slot, and decode there what the GPU will not."""

    def __init__(
        self, schedule: Schedule, workers: Workers, meter: Meter, decoders: Mapping[str, Decoder], decodes: bool
    ) -> None:
        self._schedule, self.workers, self._meter = schedule, workers, meter
        self._decoders, self._decodes = decoders, decodes

    def decodes(self, codec: str) -> bool:
        """Whether the device has a decoder for it."""
        return self._decoders[codec].decode is not None

    def fetch(self, pixels: Pixels, regions: Array, chunks: list[slice]) -> Array:
        """Rasters of these regions on the device. Threads share the reading by `chunks`."""
        if (whole := _on_device(pixels)) is not None:
            return cropped(whole, regions, pixels.dtype.itemsize)
        rasters, every_row = np.zeros((len(regions), 4), np.int64), np.arange(len(regions))
        left: list[_Part] = []
        read = partial(self._read, pixels, regions, rasters)
        # JPEGs lie in memory already, so threads that shared the reading would only take turns with the GIL.
        to_read = [slice(None)] if self.decodes("jpeg") and _are_jpegs(pixels) else chunks
        self.workers.share(lambda rows: left.extend(read(every_row[rows], on_host=False)), to_read)
        if not self._decodes:
            return rasters
        left.sort(key=lambda part: part[0][0])  # so that the first damage is the one that the CPU would report
        for codec, decoder in self._decoders.items():
            if decoder.decode and (parts := [part for part in left if part[1].codec == codec]):
                rows, stored = zip(*parts, strict=True)
                rasters[np.concatenate(rows)] = decoder.decode(self._schedule, stored)
        if not rasters[:, ADDRESS].all():
            refused = [rows for chunk in chunks if len(rows := every_row[chunk][rasters[chunk, ADDRESS] == 0])]
            self.workers.share(lambda rows: left.extend(read(rows, on_host=True)), refused)
        return rasters

    def _read(self, pixels: Pixels, regions: Array, rasters: Array, rows: Array, on_host: bool) -> list[_Part]:
        """Fill in the rasters of what the host decodes, and give the parts that are left for the device."""
        slot, clock, left = self._schedule.slot, self._meter.clock(), []
        for stored in pixels.read(rows, regions[rows], slot):
            clock.lap("read", stored.nbytes)
            if not self._decodes:
                continue
            picked, decoder = rows[stored.picks], self._decoders.get(stored.codec)
            if decoder and decoder.decode and not on_host:
                left.append((picked, decoder.prepare(stored)))
                continue
            decoded = stored.decode(slot)
            rasters[picked] = self._staged(decoded.table, regions[picked], pixels)
            clock.lap("decode")
            for name, count in decoded.fallbacks.items():
                self._meter.count(name, count)
            for name in decoder.counts if decoder else ():
                self._meter.count(name, len(picked))
        return left

    def _staged(self, rasters: Array, regions: Array, pixels: Pixels) -> Array:
        """Rasters in host memory as rasters on the device. Those outside the slot are copied into it."""
        slot, rasters = self._schedule.slot, rasters.copy()
        addresses = [slot.to_device(address) for address in rasters[:, ADDRESS].tolist()]
        if all(addresses):
            rasters[:, ADDRESS] = addresses
            return rasters
        spans = aligned(regions[:, 2] * regions[:, 3] * (pixels.channels * pixels.dtype.itemsize))
        out, starts = slot.take(int(spans.sum())), spans.cumsum() - spans
        _pack(rasters, regions, pixels.channels, pixels.dtype.itemsize, out, starts)
        rasters[:, ADDRESS] = slot.send(out) + starts
        return rasters


def _unpack(schedule: Schedule, parts: Sequence[RawPixels]) -> Array:
    """Rasters of the regions of raw arrays, on the device. They are converted in place unless their values grow."""
    slot, table, itemsize = schedule.slot, _joined([part.table for part in parts]), parts[0].dtype.itemsize
    table["offset"] += np.repeat([slot.send(part.data) for part in parts], [len(part.table) for part in parts])
    lengths, grows = _lengths(table), (table["itemsize"] != itemsize).any()
    targets = scratch_for(schedule, lengths * itemsize) if grows else table["offset"]
    if grows or table["swap"].any() or (table["conversion"] != KEEP).any():
        args = (slot.send(table), slot.send(targets), len(table), itemsize)
        schedule.launch("unpack", int(lengths.max()) // VALUES_A_THREAD + 1, len(table), *args, stage=DECODE)
    return np.column_stack((targets, table["row_stride"], table["column_stride"], table["channel_stride"]))


def _expand_rice(schedule: Schedule, parts: Sequence[RicePixels]) -> Array:
    """Rasters of the regions of Rice tiles, on the device. A damaged one is raised when the schedule runs."""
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


def _in_pieces(part: RicePixels) -> Stored:
    """The part with its tiles cut at their seek points, for many threads."""
    return part.narrowed(most=max(_RICE_THREADS // len(part.tiles), 1))


# By `Stored.codec`. The back end replaces "jpeg" if it is to decode those.
DECODERS = {
    "raw": Decoder(_unpack),
    "rice": Decoder(_expand_rice, prepare=_in_pieces),
    "array": Decoder(None),
    "jpeg": Decoder(None, (BY_CPU,)),
}


def scratch_for(schedule: Schedule, nbytes: Array) -> Array:
    """The addresses of new pieces of these sizes in the slot's scratch memory."""
    spans = aligned(nbytes)
    addresses: Array = schedule.slot.scratch(int(spans.sum())) + spans.cumsum() - spans
    return addresses


def _lengths(regions: Array) -> Array:
    lengths: Array = regions["height"] * regions["width"] * regions["channels"]
    return lengths


def _joined(tables: Sequence[Array]) -> Array:
    """The tables as one. They are joined as words, since NumPy joins records slowly."""
    return np.concatenate([table.view(np.int64) for table in tables]).view(tables[0].dtype)


class DevicePixels(Pixels):
    """C-contiguous arrays on the device, as the source of a pass. Their kernels may not have run yet."""

    def __init__(self, images: Any, axes: Axes, read_back: Callable[[Any], Any]) -> None:
        self._images, self._axes, self._read_back = images, axes, read_back
        if isinstance(images, list):
            shapes, addresses = [image.shape for image in images], np.array([image.data.ptr for image in images])
        else:
            shapes = [images.shape[1:]]
            addresses = images.data.ptr + np.arange(len(images)) * (images.nbytes // len(images))
        lengths = np.broadcast_to([axes.lengths(shape) for shape in shapes], (len(addresses), 5))
        rows, self.dtype = Rows(lengths, axes), (images[0] if isinstance(images, list) else images).dtype
        self.sizes, self.depths, self.channels = rows.sizes, rows.depths, int(lengths[0, 1])
        self.rasters = rows.rasters(addresses, self.dtype.itemsize)
        self._held: HeldPixels | None = None

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        """The regions on the host, for `min_valid`, which must see pixels before it can plan."""
        self._held = self._held or HeldPixels(self._read_back(self._images), self._axes)
        return self._held.read(rows, regions, arena)


def _on_device(pixels: Pixels) -> Array | None:
    """Rasters of a column's whole images, if they are on the device already."""
    if isinstance(pixels, MixedPixels) and len(pixels.columns) == 1:
        rasters = _on_device(pixels.columns[0])
        return None if rasters is None else rasters[pixels.places]
    return pixels.rasters if isinstance(pixels, DevicePixels) else None


def _are_jpegs(pixels: Pixels) -> bool:
    if isinstance(pixels, MixedPixels):
        return all(map(_are_jpegs, pixels.columns))
    return isinstance(pixels, Pictures) and pixels.are_jpegs


def dense_rasters(addresses: Array, sizes: Array, channels: int, channels_first: bool) -> Array:
    """The rasters of images that lie without gaps at these addresses."""
    rasters, pixel = np.empty((len(sizes), 4), np.int64), 1 if channels_first else channels
    strides = sizes[:, 1] * pixel, pixel, sizes[:, 0] * sizes[:, 1] if channels_first else 1
    for column, values in enumerate((addresses, *strides)):
        rasters[:, column] = values
    return rasters


@routine
def _pack(rasters: Array, regions: Array, channels: int, itemsize: int, out: Bytes, starts: Array) -> None:
    """Copy each region to `out[starts[k]:]`, and give its raster the strides that it has there."""
    for k in range(len(rasters)):
        raster, height, width = rasters[k], regions[k, 2], regions[k, 3]
        down, across, deeper = raster[ROW_STRIDE], raster[COLUMN_STRIDE], raster[CHANNEL_STRIDE]
        extent = (height - 1) * down + (width - 1) * across + (channels - 1) * deeper + 1
        source = array_at(raster[ADDRESS], extent * itemsize, np.uint8)
        together = channels if deeper == 1 else 1  # channels that lie side by side stay so
        runs, run = (1, width * together) if across == together else (width, together)
        at = starts[k]
        for plane in range(channels // together):
            for y in range(height):
                for x in range(runs):
                    copy(source, (plane * deeper + y * down + x * across) * itemsize, out, at, run * itemsize)
                    at += run * itemsize
        raster[ROW_STRIDE], raster[COLUMN_STRIDE] = width * together, together
        raster[CHANNEL_STRIDE] = 1 if deeper == 1 else height * width
