"""Keeping a header's world coordinates true when its pixels move (Greisen and Calabretta 2002, papers I and II)."""

import math
import re

import numpy as np

from indexers.base.arena import Array
from indexers.codecs.cards import Cards

_LINEAR = r"(?:CRPIX\d+|CRVAL\d+|CDELT\d+|CTYPE\d+|CROTA\d+|(?:PC|CD)\d+_\d+)([A-Z]?)"
_SIP = r"[AB]P?_(ORDER|DMAX|\d+_\d+)"  # polynomials around CRPIX, which a shift leaves true
_TIED_TO_PIXELS = (  # look-up tables, plate solutions and old spellings
    r"(C[PQ]DIS|C[PQ]ERR|D[PQ]\d|D2IM[A-Z]*|CNPIX|AMD[XY]|PPO|PLT[A-Z]+|[XY]PIXELSZ|AXISCORR)\d*[A-Z]?|(PC|CD)\d{6}|"
    r"WAT\d_\d+"
)
_OF_THE_WORLD = r"(CUNIT\d+|CNAME\d+|CRDER\d+|CSYER\d+|P[VS]\d+_\d+|WCSAXES|WCSNAME|LONPOLE|LATPOLE)[A-Z]?"
_SECTIONS = r"LTV\d|LTM\d_\d|(DATA|TRIM|BIAS|CCD|DET|AMP)SEC"  # IRAF's places in pixels


def follow(cards: Cards, to_source: Array | None) -> bool:
    """Make a header describe the image that is taken from its own through a matrix, or in an unknown way.

    The matrix maps (y, x, 1), with pixel edges at whole numbers. False means that the WCS had to be removed.
    """
    if to_source is not None and np.array_equal(to_source, np.eye(3)):
        return True
    cards.remove(_SECTIONS)
    if to_source is not None and not cards.matching(_TIED_TO_PIXELS):
        linear, shift = to_source[1::-1, 1::-1], to_source[1::-1, 2]
        if np.array_equal(linear, np.eye(2)) or not cards.matching(_SIP):
            try:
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


def _rotation(cards: Cards) -> float:
    """From the first axis to the second, in radians. It is the latitude's CROTA that counts."""
    latitude_first = re.match(r"DEC-|.LAT|..LT", str(cards.get("CTYPE1")))
    return math.radians(-cards.number("CROTA1", 0) if latitude_first else cards.number("CROTA2", 0))


def _set(cards: Cards, keyword: str, value: float) -> None:
    if not math.isfinite(value):
        raise ValueError(f"{keyword} is not finite")
    cards.set(keyword, float(value) + 0.0)
