"""Several images as the channels of one: for a list of features, and for `Stack`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudata.datasets.columns import HeldRegions, common_shape, decoded_regions, sample_sizes
from gpudata.fields import Field
from indexers.base.arena import Arena, Array, address_of
from indexers.contract import Blame, Pixels, Rasters, Stored

_FEWEST_BYTES_A_CALL = 2**17  # below this, a call for each part of each image costs more than the copy that it saves


def stacked_image(parts: Sequence[Field], problem: str) -> Field:
    """The field with the channels of these images. They come last if they do in every part, and else first."""
    if any(part.axes is None for part in parts):
        raise ValueError(f'{problem}: say where their channels are, with axes="CHW" or "HWC"')
    if any(part.has_instances for part in parts):
        raise ValueError(f"{problem}: a mask with a plane for each box has no fixed channels")
    if len({(part.frames, part.stored_axes.depth) for part in parts}) > 1:
        raise ValueError(f"{problem}: they must have equal frames, and all be flat images or all be volumes")
    kind: Any = "mask" if all(part.kind == "mask" for part in parts) else "image"
    axes, frames = parts[0].axes, parts[0].frames
    size: Any = common_shape(part.stored_axes.split(part.shape or ())[2] for part in parts)
    dtype = np.result_type(*(part.dtype for part in parts))
    field = Field(kind, dtype, parts[0].shape_at(*size), axes=axes, frames=frames)
    channels = sum(math.prod(part.channel_shape) for part in parts)
    return field.with_channels(channels, first=any(part.channels_first for part in parts))


def check_sizes(sizes: Sequence[Array], name: str, blame: Blame, advice: str) -> None:
    """Raise for the first sample whose parts differ in size."""
    if (unlike := (np.array(sizes) != sizes[0]).any(axis=(0, 2))).any():
        found = ", ".join("x".join(map(str, part[unlike.argmax()])) for part in sizes)
        raise blame(int(unlike.argmax()), f"the channels of field {name!r} differ in size ({found})", advice)


def stacked_features(parts: Sequence[Pixels], name: str, field: Field, blame: Blame) -> "StackedPixels":
    """The column of a field that is declared as a list of features."""
    stacked = StackedPixels(parts)
    if stacked.channels != math.prod(field.channel_shape) or any(part.dtype != field.dtype for part in parts):
        found = ", ".join(f"{part.channels} of {part.dtype}" for part in parts)
        raise blame(0, f"field {name!r} has other channels here: {found}", f"Every sample must be {field}.")
    check_sizes([sample_sizes(part, field) for part in parts], name, blame, "Give a field for each.")
    return stacked


class StackedPixels(Pixels):
    """Image columns of equal sizes as the channels of one. Only the regions that are asked for are read of each."""

    def __init__(self, parts: Sequence[Pixels]) -> None:
        self.parts, self.sizes, self.depths = parts, parts[0].sizes, parts[0].depths
        self.dtype = np.result_type(*(part.dtype for part in parts))
        self.channels = sum(part.channels for part in parts)
        self.reads_volumes_whole = any(part.reads_volumes_whole for part in parts)

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        """A channel's regions lie end to end, so that a format can read a whole part straight to its place."""
        areas = regions[:, 2] * regions[:, 3]
        starts, total = areas.cumsum() - areas, int(areas.sum())
        channels = arena.take(self.channels * total * self.dtype.itemsize).view(self.dtype).reshape(self.channels, -1)
        first, nbytes = 0, 0
        for part in self.parts:
            nbytes += self._read_part(part, rows, regions, channels[first : first + part.channels], starts, arena)
            first += part.channels
        addresses, ones = address_of(channels) + starts * self.dtype.itemsize, np.ones_like(starts)
        table = np.column_stack((addresses, regions[:, 3], ones, ones * total))
        return [_StackedRegions(np.arange(len(rows)), Rasters(table, channels), nbytes)]

    def read_into(
        self, rows: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
    ) -> int | None:
        is_large = out[0].nbytes >= len(self.parts) * _FEWEST_BYTES_A_CALL
        if not is_large or any(part.channels > 1 or part.dtype != self.dtype for part in self.parts):
            return None
        total = 0
        for k, channel in np.ndindex(len(rows), self.channels):
            one, own_flips = slice(k, k + 1), None if flips is None else flips[k : k + 1]
            nbytes = self.parts[channel].read_into(rows[one], regions[one], out[one, channel], arena, own_flips)
            if nbytes is None:
                return None
            total += nbytes
        return total

    def _read_part(self, part: Pixels, rows: Array, regions: Array, out: Array, starts: Array, arena: Arena) -> int:
        if part.channels == 1 and part.dtype == self.dtype and (regions[:, 2:] == regions[0, 2:]).all():
            nbytes = part.read_into(rows, regions, out.reshape(len(rows), 1, *regions[0, 2:]), arena)
            if nbytes is not None:
                return nbytes
        counts: list[int] = []
        for pick, values in decoded_regions(part, rows, regions, arena, counts.append):
            height, width, _ = values.shape
            out[:, starts[pick] :][:, : height * width].reshape(-1, height, width)[...] = values.transpose(2, 0, 1)
        return sum(counts)


class _StackedRegions(HeldRegions):
    codec = "array"
