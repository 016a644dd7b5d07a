"""A header's world coordinates: what part of the sky they show, and keeping them true when the pixels move.

The formulas are those of Greisen and Calabretta 2002, papers I and II.
"""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Array
from indexers.codecs.cards import Cards

_LINEAR = r"(?:CRPIX\d+|CRVAL\d+|CDELT\d+|CTYPE\d+|CROTA\d+|(?:PC|CD)\d+_\d+)([A-Z]?)"
_SIP = r"[AB]P?_(ORDER|DMAX|\d+_\d+)"  # polynomials around CRPIX, which follow shifts, flips and scalings
_TIED_TO_PIXELS = (  # look-up tables, plate solutions and old spellings
    r"(C[PQ]DIS|C[PQ]ERR|D[PQ]\d|D2IM[A-Z]*|CNPIX|AMD[XY]|PPO|PLT[A-Z]+|[XY]PIXELSZ|AXISCORR)\d*[A-Z]?|(PC|CD)\d{6}|"
    r"WAT\d_\d+"
)
_OF_THE_WORLD = r"(CUNIT\d+|CNAME\d+|CRDER\d+|CSYER\d+|P[VS]\d+_\d+|WCSAXES|WCSNAME|LONPOLE|LATPOLE)[A-Z]?"
_SECTIONS = r"LTV\d|LTM\d_\d|(DATA|TRIM|BIAS|CCD|DET|AMP)SEC"  # IRAF's places in pixels
_AXIS_KEYWORDS = ("NAXIS", "ZNAXIS", "CDELT", "CRPIX", "CRVAL", "CUNIT", "CTYPE", "PC1_", "PC2_", "CD1_", "CD2_")
# The keywords that sum up an image's values: the standard's two, and those of the JSOC's solar archives.
STATISTICS = r"DATA(MIN|MAX|MEAN|MEDN|RMS|SKEW|KURT|CENT|P\d\d|(MIN|MAX|MEA|MED|RMS|SKE|KUR)2)"
VIEW_KEYWORDS = ("CROTA2", "CROTA", *(f"{stem}{axis}" for stem in _AXIS_KEYWORDS for axis in "12"))
ARCSECONDS = {"deg": 3600, "degree": 3600, "degrees": 3600, "arcmin": 60, "arcsec": 1, "mas": 1e-3, "rad": 206264.8}


def follow(cards: Cards, to_source: Array | None) -> bool:
    """Make a header describe the image that is taken from its own through a matrix, or in an unknown way.

    The matrix maps (y, x, 1), with pixel edges at whole numbers. False means that the WCS had to be removed.
    """
    if to_source is not None and np.array_equal(to_source, np.eye(3)):
        return True
    cards.remove(_SECTIONS)
    _follow_disc(cards, to_source)
    if to_source is not None and not cards.matching(_TIED_TO_PIXELS):
        linear, shift = to_source[1::-1, 1::-1], to_source[1::-1, 2]
        if not (linear[0, 1] or linear[1, 0]) or not cards.matching(_SIP):
            try:
                _scale_polynomials(cards, linear[0, 0], linear[1, 1])
                for letter in sorted({match[1] for match in cards.matching(_LINEAR)}):
                    _move(cards, letter, linear, shift)
            except ValueError:  # a card that should be a number is none
                pass
            else:
                return True
    before = len(cards.entries)
    cards.remove("|".join([_LINEAR, _SIP, _TIED_TO_PIXELS, _OF_THE_WORLD]))
    return len(cards.entries) == before


def fits_shape(cards: Cards, shape: tuple[int, ...]) -> bool:
    """Whether a header was written for pixels in this shape."""
    lengths = [cards.get(f"NAXIS{axis}") or 1 for axis in range(1, max(len(shape), int(cards.number("NAXIS", 0))) + 1)]
    return lengths == [*reversed(shape), *[1] * (len(lengths) - len(shape))]


def set_shape(cards: Cards, shape: tuple[int, ...]) -> None:
    """Make a header that of pixels in this shape. Any further axes stay, with a length of 1."""
    count = max(len(shape), int(cards.number("NAXIS", 0)))
    cards.set("NAXIS", count)
    for axis, length in enumerate([*reversed(shape), *[1] * (count - len(shape))], 1):
        cards.set(f"NAXIS{axis}", length)


def follow_planes(cards: Cards, first: int, step: float) -> None:
    """Make a cube's header describe planes that begin at its plane `first`, and are each `step` of its own thick."""
    for letter in sorted({match[1] for match in cards.matching(r"(?:CRPIX|CRVAL|CTYPE)3([A-Z]?)")}):
        _set(cards, f"CRPIX3{letter}", (cards.number(f"CRPIX3{letter}", 0) - 0.5 - first) / step + 0.5)
        if step != 1:
            keywords = {match[0] for match in cards.matching(rf"(PC|CD)\d+_3{letter}")}
            if cards.matching(rf"PC\d+_\d+{letter}"):
                keywords.add(f"PC3_3{letter}")
            for keyword in sorted(keywords) or [f"CDELT3{letter}"]:
                _set(cards, keyword, cards.number(keyword, 1) * step)


