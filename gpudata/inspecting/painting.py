"""From planes of numbers to small pictures."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from indexers.base.arena import Array

Colour = tuple[int, int, int]

SIDE = 256  # of the square that a picture is fitted into
NAN_COLOUR = (250, 200, 0)  # on neither scale

_GREYS = ((0, 0, 0), (255, 255, 255))
_BLUE_TO_RED = ((8, 48, 120), (70, 140, 205), (247, 247, 247), (225, 100, 75), (125, 0, 25))
_TAILS = (0.2, 99.8)  # percentiles, so that a few hot pixels do not set the scale
_SIGNED_SHARE = 0.1  # of the stronger sign's reach, which the weaker must have; noise around a dark level has less
_MOST_VALUES = 2**18  # to take percentiles of
_GOLDEN = 0.61803398875
_MASK_OPACITY = 0.65
_IGNORED = (-1, 255)  # what masks use for "no class"


@dataclass(frozen=True)
class Scale:
    """Values from `low` to `high` as greys, or if they are signed from blue over white at zero to red."""

    low: float
    high: float
    signed: bool = False

    @classmethod
    def fitted(cls, values: Array, signed: bool | None = None) -> "Scale":
        """A scale that suits these values. With `signed=None`, they also decide whether it is signed."""
        finite = values[np.isfinite(values)]
        if not finite.size:
            return cls(0, 1)
        some = finite[:: finite.size // _MOST_VALUES | 1].astype(np.float64)
        low, high = np.percentile(some, _TAILS).tolist()
        if low == high:  # sparse, or constant
            low, high = float(finite.min()), float(finite.max())
        reach = max(-low, high)
        if low < 0 and (min(-low, high) >= _SIGNED_SHARE * reach if signed is None else signed):
            return cls(-reach, reach, True)
        return cls(low, high) if low < high else cls(min(low, 0), max(high, 0) if high else 1)

    def levels(self, values: Array) -> Array:
        """The values as levels from 0 to 255, with NaN at 0."""
        with np.errstate(over="ignore", invalid="ignore"):
            shares = (values.astype(np.result_type(values.dtype, np.float32)) - self.low) / (self.high - self.low)
        levels: Array = (np.nan_to_num(shares.clip(0, 1)) * 255 + 0.5).astype(np.uint8)
        return levels

    def colours(self) -> Array:
        """The colour of each level, as uint8 (256, 3)."""
        stops = np.array(_BLUE_TO_RED if self.signed else _GREYS)
        places = np.linspace(0, 255, len(stops))
        return np.column_stack([np.interp(range(256), places, part) for part in stops.T]).round().astype(np.uint8)


def fitted_size(height: int, width: int) -> tuple[int, int]:
    """The size at which a picture is drawn, as Pillow's (width, height)."""
    zoom = SIDE / max(height, width)
    return max(round(width * zoom), 1), max(round(height * zoom), 1)


def painted(channels: Array, scale: Scale) -> Image.Image:
    """One plane in the scale's colours, or three as red, green and blue. Even a single NaN shows."""
    size = fitted_size(*channels.shape[1:])
    way = Image.Resampling.NEAREST if max(channels.shape[1:]) <= SIDE else Image.Resampling.BOX
    levels = np.dstack([np.asarray(Image.fromarray(scale.levels(plane)).resize(size, way)) for plane in channels])
    pixels = scale.colours()[levels[..., 0]] if len(channels) == 1 else levels
    if channels.dtype.kind not in "biu" and (gaps := np.isnan(channels).any(0)).any():
        pixels[np.asarray(Image.fromarray(gaps.astype(np.float32)).resize(size, way)) > 0] = NAN_COLOUR
    return Image.fromarray(pixels)


def painted_mask(plane: Array, under: Image.Image | None) -> Image.Image:
    """Each class in its colour, over a grey copy of the picture where that has the same outline. Class 0 is clear."""
    small = _thinned(plane)
    values, places = np.unique(small, return_inverse=True)
    colours = np.array([class_colour(value) for value in values.tolist()])[places.reshape(small.shape)]
    return _laid_over(under, colours, small != 0)


def painted_objects(masks: Array, own_colours: Sequence[Colour], under: Image.Image | None) -> Image.Image:
    """Masks of (objects, H, W) over the picture. Small ones lie on top, and each has a white rim."""
    small = _thinned(masks) != 0
    colours = np.zeros((*small.shape[1:], 3))
    for number in np.argsort(-small.sum(axis=(1, 2)), kind="stable").tolist():
        around = np.pad(small[number], 1, "edge")
        colours[small[number]] = 255
        colours[around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]] = own_colours[number]
    return _laid_over(under, colours, small.any(axis=0))


def _thinned(planes: Array) -> Array:
    """The pixels of the last two axes that a picture of them shows."""
    size = planes.shape[-2:]
    pairs = zip(fitted_size(*size)[::-1], size, strict=True)
    rows, columns = (((np.arange(new) + 0.5) * old / new).astype(int) for new, old in pairs)
    return planes[..., rows[:, np.newaxis], columns]


def _laid_over(under: Image.Image | None, colours: Array, is_set: Array) -> Image.Image:
    height, width = is_set.shape
    if under is None or np.abs(np.subtract(under.size, (width, height))).max() > 2:
        grey, opacity = np.zeros((height, width)), 1.0
    else:
        grey, opacity = 0.7 * np.asarray(under.convert("L").resize((width, height))), _MASK_OPACITY
    weights = opacity * is_set[..., np.newaxis]
    return Image.fromarray((weights * colours + (1 - weights) * grey[..., np.newaxis]).astype(np.uint8))


def class_colour(value: float) -> Colour:
    """The colour of a class. Neighbouring numbers get distant hues."""
    if not np.isfinite(value):
        return NAN_COLOUR
    if value in _IGNORED:
        return 225, 225, 225
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((0.73 + value * _GOLDEN) % 1, 0.75, 1))
    return red, green, blue
