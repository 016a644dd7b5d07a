"""A warning for joined FITS images that are not the same way up, as HMI's and AIA's are not."""

import math
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.scalars import HEADER, scalars, spread
from indexers.arena import Array
from indexers.errors import warn

_KEYWORDS = ("PC1_2", "PC2_2", "CD1_2", "CD2_2", "CROTA2", "CROTA", "CDELT1", "CDELT2")
_MOST_DEGREES = 1.0
_PROBES = 64


def warn_of_roll(parts: Mapping[str, Dataset], picks: Mapping[str, Array]) -> None:
    """Compare pairs spread over the whole join, since a spacecraft may turn over in mid-series."""
    count = len(next(iter(picks.values())))
    probes = spread(count, _PROBES)
    rolls = {name: _rolls(part, picks[name][probes]) for name, part in parts.items()}
    for pair in combinations(parts, 2):
        turned = np.flatnonzero(np.abs((rolls[pair[0]] - rolls[pair[1]] + 180) % 360 - 180) > _MOST_DEGREES)
        if turned.size:
            found = " and ".join(
                f"{rolls[name][turned[0]]:.1f} degrees in {name!r} "
                f"({parts[name].origin(int(picks[name][probes[turned[0]]]), None, Reading())})"
                for name in pair
            )
            part = max(pair, key=lambda name: abs((rolls[name][turned[0]] + 180) % 360 - 180))
            field = part if len(parts[part].fields) == 1 else f"{part}/{next(iter(parts[part].fields))}"
            cure = f"Turn one, as gd.RandomRot90(2, fields={field!r}) does by 180 degrees."
            message = f"the roll angle is {found}, so their pixels do not line up. {cure}"
            warn(message)
            return


def _rolls(dataset: Dataset, indices: Array) -> Array:
    """From whole headers, since asking for a keyword reads it from every file."""
    if not any(name.startswith(HEADER) for name in dataset.unlisted()):
        return np.full(len(indices), np.nan)
    from indexers.fits.header import Header

    rolls = []
    for text in scalars(dataset, ["header"], indices)["header"]:
        header = Header((text or "").encode(), "", None)
        rolls.append(_roll({key: value for key in _KEYWORDS if isinstance(value := header.get(key), int | float)}))
    return np.array(rolls)


def _roll(header: Mapping[str, float]) -> float:
    """The turn of the second axis in degrees, as CROTA2 counts it, or NaN for an image without coordinates."""
    step_x, step_y = header.get("CDELT1", 1), header.get("CDELT2", 1)
    if "PC1_2" in header or "PC2_2" in header:
        return math.degrees(math.atan2(-step_x * header.get("PC1_2", 0), step_y * header.get("PC2_2", 1)))
    if "CD1_2" in header or "CD2_2" in header:
        return math.degrees(math.atan2(-header.get("CD1_2", 0), header.get("CD2_2", 0)))
    return header.get("CROTA2", header.get("CROTA", 0 if "CDELT2" in header else math.nan)) + 180 * (step_y < 0)
