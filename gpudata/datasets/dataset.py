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
from gpudata.hints import check_flags
from indexers.base.arena import Array


class Dataset(Samples):
    """Samples by index, as `gd.open` and the other functions give them. A `gd.Loader` turns them into batches.

    A dataset never changes. Its methods return new ones, and decode no pixels.

    `len(ds)` is the count of samples, and `ds.fields` has a `gd.Field` for each name. `ds[i]` is a dict of decoded
    values, with None for what is missing. `ds[a:b]`, `ds[[i, j]]` and `ds[booleans]` are datasets.

    The public methods are `select`, `where`, `split`, `cache` and `paths`. The others are gpudata's own.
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
        """The absolute path or URL of each sample's file, or None for a sample that is in no file.

        The order is the dataset's, which is also that of a loader that neither shuffles, shards nor skips. A sample of
        a join has the file of its first part, and a window that of its first frame.
        """
        return [path or None for path in self.places(np.arange(len(self))).paths.tolist()]

    def select(self, fields: Declarations) -> "Dataset":
        """The same samples with some fields kept, renamed or declared, as by `fields=` of `gd.open`.

        fields: a name, a list of names, or a mapping from new names to old names or to declarations such as `gd.Image`.
            It also reaches what the dataset gives only on request, such as "header/EXPTIME", or in a join
            "hmi/header/EXPTIME".
        """
        return SelectedDataset(self, fields)

    def cache(self, budget: float | str = "2GB", *, decoded: bool = False) -> "Dataset":
        """The same samples, kept in memory as they are read. Ops come after the cache, so they stay random.

        Arrays and FITS images are kept decoded and whole, so the first epoch reads more than its crops. A `gd.source`
        is refused if one of its first eight samples differs from call to call. Printing the result shows what it holds.

        budget: the most memory to use in each process, in bytes or as text such as "8GB". Nothing is ever evicted: the
            samples that do not fit go on being read from their files.
        decoded: whether to keep pictures as pixels, and not as their stored bytes.
        """
        check_flags(decoded=decoded)
        return _CachedDataset(self, budget, decoded)

    def where(self, condition: str) -> "Dataset":
        """The samples that meet a condition, such as "QUALITY == 0 and 1 < EXPTIME < 3". It is parsed, and never run.

        A name is a field of single values, whether selected or not, or else a FITS keyword. Backticks quote any other
        name, as in `DATE-OBS`. In a join, hmi.QUALITY names a part, as it must if several have the keyword.

        A condition of up to 100,000 characters may have:

        - comparisons: == != < <= > >=, WAVELNTH in (171, 193), 'AIA' in CAMERA, and label == 'cat' for classes;
        - arithmetic and bits: + - * / // % ** & | ^ ~ << >> and abs();
        - logic: and, or, not, is None, is not None;
        - times in any spelling, as in T_REC < '2014-01-01', beside text, a datetime, an MJD or a JD. A year, month or
          date means its first moment. A time that names no scale, such as TAI or Z, is on that of the other;
        - spans between datetime64 fields, as in end - start > '1h'.

        An absent value, NaN or a division by zero is unknown, as NULL is in SQL: neither Q == 0 nor Q != 0 keeps
        its sample. A name that no sample has is a ValueError. If no sample is kept, there is a warning.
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

        Parts share no stored sample either, so overlapping windows, the tiles of an image and the copies of a sample
        stay together. A random split deals out whole runs of such samples if that comes close to the fractions, and
        otherwise gives each part one stretch. At a cut within a run, the earlier part loses the samples that overlap
        the later one. A part that would be empty is a ValueError.

        fractions: the share of each part. They add up to 1, and a single one leaves the rest to a second part.
        seed: chooses the split. A random split of distinct samples depends only on it and on the length.
        by: "random"; "time", for parts that follow one another; or what makes groups that stay whole: a field, a header
            keyword, "name" for the file's name, or a list of these. A group's part depends only on its value and the
            seed, so it stays there when samples are added. The fractions are then shares of the groups, and rough.
        stratify: a field of classes, of which every part gets the same shares. With `by`, groups stay whole and come
            close to those shares, but may change parts when samples are added.
        gap: with by="time", the least time between parts, such as "12h". It is taken from the end of the earlier one.
            It cannot be used on windows: split the frames, then make windows of each part.
        at: with by="time", the dates at which new parts begin, in place of fractions.
        time: with by="time", where the times are. `gd.windows` explains times and spans.
        """
        parts = split_indices(self, fractions, seed, by, stratify, gap, at, time)
        return tuple(_Subset(self, indices) for indices in parts)


class SelectedDataset(Selection, Dataset):
    """The dataset that `select` returns. `gd.open`, `gd.arrays` and `gd.source` return one over stored samples."""


class _CachedDataset(Cache, Dataset):
    """The dataset that `cache` returns."""

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}; {self.nbytes:,} of {self.budget:,} bytes cached>"


class _Subset(Wrapper, Dataset):
    """Some of a dataset's samples, in any order. Indexing, `where` and `split` return one."""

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
