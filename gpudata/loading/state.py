"""A loader's state: its place, and enough about its data and its order to refuse the state of another loader.

It is a flat JSON object of `version`, the four numbers of a `Place`, and the members of `Engine.identity`.
"""

import hashlib
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading, Samples
from gpudata.datasets.columns import content, raster_as_array
from gpudata.datasets.keys import SUFFIX
from gpudata.datasets.scalars import spread
from gpudata.datasets.selection import Selection
from gpudata.datasets.sources import sources_in
from gpudata.loading.epochs import Place
from indexers.base.arena import Array
from indexers.base.errors import despite_damage
from indexers.contract import Pixels
from indexers.storage.urls import without_query

_VERSION = 1
_PROBES, _MOST_READ = 32, 4096
_MOST_NAMED = 2**21  # of a larger dataset, this many stored samples are named, spread over it

State = dict[str, Any]


def to_state(place: Place, identity: State) -> State:
    return {"version": _VERSION, **place._asdict(), **identity}


def place_in(state: Any, identity: State) -> Place:
    """The place at which a state resumes. It is a ValueError if the state does not match this identity."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"this is not what a loader's state_dict() gives: {state!r:.80}")
    if state["version"] != _VERSION:
        raise ValueError(
            f"the state has version {state['version']!r}, and this gpudata reads {_VERSION}. Upgrade gpudata"
        )
    for name in Place._fields:
        if type(state.get(name)) is not int or state[name] < 0:
            raise ValueError(f"the state is damaged: its {name} is {state.get(name)!r:.40}. Use another checkpoint")
    state = {"repeats": 1, "samples": identity["samples"], **state}  # states from gpudata 0.1 have neither
    for name, own in identity.items():
        if state.get(name) == own:
            continue
        afresh = f"or start that epoch afresh with set_epoch({state['epoch']})"
        if name == "samples":
            raise ValueError(
                "the state is from other data: samples have moved to other indices, as when files are added, removed "
                f"or renamed, so some would come twice and others never. Put the data back as it was, {afresh}"
            )
        cause = "is from other data" if name == "data" else f"was saved with another {name}"
        raise ValueError(
            f"the state {cause}: {state.get(name)!r:.80}, where this loader has {own!r}. "
            f"Make the loader as it was, {afresh}"
        )
    return Place(*(state[name] for name in Place._fields))


def digest(dataset: Samples, by_content: bool) -> str:
    """A digest of the field names and, if `by_content`, of a few samples. It does not depend on where the files are."""
    hashed = hashlib.blake2b(repr(sorted(dataset.fields)).encode(), digest_size=8)
    for index in spread(len(dataset), _PROBES if by_content else 0):
        with despite_damage():
            reading = Reading()
            columns = dataset.read(np.array([index]), sorted(dataset.fields), reading)
            hashed.update(content([_middle_row(column, reading) for column in columns.values()]))
    return hashed.hexdigest()


def roster(dataset: Samples) -> str:
    """A digest of which stored sample is at each index, by its file's name and its row there. No file is read."""
    width = sum(len(trace.rows) for trace in dataset.trace(spread(len(dataset), 1)))  # a window has many frames
    indices = spread(len(dataset), _MOST_NAMED // max(width, 1))
    used: dict[Samples, Array] = {}
    for trace in dataset.trace(indices):
        both = np.sort(np.append(used.get(trace.dataset, indices[:0]), trace.indices), kind="stable")
        used[trace.dataset] = both[np.diff(both, prepend=-1) != 0]  # np.union1d hashes, and takes far longer
    marks = {store: _marks(store, some) for store, some in used.items()}
    hashed = hashlib.blake2b(digest_size=8)
    for store, some in used.items():
        hashed.update(_labels(store, some[spread(len(some), _MOST_READ)]))
    for trace in dataset.trace(indices):
        hashed.update(trace.rows.astype("<i8").tobytes())
        hashed.update(marks[trace.dataset][used[trace.dataset].searchsorted(trace.indices)].astype("<u8").tobytes())
    return hashed.hexdigest()


def _labels(store: Samples, indices: Array) -> bytes:
    """The scalar fields of samples in memory, as bytes. Such samples have no file names to tell them apart."""
    names = sorted(name for name, field in store.fields.items() if field.shape == () and field.dtype.kind in "biuf")
    if not names or not indices.size or sources_in(store) or store.places(indices[:1]).paths[0]:
        return b""
    return content(list(Selection(store, names).read(indices, names, Reading()).values()))


def _marks(store: Samples, indices: Array) -> Array:
    """A number for each sample, from its path and row. What all paths share is left out, so that the files may move."""
    if not indices.size:
        return indices
    places = store.places(indices)
    firsts = np.flatnonzero(np.append(True, places.paths[1:] != places.paths[:-1]))
    paths = list(map(without_query, places.paths[firsts]))
    shared = len(os.path.commonprefix(paths))  # noqa: RUF071  # a lone file may be renamed too
    found = SUFFIX.search(paths[0])
    suffix = found[0] if found else ""
    names = np.array([zlib.crc32(os.fsencode(path[shared:].removesuffix(suffix))) for path in paths], np.uint64)
    rows = np.zeros_like(indices) if places.whole_files else places.positions
    marks: Array = names.repeat(np.diff(firsts, append=len(indices))) << np.uint64(32) ^ rows.astype(np.uint64)
    return marks


def _middle_row(column: Any, reading: Reading) -> Any:
    """A column's one value. For an image, it is the height and the middle row, which are far cheaper to read."""
    if not isinstance(column, Pixels):
        return column[0]
    height, width = column.sizes[0].tolist()
    (stored,) = column.read(np.array([0]), np.array([[height // 2, 0, 1, width]]), reading.arena)
    rasters = stored.decode(reading.arena)
    return [height, raster_as_array(rasters.table[0].tolist(), (1, width, column.channels), column.dtype).copy()]
