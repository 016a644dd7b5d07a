"""The fields of a picture's objects: boxes, and the masks, keypoints and labels that go with each box."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading, Samples
from gpudata.datasets.bindings import Binding
from gpudata.datasets.columns import Columns, Instances, decode_whole, decoded_images, to_column, to_instances
from gpudata.datasets.values import Reinterpretation, plain_values
from gpudata.fields import Boxes, Declaration, Field, KeyPoints, Mask, Value, instance_field, with_labels
from gpudata.hints import check_flags
from indexers.base.arena import Array
from indexers.base.errors import suggestion
from indexers.contract import Blame, Pixels, holds_pixels

_NORMALIZED_MARGIN = 1.0  # objects may stick out of their image, but not by more than its size


@dataclass(frozen=True)
class BoxBinding(Binding):
    """Stored coordinates as boxes of (x0, y0, x1, y1). Without features, every sample has no boxes."""

    format: str = "xyxy"
    normalized: bool = False
    inherited: bool = False

    @classmethod
    def declared(cls, name: str, wanted: Boxes, sources: Mapping[str, Field | None]) -> "BoxBinding":
        check_flags(normalized=wanted.normalized)
        for feature, found in sources.items():
            if found is not None and found.encoded:
                raise ValueError(f"boxes {name!r} take numbers, but {feature!r} is {found}")
        field = Field(
            "boxes", np.dtype("float32"), (None, 4), of=wanted.of, labels=wanted.label_names, max_count=wanted.max_count
        )
        if None in sources.values():
            return cls(name, (), field)
        features = sources if isinstance(wanted.feature, str | None) else wanted.feature  # one may come twice
        return cls(name, tuple(features), field, wanted.format, wanted.normalized)

    @property
    def needs_sizes(self) -> bool:
        return self.normalized

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> list[Array]:
        columns = [_numbers(stored[feature]) for feature in self.features] or [[None] * count]
        return [self._boxes(row, parts, blame) for row, parts in enumerate(zip(*columns, strict=True))]

    def fitted(self, column: list[Array], sizes: Array) -> list[Array]:
        if not self.normalized:
            return column
        scales = sizes[:, [-1, -2, -1, -2]].astype("float32")
        return [boxes * scale for boxes, scale in zip(column, scales, strict=True)]

    def _boxes(self, row: int, parts: tuple[Any, ...], blame: Blame) -> Array:
        if len(parts) == 1 and np.ndim(parts[0]) > 1 and np.size(parts[0]) and np.shape(parts[0])[-1] != 4:
            cause = f"boxes {self.name!r} have the shape {np.shape(parts[0])}"
            raise blame(row, cause, "Each box needs a row of four coordinates, and nothing else in it.")
        try:
            lists = [np.asarray(() if part is None else part, np.float32).ravel() for part in parts]
        except (TypeError, ValueError):
            cause = f"boxes {self.name!r} are not numbers"
            raise blame(row, cause, "Check the features that gd.Boxes names.") from None
        lengths = [len(numbers) for numbers in lists]
        if len(set(lengths)) > 1 or sum(lengths) % 4:
            cause = f"boxes {self.name!r} have {' + '.join(map(str, lengths))} coordinates"
            raise blame(row, cause, "Each box needs four: check the features that gd.Boxes names.")
        boxes = np.column_stack(lists).reshape(-1, 4)
        if self.format == "yxyx":
            boxes = boxes[:, [1, 0, 3, 2]]
        elif self.format != "xyxy":
            boxes[:, :2] -= boxes[:, 2:] / 2 if self.format == "cxcywh" else 0
            boxes[:, 2:] += boxes[:, :2]
        if not (boxes[:, 2:] >= boxes[:, :2]).all():
            cause = f"one of the boxes {self.name!r} ends before it starts, read as {self.format}"
            raise blame(row, cause, "Check the format and the order of the features in gd.Boxes.")
        if self.normalized:
            _check_shares(f"boxes {self.name!r}", boxes, row, blame)
        return boxes


@dataclass(frozen=True)
class PointBinding(Binding):
    """Stored coordinates as the keypoints of each box."""

    normalized: bool = False
    inherited: bool = False

    @classmethod
    def declared(cls, name: str, features: tuple[str, ...], wanted: KeyPoints, source: Field) -> "PointBinding":
        check_flags(normalized=wanted.normalized)
        stored = (*(source.shape or ()), *([len(features)] if features[1:] else []))
        shape = tuple(wanted.shape or stored[1:])
        if len(shape) != 2 or not shape[0] or shape[1] not in (2, 3) or len(features) not in (1, shape[1]):
            raise ValueError(
                f"keypoints {name!r} are stored as {source}, which does not show how many a box has. "
                "Give gd.KeyPoints the shape=(points, 3), or (points, 2) if they have no visibility"
            )
        pairs = wanted.pairs_among(shape[0]) or source.flip_pairs
        field = Field("keypoints", np.dtype("float32"), (None, *shape), per=wanted.per, flip_pairs=pairs)
        return cls(name, features, field, wanted.normalized)

    @property
    def needs_sizes(self) -> bool:
        return self.normalized

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> list[Array]:
        values, *others = [_numbers(stored[feature]) for feature in self.features]
        if others:
            values = [self._zipped(row, parts, blame) for row, parts in enumerate(zip(values, *others, strict=True))]
        column: list[Array] = to_column(list(values), self.name, self.field, blame)
        for row, points in enumerate(column if self.normalized else ()):
            _check_shares(f"keypoints {self.name!r}", points[..., :2], row, blame)
        return column

    def fitted(self, column: list[Array], sizes: Array) -> list[Array]:
        if self.normalized:
            for points, size in zip(column, sizes, strict=True):
                points[..., :2] *= size[[-1, -2]]
        return column

    def _zipped(self, row: int, parts: tuple[Any, ...], blame: Blame) -> Array:
        lists = [np.ravel(() if part is None else part) for part in parts]
        if len({len(numbers) for numbers in lists}) > 1:
            cause = f"keypoints {self.name!r} have {' + '.join(str(len(numbers)) for numbers in lists)} numbers"
            raise blame(row, cause, "Each point needs one of each: check the features that gd.KeyPoints names.")
        return np.column_stack(lists).ravel()


@dataclass(frozen=True)
class InstanceBinding(Binding):
    """Masks with a plane for each object. `objects_last` says that they are stored as (H, W, objects)."""

    source: Field
    reinterpretation: Reinterpretation
    objects_last: bool
    inherited: bool

    @staticmethod
    def suits(wanted: Mask, source: Field) -> bool:
        """Whether a mask has a plane for each object, by its declaration or by a count of planes that is not fixed."""
        shape = source.shape or ()
        varies = wanted.axes == "CHW" and wanted.shape is None and len(shape) == 3 and not shape[0]
        return wanted.per is not None or source.has_instances or varies

    @classmethod
    def declared(cls, name: str, features: tuple[str, ...], wanted: Mask, source: Field) -> "InstanceBinding":
        stored = Field("value", np.dtype(object), ()) if source.encoded else source
        change = Reinterpretation.declared(name, stored, wanted.dtype, wanted.shape, None)
        shows_dtype = len(change.shape or ()) == 3 and holds_pixels(change.dtype)  # pictures and [] do not
        field = instance_field(change.dtype if shows_dtype or wanted.dtype else np.dtype(np.uint8))
        objects_last = (wanted.axes or "").upper() in ("HWC", "HWN")
        field = replace(field, per=wanted.per or source.per)
        return cls(name, features, field, source, change, objects_last, inherited=wanted.per is None)

    def convert(self, stored: Columns, count: int, blame: Blame, reading: Reading) -> Instances:
        column = stored[self.features[0]]
        if isinstance(column, Instances) and self.reinterpretation.changes_nothing:
            return column
        values = decoded_images(column, self.source) if isinstance(column, Pixels) else plain_values(column)
        values = [self._stack(value, row, blame) for row, value in enumerate(values)]
        if not self.reinterpretation.changes_nothing:
            values = self.reinterpretation.apply(values, blame)
        if self.objects_last:
            values = [np.moveaxis(value, 2, 0) if np.ndim(value) == 3 else value for value in values]
        return to_instances(list(values), self.name, self.field, blame)

    def fitted(self, column: Instances, sizes: Array) -> Instances:
        return column.sized(sizes)

    def _stack(self, value: Any, row: int, blame: Blame) -> Any:
        """A sample's masks, with pictures as `Pixels`."""
        files = [value] if isinstance(value, bytes) else value
        is_raw = self.reinterpretation.raw_dtype is not None
        if is_raw or not (isinstance(files, list) and files and isinstance(files[0], bytes)):
            return value
        from gpudata.datasets.encoded import as_pictures

        flat = Field("mask", self.field.dtype, (None, None), axes="HW", encoded=True)
        pictures = as_pictures(files, self.name, flat, lambda _, *why: blame(row, *why), exif=False, alone=False)
        if (pictures.sizes != pictures.sizes[0]).any():
            raise blame(row, f"the masks in {self.name!r} differ in size", "Each must cover the whole image.")
        return pictures


