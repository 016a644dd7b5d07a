"""Ops that leave each value in its place: normalisations, clipping, NaN, dtypes and shapes."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpudata.datasets.values import converted
from gpudata.ops import arguments as arg
from gpudata.ops.arguments import Numbers
from gpudata.ops.base import Op, Trait
from gpudata.ops.collating import dense_values
from gpudata.ops.draft import Draft, ImageDraft
from gpudata.ops.labels import change_values
from gpudata.plans import steps
from indexers.base.arena import Array
from indexers.base.errors import suggestion
from indexers.contract import Blame, holds_pixels

if TYPE_CHECKING:
    from gpudata.randomness import Draws


_DTYPE_NAMES = ("float32", "float16", "bfloat16", "float64", "uint8", "uint16", "int16", "int32", "int64")

Reshaping = Callable[[tuple[int, ...]], tuple[int, ...]]


@dataclass(frozen=True, repr=False)
class Normalize(Op):
    """`(x * scale - mean) / std` as float32. `mean` and `std` are one number, or one for each channel."""

    mean: Numbers
    std: Numbers
    scale: float = 1

    own_traits: ClassVar[Trait] = Trait.NORMALISES

    def check(self) -> None:
        means = [arg.number("mean", one) for one in arg.numbers("mean", self.mean)]
        stds = [arg.positive("std", one) for one in arg.numbers("std", self.std)]
        arg.positive("scale", self.scale)
        if len({len(means), len(stds)} - {1}) > 1:
            raise ValueError(f"mean has {len(means)} numbers, but std has {len(stds)}")

    def apply(self, draft: Draft, draws: "Draws") -> None:
        for image in self.images(draft):
            mean, std = (
                arg.per_channel(self.name, "mean", self.mean, image),
                arg.per_channel(self.name, "std", self.std, image),
            )
            unit_figures = 0 <= mean.min() <= mean.max() < 1 and std.max() <= 1 and (mean.any() or std.min() < 1)
            if image.full_scale == 255 and self.scale == 1 and unit_figures:
                raise ValueError(
                    f"Normalize: mean and std look like figures for 0-1 data, but {image.name!r} runs from 0 to 255. "
                    "Add scale=1/255"
                )
            _normalise(image, steps.SHIFT_SCALE, mean / self.scale, self.scale / std)

    def in_stored_units(self, planes: Array) -> Array | None:
        if np.broadcast(self.mean, self.std).size not in (1, planes.shape[1]):
            return None
        stored: Array = self.inverse(planes.astype(np.float32), channel_axis=1)
        return stored

    def inverse(self, values: Any, *, channel_axis: int | None = None) -> Any:
        """The values in their original units. `channel_axis` is needed only where the shape leaves it in doubt."""
        library = _library_of(values)
        mean, std = np.broadcast_arrays(
            np.array(self.mean, np.float32, ndmin=1), np.array(self.std, np.float32, ndmin=1)
        )
        if len(mean) == 1:
            values = np.asarray(values) if library is np else values  # a tensor keeps its gradient
            return (values * float(std[0]) + float(mean[0])) / self.scale
        shape = tuple(np.shape(values))
        axes = [
            axis
            for axis in ((-1, -3) if channel_axis is None else (channel_axis,))
            if shape[axis:][:1] == (len(mean),) and -axis <= len(shape)
        ]
        if len(axes) != 1:
            raise ValueError(
                f"Normalize.inverse: say with channel_axis= which axis of {shape} has the {len(mean)} channels"
            )
        where = {"device": values.device} if library.__name__ == "torch" else {}
        mean, std = (
            library.asarray(one.reshape(-1, *[1] * (len(shape[axes[0] :]) - 1)).copy(), **where) for one in (mean, std)
        )
        return (values * std + mean) / self.scale


@dataclass(frozen=True, repr=False)
class SignedLog(Op):
    """`sign(x) * log(1 + |x| / scale)` as float32: linear within `scale` of zero, logarithmic beyond."""

    scale: float = 1

    def check(self) -> None:
        arg.positive("scale", self.scale)

    def in_stored_units(self, planes: Array) -> None:
        return None

    def apply(self, draft: Draft, draws: "Draws") -> None:
        for image in self.images(draft):
            _normalise(image, steps.SIGNED_LOG, 1 / self.scale)

    def inverse(self, values: Any) -> Any:
        library = _library_of(values)
        return library.sign(values) * library.expm1(library.abs(values)) * self.scale


@dataclass(frozen=True, repr=False)
class Asinh(Op):
    """`asinh(x / scale)` as float32."""

    scale: float = 1

    def check(self) -> None:
        arg.positive("scale", self.scale)

    def in_stored_units(self, planes: Array) -> None:
        return None

    def apply(self, draft: Draft, draws: "Draws") -> None:
        for image in self.images(draft):
            _normalise(image, steps.ASINH, 1 / self.scale)

    def inverse(self, values: Any) -> Any:
        return _library_of(values).sinh(values) * self.scale


@dataclass(frozen=True, repr=False)
class DivideBy(Op):
    """Divide by the number in another field, such as an exposure time, giving float32."""

    divisor: str

    def in_stored_units(self, planes: Array) -> None:
        return None

    def apply(self, draft: Draft, draws: "Draws") -> None:
        if self.divisor not in draft.values:
            raise ValueError(
                f"DivideBy: there is no value field {self.divisor!r}. {suggestion(self.divisor, draft.values)} "
                'A FITS keyword becomes one with fields={..., "exptime": "header/EXPTIME"}'
            )
        divisors = dense_values(draft, self.divisor)
        images, each = self.images(draft), divisors.size // draft.count
        if divisors.dtype.kind not in "iuf" or any(each not in (1, image.field.frames) for image in images):
            found = draft.fields[self.divisor]
            raise ValueError(f"DivideBy: {self.divisor!r} is {found}, not one number, or one for each frame")
        divisors = divisors.astype(np.float64).reshape(-1, 1)
        if (bad := ~np.isfinite(divisors) | (divisors == 0)).any():
            cause = f"cannot divide by {self.divisor!r}, which is {divisors[bad][0]}"
            raise draft.error(self.divisor, bad.argmax() // each, cause, "Leave such samples out with where().")
        for image in images:
            if each > 1:
                image.scale_frames(1 / divisors, draft.job)
            _normalise(image, steps.SHIFT_SCALE, 0, 1 if each > 1 else 1 / divisors)


@dataclass(frozen=True, repr=False)
class Clip(Op):
    """Hold values within `min` and `max`. NaN stays NaN."""

    min: float | None = None
    max: float | None = None

    def check(self) -> None:
        if self.min is None and self.max is None:
            raise ValueError("give min, max or both")
        arg.interval("(min, max)", self._bounds())

    def apply(self, draft: Draft, draws: "Draws") -> None:
        for image in self.images(draft):
            image.plan.change_values(steps.CLIP, *self._bounds())

    def _bounds(self) -> tuple[float, float]:
        return -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max


@dataclass(frozen=True, repr=False)
class FillNaN(Op):
    """Put `value` where there is NaN. With `mask=True`, the boolean field `<name>_valid` says where there was none."""

    value: Numbers = 0
    _: KW_ONLY
    mask: bool = False

    def check(self) -> None:
        for one in arg.numbers("value", self.value):
            arg.number("value", one)
        if not isinstance(self.mask, bool):
            raise ValueError(f"mask must be True or False, not {self.mask!r}; the field is named <name>_valid")

    def apply(self, draft: Draft, draws: "Draws") -> None:
        for image in self.images(draft):
            if self.mask:
                valid = image.twin(f"{image.name}_valid")
                valid.plan.change_values(steps.VALID)
                valid.plan.dtype, valid.may_have_nan, valid.follows = np.dtype(bool), False, image.name
                valid.field = replace(image.field, kind="mask")
                draft.add_image(valid)
            if image.may_have_nan:
                image.plan.change_values(steps.FILL_NAN, arg.per_channel(self.name, "value", self.value, image))
                image.may_have_nan = False


@dataclass(frozen=True, repr=False)
class Cast(Op):
    """Set the output's dtype. Images are rounded to an integer type, and held within its range.

    `fields` may name masks and values too.
    """

    dtype: DTypeLike

    own_traits: ClassVar[Trait] = Trait.CASTS

    def check(self) -> None:
        name = str(self.dtype).removeprefix("torch.")
        try:
            dtype = _dtype_named(name if name.isalnum() else self.dtype)
        except TypeError:
            raise ValueError(f"there is no dtype {name!r}. {suggestion(name, _DTYPE_NAMES)}") from None
        if not holds_pixels(dtype) or dtype.kind == "b":
            raise ValueError(f"cannot cast to {dtype}. {suggestion('', _DTYPE_NAMES)}")
        object.__setattr__(self, "dtype", dtype.name)

    def apply(self, draft: Draft, draws: "Draws") -> None:
        dtype = _dtype_named(self.dtype)
        values, images = self.values_and_images(draft)
        for name in values:
            change_values(draft, name, dtype, lambda rows, blame, name=name: converted(rows, dtype, name, blame))  # type: ignore[misc]
        for image in images:
            if dtype.kind in "iu":
                if image.may_have_nan:
                    cure = f"FillNaN(fields={image.name!r})" if image.is_mask else "FillNaN"
                    raise ValueError(f"Cast: {image.name!r} may have NaN, which {dtype} cannot hold. Put {cure} first")
                image.round_to(dtype)
            image.plan.dtype = dtype


def _dtype_named(name: DTypeLike) -> np.dtype[Any]:
    if name == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401  # teaches NumPy the name
        except ImportError:
            raise ValueError("bfloat16 needs the package ml_dtypes: pip install ml_dtypes") from None
    return np.dtype(name).newbyteorder("=")


def _normalise(image: ImageDraft, operation: int, a: ArrayLike, b: ArrayLike = 0.0) -> None:
    image.plan.change_values(operation, a, b)
    image.plan.dtype, image.full_scale = np.dtype(np.float32), None


def _library_of(values: Any) -> Any:
    """The module whose functions keep `values` what and where it is."""
    package = type(values).__module__.partition(".")[0]
    return sys.modules[
        {"torch": "torch", "cupy": "cupy", "jax": "jax.numpy", "jaxlib": "jax.numpy"}.get(package, "numpy")
    ]


# Ops that change a sample's shape and leave its values in order.


class _Reshaping(Op):
    def apply(self, draft: Draft, draws: "Draws") -> None:
        values, images = self.values_and_images(draft)
        for name in values:
            change_values(draft, name, draft.fields[name].dtype, self._reshaped_rows)
        for image in draft.with_followers(images):
            self._reshape_image(draft, image)

    @abstractmethod
    def _reshaped(self, shape: tuple[int, ...]) -> tuple[int, ...]: ...

    def _reshaped_rows(self, rows: Array, blame: Blame) -> Array:
        return rows.reshape(len(rows), *self._checked(rows.shape[1:], 0, blame))

    def _reshape_image(self, draft: Draft, image: ImageDraft) -> None:
        before: Reshaping = image.reshape or (lambda shape: shape)
        for row in np.unique(image.plan.full_sizes, axis=0, return_index=True)[1].tolist():
            self._checked(
                before(image.field.shape_at(*image.plan.full_sizes[row].tolist())), row, draft.blame(image.name)
            )
        image.reshape = lambda shape: self._reshaped(before(shape))

    def _checked(self, shape: tuple[int, ...], row: int, blame: Blame) -> tuple[int, ...]:
        try:
            return self._reshaped(shape)
        except ValueError:
            raise blame(
                row, f"{self!r} does not fit the shape {shape}", "It is a sample's shape, without the batch axis."
            ) from None


@dataclass(frozen=True, repr=False)
class Reshape(_Reshaping):
    """Give each sample a new `shape`, of which one length may be -1. `fields` may name masks and values too.

    It has the last word on an image's shape: it starts from the stored order of axes, whatever the loader's layout.
    """

    shape: int | Sequence[int]

    def check(self) -> None:
        if [arg.whole("shape", length, -1) for length in arg.as_tuple(self.shape)].count(-1) > 1:
            raise ValueError(f"only one length of {self.shape!r} may be -1")

    def _reshaped(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return np.broadcast_to(0, math.prod(shape)).reshape(self.shape).shape


@dataclass(frozen=True, repr=False)
class ExpandDims(_Reshaping):
    """Add an axis of length 1 to each sample. `fields` may name masks and values too.

    First or last on an image or volume without channels it is the channel axis, and geometry may follow.
    Otherwise it is a Reshape.
    """

    axis: int = -1

    def check(self) -> None:
        arg.whole("axis", self.axis, -math.inf)

    def _reshaped(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(np.expand_dims(np.broadcast_to(0, shape), self.axis).shape)

    def _reshape_image(self, draft: Draft, image: ImageDraft) -> None:
        field = image.field
        rank = len(field.shape or ())
        is_bare = field.axes in ("HW", "DHW") and field.frames is None and image.reshape is None
        if is_bare and self.axis in (0, -rank - 1, rank, -1):
            draft.fields[image.name] = image.field = field.with_channels(1, first=self.axis in (0, -rank - 1))
        else:
            super()._reshape_image(draft, image)
