"""What a field is: the declarations that users write, and the `Field` that a dataset reports."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from indexers.base.axes import Axes
from indexers.contract import MOST_CHANNELS

Shape = tuple[int | None, ...]
INSTANCE_AXES = "NHW"
BOX_FORMATS = ("xyxy", "yxyx", "xywh", "cxcywh")


@dataclass(frozen=True)
class Image:
    """An encoded picture or an array, which geometry and value ops apply to.

    feature: the stored feature; by default the field's own name, or the only one there is. Several are channels.
    axes: such as "HW", "HWC", "CHW" or "THWC", where a stored array has more than two. A first T is an axis of frames.
        "DHW", "CDHW" and "DHWC" are volumes, whose depth may vary.
    dtype, shape: how to read raw bytes or a flat list of numbers.
    exif: turn a picture as its EXIF orientation says.
    reduce: decode a JPEG at 1/2, 1/4 or 1/8 of its size where the ops shrink it that much. This changes its pixels.
    """

    feature: str | Sequence[str] | None = None
    _: KW_ONLY
    axes: str | None = None
    dtype: DTypeLike | None = None
    shape: Sequence[int | None] | None = None
    exif: bool = False
    reduce: bool = False


@dataclass(frozen=True)
class Mask(Image):
    """Class numbers, one a pixel. They follow geometry by nearest neighbour, and value ops leave them alone.

    per: the boxes field, if there is a plane for each box. They are stored as an array (boxes, H, W), or as a list of
        pictures, and a plane leaves with its box.
    """

    _: KW_ONLY
    per: str | None = None


@dataclass(frozen=True)
class Boxes:
    """Boxes that follow an image. They are delivered as float32 (x0, y0, x1, y1) in output pixels.

    feature: one feature with four numbers a box, or four features, in the order of `format`.
    normalized: whether coordinates are stored as shares of the image's size (0 to 1) or in pixels.
    labels: fields with one entry a box, which lose it when the box leaves the view.
    max_count: the count that a batch is padded to. The field `<name>_count` gives the true one.
    of: the image field that they belong to; by default the first.
    """

    feature: str | Sequence[str] | None = None
    _: KW_ONLY
    normalized: bool
    format: Literal["xyxy", "yxyx", "xywh", "cxcywh"] = "xyxy"
    labels: str | Sequence[str] = ()
    max_count: int = 100
    of: str | None = None

    def __post_init__(self) -> None:
        if self.format not in BOX_FORMATS:
            raise ValueError(f"Boxes: format must be one of {', '.join(BOX_FORMATS)}, not {self.format!r}")
        if not isinstance(self.feature, str | None) and len(self.feature) != 4:
            raise ValueError(f"Boxes takes one feature or four, not {len(self.feature)}")
        if self.max_count < 1:
            raise ValueError(f"Boxes: max_count must be at least 1, not {self.max_count}")

    @property
    def label_names(self) -> tuple[str, ...]:
        return (self.labels,) if isinstance(self.labels, str) else tuple(self.labels)


@dataclass(frozen=True)
class KeyPoints:
    """Points for each of the boxes `per`. They are delivered as float32 (x, y) or (x, y, visibility) in output pixels.

    feature: one feature, or one each for x, y and perhaps the visibility. Geometry makes a hidden point (0, 0, 0).
    flip_pairs: the numbers of the points that trade places in a mirror, such as the left eye and the right one.
    normalized: whether coordinates are stored as shares of the image's size.
    shape: (points, 2 or 3) of one box, where they are stored flat.
    """

    feature: str | Sequence[str] | None = None
    _: KW_ONLY
    per: str = "boxes"
    flip_pairs: Sequence[Sequence[int]] = ()
    normalized: bool = False
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.per, str):
            raise ValueError(f"KeyPoints: per must name a field of boxes, not {self.per!r}")
        if not isinstance(self.feature, str | None) and len(self.feature) not in (2, 3):
            raise ValueError(f"KeyPoints takes one feature, two or three, not {len(self.feature)}")
        if self.shape is not None and (
            np.shape(self.shape) != (2,) or self.shape[0] < 1 or self.shape[1] not in (2, 3)
        ):
            raise ValueError(f"KeyPoints: shape must be (points, 2) or (points, 3), not {self.shape!r}")
        if any(np.shape(pair) != (2,) or np.asarray(pair).dtype.kind not in "iu" for pair in self.flip_pairs):
            raise ValueError(f"KeyPoints: flip_pairs must be pairs of numbers, as [(1, 2)], not {self.flip_pairs!r}")

    def pairs_among(self, count: int) -> tuple[tuple[int, int], ...]:
        """`flip_pairs` without repeats, for so many points."""
        pairs = sorted({(int(min(pair)), int(max(pair))) for pair in self.flip_pairs if pair[0] != pair[1]})
        numbers = [number for pair in pairs for number in pair]
        if len(set(numbers) & set(range(count))) < len(numbers):
            raise ValueError(f"KeyPoints: flip_pairs must give each of 0 to {count - 1} at most one partner: {pairs}")
        return tuple(pairs)


@dataclass(frozen=True)
class Value:
    """Anything that ops leave alone unless they name it. An encoded picture declared a Value stays bytes.

    feature: as in `Image`. Several are stacked along a new first axis.
    dtype: the type to convert numbers to, or to read raw bytes as.
    shape: of one sample; one length may be -1, and None is a length that varies.
    default: what stands in for a missing feature.
    classes: give labels as the numbers of their classes, which are in this order, or with True in sorted order.
    """

    feature: str | Sequence[str] | None = None
    _: KW_ONLY
    dtype: DTypeLike | None = None
    shape: Sequence[int | None] | None = None
    default: Any = None
    classes: bool | Sequence[str | int] = False

    def __post_init__(self) -> None:
        if isinstance(self.classes, str | set) or not (
            isinstance(self.classes, bool | None) or np.iterable(self.classes)
        ):
            raise TypeError(f"Value: classes must be True or a list of the labels in order, not {self.classes!r:.80}")
        if np.iterable(self.classes):
            object.__setattr__(self, "classes", tuple(self.classes))


Declaration = Image | Boxes | KeyPoints | Value
Declarations = Mapping[str, str | Declaration] | Sequence[str] | str


def named_features(fields: Declarations | None) -> tuple[str, ...]:
    """The stored features that `fields=` asks for, taking a declaration without one to mean its own name."""
    if not isinstance(fields, Mapping):
        return (fields,) if isinstance(fields, str) else tuple(fields or ())
    names: list[str] = []
    for name, wanted in fields.items():
        feature = (wanted.feature or name) if isinstance(wanted, Declaration) else wanted
        names += feature if isinstance(feature, list | tuple) else [str(feature)]
    return tuple(names)


@dataclass(frozen=True)
class Field:
    """One field of a dataset. Its constructor, its methods and `reduce` are gpudata's own.

    dtype: `object` for bytes and text.
    shape: of one sample, with None for a length that varies; None if even the axes vary.
    axes: "HW", "HWC" or "CHW" for images and masks, and "DHW", "DHWC" or "CDHW" for volumes. C may stand for several
        axes. "NHW" for masks with a plane for each object. None if nobody has said.
    frames: the length of a first axis, before `axes`, along which images are stacked.
    encoded: whether it is stored as a picture file (JPEG, PNG and so on).
    reduce: as in `Image`.
    classes: the names of a label's values, where they are known.
    of, labels, max_count: as in `Boxes`.
    per: the boxes for each of which it has an entry.
    flip_pairs: as in `KeyPoints`.
    """

    kind: Literal["image", "mask", "boxes", "keypoints", "value"]
    dtype: np.dtype[Any]
    shape: Shape | None
    _: KW_ONLY
    axes: str | None = None
    frames: int | None = None
    encoded: bool = False
    reduce: bool = False
    classes: tuple[str, ...] | None = None
    of: str | None = None
    labels: tuple[str, ...] = ()
    max_count: int | None = None
    per: str | None = None
    flip_pairs: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        shape = "any shape" if self.shape is None else "x".join(str("?" if n is None else n) for n in self.shape)
        return " ".join(filter(None, (self.kind, "bytes" if self.dtype.kind == "O" else str(self.dtype), shape)))

    @property
    def has_pixels(self) -> bool:
        """Whether its column is a `Pixels`."""
        return self.kind in ("image", "mask") and not self.has_instances

    @property
    def has_instances(self) -> bool:
        """Whether it is a mask whose count of planes varies, so that its column is an `Instances`."""
        return self.axes == INSTANCE_AXES

    @property
    def stored_axes(self) -> Axes:
        """An image whose axes are unknown is carried as channels first, which leaves its bytes in order."""
        axes = self.axes or "CHW"
        return Axes(not axes.endswith("C"), self.frames is not None, "D" in axes)

    @property
    def channels_first(self) -> bool:
        return self.stored_axes.channels_first

    @property
    def channel_shape(self) -> tuple[int, ...]:
        return tuple(length or 0 for length in self.stored_axes.split(self.shape or ())[1])

    def shape_at(self, *size: int) -> tuple[int, ...]:
        """The shape of one sample of an image field, at a given (height, width) or (depth, height, width)."""
        return self.stored_axes.join(() if self.frames is None else (self.frames,), self.channel_shape, size)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether an image of this field can have a shape."""
        is_like = len(shape) == len(self.shape or ()) and 0 not in shape
        return is_like and shape == self.shape_at(*self.stored_axes.split(shape)[2])

    def with_channels(self, channels: int, first: bool) -> "Field":
        """The same image field with one axis of channels, first or last."""
        frames, _, size = self.stored_axes.split(self.shape or ())
        sides = "DHW"[-len(size) :]
        shape = self.stored_axes._replace(channels_first=first).join(frames, (channels,), size)
        return replace(self, shape=shape, axes=f"C{sides}" if first else f"{sides}C")


