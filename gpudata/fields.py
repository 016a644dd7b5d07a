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
    """Declares a field of pixels, which geometry and value ops apply to. It is stored as a picture or as an array.

    Pictures, FITS images and npy files of two or more axes are images already. Other arrays are values until declared.

    feature: the stored name. By default it is the field's own name, or the only feature that there is. A list of names
        makes one image with the channels of them all, which must agree in size and dtype.
    axes: a letter for each axis of a stored array, such as "HW", "HWC" or "CHW". A first "T", as in "TCHW" or "THWC",
        is an axis of frames. Without it, the channels of three axes are the first or last axis, if that alone is no
        longer than 4. A shape cannot tell depth from channels, so a volume is always declared: "DHW", "CDHW" or "DHWC".
        Depth, height and width may vary from sample to sample, and channels and frames may not.
    dtype: the type to read raw bytes as, in its byte order, or to convert numbers to. A number that it cannot hold is a
        DataError.
    shape: the shape of one sample, for raw bytes or a flat list. One -1 is worked out from the size, and None is a
        length that varies. An encoded picture takes neither `dtype` nor `shape`.
    exif: whether to turn each picture upright, as its EXIF orientation says. With `annotations=`, a picture always lies
        as it was annotated.
    reduce: whether to decode a JPEG at 1/2, 1/4 or 1/8 of its size where the ops shrink it that much. This is faster,
        and changes its pixels.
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
    """Declares a field with a class number for each pixel. It takes the arguments of `Image`.

    A mask follows geometry by nearest neighbour, and value ops leave it alone. A grey picture keeps its one channel,
    and a palette PNG its indices.

    per: the name of a field of boxes, if the mask has a plane for each box. A plane is dropped along with its box. The
        planes are stored as an array (boxes, H, W), with axes="HWC" as (H, W, boxes), or as a list of pictures. Naming
        a mask in `Boxes(labels=)` means the same. Without boxes, a mask of axes="CHW" may also vary in its count of
        planes, if the loader's `ragged=` names it.
    """

    _: KW_ONLY
    per: str | None = None


@dataclass(frozen=True)
class Boxes:
    """Declares boxes that follow an image's geometry. They are delivered as float32 (x0, y0, x1, y1) in output pixels.

    The first pixel reaches from 0 to 1. A box that ends before it starts is a DataError. If no sample has the features,
    there is a warning, and every sample has no boxes.

    feature: one stored name with four numbers for each box, or four names, in the order of `format`.
    normalized: True if coordinates are stored as shares of the image's size, from 0 to 1, and False for pixels. Shares
        below -1 or above 2 are a DataError.
    format: the stored order: two corners ("xyxy", "yxyx"), a corner and the size ("xywh"), or the centre and the size
        ("cxcywh").
    labels: the fields that have an entry for each box. An entry is dropped when its box leaves the view.
    max_count: the count of boxes that each sample is padded to, unless the loader's `ragged=` names the field. The
        field `<name>_count` gives the true count.
    of: the image field that the boxes belong to; by default the first.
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
    """Declares points for each box. They are delivered as float32 (x, y) or (x, y, visibility) in output pixels.

    Coordinates are those of boxes, so a flip takes x to width - x. A point that leaves the view becomes (0, 0, 0), as
    in COCO. One without a visibility keeps its place outside the image.

    feature: one stored name with an array (boxes, points, 2 or 3), or a name each for x, y and perhaps the visibility.
    per: the field of boxes that they belong to. A box's points are dropped along with it.
    flip_pairs: the numbers of the points that trade places under any op that mirrors, such as the left and right eye.
        By default they are the pairs that the annotations give, if any.
    normalized: whether coordinates are stored as shares of the image's size, and not in pixels.
    shape: (points, 2) or (points, 3), for points that are stored as a flat list.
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
        """The `flip_pairs` in order and without repeats, checked against the count of points that a box has."""
        pairs = sorted({(int(min(pair)), int(max(pair))) for pair in self.flip_pairs if pair[0] != pair[1]})
        numbers = [number for pair in pairs for number in pair]
        if len(set(numbers) & set(range(count))) < len(numbers):
            raise ValueError(f"KeyPoints: flip_pairs must give each of 0 to {count - 1} at most one partner: {pairs}")
        return tuple(pairs)


@dataclass(frozen=True)
class Value:
    """Declares a field that ops leave alone unless they name it. An encoded picture that is declared so stays bytes.

    feature: the stored name, as in `Image`. The numbers of a list of names are stacked along a new first axis.
    dtype: the type to convert numbers to, or to read raw bytes as. A number that it cannot hold is a DataError.
    shape: the shape of one sample. One -1 is worked out from the size, and None is a length that varies.
    default: what stands in for a missing feature or an empty cell. Without it, a sample has None there, which is an
        error in a batch. A NaN that a CSV or Parquet file spells out is not an empty cell.
    classes: turns labels into int64 class numbers, and gives the field the classes' names. A list sets their order, and
        a label outside it is a DataError. True reads the label of every sample and sorts them, so declare it before
        splitting, and give a second dataset `classes=first.fields[name].classes`. Whole numbers are labels too, but a
        list of words only names the numbers from 0. A list of labels becomes an array. An empty label is missing, and
        takes `default`, which is a number or a label.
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
    """The stored features that `fields=` asks for. A declaration that names none means the field's own name."""
    if not isinstance(fields, Mapping):
        return (fields,) if isinstance(fields, str) else tuple(fields or ())
    names: list[str] = []
    for name, wanted in fields.items():
        feature = (wanted.feature or name) if isinstance(wanted, Declaration) else wanted
        names += feature if isinstance(feature, list | tuple) else [str(feature)]
    return tuple(names)


@dataclass(frozen=True)
class Field:
    """What a dataset says about one of its fields. Users read its attributes, and its methods are internal.

    kind: "image", "mask", "boxes", "keypoints" or "value".
    dtype: NumPy's type of its values, which is `object` for bytes and text.
    shape: the shape of one sample, with None for a length that varies. It is None if even the count of axes varies.
    axes: "HW", "HWC" or "CHW" for images and masks, and "DHW", "DHWC" or "CDHW" for volumes. C may stand for several
        axes. It is "NHW" for masks with a plane for each object, and None where the order is not known.
    frames: the length of a first axis, before `axes`, along which images are stacked, as in a window.
    encoded: whether it is stored as a picture file, such as a JPEG or a PNG.
    classes: the names of a label's values, where they are known.
    of, labels, max_count: as in `Boxes`.

    gpudata's own attributes are `reduce`, as in `Image`; `per`, the boxes for each of which it has an entry; and
    `flip_pairs`, as in `KeyPoints`.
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
        return " ".join(filter(None, (self.kind, self.dtype_name, shape)))

    @property
    def dtype_name(self) -> str:
        """Its dtype in a word. Objects are "text" where their format has marked them so, and otherwise "bytes"."""
        if self.dtype.kind != "O":
            return str(self.dtype)
        return "text" if "text" in (self.dtype.metadata or {}) else "bytes"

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
        """The order of an image's axes. Unknown axes count as channels first, which leaves the bytes in order."""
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
    """The field of masks that have a plane for each object."""
    return Field("mask", dtype, (None, None, None), axes=INSTANCE_AXES, per=per)


def with_labels(fields: Mapping[str, Field]) -> dict[str, Field]:
    """The fields, with each one that has a `per` added to the `labels` of those boxes."""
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
    """The `axes` and `frames` of a Field, from the axes that a user has declared for a shape."""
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
