"""Ops that leave each value in its place: normalisations, clipping, NaN, dtypes and shapes.

Each also takes a field of numbers that is no image, such as a spectrum, if `fields` names it.
"""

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
from gpudata.ops.value_fields import Part, change_values, check_numeric
from gpudata.plans import steps
from indexers.base.arena import Array
from indexers.base.errors import suggestion
from indexers.contract import Blame, holds_pixels

if TYPE_CHECKING:
    from gpudata.randomness import Draws


_DTYPE_NAMES = ("float32", "float16", "bfloat16", "float64", "uint8", "uint16", "int16", "int32", "int64")
_FLOAT32 = np.dtype(np.float32)
_ARRAY_MODULES = {"torch": "torch", "cupy": "cupy", "jax": "jax.numpy", "jaxlib": "jax.numpy"}  # by an array's package

Reshaping = Callable[[tuple[int, ...]], tuple[int, ...]]


@dataclass(frozen=True, repr=False)
class Normalize(Op):
    """Give `(x * scale - mean) / std` as float32.

    mean, std: one number, or one for each channel.
    scale: a factor to apply first. Figures for data from 0 to 1, such as ImageNet's, need `scale=1/255` on 8-bit
        pictures, and leaving it out is an error.
    fields: it may also name numbers that are no image, such as a spectrum. Several means then go along a sample's last
        axis or its first, whichever has that length. The other ops on values do the same.
    """

    mean: Numbers
    std: Numbers
    scale: float = 1

    own_traits: ClassVar[Trait] = Trait.NORMALISES

    def check(self) -> None:
        means = [arg.finite("mean", one) for one in arg.numbers("mean", self.mean)]
        stds = [arg.positive("std", one) for one in arg.numbers("std", self.std)]
        arg.positive("scale", self.scale)
        if len({len(means), len(stds)} - {1}) > 1:
            raise ValueError(f"mean has {len(means)} numbers, but std has {len(stds)}")

    def apply(self, draft: Draft, draws: "Draws") -> None:
        values, images = self.values_and_images(draft)
        for name in values:
            _change_numbers(self, draft, name, lambda x, mean, std: (x * self.scale - mean) / std, self.mean, self.std)
        for image in images:
            mean = arg.per_channel(self.name, "mean", self.mean, image)
            std = arg.per_channel(self.name, "std", self.std, image)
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
        """A NumPy, CuPy, torch or JAX array of results in the original units.

        The channels are found by their count. `channel_axis` says where they are if another axis is as long.
        """
        mean, std = (_by_channel(self, values, one, channel_axis) for one in (self.mean, self.std))
        return (_as_array(values) * std + mean) / self.scale


@dataclass(frozen=True, repr=False)
class _Stretch(Op):
    scale: Numbers = 1
    operation: ClassVar[int]

    def check(self) -> None:
        for one in arg.numbers("scale", self.scale):
            arg.positive("scale", one)

    def in_stored_units(self, planes: Array) -> None:
        return None

    def apply(self, draft: Draft, draws: "Draws") -> None:
        values, images = self.values_and_images(draft)
        for name in values:
            _change_numbers(self, draft, name, lambda x, scale: self._stretched(x / scale), self.scale)
        for image in images:
            _normalise(image, self.operation, 1 / arg.per_channel(self.name, "scale", self.scale, image))

    @abstractmethod
    def _stretched(self, values: Array) -> Any: ...


class SignedLog(_Stretch):
    """Give `sign(x) * log(1 + |x| / scale)` as float32, which is linear near zero and logarithmic beyond `scale`.

    `scale` is one number, or one for each channel. `fields` may also name numbers that are no image.
    """

    operation = steps.SIGNED_LOG

    def inverse(self, values: Any, *, channel_axis: int | None = None) -> Any:
        """An array of results in the original units, as `Normalize.inverse` gives it."""
        library, scale = _library_of(values), _by_channel(self, values, self.scale, channel_axis)
        return library.sign(values) * library.expm1(library.abs(values)) * scale

    def _stretched(self, values: Array) -> Any:
        return np.sign(values) * np.log1p(np.abs(values))