def instance_field(dtype: np.dtype[Any], per: str | None = None) -> Field:
    return Field("mask", dtype, (None, None, None), axes=INSTANCE_AXES, per=per)


def with_labels(fields: Mapping[str, Field]) -> dict[str, Field]:
    """The fields, with each that has `per` among the `labels` of its boxes."""
    linked = dict(fields)
    for name, field in fields.items():
        boxes = linked.get(field.per or "")
        if field.per and boxes and boxes.kind == "boxes" and name not in boxes.labels:
            linked[field.per] = replace(boxes, labels=(*boxes.labels, name))
    return linked


def evident_axes(shape: Shape) -> str | None:
    """The order of an image's axes where its shape leaves no doubt."""
    if len(shape) == 2:
        return "HW"
    short = tuple(length is not None and length <= MOST_CHANNELS for length in shape)
    return {(True, False, False): "CHW", (False, False, True): "HWC"}.get(short) if len(short) == 3 else None


def parse_axes(name: str, axes: str, shape: Shape) -> tuple[str | None, int | None]:
    """What a user wrote, as the `axes` and `frames` of a Field."""
    sides = "DHW" if "DHW" in axes.upper() else "HW"
    before, found, after = axes.upper().partition(sides)
    if len(axes) != len(shape) or not found or (after and (len(before) > 1 or before == "C")):
        raise ValueError(
            f"{name!r} has {len(shape)} axes, which axes={axes!r} does not describe. "
            'Give a letter for each, with H right before W and frames first: "HW", "HWC", "CHW", "TCHW" or "THWC", '
            'or for a volume "DHW", "CDHW" or "DHWC"'
        )
    frames = None
    if before.startswith("T") or (before and after):
        if (frames := shape[0]) is None:
            raise ValueError(
                f"{name!r} has the shape {shape}, whose first axis varies in length, so its samples cannot be stacked"
            )
        before = before[1:]
    return f"C{sides}" if before else f"{sides}C" if after else sides, frames
