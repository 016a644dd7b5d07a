"""Undoing the filters of a PNG's rows, in compiled code."""

import numpy as np

from indexers.base.arena import Bytes
from indexers.base.jit import routine

_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


@routine
def unfilter(filtered: Bytes, out: Bytes, step: int) -> bool:
    """Row r of `filtered` becomes row r + 1 of `out`, as far as that is wide. False for an unknown filter.

    `out` starts with the row above, and each of its rows with a pixel of `step` zeros.
    """
    count = out.shape[1] - step
    for row in range(len(filtered)):
        kind, given = filtered[row, 0], filtered[row, 1:]
        line, left, above, corner = out[row + 1, step:], out[row + 1], out[row, step:], out[row]
        if kind == _NONE:
            for at in range(count):
                line[at] = given[at]
        elif kind == _SUB:
            for at in range(count):
                line[at] = given[at] + left[at]
        elif kind == _UP:
            for at in range(count):
                line[at] = given[at] + above[at]
        elif kind == _AVERAGE:
            for at in range(count):
                line[at] = given[at] + ((left[at] + above[at]) >> 1)
        elif kind == _PAETH:
            for at in range(count):
                a, b, c = np.int64(left[at]), np.int64(above[at]), np.int64(corner[at])
                # The specification's choice of the nearest to a + b - c, in a form that needs no branch.
                threshold, low, high = 3 * c - a - b, min(a, b), max(a, b)
                between = low if high <= threshold else c
                line[at] = given[at] + (high if threshold <= low else between)
        else:
            return False
    return True
