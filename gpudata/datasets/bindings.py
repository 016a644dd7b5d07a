"""Bindings, each of which makes one field of some stored features. `objects` and `classes` have further ones."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.columns import Columns, decoded_images, field_of, to_column
from gpudata.datasets.stacked import stacked_features
from gpudata.datasets.values import Reinterpretation, plain_values, stacked_field, stacked_values
from gpudata.fields import Field, Image, Mask, Value, evident_axes, parse_axes
from gpudata.hints import check_flags
from indexers.base.arena import Array
from indexers.base.axes import Axes
from indexers.contract import Arrays, Blame, Blobs, Pixels, holds_pixels

_VOLUMES = ("DHW", "CDHW", "DHWC")


class UnequalChannels(ValueError):
    """A feature cannot be an image, since its samples differ in their channels or, if `axes` is None, their axes."""

    def __init__(self, message: str, feature: str, axes: Axes | None) -> None:
        super().__init__(message)
        self.feature, self.axes = feature, axes


@dataclass(frozen=True)
class Binding(ABC):
    """A field, the stored features that it is made of, and the conversion from their columns to its own."""

    name: str
    features: tuple[str, ...]
    field: Field

    inherited = False  # an earlier selection declared it, so its `of`, `labels` and `per` still have the old names

    @property
    def key(self) -> Hashable:
        """A value that is equal for bindings that give the same column, which is then made only once."""
        return self.name

    @property
    def needs_sizes(self) -> bool:
        """Whether its column is in shares of an image's size, and so must go through `fitted`."""
        return False

    @abstractmethod
    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Any:
        """The field's column, from the stored columns of `count` samples."""

    def fitted(self, column: Any, sizes: Array) -> Any:
        """The converted column, once the sizes of the images that it belongs to are known."""
        return column


@dataclass(frozen=True)
class ConstantBinding(Binding):
    """A default in the place of a feature that no sample has."""

    value: Any

    @classmethod
    def declared(cls, name: str, wanted: Value) -> "ConstantBinding":
        seen = field_of(wanted.default if isinstance(wanted.default, bytes | str) else np.asarray(wanted.default))
        change = Reinterpretation.declared(name, seen, wanted.dtype, wanted.shape, wanted.default)
        return cls(name, (), Field("value", change.dtype, change.shape), change.default)

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Any:
        return to_column([self.value] * count, self.name, self.field, blame)


@dataclass(frozen=True)
class ValueBinding(Binding):
    """One feature as a value. Images become arrays, and pictures the bytes of their files."""

    source: Field
    reinterpretation: Reinterpretation

    @classmethod
    def declared(cls, name: str, features: tuple[str, ...], wanted: Value, source: Field) -> "ValueBinding":
        if source.encoded and source.frames is not None:
            raise ValueError(f"to keep {name!r} as bytes, declare it a Value before making windows")
        stored = Field("value", np.dtype(object), ()) if source.encoded else source
        change = Reinterpretation.declared(name, stored, wanted.dtype, wanted.shape, wanted.default)
        field = Field("value", change.dtype, change.shape, classes=source.classes, per=source.per)
        return cls(name, features, field, source, change)

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Any:
        column = stored[self.features[0]]
        if isinstance(column, Pixels | list) and self.source.encoded:
            from gpudata.datasets.encoded import as_bytes

            column = as_bytes(column, self.name)
        elif isinstance(column, Pixels):
            column = decoded_images(column, self.source)
        elif isinstance(column, Arrays):
            column = column.load()
            reading.nbytes += column.nbytes if isinstance(column, np.ndarray) else sum(one.nbytes for one in column)
        return self.reinterpretation.apply(plain_values(column), blame)


@dataclass(frozen=True)
class ImageBinding(Binding):
    """One feature as an image or a mask. Its pixels stay unread, unless the declaration changes them."""

    source: Field
    reinterpretation: Reinterpretation
    exif: bool

    @classmethod
    def declared(cls, name: str, features: tuple[str, ...], wanted: Image, source: Field) -> Binding:
        check_flags(exif=wanted.exif, reduce=wanted.reduce)
        kind: Any = "mask" if isinstance(wanted, Mask) else "image"
        change = Reinterpretation.declared(name, source, wanted.dtype, wanted.shape, None)
        if not (source.encoded or (source.dtype.kind == "O" and wanted.dtype is None)):
            field = _array_field(name, features[0], wanted, source, change)
        elif wanted.axes in _VOLUMES and (wanted.dtype, wanted.shape, source.frames) == (None, None, None):
            dtype = source.dtype if holds_pixels(source.dtype) else np.dtype(np.uint8)
            return VolumeBinding(name, features, _as_volumes(Field(kind, dtype, None, axes=wanted.axes), dtype, 1))
        else:
            field = _picture_field(name, wanted, source)
        return cls(name, features, replace(field, kind=kind), source, change, wanted.exif)

    @property
    def key(self) -> Hashable:
        return self.features, self.field, self.exif, self.reinterpretation.raw_dtype

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Any:
        column, field = stored[self.features[0]], self.field
        if reading.allow_missing and _is_missing(column):
            return [None]
        if field.encoded and not (isinstance(column, Pixels) and field.kind == self.source.kind and not self.exif):
            from gpudata.datasets.encoded import as_pictures

            return as_pictures(column, self.name, field, blame, exif=self.exif or None, alone=reading.allow_missing)
        if isinstance(column, Pixels):
            same = field.stored_axes == self.source.stored_axes
            if same and self.reinterpretation.changes_nothing:
                return column
            column = decoded_images(column, self.source)
        if isinstance(column, Arrays) and self.reinterpretation.changes_nothing:
            axes = field.stored_axes  # formats check the channels of flat images, and `to_column` names any misfit
            fits = not (axes.frames or axes.depth) or all(map(field.fits, column.shapes()))
            if fits and (unread := column.pixels(axes)) is not None:
                return unread
        return to_column(self.reinterpretation.apply(plain_values(column), blame), self.name, field, blame)


