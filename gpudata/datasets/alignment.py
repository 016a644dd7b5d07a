"""Warnings for FITS images that are put together although their headers say that they show different things."""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.scalars import HEADER, scalars, spread
from indexers.base.arena import Array
from indexers.base.errors import warn

_SERIES_KEYWORDS = ("WAVELNTH", "FILTER", "STOKES", "CONTENT", "BUNIT", "INSTRUME", "DETECTOR", "TELESCOP", "HARPNUM")
_AXIS_KEYWORDS = ("NAXIS", "ZNAXIS", "CDELT", "CRPIX", "CRVAL", "CUNIT", "CTYPE", "PC1_", "PC2_", "CD1_", "CD2_")
_VIEW_KEYWORDS = ("CROTA2", "CROTA", *(f"{stem}{axis}" for stem in _AXIS_KEYWORDS for axis in "12"))
_ARCSECONDS = {"deg": 3600, "degree": 3600, "degrees": 3600, "arcmin": 60, "arcsec": 1, "mas": 1e-3, "rad": 206264.8}
_MOST_DEGREES = 1.0
_MOST_SIZE_CHANGE, _MOST_SHIFT = 0.02, 0.05  # as shares of the field of view
_PROBES = 64

Keywords = Mapping[str, Any]


class _View(NamedTuple):
    """The part of the sky that an image shows, in arcseconds. What its header does not say is NaN.

    handedness: 1 or -1, which a mirror image has the other of.
    """

    roll: float
    handedness: float
    size: Array
    centre: Array
    system: str


def warn_of_misalignment(parts: Mapping[str, Dataset], picks: Mapping[str, Array]) -> None:
    """Compare pairs spread over a whole join, since a spacecraft may turn over in mid-series."""
    probes = spread(len(next(iter(picks.values()))), _PROBES)
    headers = {name: _keywords(part, picks[name][probes], _VIEW_KEYWORDS) for name, part in parts.items()}
    views = {name: list(map(_view, some)) for name, some in headers.items() if some}
    for check in (_turn, _extent):
        for at, pair in ((at, pair) for pair in combinations(views, 2) for at in range(len(probes))):
            if problem := check({name: views[name][at] for name in pair}, parts):
                what, values, cure = problem
                origins = [parts[name].origin(int(picks[name][probes[at]]), None, Reading()) for name in pair]
                found = (f"{value} in {name!r} ({o})" for value, name, o in zip(values, pair, origins, strict=True))
                warn(f"{what} {' and '.join(found)}, so their pixels do not line up. {cure}")
                break


def warn_of_mixed_series(dataset: Dataset, earlier: Array, later: Array) -> None:
    """Warn if the frames at `earlier` and `later`, which share windows, are of different wavelengths or the like."""
    if not earlier.size:
        return
    probes = spread(len(earlier), _PROBES)
    headers = _keywords(dataset, np.union1d(earlier[probes], later[probes]), _SERIES_KEYWORDS)
    for keyword in _SERIES_KEYWORDS:
        if len({header[keyword] for header in headers if keyword in header}) > 1:
            values = np.array(scalars(dataset, [HEADER + keyword], np.arange(len(dataset)))[HEADER + keyword], object)
            known = np.array([value is not None for value in values])
            mixed = np.flatnonzero((values[earlier] != values[later]) & known[earlier] & known[later])
            if mixed.size:
                pair = (int(earlier[mixed[0]]), int(later[mixed[0]]))
                found = " and ".join(f"{values[at]!r} ({dataset.origin(at, None, Reading())})" for at in pair)
                warn(f"one window has frames whose {keyword} is {found}. Keep them apart with by={keyword!r}.")
                return