def keep_axes(cards: Cards, count: int) -> None:
    """Remove from a header all axes but its first `count`."""
    axis = rf"(?:[{count + 1}-9]|\d\d+)"
    cards.remove(rf"(NAXIS|C(RPIX|RVAL|DELT|TYPE|ROTA|UNIT|NAME|RDER|SYER)){axis}[A-Z]?|WCSAXES[A-Z]?")
    cards.remove(rf"((PC|CD|PV|PS){axis}_\d+|(PC|CD)\d+_{axis})[A-Z]?")
    cards.set("NAXIS", count)


def needs_other_hdus(cards: Cards) -> bool:
    """Whether its WCS has look-up tables, which lie in extensions of their own."""
    kinds = (str(cards.get(match[0])).upper() for match in cards.matching(r"(C[PQ]DIS|D2IMDIS|CTYPE)\d+[A-Z]?"))
    return any(kind.endswith(("LOOKUP", "-TAB")) for kind in kinds)


def take_slice(cards: Cards, axis: int, slot: int) -> None:
    """Make a header describe one slice along its last axis, which keeps its place in the world."""
    cards.set(f"NAXIS{axis}", 1)
    for letter in sorted({match[1] for match in cards.matching(rf"(?:CRPIX|CRVAL|CTYPE){axis}([A-Z]?)")}):
        if isinstance(reference := cards.get(f"CRPIX{axis}{letter}") or 0.0, int | float):
            cards.set(f"CRPIX{axis}{letter}", float(reference - slot))


def _move(cards: Cards, letter: str, linear: Array, shift: Array) -> None:
    """Move one system. In FITS's (x, y), a source pixel is `linear @ (pixel - 0.5) + shift + 0.5`."""
    reference = np.array([cards.number(f"CRPIX{axis}{letter}", 0) for axis in (1, 2)])
    for axis, value in enumerate(np.linalg.solve(linear, reference - 0.5 - shift) + 0.5, 1):
        _set(cards, f"CRPIX{axis}{letter}", value)
    if np.array_equal(linear, np.eye(2)):
        return
    # PC comes before CD, and both before CROTA.
    prefix = "CD" if cards.matching(rf"CD\d+_\d+{letter}") and not cards.matching(rf"PC\d+_\d+{letter}") else "PC"
    rows = {int(match[1]) for match in cards.matching(rf"{prefix}(\d+)_\d+{letter}")}
    steps = [cards.number(f"CDELT{axis}{letter}", 1) for axis in (1, 2)]
    angle = 0 if rows or letter else _rotation(cards)
    upright = not linear[0, 1] and not linear[1, 0]
    if not rows and upright and (not angle or linear[0, 0] == linear[1, 1]):
        for axis in (1, 2):
            _set(cards, f"CDELT{axis}{letter}", steps[axis - 1] * linear[axis - 1, axis - 1])
        return
    if angle and not all(steps):
        raise ValueError("CDELT is zero")
    sine, cosine, ratio = math.sin(angle), math.cos(angle), steps[1] / steps[0] if angle else 1
    defaults = {1: (cosine, -sine * ratio), 2: (sine / ratio, cosine)} if prefix == "PC" else {}
    for row in sorted(rows | {1, 2}):
        keywords = [f"{prefix}{row}_{column}{letter}" for column in (1, 2)]
        old = [cards.number(*pair) for pair in zip(keywords, defaults.get(row, (0, 0)), strict=True)]
        for keyword, value in zip(keywords, old @ linear, strict=True):
            _set(cards, keyword, value)
    if prefix == "PC":
        cards.remove(rf"CD\d+_\d+{letter}")
    if not letter:
        cards.remove(r"CROTA\d*")


def _follow_disc(cards: Cards, to_source: Array | None) -> None:
    """Move the Sun's radius and centre, which some archives give in pixels. What cannot follow is removed.

    The JSOC has R_SUN, and beside it X0 and Y0, which count from 0. SOLAR_R is in pixels only for EIT.
    """
    if not (radii := [match[0] for match in cards.matching("R_SUN|SOLAR_R")]):
        return
    if not str(cards.get("INSTRUME")).startswith("EIT"):
        radii = [keyword for keyword in radii if keyword != "SOLAR_R"]
    centre = ["X0", "Y0"] if "R_SUN" in radii and cards.matching("[XY]0") else []
    moved = dict.fromkeys([*radii, *centre], math.nan)
    if to_source is not None:
        linear, shift = to_source[1::-1, 1::-1], to_source[1::-1, 2]
        with suppress(ValueError):  # a card that should be a number is none
            longest, shortest = np.linalg.svd(linear, compute_uv=False)
            if math.isclose(longest, shortest, rel_tol=1e-6):  # or else the disc is no circle
                moved |= {keyword: cards.number(keyword, math.nan) / longest for keyword in radii}
            if centre:
                old = np.array([cards.number(keyword, math.nan) for keyword in centre])
                moved |= zip(centre, np.linalg.solve(linear, old + 0.5 - shift) - 0.5, strict=True)
    for keyword, value in moved.items():
        if math.isfinite(value):
            _set(cards, keyword, value)
        else:
            cards.remove(keyword)


