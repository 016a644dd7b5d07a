"""`Dataset.cache`: samples stay in memory once they were read."""

import copy
import sys
import threading
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading, Samples, Wrapper
from gpudata.datasets.columns import Columns, HeldPixels, decoded_images, interleaved, to_column
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.sharing import identity_of
from indexers.base.arena import Array
from indexers.base.limits import size_in_bytes
from indexers.contract import Pixels

_OVERHEAD = 200  # of an entry: its key, its place in a dict and its own header


class Cache(Wrapper):
    """Samples that are kept in memory as they are read, until the budget is used.

    Nothing is ever evicted: when every sample comes once an epoch, no other choice gives more hits.
    """

    def __init__(self, base: Samples, budget: float | str, decoded: bool) -> None:
        self.base, self.budget, self.nbytes = base, size_in_bytes("budget", budget), 0
        base.check_fixed()
        for part in base.walk(Samples):  # type: ignore[type-abstract]
            part.check_cacheable()
        self.fields = {
            name: replace(field, encoded=False) if decoded or field.frames else field
            for name, field in base.fields.items()
        }
        self._held: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        self._full, self._lock = False, threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """Its attributes without the samples, so that a copy in another process begins empty."""
        return vars(self) | {"_held": defaultdict(dict), "_lock": None, "_full": False, "nbytes": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def identity(self) -> str:
        decoded = [name for name, field in self.fields.items() if field != self.base.fields[name]]
        return fingerprint("decoded", self.base, decoded) if decoded else self.base.identity()

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        if reading.allow_missing or not names or not self.fields.keys() >= set(names):
            return self.base.read(indices, names, reading)
        stores = [self._held[name] for name in names]
        held = np.array([all(index in store for store in stores) for index in indices.tolist()])
        if held.all():
            return self._from_memory(indices, names, reading)
        missed = self.base.read(indices[~held], names, reading)
        if not self._full and self._keep(indices[~held], missed, reading):
            return self._from_memory(indices, names, reading)
        if not held.any():
            return missed
        found, places = self._from_memory(indices[held], names, reading), np.argsort(np.argsort(~held, kind="stable"))
        return {name: interleaved([found[name], missed[name]], places) for name in names}

    def _keep(self, indices: Array, columns: Columns, reading: Reading) -> bool:
        """Keep samples, and say whether there was room for all. Once there is none, reads are by region again."""
        firsts = self._firsts({name: identity_of(one) for name, one in columns.items() if isinstance(one, Pixels)})
        values: dict[str, Sequence[Any]] = {}
        for name, column in columns.items():
            values[name] = values[firsts[name]] if name in firsts else self._to_hold(name, column, reading)
        with self._lock:
            for row, index in enumerate(indices.tolist()):
                new = {name: column[row] for name, column in values.items() if index not in self._held[name]}
                nbytes = sum(
                    _OVERHEAD + held_bytes(value) for name, value in new.items() if firsts.get(name) not in new
                )
                if self.nbytes + nbytes > self.budget:
                    self._full = True
                    return False
                self.nbytes += nbytes
                for name, value in new.items():
                    self._held[name][index] = value
        return True

    def _firsts(self, identities: Mapping[str, Hashable]) -> dict[str, str]:
        """For each image field that shows what an earlier one does, the name of that one."""
        keys = {name: (identity, self.fields[name]) for name, identity in identities.items()}
        firsts = {name: next(first for first in keys if keys[first] == key) for name, key in keys.items()}
        return {name: first for name, first in firsts.items() if first != name}

    def _to_hold(self, name: str, column: Any, reading: Reading) -> Sequence[Any]:
        if not isinstance(column, Pixels):
            return [_own(value) for value in column]
        if self.fields[name].encoded:
            from gpudata.datasets.encoded import as_held

            return as_held(column, name)

        def count(nbytes: int) -> None:
            reading.nbytes += nbytes

        return decoded_images(column, self.fields[name], count)

    def _from_memory(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        """The columns of samples that are held. Two fields of one picture get one column, which is decoded once."""
        pictures = [name for name in names if self.fields[name].encoded]
        held = {name: tuple(id(self._held[name][index]) for index in indices.tolist()) for name in pictures}
        firsts = self._firsts(held)
        columns = {name: self._column(name, indices, reading) for name in names if name not in firsts}
        return {name: columns[firsts.get(name, name)] for name in names}

    def _column(self, name: str, indices: Array, reading: Reading) -> Any:
        blame = self.blame(indices, name, reading)
        field, values = self.fields[name], [self._held[name][index] for index in indices.tolist()]
        if field.encoded:
            from gpudata.datasets.encoded import from_held

            return from_held(values, name, field, blame)
        if field.kind == "image" and not field.frames:  # they were checked on the way in
            return HeldPixels(values, field.stored_axes)
        # Images are only read. A value may reach the user, who may write to it.
        is_read_only = field.has_pixels or field.has_instances
        return to_column(values if is_read_only else [_own(value) for value in values], name, field, blame)


def _own(value: Any) -> Any:
    """A copy of a value, unless it cannot be changed."""
    return value if isinstance(value, np.generic | bytes | str) else copy.deepcopy(value)


def held_bytes(value: Any) -> int:
    """The memory that a value takes, with all that it holds."""
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return value.nbytes
    if isinstance(value, dict | tuple):
        return sys.getsizeof(value) + sum(map(held_bytes, value.values() if isinstance(value, dict) else value))
    return sum(map(held_bytes, value)) if isinstance(value, list | np.ndarray) else sys.getsizeof(value)