def _numbers(column: Any) -> Array | list[Any]:
    """A column's coordinates. An npy file of boxes has two axes, so it passes for an image until it is declared."""
    if not isinstance(column, Pixels):
        return plain_values(column)
    return [image[0] if len(image) == 1 else image for image in decode_whole(column, True)]


def _check_shares(what: str, coordinates: Array, row: int, blame: Blame) -> None:
    if np.abs(coordinates - 0.5).max(initial=0) > 0.5 + _NORMALIZED_MARGIN:
        cause = f"{what} reach {np.abs(coordinates).max():g}, so they are not shares of the image's size"
        raise blame(row, cause, "Declare them with normalized=False.")


def with_box_labels(wanted: Mapping[str, str | Declaration], base: Samples) -> dict[str, str | Declaration]:
    """The declarations, with what `Boxes(labels=)` implies for the fields that it names.

    A mask has a plane for each box. The labels of absent boxes get a default, since their features are absent too.
    """
    result = dict(wanted)
    for name, boxes in wanted.items():
        if not isinstance(boxes, Boxes):
            continue
        features = [boxes.feature] if isinstance(boxes.feature, str) else list(boxes.feature or ())
        are_absent = bool(features) and base.field(features[0]) is None
        for label in boxes.label_names:
            declared = wanted.get(label)
            stored = base.field(declared) if isinstance(declared, str) else None
            if isinstance(declared, Mask):
                result[label] = replace(declared, per=declared.per or name)
            elif isinstance(declared, str) and stored is None and are_absent:
                result[label] = Value(declared, default=np.empty(0, np.int64))
            elif isinstance(declared, str) and stored is not None and stored.kind == "mask":
                result[label] = Mask(declared, per=name)
    return result


