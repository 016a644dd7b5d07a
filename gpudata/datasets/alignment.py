"""Warnings for FITS images that are put together although their headers say that they show different things."""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.scalars import HEADER, scalars, spread
from indexers.base.arena import Array
from indexers.base.errors import warn
from indexers.codecs.cards import Header
from indexers.codecs.wcs import ARCSECONDS, VIEW_KEYWORDS, View, view_of

_SERIES_KEYWORDS = ("WAVELNTH", "FILTER", "STOKES", "CONTENT", "BUNIT", "INSTRUME", "DETECTOR", "TELESCOP", "HARPNUM")
_MOST_DEGREES = 1.0
_MOST_SIZE_CHANGE, _MOST_SHIFT = 0.02, 0.05  # as shares of the field of view
_PROBES = 64

Keywords = Mapping[str, Any]


def warn_of_misalignment(parts: Mapping[str, Dataset], picks: Mapping[str, Array]) -> None:
    """Warn if partners show different views. Pairs from all over are compared, as a spacecraft may turn midway."""
    probes = spread(len(next(iter(picks.values()))), _PROBES)
    headers = {name: _keywords(part, picks[name][probes], VIEW_KEYWORDS) for name, part in parts.items()}
    views = {name: list(map(view_of, some)) for name, some in headers.items() if some}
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
    headers = (Header((text or "").encode(), "", None) for text in scalars(dataset, [whole], indices)[whole])
    return [{name: value for name in names if (value := header.get(name)) is not None} for header in headers]


def _turn(views: Mapping[str, View], parts: Mapping[str, Dataset]) -> tuple[str, list[str], str] | None:
    """What differs in the orientation of two views, its values and the cure; or None."""
    first, second = views.values()
    if _degrees_from_zero(first.roll - second.roll) > _MOST_DEGREES:
        field = _field_of(max(views, key=lambda name: _degrees_from_zero(views[name].roll)), parts)
        cure = f"Turn one, as gd.RandomRot90(2, fields={field!r}) does by 180 degrees."
        return "the roll angle is", [f"{view.roll:.1f} degrees" for view in views.values()], cure
    if first.system == second.system and first.handedness * second.handedness < 0:
        cure = f"Mirror one with gd.RandomHorizontalFlip(1, fields={_field_of(list(views)[1], parts)!r})."
        return "the first axis", ["rises" if view.handedness > 0 else "falls" for view in views.values()], cure
    return None


def _extent(views: Mapping[str, View], parts: Mapping[str, Dataset]) -> tuple[str, list[str], str] | None:
    """What differs in the size or centre of two views, its values and the cure; or None."""
    first, second = views.values()
    cure = "Reproject them onto one grid first, unless they are meant to differ."
    if (np.abs(np.sort(first.size) / np.sort(second.size) - 1) > _MOST_SIZE_CHANGE).any():
        return "the field of view is", ["{:.4g} x {:.4g} arcsec".format(*view.size) for view in views.values()], cure
    half_turn = 180 * ARCSECONDS["deg"]
    shift = (first.centre - second.centre + half_turn) % (2 * half_turn) - half_turn
    shift[0] *= math.cos(math.radians(first.centre[1] / ARCSECONDS["deg"]))
    if first.system == second.system and np.hypot(*shift) > _MOST_SHIFT * first.size.max():
        return "the centre is at", ["({:.1f}, {:.1f}) arcsec".format(*view.centre) for view in views.values()], cure
    return None


def _field_of(part: str, parts: Mapping[str, Dataset]) -> str:
    fields = parts[part].fields
    return part if len(fields) == 1 else f"{part}/{next(iter(fields))}"


def _degrees_from_zero(angle: float) -> float:
    return abs((angle + 180) % 360 - 180)
