"""`gd.Dataset`: samples with the methods that users call, and the datasets that those methods give."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from gpudata.datasets.base import Reading, Samples, Wrapper
from gpudata.datasets.cache import Cache
from gpudata.datasets.columns import Columns, Sample
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.selection import Selection
from gpudata.datasets.split import split_indices
from gpudata.datasets.times import Duration, Moment
from gpudata.datasets.where import indices_where
from gpudata.fields import Declarations
from indexers.base.arena import Array


class Dataset(Samples):
    """Samples by index. `ds[i]` is a dict of decoded values; `ds[a:b]` and `ds[[i, j]]` are datasets.

    A dataset never changes, and its methods return new ones.
    """

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Sample: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> "Dataset": ...
    def __getitem__(self, index: Any) -> "Sample | Dataset":
        if isinstance(index, slice):
            return _Subset(self, np.arange(*index.indices(len(self))))
        if isinstance(index, str):
            raise TypeError(f"a dataset is indexed by sample. For the field {index!r}, use ds.select({index!r})")
        if np.ndim(index) > 1:
            raise IndexError(f"a dataset has one axis, but the index has {np.ndim(index)}")
        if np.ndim(index) == 1:  # numbers or booleans, as in NumPy
            return _Subset(self, np.arange(len(self))[list(index) if isinstance(index, tuple) else index])
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"sample {number} is out of range for a dataset of {len(self):,}")
        return self.sample(number % len(self))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name!r}: {field}" for name, field in self.fields.items())
        return f"<gpudata dataset of {len(self):,} samples: {fields}>"

    def paths(self) -> list[str | None]:
        """The file of each sample, in order, or None for one in no file. In a join, that of the first part."""
        return [path or None for path in self.places(np.arange(len(self))).paths.tolist()]

    def select(self, fields: Declarations) -> "Dataset":
        """Keep, rename or declare fields, as `fields=` of `gd.open` does."""
        return SelectedDataset(self, fields)

    def cache(self, budget: float | str = "2GB", *, decoded: bool = False) -> "Dataset":
        """Keep samples in memory as they are read, until `budget` bytes are used. Ops come after, and stay random.

        decoded: keep pictures as pixels instead of their stored bytes. Arrays and FITS images are always kept so.
        """
        return _CachedDataset(self, budget, decoded)

    def where(self, condition: str) -> "Dataset":
        """The samples that meet a condition, such as "QUALITY == 0 and 1 < EXPTIME < 3". No pixel is decoded.

        Names are fields of single values, or else FITS header keywords. Backticks quote any name, as in `DATE-OBS`,
        and `hmi.QUALITY` reaches into a join. A comparison with an absent value is not met, and nor is its opposite.
        """
        return _Subset(self, indices_where(self, condition))

    def split(
        self,
        *fractions: float | Sequence[float],
        seed: int = 0,
        by: str | Sequence[str] = "random",
        stratify: str | Sequence[str] | None = None,
        gap: Duration | None = None,
        at: Moment | Sequence[Moment] | None = None,
        time: str | None = None,
    ) -> tuple["Dataset", ...]:
        """Parts that share no sample, each in this dataset's order: `train, test = ds.split(0.8, 0.2)`.

        Nor do they share a frame: overlapping windows stay together, and those across a cut are left out.

        fractions: they add up to 1. A single one leaves the rest to a second part.
        by: "random", or "time" for parts that follow one another. Or a field, a header keyword or "name", or several:
            samples that agree in it are a group, which stays whole, and stays in its part when samples are added.
        stratify: a field of classes, which get the same shares in every part.
        gap: the least time between parts, such as "12h". It is taken from the end of the earlier one.
        at: the dates at which new parts begin, instead of fractions.
        time: the header keyword or field with the time, or "name" for the file name.
        """
        parts = split_indices(self, fractions, seed, by, stratify, gap, at, time)
        return tuple(_Subset(self, indices) for indices in parts)


class SelectedDataset(Selection, Dataset):
    """What `select` gives. So do `gd.open`, `gd.arrays` and `gd.source`, over samples as they are stored."""


class _CachedDataset(Cache, Dataset):
    """What `cache` gives."""

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}; {self.nbytes:,} of {self.budget:,} bytes cached>"


class _Subset(Wrapper, Dataset):
    """Some of a dataset's samples, in any order: what indexing, `where` and `split` give."""

    def __init__(self, base: Samples, indices: Array) -> None:
        self.base, self._indices, self.fields = base, indices, base.fields

    def __len__(self) -> int:
        return len(self._indices)

    def identity(self) -> str:
        return fingerprint("subset", self.base, self._indices)

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        return self.base.read(self._indices[indices], names, reading)

    def _in_base(self, indices: int | Array) -> Any:
        return self._indices[indices]
