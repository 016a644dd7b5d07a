"""The two things that a format provides: a scan of one file, and a table over many scanned files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from indexers.access.files import File, FileSet
from indexers.arena import Arena, Array
from indexers.columns import Column, Feature
from indexers.errors import DataError
from indexers.seek.subjects import Subject


@dataclass(frozen=True)
class Scan:
    """What the index keeps of one file. It does not depend on the options that the file is opened with.

    layout: JSON. Files with equal layouts share one copy, so keep out what differs from file to file.
    numbers: int64, 1-D: what does differ, such as record offsets or a picture's size.
    damage: what a salvaging scan had to leave out.
    """

    layout: dict[str, Any]
    numbers: Array = field(default_factory=lambda: np.empty(0, np.int64))
    damage: tuple[DataError, ...] = ()


@dataclass(frozen=True)
class Catalog:
    """The scans of a source's files, all of one format.

    File f has `layouts[layout_ids[f]]` and `numbers[number_starts[f] : number_starts[f + 1]]`. They may come from
    a stored index, so compiled code must still check what it takes from them.
    """

    files: FileSet
    layouts: Sequence[dict[str, Any]]
    layout_ids: Array
    numbers: Array
    number_starts: Array


@dataclass(frozen=True)
class Options:
    """The options of `gd.open` that formats look at."""

    hdu: int | str | tuple[int | str, ...] | None = None
    split: str | None = None
    rows: bool = False
    classes: tuple[str, ...] | None = None
    skip_bad: bool = False
    seek_points: bool = False  # find those that are missing
    wanted: tuple[str, ...] = ()  # the features that fields= names
    origins: tuple[str, ...] = ()  # the files, folders and globs of the source, as absolute paths or names of URLs


class Table(ABC):
    """Random access to the samples of a catalog. Threads may call it at once, and it can be pickled."""

    features: Mapping[str, Feature]
    files: FileSet
    first_samples: Array  # int64 (files + 1,): the index of each file's first sample, then the count of samples
    damage: Sequence[DataError] = ()  # what `Options.skip_bad` left out here, beyond the scans' damage
    narrowed = False  # whether an option chose among the arrays of each file

    def __len__(self) -> int:
        return int(self.first_samples[-1])

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """Each sample's file number, and its number within that file."""
        numbers = self.first_samples.searchsorted(indices, "right") - 1
        return numbers, indices - self.first_samples[numbers]

    @abstractmethod
    def place(self, index: int) -> str | None:
        """Where a sample lies in its file, for messages: "record 7", "HDU 1", "row 3"."""

    def blame(self, index: int, cause: str, advice: str) -> DataError:
        path = self.files.paths[int(self.locate(np.array([index]))[0][0])]
        return DataError(cause, path=path, place=self.place(index), advice=advice)

    def feature(self, name: str) -> Feature | None:
        """A feature by name. A format may know more than `features` lists, such as a FITS file's "header/EXPTIME"."""
        return self.features.get(name)

    def further_features(self) -> dict[str, bool]:
        """What the files hold beyond `features`, and whether `read` can give it for every sample."""
        return {}

    def check_sums(self, file_number: int) -> None:  # noqa: B027
        """Raise a DataError if a file fails a checksum that reading a part of it does not compare."""

    def seek_subjects(self) -> Sequence[Subject]:
        """What can have seek points, other than features of the kind "picture"."""
        return ()

    @abstractmethod
    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        """Columns of the named features for int64 `indices` (in range, in any order), and the bytes read so far.

        Blobs may point into the arena. Nothing else does.
        """


class Format(Protocol):
    """A module that reads one format. `indexers.formats` lists them."""

    def scan(self, file: File, salvage: bool) -> Scan:
        """Index one file, or raise a DataError. With `salvage`, keep what is sound and list the rest as damage."""

    def table(self, catalog: Catalog, options: Options) -> Table: ...