def attached(bindings: Mapping[str, Binding]) -> dict[str, Field]:
    """The bindings' fields, with each set of boxes tied to its image and to the fields that go with each box."""
    fields = {name: binding.field for name, binding in bindings.items()}
    new_names = {old: new for new, binding in reversed([*bindings.items()]) for old in binding.features}
    for name, binding in bindings.items():
        if binding.field.kind == "boxes":
            fields[name] = _attached_boxes(name, binding, fields, new_names)
        elif binding.field.per is not None:
            fields[name] = _attached_entries(name, binding, fields, new_names)
    fields = with_labels(fields)
    for name, binding in bindings.items():
        if binding.needs_sizes and image_of(name, fields) is None:
            raise ValueError(f"{binding.field.kind} {name!r} are normalized, so they need their image among the fields")
    return fields


def image_of(name: str, fields: Mapping[str, Field]) -> str | None:
    """The name of the image that a field of boxes belongs to, or a field with an entry for each box. Else None."""
    field = fields.get(name)
    boxes = fields.get(field.per) if field and field.per else field
    return boxes.of if boxes else None


def _attached_boxes(name: str, binding: Binding, fields: Mapping[str, Field], new_names: Mapping[str, str]) -> Field:
    field, images = binding.field, [other for other, candidate in fields.items() if candidate.kind == "image"]
    if binding.inherited:
        if field.of not in (None, *new_names) and images:
            raise ValueError(f"boxes {name!r} are in the pixels of {field.of!r}: select that image too")
        labels = tuple(new_names[label] for label in field.labels if label in new_names)
        field = replace(field, of=new_names.get(field.of or ""), labels=labels)
    for other, known in [(field.of, images), *((label, list(fields)) for label in field.labels)]:
        if other is not None and other not in known:
            raise ValueError(f"boxes {name!r} name the field {other!r}, which is not there. {suggestion(other, known)}")
    for label in field.labels:
        if fields[label].has_pixels:
            raise ValueError(
                f"{label!r} is {fields[label]}, but boxes {name!r} take it for their labels. "
                f"Declare it with gd.Value(), or with gd.Mask(per={name!r})"
            )
    return replace(field, of=field.of or next(iter(images), None))


def _attached_entries(name: str, binding: Binding, fields: Mapping[str, Field], new_names: Mapping[str, str]) -> Field:
    field, known = binding.field, [other for other, candidate in fields.items() if candidate.kind == "boxes"]
    per = field.per or ""
    is_inherited = binding.inherited or field.kind == "value"
    if is_inherited and new_names.get(per) in known:
        return replace(field, per=new_names[per])
    if per in known or (is_inherited and field.kind != "keypoints"):
        return field
    advice = suggestion(per, known) if known else "Add them to the fields."
    raise ValueError(f"{name!r} has an entry for each of the boxes {per!r}, which are not there. {advice}")
