"""The base class of ops, and helpers for lists of ops. An op is frozen data that prints as it is spelled."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, Flag, auto
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gpudata.hints import INSTEAD
from gpudata.ops.draft import Draft, ImageDraft
from indexers.base.arena import Array

if TYPE_CHECKING:
    from gpudata.randomness import Draws


class Trait(Flag):
    """The facts that other packages may ask of an op, in place of testing its class."""

    ENDS_PASS = auto()  # it needs the pixels that the ops before it make
    MIXES_SAMPLES = auto()  # a sample's result depends on the others in its batch
    WHOLE_BATCH = auto()  # it cannot be applied to only some samples of a batch
    USERS_CODE = auto()
    ON_HOST = auto()  # it and all ops before it run on the CPU
    CROPS = auto()
    NORMALISES = auto()  # it gives float32
    CASTS = auto()
    RECODES_LABELS = auto()
    MAKES_VIEWS = auto()
    PADS = auto()
    REORIENTS = auto()  # it mirrors or turns all samples alike
    MOVES_AT_RANDOM = auto()  # it shifts, mirrors, turns or warps each sample in its own way


@dataclasses.dataclass(frozen=True, repr=False)
class Op(ABC):
    """One step of a pipeline. This is the base class of all ops, and these are the arguments and rules that they share.

    fields: the fields that the op applies to. Without it, geometry moves every image, mask and box of a sample with one
        draw, ops on values and colours change every image, and ops on labels change the field `label`. Boxes, their
        masks and keypoints, and validity masks always follow the geometry of their image. Two ops draw independently,
        so the same op with different `fields` makes different views.
    of: for geometry, the image in whose pixels the sizes are given; by default the first. Fields of other resolutions
        keep their ratio to it, and crops and shifts snap to the coarsest grid. A crop or padding must be a whole number
        of pixels in every field, and the sizes must have a small ratio, up to eighths. A resize rounds the other
        fields' sizes.
    interpolation: "nearest", "bilinear" or "bicubic", with Pillow's weights. "nearest" takes the pixel under each
        output pixel's centre, which torchvision calls "nearest-exact". Bicubic on integers is clipped once, at the end.
        Masks always move by nearest neighbour. A resampled pixel is NaN if any pixel that has a weight in it is NaN, so
        put `FillNaN` first to keep such areas from growing.
    antialias: whether a resize widens its filter as far as it shrinks the image, as Pillow does.
    fill, mask_fill: what comes into view in images, and in masks. Each is one number or one for each channel, and may
        be NaN for floats. The masks of boxes and validity masks are always filled with 0.
    p: the probability that a sample gets the op. Each sample draws for itself.

    Sizes are (height, width). With three, (depth, height, width), `RandomCrop`, `CenterCrop` and `Resize` work on
    volumes in 3-D; other geometry treats every plane alike. Boxes are clipped to the view after each op, and dropped
    with their labels when nothing is left. A turned box becomes the upright box around it.

    An image keeps its dtype unless an op says otherwise. Between ops its values are float32, or float64 where float32
    cannot hold the source's. Integers are rounded and held within their range when they are written. Crops, flips and
    quarter turns copy bits, so only they keep integers beyond 2**53 exact. Ops on colours need to know white, which is
    255 for 8 bits, 65535 for 16 and 1 for floats, so they go before `Normalize`. A mean, range or histogram leaves NaN
    out, and is that of one frame or of one whole volume.

    A chain of ops runs as one pass over the pixels, up to an op that must see them, such as `Map` or `MixUp`.
    Resamplings in a row fold into one with the widest of their filters, which blurs less than running them in turn. A
    chain with at most one resampling agrees with its ops run one by one within 1 level, or 1e-5 of the range for
    floats. A longer one agrees within 2 levels on smooth images, away from their edges.
    """

    fields: str | Sequence[str] | None = dataclasses.field(default=None, kw_only=True)
    own_traits: ClassVar[Trait] = Trait(0)

    def __post_init__(self) -> None:
        for member in dataclasses.fields(self):  # so that lists from TOML and tuples from Python give equal ops
            object.__setattr__(self, member.name, _frozen(getattr(self, member.name)))
        try:
            if self.fields is not None and not (self.names and all(isinstance(name, str) for name in self.names)):
                raise ValueError(f"fields must be a name or a list of names, not {self.fields!r}")
            self.check()
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.name}: {error}") from None

    def __repr__(self) -> str:
        members = sorted(dataclasses.fields(self), key=lambda member: member.kw_only is True)
        given = [(member, getattr(self, member.name)) for member in members]
        arguments = [
            repr(value) if member.default is dataclasses.MISSING and not member.kw_only else f"{member.name}={value!r}"
            for member, value in given
            if value != member.default
        ]
        return f"{self.name}({', '.join(arguments)})"

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def label(self) -> str:
        """Its name in reports, with that of the user's function if it has one, as in "Map(blur)"."""
        if (function := getattr(self.function, "func", self.function)) is None:  # of a partial
            return self.name
        return f"{self.name}({getattr(function, '__name__', type(function).__name__)})"

    @property
    def names(self) -> tuple[str, ...]:
        """`fields`, as a tuple."""
        return (self.fields,) if isinstance(self.fields, str) else tuple(self.fields or ())

    @property
    def children(self) -> tuple["Op", ...]:
        """The ops that it holds."""
        return ()

    @property
    def view_ops(self) -> Mapping[str, Sequence["Op"]]:
        """The fields of views that it makes, each with the ops of its first view."""
        return {}

    @property
    def traits(self) -> Trait:
        """Its own traits and those of its children."""
        return self.own_traits | traits_of(self.children)

    @property
    def outputs_per_sample(self) -> int:
        """How often an epoch delivers each sample because of this op."""
        return 1

    @property
    def short_side(self) -> int | None:
        """For an op that resizes, how long a source's shorter side must be to lose it no detail."""
        return None

    @property
    def function(self) -> Callable[..., Any] | None:
        """The user's function that it calls."""
        return None

    @property
    def task(self) -> Callable[..., Any] | None:
        """The function that a worker process may run for each sample, if it has one."""
        return None

    def once_per_sample(self) -> "Op":
        """The same op with one output for each sample, that is, without `patches`."""
        return self

    def in_stored_units(self, planes: Array) -> Array | None:
        """Its output, given as (frames, channels, y, x), in the units of its input. None if there is no way back."""
        return planes

    def check(self) -> None:  # noqa: B027
        """Raise a ValueError for wrong arguments."""

    @abstractmethod
    def apply(self, draft: Draft, draws: "Draws") -> None:
        """Add its work to a batch in the making, with these random numbers."""

    def skip(self, draft: Draft) -> None:  # noqa: B027
        """Give a batch that did not draw this op the dtypes and shapes of one that did."""

    def images(self, draft: Draft, *, masks: bool = False) -> list[ImageDraft]:
        """The image fields that it applies to. Masks count if `masks` says so, or if `fields` names them."""
        values, images = self.values_and_images(draft, masks=masks)
        if values:
            raise self._no_image(draft, values)
        return images

    def values_and_images(self, draft: Draft, *, masks: bool = False) -> tuple[list[str], list[ImageDraft]]:
        """The names of the value fields that `fields` names, and the image fields that it applies to."""
        draft.check_names(self.name, self.names)
        usual = [name for name, image in draft.images.items() if masks or not image.is_mask]
        values = [name for name in self.names if name in draft.values]
        images = [draft.images[name] for name in self.names or usual if name in draft.images]
        if not values and not images:
            raise self._no_image(draft, self.names or list(draft.fields))
        for name in self.names:
            if name in draft.boxes and not (masks and draft.owner_of(name) in self.names):
                raise ValueError(
                    f"{self.name} cannot change the boxes {name!r}, which only follow the geometry of "
                    f"{draft.owner_of(name)!r}. Leave them out of fields="
                )
        return values, images

    def _no_image(self, draft: Draft, names: Sequence[str]) -> ValueError:
        found = ", ".join(f"{name!r} ({draft.fields[name]})" for name in names)
        likeliest = next((name for name in names if draft.fields[name].shape != ()), names[0])
        field = draft.fields[likeliest]
        cure = f"Declare one with fields={{{likeliest!r}: gd.Image()}}"
        if field.dtype.kind in "biuf" and len(field.shape or ()) < 2:
            cure = (
                f"If it is one that is stored flat, declare fields={{{likeliest!r}: gd.Image(shape=(height, width))}}. "
                f"A value op, such as Normalize, takes any numbers that it names, as with fields={likeliest!r}"
            )
        elif field.dtype.kind == "O":
            cure += ", and give it shape= and dtype= if it is stored flat"
        elif None in (field.shape or ())[:-2]:
            axes = '"DHW"' if len(field.shape or ()) == 3 else '"CDHW"' if (field.shape or (0,))[0] else '"DHWC"'
            cure = f"If it holds volumes, declare fields={{{likeliest!r}: gd.Image(axes={axes})}}"
        return ValueError(f"{self.name} finds no image in {found}. {cure}")


