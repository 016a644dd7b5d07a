"""A warning for joined FITS images that are not the same way up, as HMI's and AIA's are not."""

import math
import warnings
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.scalars import HEADER, scalars
from indexers.arena import Array
from indexers.errors import DataWarning, printable

_KEYWORDS = ("PC1_2", "PC2_2", "CD1_2", "CD2_2", "CROTA2", "CROTA", "CDELT1", "CDELT2")
_MOST_DEGREES = 1.0
_PROBES = 64


def warn_of_roll(parts: Mapping[str, Dataset], picks: Mapping[str, Array]) -> None:
    """Compare pairs spread over the whole join, since a spacecraft may turn over in mid-series."""
    count = len(next(iter(picks.values())))
    probes = np.unique(np.linspace(0, count - 1, _PROBES).astype(np.int64))
    rolls = {name: _rolls(part, picks[name][probes]) for name, part in parts.items()}
    for pair in combinations(parts, 2):
        turned = np.flatnonzero(np.abs((rolls[pair[0]] - rolls[pair[1]] + 180) % 360 - 180) > _MOST_DEGREES)
        if turned.size:
            found = " and ".join(
                f"{rolls[name][turned[0]]:.1f} degrees in {name!r} "
                f"({parts[name].origin(int(picks[name][probes[turned[0]]]), None, Reading())})"
                for name in pair
            )
            message = f"the roll angle is {found}, so their pixels do not line up. Turn one with an op's fields=."
            warnings.warn(printable(message), DataWarning, stacklevel=3)
            return


def _rolls(dataset: Dataset, indices: Array) -> Array:
    columns = scalars(dataset, [HEADER + keyword for keyword in _KEYWORDS], indices)
    headers = (
        {keyword: value for keyword, value in zip(_KEYWORDS, values, strict=True) if isinstance(value, int | float)}
        for values in zip(*columns.values(), strict=True)
    )
    return np.array([_roll(header) for header in headers])


def _roll(header: Mapping[str, float]) -> float:
    """The turn of the second axis in degrees, as CROTA2 counts it, or NaN for an image without coordinates."""
    step_x, step_y = header.get("CDELT1", 1), header.get("CDELT2", 1)
    if "PC1_2" in header or "PC2_2" in header:
        return math.degrees(math.atan2(-step_x * header.get("PC1_2", 0), step_y * header.get("PC2_2", 1)))
    if "CD1_2" in header or "CD2_2" in header:
        return math.degrees(math.atan2(-header.get("CD1_2", 0), header.get("CD2_2", 0)))
    return header.get("CROTA2", header.get("CROTA", 0 if "CDELT2" in header else math.nan)) + 180 * (step_y < 0)
