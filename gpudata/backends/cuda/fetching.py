"""From a column of images to views of their regions on the device."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gpudata.backends.cuda.packing import pack
from gpudata.backends.cuda.schedule import Schedule
from gpudata.backends.cuda.stored import expand_rice, unpack
from gpudata.datasets.held import HeldPixels
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.arena import Arena, Array
from indexers.arrays.raw import DecodedPixels, RawPixels, aligned
from indexers.fits.rice import RicePixels
from indexers.images.pictures import EncodedPixels
from indexers.pixels import ADDRESS, COLUMN_STRIDE, ROW_STRIDE, Pixels, Stored, Views

if TYPE_CHECKING:
    from gpudata.backends.cuda.jpeg import JpegDecoder

# The meter's counts of images that the CPU decoded in the GPU's place, or had to fetch back from it.
JPEG_ON_CPU, ARRAYS_ON_CPU, READ_BACK = "jpeg_on_cpu", "arrays_on_cpu", "images_read_back"

_RICE_THREADS = 2**14  # for a chunk; each takes a record that crosses the bus, so more would cost more than they gain

Part = tuple[Array, Stored]  # and the rows that it is for
Decoders = dict[type[Stored], Callable[[Schedule, Any], Array]]


class DevicePixels(Pixels):
    """`HeldPixels` for C-contiguous arrays on the device, whose values may still be promises."""

    def __init__(self, images: Any, channels_first: bool, read_back: Callable[[Any], Any]) -> None:
        self._images, self._channels_first, self._read_back = images, channels_first, read_back
        if isinstance(images, list):
            shapes, addresses = [image.shape for image in images], np.array([image.data.ptr for image in images])
        else:
            shapes = [images.shape[1:]]
            addresses = images.data.ptr + np.arange(len(images)) * (images.nbytes // len(images))
        axes = [(*s[-2:], math.prod(s[:-2])) if channels_first else (*s[:2], math.prod(s[2:])) for s in shapes]
        heights, widths, channels = np.broadcast_to(axes, (len(addresses), 3)).T
        self.dtype = (images[0] if isinstance(images, list) else images).dtype
        self.sizes, self.channels = np.column_stack((heights, widths)), int(channels[0])
        self.views = dense_views(addresses, self.sizes, self.channels, channels_first)
        self._held: HeldPixels | None = None

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        """For `min_valid`, which must see pixels before it can plan."""
        self._held = self._held or HeldPixels(self._read_back(self._images), self._channels_first)
        return self._held.read(rows, regions, arena)


def dense_views(addresses: Array, sizes: Array, channels: int, channels_first: bool) -> Array:
    views, pixel = np.empty((len(sizes), 4), np.int64), 1 if channels_first else channels
    strides = sizes[:, 1] * pixel, pixel, sizes[:, 0] * sizes[:, 1] if channels_first else 1
    for column, values in enumerate((addresses, *strides)):
        views[:, column] = values
    return views


def cropped(views: Array, regions: Array, itemsize: int) -> Array:
    """Views of regions, from views of whole images."""
    views = views.copy()
    views[:, ADDRESS] += (regions[:, 0] * views[:, ROW_STRIDE] + regions[:, 1] * views[:, COLUMN_STRIDE]) * itemsize
    return views


class Fetcher:
    """Threads read straight into the slot, and decode there what the GPU will not."""

    def __init__(
        self, schedule: Schedule, workers: Workers, meter: Meter, jpeg: "JpegDecoder | None", decodes: bool
    ) -> None:
        self._schedule, self.workers, self._meter, self._decodes = schedule, workers, meter, decodes
        self._decoders: Decoders = {RawPixels: unpack, RicePixels: expand_rice}
        if jpeg is not None:
            self._decoders[EncodedPixels] = jpeg.decode

    def fetch(self, pixels: Pixels, regions: Array, chunks: list[slice]) -> Array:
        if isinstance(pixels, DevicePixels):
            return cropped(pixels.views, regions, pixels.dtype.itemsize)
        views, every_row = np.zeros((len(regions), 4), np.int64), np.arange(len(regions))
        left: list[Part] = []
        read = partial(self._read, pixels, regions, views)
        self.workers.share(lambda rows: left.extend(read(self._decoders, every_row[rows])), chunks)
        if not self._decodes:
            return views
        left.sort(key=lambda part: part[0][0])  # so that the first damage is the one that the CPU would report
        for kind, decode in self._decoders.items():
            if parts := [part for part in left if type(part[1]) is kind]:
                rows, stored = zip(*parts, strict=True)
                views[np.concatenate(rows)] = decode(self._schedule, stored)
        if not views[:, ADDRESS].all():
            refused = [rows for chunk in chunks if len(rows := every_row[chunk][views[chunk, ADDRESS] == 0])]
            self.workers.share(lambda rows: left.extend(read({}, rows)), refused)
        return views

    def _read(self, pixels: Pixels, regions: Array, views: Array, decoders: Decoders, rows: Array) -> list[Part]:
        """Fill in the views that need no more work, and give what is left for `decoders`."""
        slot, clock, left = self._schedule.slot, self._meter.clock(), []
        for stored in pixels.read(rows, regions[rows], slot):
            clock.lap("read", stored.nbytes)
            picked = rows[stored.picks]
            if isinstance(stored, RicePixels) and self._decodes:
                stored = stored.narrowed(most=max(_RICE_THREADS // len(stored.tiles), 1))
            if type(stored) in decoders:
                left.append((picked, stored))
            elif self._decodes:
                decoded = stored.decode(slot)
                views[picked] = self._staged(decoded.table, regions[picked], pixels)
                clock.lap("decode")
                self._count_fallbacks(stored, decoded)
        return left

    def _staged(self, views: Array, regions: Array, pixels: Pixels) -> Array:
        """Views in host memory as views on the device. Those outside the slot are copied into it."""
        slot, views = self._schedule.slot, views.copy()
        addresses = [slot.to_device(address) for address in views[:, ADDRESS].tolist()]
        if all(addresses):
            views[:, ADDRESS] = addresses
            return views
        spans = aligned(regions[:, 2] * regions[:, 3] * (pixels.channels * pixels.dtype.itemsize))
        out, starts = slot.take(int(spans.sum())), spans.cumsum() - spans
        pack(views, regions, pixels.channels, pixels.dtype.itemsize, out, starts)
        views[:, ADDRESS] = slot.send(out) + starts
        return views

    def _count_fallbacks(self, stored: Stored, decoded: Views) -> None:
        for name, count in decoded.fallbacks.items():
            self._meter.count(name, count)
        if isinstance(stored, DecodedPixels):
            self._meter.count(ARRAYS_ON_CPU, len(stored.picks))
        elif isinstance(stored, EncodedPixels) and EncodedPixels in self._decoders and stored.is_jpeg.any():
            self._meter.count(JPEG_ON_CPU, int(stored.is_jpeg.sum()))
