"""One field from a list of features: the channels of an image, or the first axis of a value."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudata.datasets.held import view_as_array
from gpudata.datasets.samples import common_shape, stacked_if_alike
from gpudata.fields import Field
from indexers.arena import Arena, Array
from indexers.arrays.raw import DecodedPixels
from indexers.columns import Blame
from indexers.pixels import Pixels, Stored


def stacked_field(name: str, features: Sequence[str], parts: Sequence[Field]) -> Field:
    """Channels come last if they do in every part, and else first."""
    if not parts:
        raise ValueError(f"the list of features for {name!r} is empty: name at least one")
    first, shapes = parts[0], [part.shape for part in parts]
    listed = f"{name!r} cannot be made of {', '.join(features)} ({', '.join(map(str, parts))})"
    if not first.has_pixels:
        if any(part.dtype.kind not in "biufc" for part in parts):
            raise ValueError(f"{listed}: only numbers can be stacked. Give a dtype=, or a field for each")
        shape = common_shape(shapes)
        dtype = np.result_type(*(part.dtype for part in parts))
        return Field("value", dtype, None if shape is None else (len(parts), *shape))
    if len({(part.dtype, part.frames) for part in parts}) > 1:
        raise ValueError(f"{listed}: they differ in dtype or frames. Give a dtype=, or a field for each")
    if any(part.axes is None for part in parts):
        raise ValueError(f'{listed}: say where their channels are, with axes="CHW" or "HWC"')
    if any(part.encoded and part.kind == "mask" for part in parts):
        raise ValueError(f"{listed}: masks that are stored as pictures need a field each")
    size = common_shape(map(_size, parts)) or (None, None)
    channels = sum(math.prod(part.channel_shape) for part in parts)
    frames = () if first.frames is None else (first.frames,)
    if all(part.axes == "HWC" for part in parts):
        return Field(first.kind, first.dtype, (*frames, *size, channels), axes="HWC", frames=first.frames)
    return Field(first.kind, first.dtype, (*frames, channels, *size), axes="CHW", frames=first.frames)


def _size(field: Field) -> tuple[int | None, ...]:
    shape = (field.shape or ())[field.frames is not None :]
    return shape[-2:] if field.channels_first else shape[:2]


def stacked_values(columns: Sequence[Any], name: str, field: Field, blame: Blame) -> Array | list[Any]:
    """A sample that lacks every part is missing."""
    if all(isinstance(column, np.ndarray) and column.shape == columns[0].shape for column in columns):
        return np.stack(columns, axis=1, dtype=field.dtype)
    values = []
    for row, parts in enumerate(zip(*columns, strict=True)):
        shapes = [None if part is None else np.shape(part) for part in parts]
        if len(set(shapes)) > 1:
            cause = f"the features of field {name!r} have the shapes {', '.join(map(str, shapes))}"
            raise blame(row, cause, "Give a field for each, or a default= for those that are missing.")
        values.append(None if shapes[0] is None else np.array(parts, field.dtype))
    return stacked_if_alike(values)


class StackedPixels(Pixels):
    """Only the regions that are asked for are read, from each part."""

    def __init__(self, parts: Sequence[Pixels], name: str, field: Field, blame: Blame) -> None:
        self._parts, self.dtype, self.sizes = parts, field.dtype, parts[0].sizes
        self.channels = sum(part.channels for part in parts)
        if self.channels != math.prod(field.channel_shape) or any(part.dtype != self.dtype for part in parts):
            found = ", ".join(f"{part.channels} of {part.dtype}" for part in parts)
            raise blame(0, f"field {name!r} has other channels here: {found}", f"Every sample must be {field}.")
        unlike = np.any([(part.sizes != self.sizes).any(1) for part in parts], axis=0)
        if unlike.any():
            row = int(unlike.argmax())
            sizes = ", ".join("x".join(map(str, part.sizes[row])) for part in parts)
            cause = f"the channels of field {name!r} differ in size ({sizes})"
            raise blame(row // (field.frames or 1), cause, "Give a field for each.")

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        crops = [np.empty((self.channels, height, width), self.dtype) for height, width in regions[:, 2:].tolist()]
        first, nbytes = 0, 0
        for part in self._parts:
            for stored in part.read(rows, regions, arena):
                views, nbytes = stored.decode(arena), nbytes + stored.nbytes
                for pick, view in zip(stored.picks.tolist(), views.table.tolist(), strict=True):
                    out = crops[pick][first : first + part.channels].transpose(1, 2, 0)
                    out[...] = view_as_array(view, out.shape, self.dtype)
            first += part.channels
        return [DecodedPixels(np.arange(len(rows)), crops, nbytes)]
