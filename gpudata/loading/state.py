"""A loader's state: its place, and enough about its data and its order to refuse another's."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.held import view_as_array
from gpudata.datasets.samples import content
from gpudata.datasets.scalars import spread
from gpudata.loading.epochs import Place
from indexers.errors import despite_damage
from indexers.pixels import Pixels

VERSION = 1
_PROBES = 32

State = dict[str, Any]


def to_state(place: Place, identity: State) -> State:
    return {"version": VERSION, **place._asdict(), **identity}


def place_in(state: Any, identity: State) -> Place:
    """Where a state resumes, if it has this loader's identity."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(f"this is not what a loader's state_dict() gives: {state!r:.80}")
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has version {state['version']!r}, and this gpudata reads {VERSION}. Upgrade gpudata"
        )
    for name in Place._fields:
        if type(state.get(name)) is not int or state[name] < 0:
            raise ValueError(f"the state is damaged: its {name} is {state.get(name)!r:.40}. Use another checkpoint")
    for name, own in identity.items():
        if state.get(name) != own:
            cause = "is from other data" if name == "data" else f"was saved with another {name}"
            raise ValueError(
                f"the state {cause}: {state.get(name)!r:.80}, where this loader has {own!r}. "
                f"Make the loader as it was, or start that epoch afresh with set_epoch({state['epoch']})"
            )
    return Place(*(state[name] for name in Place._fields))


def digest(dataset: Dataset, by_content: bool) -> str:
    """Of the field names and of samples spread over the dataset. Where the files lie plays no part."""
    hashed = hashlib.blake2b(repr(sorted(dataset.fields)).encode(), digest_size=8)
    for index in spread(len(dataset), _PROBES if by_content else 0):
        with despite_damage():
            reading = Reading()
            columns = dataset.read(np.array([index]), sorted(dataset.fields), reading)
            hashed.update(content([_middle_row(column, reading) for column in columns.values()]))
    return hashed.hexdigest()


def _middle_row(column: Any, reading: Reading) -> Any:
    """That stands for an image, at a small share of the cost."""
    if not isinstance(column, Pixels):
        return column[0]
    height, width = column.sizes[0].tolist()
    (stored,) = column.read(np.array([0]), np.array([[height // 2, 0, 1, width]]), reading.arena)
    views = stored.decode(reading.arena)
    return [height, view_as_array(views.table[0].tolist(), (1, width, column.channels), column.dtype).copy()]
