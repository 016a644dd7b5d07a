"""From keys to pairs, and an account of every sample that is left over."""

from collections.abc import Iterator, Mapping

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.keys import NO_KEY
from indexers.arena import Array
from indexers.errors import DataError, warn

_MOST_LISTED, _EXAMPLES = 5, 2  # of files to put right; and where none pair up, of their names


def pair_up(
    parts: Mapping[str, Dataset], keys: Mapping[str, Array], rule: str, drop: bool, advice: str
) -> dict[str, Array]:
    """Each part's indices of the samples whose key every part has exactly once, in the first part's order.

    advice: what to try if the parts have no key in common.
    """
    size = max(int(part.max()) for part in keys.values()) + 2  # NO_KEY indexes the last place, which stays empty
    counts = {name: np.bincount(part[part != NO_KEY], minlength=size) for name, part in keys.items()}
    complete = np.logical_and.reduce([count == 1 for count in counts.values()])
    first = next(iter(keys.values()))
    paired = first[complete[first]]
    if left_over := sum(len(part) - len(paired) for part in keys.values()):
        account = "; ".join(_account(parts, keys, counts, _MOST_LISTED if paired.size else _EXAMPLES))
        if not paired.size:
            if np.logical_and.reduce([count > 0 for count in counts.values()]).any():
                advice = "Join on keys that tell these samples apart, or keep one of each with where."
            raise DataError(f"no samples pair up by {rule}: {account}", advice=advice)
        if not drop:
            advice = 'Put the files right, or leave these samples out with missing="drop".'
            raise DataError(f"not every sample pairs up by {rule}: {account}", advice=advice)
        message = f"joining by {rule} made {len(paired):,} samples and dropped {left_over:,}: {account}."
        warn(message)
    return {name: _indices_by_key(part, size)[paired] for name, part in keys.items()}


def _indices_by_key(keys: Array, size: int) -> Array:
    indices = np.empty(size, np.int64)
    indices[keys] = np.arange(len(keys))
    return indices


def _account(
    parts: Mapping[str, Dataset], keys: Mapping[str, Array], counts: Mapping[str, Array], most: int
) -> Iterator[str]:
    for name, own in keys.items():
        keyed = own != NO_KEY
        faults = {"without a key": ~keyed, "with a duplicate key": counts[name][own] > 1}
        for other, count in counts.items():
            faults[f"without a partner in {other!r}"] = keyed & (count[own] == 0)
        for fault, faulty in faults.items():
            if (indices := np.flatnonzero(faulty)).size:
                listed = indices[own[indices].argsort(kind="stable")][:most].tolist()
                files = " | ".join(str(parts[name].origin(index, None, Reading())) for index in listed)
                more = f" and {len(indices) - len(listed):,} more" if len(indices) > len(listed) else ""
                yield f"{name!r} has {len(indices):,} {fault} ({files}{more})"
