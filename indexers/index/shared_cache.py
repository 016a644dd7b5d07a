"""Stored indexes under a URL, where they serve all nodes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from indexers.base.errors import Unavailable
from indexers.index.cache import Entry, Store, decode, encode
from indexers.storage.remote import objects
from indexers.storage.remote.requests import in_threads

_AT_ONCE = 64


class SharedStore(Store):
    """Processes of one node take turns. Between nodes there are no locks, and the last to write an index wins."""

    def __init__(self, url: str, cache: Path) -> None:
        super().__init__(cache)
        self._url = url

    def load(self, folder: str) -> dict[str, Entry]:
        return next(self.load_all([folder]))

    def load_all(self, folders: Sequence[str]) -> Iterator[dict[str, Entry]]:
        for first in range(0, len(folders), _AT_ONCE):
            for data in objects.read_all([self._name_of(folder) for folder in folders[first : first + _AT_ONCE]]):
                try:
                    yield decode(np.frombuffer(data or b"", np.uint8))
                except ValueError:
                    yield {}

    def add(self, folder: str, entries: dict[str, Entry]) -> None:
        known = self.load(folder)
        # Each node scans a compressed file for the sake of its own expanded copy, and finds nothing new.
        if any(name not in known or known[name].stamp != entry.stamp for name, entry in entries.items()):
            objects.write(self._name_of(folder), b"".join(encode(self._kept(folder, known, entries) | entries)))

    def add_all(self, folders: dict[str, dict[str, Entry]]) -> None:
        in_threads(lambda folder: self.add(folder, folders[folder]), list(folders))

    def forget(self, folders: Iterable[str]) -> None:
        with suppress(Unavailable):
            for folder in folders:
                objects.remove(self._name_of(folder))

    def _name_of(self, folder: str) -> str:
        return f"{self._url}/indexes/{self.path_of(folder).name}"
