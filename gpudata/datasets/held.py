"""Pixels that are in memory already."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexers.arena import Arena, Array, address_of
from indexers.pixels import ADDRESS, COLUMN_STRIDE, ROW_STRIDE, Pixels, Stored, Views

Counted = Callable[[int], None]


class HeldPixels(Pixels):
    """A view, not a copy, of images of one dtype and channel count: (H, W), (channels..., H, W) or (H, W, channels...).

    `images` is a sequence of them, or one array with an image at each place on its first axis, of which `rows`
    may choose some.
    """

    def __init__(self, images: Array | Sequence[Array], channels_first: bool, rows: Array | None = None) -> None:
        self.channels_first = channels_first
        self.images: Array | list[Array]
        if isinstance(images, np.ndarray):
            if rows is not None and not (images.flags.c_contiguous and images.flags.aligned and images.dtype.isnative):
                images, rows = images[rows], None  # so that only these are copied
            self.images, rows = _plain(images), np.arange(len(images)) if rows is None else rows
            addresses = address_of(self.images) + rows * self.images[0].nbytes
            shapes = np.full((len(rows), 3), self._height_width_channels(images.shape[1:]))
        else:
            self.images = [_plain(image) for image in images]
            addresses = np.array([address_of(image) for image in self.images])
            shapes = np.array([self._height_width_channels(image.shape) for image in self.images])
        self.dtype, self.sizes, self.channels = self.images[0].dtype, shapes[:, :2].copy(), int(shapes[0, 2])
        heights, widths, channels = shapes.T
        ones = np.ones_like(widths)
        strides = (widths, ones, heights * widths) if channels_first else (widths * channels, channels, ones)
        self.table = np.column_stack((addresses, *strides))

    def _height_width_channels(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[-2:], math.prod(shape[:-2])) if self.channels_first else (*shape[:2], math.prod(shape[2:]))

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        table = self.table[rows]
        elements = regions[:, 0] * table[:, ROW_STRIDE] + regions[:, 1] * table[:, COLUMN_STRIDE]
        table[:, ADDRESS] += elements * self.dtype.itemsize
        return [HeldRegions(np.arange(len(rows)), Views(table, self.images))]


@dataclass
class HeldRegions(Stored):
    picks: Array
    views: Views
    bytes_read: int = 0

    @property
    def nbytes(self) -> int:
        return self.bytes_read

    def decode(self, arena: Arena) -> Views:
        return self.views


def _plain(array: Array) -> Array:
    return np.require(array, array.dtype.newbyteorder("="), ("C_CONTIGUOUS", "ALIGNED"))


def view_as_array(view: Sequence[int], shape: tuple[int, int, int], dtype: np.dtype[Any]) -> Array:
    """One row of `Views.table` as an (H, W, C) array, which does not keep its memory alive."""
    address, *strides = view
    extent = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) + 1
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory), strides=[stride * dtype.itemsize for stride in strides])


def decode_whole(pixels: Pixels, channels_first: bool, counted: Counted | None = None) -> list[Array]:
    """Every image in memory of its own, as (C, H, W) or (H, W, C). `counted` is told the bytes read for each."""
    images, arena = [], Arena()
    for row, (height, width) in enumerate(pixels.sizes.tolist()):
        rows, regions = np.array([row]), np.array([[0, 0, height, width]])
        shape = (height, width, pixels.channels)
        image = np.empty((pixels.channels, height, width) if channels_first else shape, pixels.dtype)
        nbytes = pixels.read_into(rows, regions, image[np.newaxis], arena) if pixels.channels == 1 else None
        if nbytes is None:
            (stored,) = pixels.read(rows, regions, arena)
            views, nbytes = stored.decode(arena), stored.nbytes
            view = view_as_array(views.table[0].tolist(), shape, pixels.dtype)
            image[...] = view.transpose(2, 0, 1) if channels_first else view
        if counted is not None:
            counted(nbytes)
        images.append(image)
        arena.reset()
    return images
