"""Between columns, which datasets and ops work on, and samples, which users see.

An image or mask column is a `Pixels`, with `frames` rows a sample where the field has frames. A box column is a list
of float32 (count, 4) arrays in pixels. A value column is a dense array, or a list with None for what is missing.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpudata.datasets.given import GivenPicture, picture_field
from gpudata.datasets.held import Counted, HeldPixels, decode_whole
from gpudata.fields import Field, Shape, holds_pixels
from indexers.arena import Array
from indexers.columns import Blame
from indexers.pixels import Pixels

Sample = dict[str, Any]
Columns = dict[str, Any]


def to_samples(
    columns: Columns, fields: Mapping[str, Field], count: int, counted: Counted | None = None
) -> list[Sample]:
    """Decode whole columns."""
    decoded = {
        name: decoded_images(column, fields[name], counted) if isinstance(column, Pixels) else column
        for name, column in columns.items()
    }
    return [{name: column[row] for name, column in decoded.items()} for row in range(count)]


def decoded_images(pixels: Pixels, field: Field, counted: Counted | None = None) -> list[Array]:
    if field.encoded and pixels.channels != math.prod(field.channel_shape):  # an odd picture, read on its own
        return decode_whole(pixels, False, counted)
    images, sizes = decode_whole(pixels, field.channels_first, counted), pixels.sizes.tolist()
    if field.frames is not None:
        images = [np.stack(images[first : first + field.frames]) for first in range(0, len(images), field.frames)]
    return [image.reshape(field.shape_at(*size)) for image, size in zip(images, sizes[:: field.frames], strict=True)]


def to_column(values: Sequence[Any], name: str, field: Field, blame: Blame) -> Any:
    """One field's values, a sample each, as a column. Images are not copied."""
    if field.has_pixels:
        return to_pixels(values, name, field, blame)
    if field.kind == "boxes":
        return [np.asarray(() if boxes is None else boxes, np.float32).reshape(-1, 4) for boxes in values]
    return stacked_if_alike(values)


def stacked_if_alike(values: Sequence[Any]) -> Array | list[Any]:
    alike = all(map(_is_numeric, values)) and len({np.shape(value) for value in values}) == 1
    return np.array(values) if alike else list(values)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | int | float) and not isinstance(value, bytes | str)


def to_pixels(values: Array | Sequence[Any], name: str, field: Field, blame: Blame) -> HeldPixels:
    """Arrays as an image column, or a DataError for the first that does not fit the field."""
    dense = isinstance(values, np.ndarray)
    for row, value in enumerate(values[:1] if dense else values):
        if problem := _misfit(value, field):
            raise blame(row, f"field {name!r} {problem}", f"Every sample must be like the rest: {field}.")
    if isinstance(values, np.ndarray):
        return HeldPixels(
            values if field.frames is None else values.reshape(-1, *values.shape[2:]), field.channels_first
        )
    images = values if field.frames is None else [frame for value in values for frame in value]
    return HeldPixels(images, field.channels_first)


def _misfit(value: Any, field: Field) -> str | None:
    if value is None:
        return "is missing"
    if not isinstance(value, np.ndarray) or not holds_pixels(value.dtype):
        return f"is a {getattr(value, 'dtype', type(value).__name__)}, not an array of numbers"
    if value.dtype.newbyteorder("=") != field.dtype:
        return f"has dtype {value.dtype}"
    if value.ndim != len(field.shape or ()) or value.size == 0:
        return f"has shape {value.shape}"
    size = value.shape[-2:] if field.channels_first else value.shape[field.frames is not None :][:2]
    return None if value.shape == field.shape_at(*size) else f"has shape {value.shape}"


def field_of(value: Any) -> Field:
    """What one value shows of a field that nobody has declared."""
    if isinstance(value, GivenPicture):
        return picture_field(value)
    if _is_numeric(value):
        return Field("value", np.asarray(value).dtype.newbyteorder("="), np.shape(value))
    return Field("value", np.dtype(object), ())


def common_shape(shapes: Iterable[Shape | None]) -> Shape | None:
    """What several shapes agree on, in the terms of `Field.shape`."""
    distinct = set(shapes)
    known = [shape for shape in distinct if shape is not None]
    if None in distinct or len({len(shape) for shape in known}) != 1:
        return None
    return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*known, strict=True))


def content(value: Any) -> bytes:
    """Equal for equal values, in any process. Objects of other types count only by their type."""
    if isinstance(value, np.ndarray | np.generic):
        return content(value.tolist()) if value.dtype.kind == "O" else value.tobytes()
    if isinstance(value, GivenPicture):
        return content([value.values, value.palette])
    if isinstance(value, list):
        return b",".join(map(content, value))
    return repr(value if isinstance(value, bytes | str | int | float) else type(value).__name__).encode()
