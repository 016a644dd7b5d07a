"""Checks of ops' arguments, which are read as torchvision reads them. A ValueError names the wrong argument."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from gpudata.ops.draft import ImageDraft
from gpudata.plans import steps
from indexers.base.arena import Array
from indexers.base.errors import suggestion

T = TypeVar("T")
Size = int | Sequence[int]
Numbers = float | Sequence[float]

_FILTERS = {
    "nearest": steps.NEAREST,
    "nearest-exact": steps.NEAREST,
    "bilinear": steps.BILINEAR,
    "trilinear": steps.BILINEAR,
    "bicubic": steps.BICUBIC,
}
BORDERS = {"constant": steps.FILL, "edge": steps.EDGE, "reflect": steps.REFLECT, "symmetric": steps.SYMMETRIC}


def as_tuple(value: T | Sequence[T]) -> tuple[T, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)  # type: ignore[return-value]


def whole(name: str, value: Any, least: float = 1) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        bound = f" of at least {least}" if math.isfinite(least) else ""
        raise ValueError(f"{name} must be a whole number{bound}, not {value!r}")
    return int(value)


def wholes(name: str, value: Any, least: float = 1) -> list[int]:
    """An argument that is one whole number, or several."""
    return [whole(name, one, least) for one in as_tuple(value) or [value]]


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if not isinstance(value, int | float) or not low <= value <= high:
        bounds = "" if (low, high) == (-math.inf, math.inf) else f" from {low:g} to {high:g}"
        raise ValueError(f"{name} must be a number{bounds}, not {value!r}")
    return value


def finite(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if math.isinf(number(name, value, low, high)):
        raise ValueError(f"{name} must be finite, not {value!r}")
    return float(value)


def field_name(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be the name of a field, not {value!r}")


def positive(name: str, value: Any) -> float:
    if not 0 < number(name, value) < math.inf:
        raise ValueError(f"{name} must be above zero, not {value!r}")
    return float(value)


def numbers(name: str, value: Any) -> tuple[float, ...]:
    """An argument that is one number, or one for each channel. NaN counts as a number."""
    if not as_tuple(value) or not all(isinstance(one, int | float) for one in as_tuple(value)):
        raise ValueError(f"{name} must be a number, or one for each channel, not {value!r}")
    return as_tuple(value)


def height_width(name: str, size: Size) -> tuple[int, int]:
    lengths = as_tuple(size)
    if len(lengths) not in (1, 2):
        raise ValueError(f"{name} must be one number or (height, width), not {size!r}")
    return whole(name, lengths[0]), whole(name, lengths[-1])


def sides(name: str, size: Size) -> tuple[int, ...]:
    """(height, width), or (depth, height, width) from three numbers."""
    lengths = as_tuple(size)
    if len(lengths) not in (1, 2, 3):
        raise ValueError(f"{name} must be one number, (height, width) or (depth, height, width), not {size!r}")
    return tuple(whole(name, length) for length in (lengths * 2 if len(lengths) == 1 else lengths))


def interval(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> tuple[float, float]:
    is_pair = isinstance(value, tuple) and len(value) == 2
    if not is_pair or finite(name, value[0], low, high) > finite(name, value[1], low, high):
        raise ValueError(f"{name} must be (lowest, highest), not {value!r}")
    return value[0], value[1]


def spread(
    name: str, value: Numbers, centre: float = 0, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float]:
    """An interval, or one number for how far it reaches either side of `centre`."""
    if isinstance(value, tuple):
        return interval(name, value, low, high)
    reach = finite(name, value, 0, high)
    return max(centre - reach, low), centre + reach


def margins(padding: Size) -> tuple[int, int, int, int]:
    """(top, left, bottom, right) from one number, (x, y) or (left, top, right, bottom)."""
    given = [whole("padding", amount, 0) for amount in as_tuple(padding)]
    if len(given) not in (1, 2, 4):
        raise ValueError(f"padding must be one number, (x, y) or (left, top, right, bottom), not {padding!r}")
    left, top, right, bottom = given * (4 // len(given))
    return top, left, bottom, right


def choice(name: str, value: Any, options: Mapping[str, T]) -> T:
    word = str(getattr(value, "value", value))  # torchvision's enums
    if word not in options:
        raise ValueError(f"there is no {name} {word!r}. {suggestion(word, options)}")
    return options[word]


def filter_of(interpolation: Any) -> int:
    """The filter of `gpudata.plans.steps` that an `interpolation` names."""
    return choice("interpolation", interpolation, _FILTERS)


def fills(fill: Any, mask_fill: Any) -> None:
    numbers("fill", fill)
    numbers("mask_fill", mask_fill)


def one_of(choices: Array, uniform: Array) -> Array:
    """The choice that each number in [0, 1) falls on, if all are as likely."""
    chosen: Array = choices[(uniform * len(choices)).astype(np.int64)]
    return chosen


def between(bounds: tuple[float, float], uniform: Array) -> Array:
    """Numbers in [0, 1), spread over the bounds."""
    return bounds[0] + (bounds[1] - bounds[0]) * uniform


def per_channel(user: str, name: str, value: Numbers, image: ImageDraft) -> Array:
    """An argument as an array, with one number for all of an image's channels or one for each."""
    values = np.array(as_tuple(value), np.float64)
    if len(values) > 1:
        image.need_axes(user)
        if len(values) != image.plan.channels:
            raise ValueError(
                f"{user}: {name} has {len(values)} numbers, but {image.name!r} has {image.plan.channels} channels. "
                "Give one number, or narrow the op with fields="
            )
    return values


def fill_for(user: str, name: str, value: Numbers, image: ImageDraft) -> Array:
    """The same for a fill, which the image's dtype must hold. A NaN in it is noted on the image."""
    values, dtype = per_channel(user, name, value, image), image.plan.dtype
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not all(low <= one <= high for one in values.tolist()):
            raise ValueError(f"{user}: {image.name!r} is {dtype}, which cannot hold {name}={value!r}. Cast it first")
    elif np.isnan(values).any():
        image.may_have_nan = True
    return values
