"""Some of a dataset's samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpudata.datasets.columns import Columns
from gpudata.datasets.dataset import Dataset, Origin, Places, Reading, Trace
from gpudata.datasets.fingerprints import fingerprint
from gpudata.fields import Field
from indexers.base.arena import Array


class Subset(Dataset):
    def __init__(self, base: Dataset, indices: Array) -> None:
        self.base, self.indices, self.fields = base, indices, base.fields

    def __len__(self) -> int:
        return len(self.indices)

    def children(self) -> Sequence[Dataset]:
        return [self.base]

    def identity(self) -> str:
        return fingerprint("subset", self.base, self.indices)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        return self.base.read(self.indices[indices], names, reading)

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return self.base.origin(int(self.indices[index]), name, reading)

    def field(self, name: str) -> Field | None:
        return self.base.field(name)

    def unlisted(self) -> list[str]:
        return self.base.unlisted()

    def places(self, indices: Array) -> Places:
        return self.base.places(self.indices[indices])

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        return self.base.headers(name, self.indices[indices], reading)

    def is_as_stored(self) -> bool:
        return self.base.is_as_stored()

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        return self.base.trace(self.indices[indices], name)


def subset(base: Dataset, index: slice | Sequence[int] | Array) -> Subset:
    """Index as NumPy does along one axis: by a slice, by numbers or by booleans."""
    if isinstance(index, slice):
        return Subset(base, np.arange(*index.indices(len(base))))
    if np.ndim(index) != 1:
        raise IndexError(f"a dataset has one axis, but the index has {np.ndim(index)}")
    return Subset(base, np.arange(len(base))[list(index) if isinstance(index, tuple) else index])
