"""What annotations say of each picture, as a few flat arrays."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Array

SHARE_UNIT = 1e8  # a share with up to eight decimals comes back from an int32 as the same float


class Fault(NamedTuple):
    """Something wrong in the annotations of an entry. It counts only if that entry has a picture, or is -1."""

    entry: int
    path: str
    place: str
    cause: str


@dataclass
class Objects:
    """The objects of some pictures. An *entry* is what is said of one picture.

    path: of the file or folder.
    names: by entry, the path of its picture, or the end of that.
    is_complete: whether pictures without objects have entries too. If not, each entry is a file in `path`.
    normalized: whether coordinates are shares of the picture's size.
    classes: the names of the classes. They are empty if they are not known.
    arrays: by entry `sizes` (0 where unknown) and `firsts`, its first object, which the count of objects follows.
        By object `boxes` (x0, y0, x1, y1), `classes`, `outlines`, and perhaps `keypoints`.
        And `parts`, `corners` and `runs`, as `OutlinePixels` takes them. A part has (start, end, height, width).
    by_object, by_entry: the names of further arrays, which are fields of their own.
    """

    path: str
    names: list[str]
    is_complete: bool
    normalized: bool
    classes: list[str]
    arrays: dict[str, Array]
    by_object: list[str] = field(default_factory=list)
    by_entry: list[str] = field(default_factory=list)
    flip_pairs: list[Any] = field(default_factory=list)
    faults: list[Any] = field(default_factory=list)


def spans_of(counts: Any) -> Array:
    """The start and the end of runs of these lengths, laid end to end."""
    ends = np.cumsum(counts, dtype=np.int64)
    return np.column_stack((ends - np.asarray(counts, np.int64), ends))


def marked_spans(marks: Array, spans: Array) -> Array:
    """The numbers of the spans, laid end to end, that hold a marked place."""
    return np.unique(spans[:, 1].searchsorted(np.flatnonzero(marks), "right"))
