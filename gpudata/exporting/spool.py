"""A stream as a dataset, so that it can be exported: its samples wait in a temporary file.

An export must know how many samples there are, and reads some of them more than once.
"""

import hashlib
import os
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpudata.datasets.base import Node, Omissions, Origin, Places, Reading, Samples
from gpudata.datasets.columns import Columns
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.streams import Item, Stream
from gpudata.fields import Field
from indexers.base.arena import Array
from indexers.storage.files import File
from indexers.storage.folder import Folder

_HEADER = "header"
_TEXT = Field("value", np.dtype(object), ())


class Spool(Dataset):
    """A dataset of a stream's items, kept in a temporary file. The file has no name, so it is never left behind.

    largest: the size of the largest item, in bytes.
    """

    def __init__(self, stream: Stream, items: Iterable[Item], target: Folder) -> None:
        self._stream, self.fields, self._digest = stream, stream.fields, hashlib.sha256()
        self._names: list[str] = []
        self._bounds = array("q", [0])  # each item has two records: its content and its header
        self._has_headers, self.largest = False, 0
        # Beside the export there is room for its samples, whereas the temporary folder may be in memory.
        folder = next(filter(os.path.isdir, (target.root, *target.parents())), tempfile.gettempdir())
        with target.writing(folder):
            self._file = tempfile.TemporaryFile(prefix=".gpudata-", dir=folder)  # noqa: SIM115
        for item in items:
            with target.writing(folder):
                self._add(item)
            del item  # or it would be held while the next is made
        with target.writing(folder):
            self._file.flush()

    def close(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._names)

    def children(self) -> Sequence[Node]:
        return [self._stream]

    def identity(self) -> str:
        return fingerprint("spool", self._stream, self._names, self._digest.hexdigest())

    def omissions(self) -> Omissions:
        return Omissions()  # its samples are made anew, and are not those of the files behind it

    def field(self, name: str) -> Field | None:
        return self.fields.get(name) or (_TEXT if name == _HEADER and self._has_headers else None)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        own = [name for name in names if name in self.fields]
        columns = self._view(indices).read(np.arange(len(indices)), own, reading) if own else {}
        return {name: columns[name] if name in columns else self._headers(indices) for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return Origin(self._names[index] or None, f"sample {index} of the stream")

    def places(self, indices: Array) -> Places:
        names = np.array([self._names[index] for index in indices.tolist()], object)
        return Places(names, np.zeros_like(indices), indices, whole_files=bool(self._names[0]) and all(names))

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        return self._headers(indices) if self._has_headers and name == next(iter(self.fields)) else None

    def _add(self, item: Item) -> None:
        for value in (item.content, item.header):
            self._digest.update(record := pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
            self._bounds.append(self._bounds[-1] + self._file.write(record))
            self.largest = max(self.largest, len(record))
        self._names.append(item.name)
        self._has_headers |= bool(item.header)

    def _view(self, indices: Array) -> Samples:
        items = [Item(index, self._record(2 * index), self._names[index]) for index in indices.tolist()]
        return self._stream.view(items)

    def _headers(self, indices: Array) -> list[str]:
        return [self._record(2 * index + 1) for index in indices.tolist()]

    def _record(self, number: int) -> Any:
        start, stop = self._bounds[number : number + 2]
        data = np.empty(stop - start, np.uint8)
        File("the stream's temporary file", self._bounds[-1], self._file.fileno()).read_into(start, data)
        return pickle.loads(data.data)
