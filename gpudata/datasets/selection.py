"""`fields=`: a dataset's fields chosen, renamed and declared, each through a binding to its stored features."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpudata.datasets.base import Omissions, Origin, Rare, Reading, Samples, Trace, Wrapper
from gpudata.datasets.binding import Binding
from gpudata.datasets.classes import LabelBinding
from gpudata.datasets.columns import Columns, decoded_images, field_of, sample_sizes, to_column
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.objects import BoxBinding, InstanceBinding, PointBinding, attached, image_of, with_box_labels
from gpudata.datasets.stacked import stacked_features
from gpudata.datasets.values import Reinterpretation, plain_values, stacked_field, stacked_values
from gpudata.fields import (
    Boxes,
    Declaration,
    Declarations,
    Field,
    Image,
    KeyPoints,
    Mask,
    Value,
    evident_axes,
    parse_axes,
)
from indexers.base.arena import Array
from indexers.base.errors import DataError, despite_damage, suggestion, warn
from indexers.contract import Arrays, Blame, Blobs, Pixels, holds_pixels
from indexers.formats.writers import RECORD
from indexers.storage.urls import scrub

_PROBES = 8
_VOLUMES = ("DHW", "CDHW", "DHWC")


class Selection(Wrapper):
    """The samples of `base` with the fields that were asked for. It turns a format's columns into ordinary ones."""

    def __init__(self, base: Samples, fields: Declarations | None) -> None:
        self.base, self._is_chosen = base, fields is not None
        self.declarations = wanted = with_box_labels(_as_mapping(fields, base), base)
        self._bindings = {name: self._probed(self._bind(name, declaration)) for name, declaration in wanted.items()}
        self.fields = attached(self._bindings)

    def identity(self) -> str:
        return fingerprint("select", self.base, self.declarations)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        bindings = {name: self._binding(name) for name in names}
        owners = [image_of(name, self.fields) or "" for name, binding in bindings.items() if binding.needs_sizes]
        bindings |= {owner: self._binding(owner) for owner in owners}
        features = dict.fromkeys(feature for binding in bindings.values() for feature in binding.features)
        stored = self.base.read(indices, list(features), reading)

        def blame(name: str, row: int, cause: str, advice: str) -> DataError:
            return self.origin(int(indices[row]), name, reading).error(cause, advice)

        columns, converted = {}, dict[Hashable, Any]()
        for name, binding in bindings.items():
            if (key := binding.key) not in converted:
                converted[key] = binding.convert(stored, len(indices), partial(blame, name), reading)
            columns[name] = converted[key]
        for name, binding in bindings.items():
            if isinstance(pixels := columns.get(owner := image_of(name, self.fields) or ""), Pixels):
                columns[name] = binding.fitted(columns[name], sample_sizes(pixels, self.fields[owner]))
            elif binding.needs_sizes:  # the one sample lacks its image
                columns[name] = [None]
        return {name: columns[name] for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        binding = self._bindings.get(name or "")
        return self.base.origin(index, binding.features[0] if binding and binding.features else name, reading)

    def field(self, name: str) -> Field | None:
        if name in self.fields:
            return self.fields[name]
        return None if self.base.field(name) is None else self._binding(name).field

    def on_request(self) -> list[str]:
        return [name for name in self.base.on_request() if name not in self.fields]

    def unlisted(self) -> list[str]:
        return [name for name in (*self.base.fields, *self.base.unlisted()) if name not in self.fields]

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        features = self._binding(name).features
        return self.base.headers(features[0], indices, reading) if features else None

    def is_as_stored(self) -> bool:
        whole = Selection(self.base, None)
        same = (repr(self._binding(name)) == repr(whole._binding(name)) for name in whole.fields)
        return self.base.is_as_stored() and self.fields == whole.fields and all(same)

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        if name is None:
            return self.base.trace(indices)
        features = self._binding(name).features
        return self.base.trace(indices, features[0]) if features else iter(())

    def omissions(self) -> Omissions:
        found = self.base.omissions()
        if not self._is_chosen:
            return found
        used = {feature for name in self.fields for feature in self._binding(name).features}
        if RECORD in used:  # a payload has it all
            return Omissions()
        offered = (*found.unchosen, *self.base.fields, *found.on_request, *found.hdus, *found.unread)
        rare = {
            start: Rare(known | {name.removeprefix(start) for name in used}, False)
            for start, (known, _) in found.rare.items()
        }
        return Omissions([name for name in offered if name not in used], rare=rare)

    def _binding(self, name: str) -> Binding:
        """A field's binding. Those that were not chosen stay within reach, so that `where` can filter on them."""
        if name not in self._bindings:
            self._bindings[name] = self._bind(name, name)
        return self._bindings[name]

    def _bind(self, name: str, wanted: str | Declaration) -> Binding:
        if not isinstance(wanted, str | Declaration):
            raise TypeError(
                f"field {name!r} must be a feature's name, Image, Mask, Boxes, KeyPoints or Value, not {wanted!r}"
            )
        feature = wanted if isinstance(wanted, str) else wanted.feature
        if feature is None:
            alone = len(self.base.fields) == 1 and self.base.field(name) is None
            feature = next(iter(self.base.fields)) if alone else name
        features = (feature,) if isinstance(feature, str) else tuple(feature)
        if isinstance(wanted, Value) and wanted.classes and all(map(self.base.field, features)):
            return LabelBinding.declared(name, features, wanted, self.base)
        sources = {feature: self._source(feature, wanted) for feature in features}
        return _bound(name, wanted, sources, [*self.base.fields, *self.base.on_request()])

    def _source(self, feature: str, wanted: str | Declaration) -> Field | None:
        """A feature's field. For a volume, its sizes are those of all samples, and not only of the commonest depth."""
        field = self.base.field(feature)
        if field is None or field.shape is None or not isinstance(wanted, Image) or "DHW" not in (wanted.axes or ""):
            return field
        lengths = zip(wanted.axes or "", field.shape, self.base.shape_of_all(feature) or field.shape, strict=False)
        shape = tuple(of_all if axis in "DHW" else usual for axis, usual, of_all in lengths)
        return replace(field, shape=shape) if len(shape) == len(field.shape) else field

    def _probed(self, binding: Binding) -> Binding:
        """The binding with what its pictures decode to, which the index cannot say of masks, or of plain bytes."""
        are_files = binding.field.encoded or isinstance(binding, _Volumes)
        if not are_files or self.base.field(binding.features[0]) == binding.field:
            return binding
        for index in range(min(len(self), _PROBES)):
            with despite_damage():  # it is raised again when that sample is read
                reading = Reading(allow_missing=True)
                stored = self.base.read(np.array([index]), binding.features, reading)
                pixels = binding.convert(stored, 1, lambda _, cause, advice: DataError(cause), reading)
                if isinstance(pixels, Pixels):
                    return replace(binding, field=_as_decoded(binding.field, pixels))
        return binding


def _as_decoded(field: Field, pixels: Pixels) -> Field:
    if field.axes in _VOLUMES:
        return _as_volumes(field, pixels.dtype, pixels.channels)
    flat = field.kind == "mask" and pixels.channels == 1
    frames, channels = () if field.frames is None else (field.frames,), () if flat else (pixels.channels,)
    return replace(field, dtype=pixels.dtype, shape=(*frames, None, None, *channels), axes="HW" if flat else "HWC")


def _as_mapping(fields: Declarations | None, base: Samples) -> Mapping[str, str | Declaration]:
    if fields is not None and not fields:
        raise ValueError(f"fields is empty. {suggestion('', base.fields)}")
    if isinstance(fields, Mapping):
        return fields
    return {name: name for name in (base.fields if fields is None else [fields] if isinstance(fields, str) else fields)}


def _bound(name: str, wanted: str | Declaration, sources: Mapping[str, Field | None], known: Iterable[str]) -> Binding:
    """The binding for a declaration. `sources` has its features, with None for those that are not there."""
    if isinstance(wanted, Image | Value) and not isinstance(wanted.feature, str | None):
        parts = [_bound(name, replace(wanted, feature=one), {one: sources[one]}, known) for one in wanted.feature]
        return _Stack.declared(name, parts)
    features, absent = tuple(sources), [feature for feature, found in sources.items() if found is None]
    if absent:
        problem = f"there is no feature {absent[0]!r} for the field {name!r}"
        optional = isinstance(wanted, Boxes) or (isinstance(wanted, Value) and wanted.default is not None)
        swapped = f"{name!r} is stored: if the two are swapped, write { {absent[0]: name} }"
        advice = swapped if isinstance(wanted, str) and name in known else suggestion(absent[0], known)
        if not optional or len(absent) < len(features):
            raise ValueError(scrub(f"{problem}. {advice}"))  # as in gd.open(url, other_url)
        message = f"{problem}, so every sample goes without. {advice}"
        warn(message)
    if isinstance(wanted, Boxes):
        return BoxBinding.declared(name, wanted, sources)
    source = sources[features[0]]
    if source is None:
        assert isinstance(wanted, Value)
        return _Constant.declared(name, wanted)
    if isinstance(wanted, str) and source.kind == "boxes":
        return BoxBinding(name, features, source, inherited=True)
    if isinstance(wanted, str) and source.kind == "keypoints":
        return PointBinding(name, features, source, inherited=True)
    if isinstance(wanted, KeyPoints):
        return PointBinding.declared(name, features, wanted, source)
    if isinstance(wanted, str):
        wanted = Mask() if source.kind == "mask" else Image() if source.kind == "image" else Value()
    if isinstance(wanted, Value):
        return _Values.declared(name, features, wanted, source)
    if isinstance(wanted, Mask) and InstanceBinding.suits(wanted, source):
        return InstanceBinding.declared(name, features, wanted, source)
    return _Images.declared(name, features, wanted, source)


@dataclass(frozen=True)
class _Constant(Binding):
    """A default in the place of a feature that no sample has."""

    value: Any

    @classmethod
    def declared(cls, name: str, wanted: Value) -> "_Constant":
        seen = field_of(wanted.default if isinstance(wanted.default, bytes | str) else np.asarray(wanted.default))
        change = Reinterpretation.declared(name, seen, wanted.dtype, wanted.shape, wanted.default)
        return cls(name, (), Field("value", change.dtype, change.shape), change.default)

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Any:
        return to_column([self.value] * count, self.name, self.field, blame)


@dataclass(frozen=True)
class _Values(Binding):
    source: Field
    reinterpretation: Reinterpretation

    @classmethod
    def declared(cls, name: str, features: tuple[str, ...], wanted: Value, source: Field) -> "_Values":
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
class _Images(Binding):
    source: Field
    reinterpretation: Reinterpretation
    exif: bool

    @classmethod
    def declared(cls, name: str, features: tuple[str, ...], wanted: Image, source: Field) -> Binding:
        kind: Any = "mask" if isinstance(wanted, Mask) else "image"
        change = Reinterpretation.declared(name, source, wanted.dtype, wanted.shape, None)
        if source.encoded or (source.dtype.kind == "O" and wanted.dtype is None):
            if wanted.axes in _VOLUMES and (wanted.dtype, wanted.shape, source.frames) == (None, None, None):
                return _Volumes.declared(name, features, Field(kind, source.dtype, None, axes=wanted.axes))
            if (wanted.axes or "HWC") not in ("HW", "HWC") or wanted.dtype is not None or wanted.shape is not None:
                raise ValueError(
                    f"{name!r} is an encoded picture: leave out axes, dtype and shape, and use layout= or ops"
                )
            field = (
                source
                if source.encoded
                else Field("image", np.dtype("uint8"), (None, None, 3), axes="HWC", encoded=True)
            )
            if wanted.exif and source.encoded:  # a turn may swap height and width
                lead = field.frames is not None
                shape = field.shape or ()
                field = replace(field, shape=(*shape[:lead], None, None, *shape[lead + 2 :]))
            return cls(
                name,
                features,
                replace(field, kind=kind, reduce=field.reduce or wanted.reduce),
                source,
                change,
                wanted.exif,
            )
        shape = change.shape or ()
        if len(shape) < 2 or 0 in shape or not holds_pixels(change.dtype):
            raise ValueError(
                f"{name!r} cannot be an image, since it is {source}. "
                f"Say how to read it: gd.{type(wanted).__name__}({features[0]!r}, dtype=..., shape=(height, width))"
            )
        if wanted.axes is not None:
            axes, frames = parse_axes(name, wanted.axes, shape)
        elif source.has_pixels and wanted.shape is None:
            axes, frames = source.axes, source.frames
        else:
            axes, frames = evident_axes(shape), None
        field = Field(kind, change.dtype, shape, axes=axes, frames=frames)
        if not all(field.channel_shape):
            raise ValueError(
                f"{name!r} cannot be an image: its shape is {shape}, and only height and width may vary. "
                'If it is a volume, say axes="DHW", "CDHW" or "DHWC"'
            )
        return cls(name, features, field, source, change, wanted.exif)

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


class _Volumes(Binding):
    """Pictures that are stacks of planes. Their dtype and channels are settled by a look at the first."""

    @classmethod
    def declared(cls, name: str, features: tuple[str, ...], field: Field) -> "_Volumes":
        dtype = field.dtype if holds_pixels(field.dtype) else np.dtype(np.uint8)
        return cls(name, features, _as_volumes(field, dtype, 1))

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Any:
        from gpudata.datasets.encoded import as_volumes

        if reading.allow_missing and _is_missing(stored[self.features[0]]):
            return [None]
        return as_volumes(stored[self.features[0]], self.name, self.field, blame, alone=reading.allow_missing)


def _as_volumes(field: Field, dtype: np.dtype[Any], channels: int) -> Field:
    return replace(field, dtype=dtype, shape=tuple(channels if axis == "C" else None for axis in field.axes or ""))


@dataclass(frozen=True)
class _Stack(Binding):
    """Several features as the channels of one image, or along the first axis of one value."""

    parts: tuple[Binding, ...]

    @classmethod
    def declared(cls, name: str, parts: list[Binding]) -> "_Stack":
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