class Asinh(_Stretch):
    """Give `asinh(x / scale)` as float32, which is linear near zero and logarithmic beyond `scale`.

    `scale` is one number, or one for each channel. `fields` may also name numbers that are no image.
    """

    operation = steps.ASINH

    def inverse(self, values: Any, *, channel_axis: int | None = None) -> Any:
        """An array of results in the original units, as `Normalize.inverse` gives it."""
        return _library_of(values).sinh(values) * _by_channel(self, values, self.scale, channel_axis)

    def _stretched(self, values: Array) -> Any:
        return np.arcsinh(values)


@dataclass(frozen=True, repr=False)
class DivideBy(Op):
    """Divide by the number in the field `divisor`, such as an exposure time, which gives float32.

    A divisor that is zero or not finite is an error. Each frame of a window is divided by its own, which takes further
    passes, so crop first. `fields` may also name numbers that are no image.
    """

    divisor: str

    def check(self) -> None:
        arg.field_name("divisor", self.divisor)

    def in_stored_units(self, planes: Array) -> None:
        return None

    def apply(self, draft: Draft, draws: "Draws") -> None:
        if self.divisor not in draft.values:
            raise ValueError(
                f"DivideBy: there is no value field {self.divisor!r}. {suggestion(self.divisor, draft.values)} "
                'A FITS keyword becomes one with fields={..., "exptime": "header/EXPTIME"}'
            )
        divisors = dense_values(draft, self.divisor)
        (values, images), each = self.values_and_images(draft), divisors.size // draft.count
        if divisors.dtype.kind not in "iuf" or any(each not in (1, image.field.frames) for image in images):
            found = draft.fields[self.divisor]
            raise ValueError(f"DivideBy: {self.divisor!r} is {found}, not one number, or one for each frame")
        divisors = divisors.astype(np.float64).reshape(-1, 1)
        if (bad := ~np.isfinite(divisors) | (divisors == 0)).any():
            cause = f"cannot divide by {self.divisor!r}, which is {divisors[bad][0]}"
            raise draft.error(self.divisor, bad.argmax() // each, cause, "Leave such samples out with where().")
        for name in values:
            self._divide_numbers(draft, name, divisors.reshape(draft.count, each))
        for image in images:
            if each > 1:
                image.scale_frames(1 / divisors, draft.job)
            _normalise(image, steps.SHIFT_SCALE, 0, 1 if each > 1 else 1 / divisors)

    def _divide_numbers(self, draft: Draft, name: str, divisors: Array) -> None:
        """Divide a value field by a number for each sample, or for each place on a sample's first axis."""
        check_numeric(self.name, draft, name)
        each = divisors.shape[1]
        for row, value in enumerate(draft.values[name] if each > 1 else ()):
            shape = (len(value),) if isinstance(value, list) else np.shape(value)
            if value is not None and shape[:1] != (each,):
                cause = f"{name!r} has the shape {shape}, but {self.divisor!r} has {each} numbers"
                raise draft.error(name, row, cause, "Divide by one number, or by one for each frame.")

        def divided(rows: Array, part: Part) -> Array:
            own = divisors[part.samples]
            if each == 1 or part.frame is not None:
                own = own[:, part.frame if each > 1 else 0]
            quotients: Array = (rows.astype(np.float64).T / own.T).T
            return quotients.astype(_FLOAT32)

        draft.rescaled.add(name)
        change_values(draft, name, _FLOAT32, divided)


@dataclass(frozen=True, repr=False)
class Clip(Op):
    """Hold values within `min` and `max`. NaN stays NaN.

    Give either or both, each as one number or one for each channel. `fields` may also name numbers that are no image.
    """

    min: Numbers | None = None
    max: Numbers | None = None

    def check(self) -> None:
        if self.min is None and self.max is None:
            raise ValueError("give min, max or both")
        lows, highs = (arg.numbers(name, bound) for name, bound in self._bounds().items())
        if len({len(lows), len(highs)} - {1}) > 1:
            raise ValueError(f"min has {len(lows)} numbers, but max has {len(highs)}")
        for low, high in zip(lows * len(highs), highs * len(lows), strict=True):
            if not low <= high:
                raise ValueError(f"(min, max) must be (lowest, highest), not {(low, high)!r}")

    def apply(self, draft: Draft, draws: "Draws") -> None:
        (values, images), bounds = self.values_and_images(draft), self._bounds()
        for name in values:
            _change_numbers(self, draft, name, _clipped, *bounds.values(), dtype=draft.fields[name].dtype)
        for image in images:
            image.plan.change_values(steps.CLIP, *(arg.per_channel(self.name, *one, image) for one in bounds.items()))

    def _bounds(self) -> dict[str, Numbers]:
        return {"min": -math.inf if self.min is None else self.min, "max": math.inf if self.max is None else self.max}


def _clipped(values: Array, low: Array, high: Array) -> Array:
    """Values within the bounds stay exact. Integers take the nearest to a bound that their dtype holds."""
    if values.dtype.kind in "iu":
        least, most = float(np.iinfo(values.dtype).min), np.nextafter(np.iinfo(values.dtype).max + 1.0, 0)
        ends = [np.rint(bound).clip(least, most).astype(values.dtype) for bound in (low, high)]
        return np.select([values < low, values > high], ends, values)
    return values.clip(low, high)


@dataclass(frozen=True, repr=False)
class FillNaN(Op):
    """Replace NaN by `value`, which is one number or one for each channel.

    mask: also give the boolean field `<name>_valid`, which is true where there was no NaN. It costs a second read of
        the crop, and follows its image's later geometry by nearest neighbour. For a mask that is false wherever a NaN
        had any weight, put `FillNaN` after the resampling.
    fields: it may also name masks, and numbers that are no image.
    """

    value: Numbers = 0
    _: KW_ONLY
    mask: bool = False

    def check(self) -> None:
        for one in arg.numbers("value", self.value):
            arg.number("value", one)
        if not isinstance(self.mask, bool):
            raise ValueError(f"mask must be True or False, not {self.mask!r}; the field is named <name>_valid")

    def apply(self, draft: Draft, draws: "Draws") -> None:
        values, images = self.values_and_images(draft)
        for name in values:
            dtype = draft.fields[name].dtype
            if self.mask:
                draft.add_value(valid_name := f"{name}_valid", draft.values[name], draft.fields[name])
                _change_numbers(self, draft, valid_name, lambda x: ~np.isnan(x), dtype=np.dtype(bool))
            if dtype.kind not in "biu":
                _change_numbers(
                    self, draft, name, lambda x, fill: np.where(np.isnan(x), fill, x), self.value, dtype=dtype
                )
        for image in images:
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
    """Set the dtype of the output. Images are rounded to an integer type, and held within its range.

    dtype: "float16", "bfloat16" (which needs the package ml_dtypes), "float32", "float64" or an integer type. Floats
        need a `FillNaN` before they can become integers.
    fields: it may also name masks, and numbers that are no image.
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
            change_values(draft, name, dtype, lambda rows, part: converted(rows, dtype, part.name, part.blame))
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
    image.plan.dtype, image.full_scale = _FLOAT32, None


def _change_numbers(
    op: Op, draft: Draft, name: str, change: Callable[..., Any], *arguments: Numbers, dtype: np.dtype[Any] | None = None
) -> None:
    """Apply `change(values, *arguments)` to a value field. Several numbers go along its last axis, or its first.

    Without a `dtype`, the result is float32 in other units.
    """
    field = draft.fields[name]
    if dtype is None:
        dtype = _FLOAT32
        draft.rescaled.add(name)
    check_numeric(op.name, draft, name)

    def along_channels(numbers: Numbers, shape: tuple[int, ...], blame: Blame) -> Array:
        array = np.array(numbers, np.float64, ndmin=1)
        declared = field.shape if field.shape is not None and len(field.shape) == len(shape) else shape
        ends = {0, len(shape) - 1} if shape else set()
        axes = [axis for axis in ends if shape[axis] == len(array) and declared[axis] is not None]
        if len(array) > 1 and len(axes) != 1:
            cause = f"{op.name} has {len(array)} numbers, and {name!r} has the shape {shape}"
            raise blame(0, cause, "Give one number, or as many as only its first or only its last axis has.")
        return array if len(array) == 1 else array.reshape(-1, *[1] * (len(shape) - 1 - axes[0]))

    def changed(rows: Array, part: Part) -> Array:
        return np.asarray(change(rows, *(along_channels(one, rows.shape[1:], part.blame) for one in arguments)), dtype)

    change_values(draft, name, dtype, changed)


def _by_channel(op: Op, values: Any, numbers: Numbers, channel_axis: int | None) -> Any:
    """One number as it is, or one for each channel as an array that broadcasts against `values`."""
    if len(each := arg.as_tuple(numbers)) == 1:
        return each[0]
    shape, library = tuple(np.shape(values)), _library_of(values)
    fitting = [axis for axis in range(-len(shape), len(shape)) if shape[axis] == len(each)]
    axes = [axis for axis in fitting if axis in ((-1, -3) if channel_axis is None else (channel_axis,))]
    if channel_axis is None and not axes:  # volumes with their channels first
        axes = [axis for axis in fitting if axis == -4]
    if len(axes) != 1:
        raise ValueError(
            f"{op.name}.inverse: say with channel_axis= which axis of {shape} has the {len(each)} channels"
        )
    where = {"device": values.device} if library.__name__ == "torch" else {}
    return library.asarray(np.array(each, np.float32).reshape(-1, *[1] * (len(shape[axes[0] :]) - 1)), **where)


def _as_array(values: Any) -> Any:
    return np.asarray(values) if _library_of(values) is np else values  # a tensor keeps its gradient


def _library_of(values: Any) -> Any:
    """The NumPy-like module of an array's own library."""
    package = type(values).__module__.partition(".")[0]
    return sys.modules[_ARRAY_MODULES.get(package, "numpy")]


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

    def _reshaped_rows(self, rows: Array, part: Part) -> Array:
        return rows.reshape(len(rows), *self._checked(rows.shape[1:], 0, part.blame))

    def _reshape_image(self, draft: Draft, image: ImageDraft) -> None:
        before: Reshaping = image.reshape or (lambda shape: shape)
        sizes = image.plan.full_sizes
        for row in np.unique(sizes, axis=0, return_index=True)[1].tolist():
            self._checked(before(image.field.shape_at(*sizes[row].tolist())), row, draft.blame(image.name))
        image.reshape = lambda shape: self._reshaped(before(shape))

    def _checked(self, shape: tuple[int, ...], row: int, blame: Blame) -> tuple[int, ...]:
        try:
            return self._reshaped(shape)
        except ValueError:
            cause = f"{self!r} does not fit the shape {shape}"
            raise blame(row, cause, "It is a sample's shape, without the batch axis.") from None


@dataclass(frozen=True, repr=False)
class Reshape(_Reshaping):
    """Give each sample a new `shape`, of which one length may be -1. `fields` may also name masks and values.

    It starts from the stored order of axes, and the loader's `layout` leaves the result alone. Geometry cannot follow
    it.
    """

    shape: int | Sequence[int]

    def check(self) -> None:
        if [arg.whole("shape", length, -1) for length in arg.as_tuple(self.shape)].count(-1) > 1:
            raise ValueError(f"only one length of {self.shape!r} may be -1")

    def _reshaped(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return np.broadcast_to(0, math.prod(shape)).reshape(self.shape).shape


@dataclass(frozen=True, repr=False)
class ExpandDims(_Reshaping):
    """Add an axis of length 1 to each sample, at `axis`. `fields` may also name masks and values.

    First or last on an image or volume without channels, that is its channel axis, and geometry may follow. Anywhere
    else it acts as a `Reshape`.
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
