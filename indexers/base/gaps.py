"""Empty cells among floats and times, which keep their column one array.

A gap is NaT, or a NaN with a bit pattern of its own. So `default=` and exports can tell it from a NaN that was stored.
"""

from typing import Any

import numpy as np

from indexers.base.arena import Array

_GAP_BITS = {2: 0x7F00, 4: 0x7FE0_0000, 8: 0x7FFC_0000_0000_0000}  # casts between the three keep them


def gap_of(dtype: np.dtype[Any]) -> Any:
    """The gap of a dtype, or None if it has none."""
    if dtype.kind in "mM":
        return np.array("NaT", dtype)[()]
    if dtype.kind == "f" and dtype.itemsize in _GAP_BITS:
        return np.array(_GAP_BITS[dtype.itemsize], f"u{dtype.itemsize}").view(dtype)[()]
    return None


def gaps_in(values: Array) -> Array:
    """Which of some values are gaps."""
    if (gap := gap_of(values.dtype)) is None:
        return np.zeros(values.shape, bool)
    bits = f"u{values.dtype.itemsize}"
    return np.asarray(values.view(bits) == gap.view(bits))


def with_gaps(values: Array, missing: Array) -> Array | list[Any]:
    """A column in which some of the values are missing: with gaps where the dtype has them, and else with None."""
    if not missing.any():
        return values
    if values.ndim == 1 and (gap := gap_of(values.dtype)) is not None:
        return np.where(missing, gap, values)
    return [None if lacks else value for value, lacks in zip(values, missing.tolist(), strict=True)]