def _scale_polynomials(cards: Cards, step_x: float, step_y: float) -> None:
    """Make SIP's corrections take and give distances in pixels that are so many of the old ones wide and high."""
    if step_x == step_y == 1:
        return
    cards.remove("[AB]P?_DMAX")
    for keyword, axis, x, y in (match.group(0, 1, 2, 3) for match in cards.matching(r"([AB])P?_(\d)_(\d)")):
        factor = step_x ** int(x) * step_y ** int(y) / (step_x if axis == "A" else step_y)
        _set(cards, keyword, cards.number(keyword, 0) * factor)


def _rotation(cards: Cards) -> float:
    """From the first axis to the second, in radians. It is the latitude's CROTA that counts."""
    latitude_first = re.match(r"DEC-|.LAT|..LT", str(cards.get("CTYPE1")))
    return math.radians(-cards.number("CROTA1", 0) if latitude_first else cards.number("CROTA2", 0))


def _set(cards: Cards, keyword: str, value: float) -> None:
    if not math.isfinite(value):
        raise ValueError(f"{keyword} is not finite")
    cards.set(keyword, float(value) + 0.0)


class View(NamedTuple):
    """The part of the sky that an image shows, in arcseconds. What its header does not say is NaN.

    handedness: 1 or -1, which a mirror image has the other of.
    """

    roll: float
    handedness: float
    size: Array
    centre: Array
    system: str


def view_of(header: Mapping[str, Any]) -> View:
    """The view of an image, from the VIEW_KEYWORDS that its header has."""
    numbers = {key: value for key, value in header.items() if isinstance(value, int | float)}

    def pair(stem: str, default: float = math.nan) -> Array:
        return np.array([numbers.get(f"{stem}{axis}", default) for axis in "12"], np.float64)

    system = str(header.get("CTYPE1", "")).partition("-")[0].upper()
    usual = "arcsec" if system in ("HPLN", "SOLAR", "SOLAR_X", "SOLARX") else "deg" if system else ""
    unit = ARCSECONDS.get(str(header.get("CUNIT1", usual)).strip().lower(), math.nan)
    matrix, lengths = _matrix(numbers) * unit, pair("ZNAXIS" if "ZNAXIS1" in numbers else "NAXIS")
    size, offset = np.hypot(*matrix) * lengths, (lengths + 1) / 2 - pair("CRPIX")
    centre = pair("CRVAL", 0) * unit
    if (np.abs(offset) <= lengths).all() and size.max() < 2 * ARCSECONDS["deg"]:  # the sky is flat enough there
        centre += matrix @ offset / [math.cos(math.radians(centre[1] / ARCSECONDS["deg"])), 1]
    else:
        centre[:] = math.nan
    handedness = np.sign(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0])
    return View(_roll(numbers), handedness, np.where(size > 0, size, math.nan), centre, system)


def _matrix(header: Mapping[str, float]) -> Array:
    """The matrix from steps in pixels to steps on the sky."""
    if "CD1_1" in header or "CD2_1" in header:
        return np.array([[header.get(f"CD{row}_{column}", 0.0) for column in "12"] for row in "12"])
    steps = np.diag([header.get("CDELT1", math.nan), header.get("CDELT2", math.nan)])
    if any(key.startswith("PC") for key in header):
        return steps @ [[header.get(f"PC{row}_{column}", float(row == column)) for column in "12"] for row in "12"]
    angle = math.radians(header.get("CROTA2", header.get("CROTA", 0)))
    turned: Array = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) @ steps
    return turned


def _roll(header: Mapping[str, float]) -> float:
    """The turn of the second axis in degrees, as CROTA2 counts it, or NaN for an image without coordinates."""
    step_x, step_y = header.get("CDELT1", 1), header.get("CDELT2", 1)
    if "PC1_2" in header or "PC2_2" in header:
        return math.degrees(math.atan2(-step_x * header.get("PC1_2", 0), step_y * header.get("PC2_2", 1)))
    if "CD1_2" in header or "CD2_2" in header:
        return math.degrees(math.atan2(-header.get("CD1_2", 0), header.get("CD2_2", 0)))
    return header.get("CROTA2", header.get("CROTA", 0 if "CDELT2" in header else math.nan)) + 180 * (step_y < 0)