def _keywords(dataset: Dataset, indices: Array, names: tuple[str, ...]) -> list[Keywords]:
    """Some keywords of a few samples, from whole headers, since asking for a keyword reads it from every file."""
    whole = next((name.partition(HEADER)[0] + "header" for name in dataset.unlisted() if HEADER in name), None)
    if whole is None:
        return []
    from indexers.codecs.cards import Header

    headers = (Header((text or "").encode(), "", None) for text in scalars(dataset, [whole], indices)[whole])
    return [{name: value for name in names if (value := header.get(name)) is not None} for header in headers]


def _turn(views: Mapping[str, _View], parts: Mapping[str, Dataset]) -> tuple[str, list[str], str] | None:
    first, second = views.values()
    if _degrees_from_zero(first.roll - second.roll) > _MOST_DEGREES:
        field = _field_of(max(views, key=lambda name: _degrees_from_zero(views[name].roll)), parts)
        cure = f"Turn one, as gd.RandomRot90(2, fields={field!r}) does by 180 degrees."
        return "the roll angle is", [f"{view.roll:.1f} degrees" for view in views.values()], cure
    if first.system == second.system and first.handedness * second.handedness < 0:
        cure = f"Mirror one with gd.RandomHorizontalFlip(1, fields={_field_of(list(views)[1], parts)!r})."
        return "the first axis", ["rises" if view.handedness > 0 else "falls" for view in views.values()], cure
    return None


def _extent(views: Mapping[str, _View], parts: Mapping[str, Dataset]) -> tuple[str, list[str], str] | None:
    first, second = views.values()
    cure = "Reproject them onto one grid first, unless they are meant to differ."
    if (np.abs(np.sort(first.size) / np.sort(second.size) - 1) > _MOST_SIZE_CHANGE).any():
        return "the field of view is", ["{:.4g} x {:.4g} arcsec".format(*view.size) for view in views.values()], cure
    half_turn = 180 * _ARCSECONDS["deg"]
    shift = (first.centre - second.centre + half_turn) % (2 * half_turn) - half_turn
    shift[0] *= math.cos(math.radians(first.centre[1] / _ARCSECONDS["deg"]))
    if first.system == second.system and np.hypot(*shift) > _MOST_SHIFT * first.size.max():
        return "the centre is at", ["({:.1f}, {:.1f}) arcsec".format(*view.centre) for view in views.values()], cure
    return None


def _field_of(part: str, parts: Mapping[str, Dataset]) -> str:
    fields = parts[part].fields
    return part if len(fields) == 1 else f"{part}/{next(iter(fields))}"


def _degrees_from_zero(angle: float) -> float:
    return abs((angle + 180) % 360 - 180)


def _view(header: Keywords) -> _View:
    numbers = {key: value for key, value in header.items() if isinstance(value, int | float)}

    def pair(stem: str, default: float = math.nan) -> Array:
        return np.array([numbers.get(f"{stem}{axis}", default) for axis in "12"], np.float64)

    system = str(header.get("CTYPE1", "")).partition("-")[0].upper()
    usual = "arcsec" if system in ("HPLN", "SOLAR", "SOLAR_X", "SOLARX") else "deg" if system else ""
    unit = _ARCSECONDS.get(str(header.get("CUNIT1", usual)).strip().lower(), math.nan)
    matrix, lengths = _matrix(numbers) * unit, pair("ZNAXIS" if "ZNAXIS1" in numbers else "NAXIS")
    size, offset = np.hypot(*matrix) * lengths, (lengths + 1) / 2 - pair("CRPIX")
    centre = pair("CRVAL", 0) * unit
    if (np.abs(offset) <= lengths).all() and size.max() < 2 * _ARCSECONDS["deg"]:  # the sky is flat enough there
        centre += matrix @ offset / [math.cos(math.radians(centre[1] / _ARCSECONDS["deg"])), 1]
    else:
        centre[:] = math.nan
    handedness = np.sign(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0])
    return _View(_roll(numbers), handedness, np.where(size > 0, size, math.nan), centre, system)


def _matrix(header: Mapping[str, float]) -> Array:
    """From steps in pixels to steps on the sky."""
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