class LeftOut(Op):
    """An op that does nothing. It keeps another's place, so that the ops after it keep their draws."""

    def apply(self, draft: Draft, draws: "Draws") -> None:
        pass


def rewritten(value: Any, change: Callable[[Op], Op | None]) -> Any:
    """An op, or a nest of ops, with each replaced by `change(op)`. Where that is None, its children are rewritten."""
    if isinstance(value, Mapping):
        return {key: rewritten(part, change) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return tuple(rewritten(part, change) for part in value)
    if not isinstance(value, Op):
        return value
    members = {member.name: getattr(value, member.name) for member in dataclasses.fields(value)}
    return change(value) or dataclasses.replace(value, **rewritten(members, change))


def checked_ops(ops: Any) -> tuple[Op, ...]:
    """What a user gave as `ops`, one op or several, as a tuple. Anything else is a TypeError."""
    listed = (ops,) if isinstance(ops, Op) or callable(ops) else tuple(ops)
    for op in listed:
        if isinstance(op, type) and issubclass(op, Op):
            raise TypeError(f"{op!r} is no op. Call it, as in gd.{op.__name__}(...)")
        if not isinstance(op, Op):
            cure = "Use gpudata's, as gd.RandomCrop for torchvision's, or wrap a function in gd.Map or gd.MapBatch"
            raise TypeError(f"{op!r} is no op. {INSTEAD.get(type(op).__name__, cure)}")
    return listed


def displacer(ops: Sequence[Op]) -> str | None:
    """The name of the first op that leaves a sample's pixels where a model cannot be expected to put them back."""
    lasting = Trait.MOVES_AT_RANDOM | Trait.CROPS
    if any(op.short_side for op in all_ops(ops)):  # a margin that is resized cannot be told by the size
        lasting |= Trait.PADS
    return first_with(lasting, ops)


def first_with(traits: Trait, ops: Iterable[Op]) -> str | None:
    """The name of the first op that has any of these traits."""
    return next((op.name for op in ops if op.traits & traits), None)


def traits_of(ops: Iterable[Op]) -> Trait:
    """The traits that any of these ops has."""
    traits = Trait(0)
    for op in ops:
        traits |= op.traits
    return traits


def all_ops(ops: Iterable[Op]) -> Iterator[Op]:
    """These ops, each followed by those that it holds."""
    for op in ops:
        yield op
        yield from all_ops(op.children)


def _frozen(value: Any) -> Any:
    if isinstance(value, Enum):  # such as torchvision's InterpolationMode
        value = value.value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
