"""What every dataset is."""

import dataclasses
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

import numpy as np

from gpudata.datasets.columns import Columns, Sample, to_samples
from gpudata.fields import Declarations, Field
from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError

if TYPE_CHECKING:
    from gpudata.datasets.times import Duration, Moment


@dataclasses.dataclass
class Reading:
    """One call's circumstances, and a count of the bytes that it read. Columns may point into the arena."""

    arena: Arena = dataclasses.field(default_factory=Arena)
    seed: int = 0
    epoch: int = 0
    allow_missing: bool = False  # a missing image comes as [None] instead of an error; for one sample at a time
    checks_sums: bool = False  # compare the checksum of each array that is touched, even if only a part is read
    nbytes: int = 0


class Origin(NamedTuple):
    path: str | None
    place: str | None

    def __str__(self) -> str:
        return ", ".join(part for part in self if part)

    def error(self, cause: str, advice: str) -> DataError:
        return DataError(cause, path=self.path, place=self.place, advice=advice)

    def add_to(self, error: Exception, doing: str) -> None:
        """Name the sample in an error from the user's code."""
        if isinstance(error, DataError) and error.path is None and error.place is None:
            error.path, error.place = self
        else:
            error.add_note(f"{doing} {self}")


@dataclasses.dataclass(frozen=True)
class Places:
    """Where many samples lie, with an entry for each in every array.

    paths: `str` objects; empty for a sample that is in no file.
    series: equal for samples that may share a window, such as the rows of one file.
    positions: within the series.
    whole_files: whether every sample is a file of its own.
    damage: what was left out when the files were opened. Positions do not show those holes.
    windows: whether the samples are windows, which lie where their first frames do.
    times: what an export has recorded of its source, with NaT for none. Its series and positions are the source's too.
    """

    paths: Array
    series: Array
    positions: Array
    whole_files: bool = False
    damage: tuple[DataError, ...] = ()
    windows: bool = False
    times: Array | None = None


class Trace(NamedTuple):
    """Where some samples come from: those at `rows`, among the ones asked about, from `indices` of `dataset`.

    name: what the field that was asked about is called there.
    partner: whether the way leads through a part of a join other than the first.
    windows: for frames, the dataset of the windows that they are in, and the index there of each one's window.
    """

    dataset: "Dataset"
    rows: Array
    indices: Array
    name: str | None
    partner: bool = False
    windows: "tuple[Dataset, Array] | None" = None


Kind = TypeVar("Kind", bound="Node")


class Node(ABC):
    """A dataset or a stream, which may be made of others. These methods are for gpudata's own use."""

    is_synthetic = False  # its samples are made up in advance, and cost nothing to read

    def children(self) -> Sequence["Node"]:
        """The datasets or streams that it is made of."""
        return ()

    @abstractmethod
    def identity(self) -> str:
        """A digest of what decides its samples, as things are now. It is equal in another process."""

    def walk(self, kind: type[Kind]) -> list[Kind]:
        """Each node of a class once, among this one and all that it is made of."""
        below = (node for child in self.children() for node in child.walk(kind))
        return list({id(node): node for node in (self, *below) if isinstance(node, kind)}.values())


class Dataset(Node):
    """Samples by index. `ds[i]` is a dict of decoded values; `ds[a:b]` and `ds[[i, j]]` are datasets.

    A dataset never changes, and its methods return new ones. Those from `read` to `trace` are for gpudata's own use,
    and a dataset that wraps another passes them on.
    """

    fields: Mapping[str, Field]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        """The named fields of the samples at int64 `indices`, which are in range. Threads may call it at once."""

    @abstractmethod
    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        """Where a sample, or one field of it, is stored."""

    def field(self, name: str) -> Field | None:
        """A field that `read` can give. There may be more than `fields` lists, such as "header/EXPTIME"."""
        return self.fields.get(name)

    def unlisted(self) -> list[str]:
        """The names that `field` is known to answer to beyond `fields`."""
        return []

    def places(self, indices: Array) -> Places:
        """Where the samples at `indices` lie. A ValueError if they are other samples in each epoch."""
        return Places(np.full(len(indices), "", object), np.zeros_like(indices), indices)

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        """The FITS header that goes with a field in each sample, or "" for none. None if no sample can have one."""
        return None

    def is_as_stored(self) -> bool:
        """Whether its samples are those of one dataset that wraps no other, with all their fields unchanged."""
        return not self.children()

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        """The stored samples behind those at `indices`, in datasets that wrap no other.

        With a name, only those that hold this field, and of a window only the first frame.
        """
        yield Trace(self, np.arange(len(indices)), indices, name)

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Sample: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> "Dataset": ...
    def __getitem__(self, index: Any) -> "Sample | Dataset":
        if isinstance(index, slice) or np.ndim(index) > 0:
            from gpudata.datasets.subset import subset

            return subset(self, index)
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"sample {number} is out of range for a dataset of {len(self):,}")
        columns = self.read(np.array([number % len(self)]), list(self.fields), Reading(allow_missing=True))
        return to_samples(columns, self.fields, 1)[0]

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
        from gpudata.datasets.selection import Selection

        return Selection(self, fields)

    def cache(self, budget: float | str = "2GB", *, decoded: bool = False) -> "Dataset":
        """Keep samples in memory as they are read, until `budget` bytes are used. Ops come after, and stay random.

        decoded: keep pictures as pixels instead of their stored bytes. Arrays and FITS images are always kept so.
        """
        from gpudata.datasets.cache import Cache

        return Cache(self, budget, decoded)

    def where(self, condition: str) -> "Dataset":
        """The samples that meet a condition, such as "QUALITY == 0 and 1 < EXPTIME < 3". No pixel is decoded.

        Names are fields of single values, or else FITS header keywords. Backticks quote any name, as in `DATE-OBS`,
        and `hmi.QUALITY` reaches into a join. A comparison with an absent value is not met, and nor is its opposite.
        """
        from gpudata.datasets.where import where

        return where(self, condition)

    def split(
        self,
        *fractions: float | Sequence[float],
        seed: int = 0,
        by: str = "random",
        gap: "Duration | None" = None,
        at: "Moment | Sequence[Moment] | None" = None,
        time: str | None = None,
    ) -> tuple["Dataset", ...]:
        """Parts that share no sample, each in this dataset's order: `train, test = ds.split(0.8, 0.2)`.

        Nor do they share a frame: overlapping windows stay together, and those across a cut are left out.

        fractions: they add up to 1. A single one leaves the rest to a second part.
        by: "random", or "time" for parts that follow one another.
        gap: the least time between parts, such as "12h". It is taken from the end of the earlier one.
        at: the dates at which new parts begin, instead of fractions.
        time: the header keyword or field with the time, or "name" for the file name.
        """
        from gpudata.datasets.split import split

        return split(self, fractions, seed, by, gap, at, time)