def _picture_field(name: str, wanted: Image, source: Field) -> Field:
    """The field of encoded pictures. Plain bytes are taken for RGB until one of them has been looked at."""
    if (wanted.axes or "HWC") not in ("HW", "HWC") or wanted.dtype is not None or wanted.shape is not None:
        raise ValueError(f"{name!r} is an encoded picture: leave out axes, dtype and shape, and use layout= or ops")
    field = source if source.encoded else Field("image", np.dtype("uint8"), (None, None, 3), axes="HWC", encoded=True)
    if wanted.exif:  # a turn may swap height and width
        lead, shape = int(field.frames is not None), field.shape or ()
        field = replace(field, shape=(*shape[:lead], None, None, *shape[lead + 2 :]))
    return replace(field, reduce=field.reduce or wanted.reduce)


def _array_field(name: str, feature: str, wanted: Image, source: Field, change: Reinterpretation) -> Field:
    """The field of arrays, or of raw bytes, that are declared to be images."""
    shape = change.shape or ()
    if len(shape) < 2 or 0 in shape or not holds_pixels(change.dtype):
        message = (
            f"{name!r} cannot be an image, since it is {source}. "
            f"Say how to read it: gd.{type(wanted).__name__}({feature!r}, dtype=..., shape=(height, width))"
        )
        raise UnequalChannels(message, feature, None) if change.shape is None else ValueError(message)
    if wanted.axes is not None:
        axes, frames = parse_axes(name, wanted.axes, shape)
    elif source.has_pixels and wanted.shape is None:
        axes, frames = source.axes, source.frames
    else:
        axes, frames = evident_axes(shape), None
    field = Field("image", change.dtype, shape, axes=axes, frames=frames)
    if not all(field.channel_shape):
        message = (
            f"{name!r} cannot be an image: its shape is {shape}, and only height and width may vary. "
            'If it is a volume, say axes="DHW", "CDHW" or "DHWC"'
        )
        raise UnequalChannels(message, feature, field.stored_axes)
    return field


class VolumeBinding(Binding):
    """TIFF stacks as volumes. Their dtype and channels are settled by a look at the first."""

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Any:
        from gpudata.datasets.encoded import as_volumes

        if reading.allow_missing and _is_missing(stored[self.features[0]]):
            return [None]
        return as_volumes(stored[self.features[0]], self.name, self.field, blame, alone=reading.allow_missing)


def _as_volumes(field: Field, dtype: np.dtype[Any], channels: int) -> Field:
    return replace(field, dtype=dtype, shape=tuple(channels if axis == "C" else None for axis in field.axes or ""))


@dataclass(frozen=True)
class StackBinding(Binding):
    """Several features as the channels of one image, or along the first axis of one value."""

    parts: tuple[Binding, ...]

    @classmethod
    def declared(cls, name: str, parts: list[Binding]) -> "StackBinding":
        features = tuple(dict.fromkeys(feature for part in parts for feature in part.features))
        return cls(name, features, stacked_field(name, features, [part.field for part in parts]), tuple(parts))

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Any:
        columns = [part.convert(stored, count, blame, reading) for part in self.parts]
        if not self.field.has_pixels:
            return stacked_values(columns, self.name, self.field, blame)
        if not all(isinstance(column, Pixels) for column in columns):
            return [None]
        return stacked_features(columns, self.name, self.field, blame)


def _is_missing(column: Any) -> bool:
    if isinstance(column, Blobs):
        return bool(column.sizes[0] < 0)
    return isinstance(column, list) and column[0] is None


def as_decoded(field: Field, pixels: Pixels) -> Field:
    """A field of pictures, with the dtype and channels that a column of them turned out to have."""
    if field.axes in _VOLUMES:
        return _as_volumes(field, pixels.dtype, pixels.channels)
    flat = field.kind == "mask" and pixels.channels == 1
    frames, channels = () if field.frames is None else (field.frames,), () if flat else (pixels.channels,)
    return replace(field, dtype=pixels.dtype, shape=(*frames, None, None, *channels), axes="HW" if flat else "HWC")
