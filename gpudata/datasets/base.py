"""The interface that gpudata's own code asks of a dataset: columns by index, and where its samples come from.

The modules that wrap, filter or split samples build on this alone. `dataset` adds the methods that users call.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpudata.datasets.columns import Columns, Sample, to_samples
from gpudata.fields import Field, Shape
from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError, Unavailable
from indexers.contract import Blame


@dataclasses.dataclass
class Reading:
    """The settings of one read, and a count of the bytes that it took. Its columns may point into the arena."""

    arena: Arena = dataclasses.field(default_factory=Arena)
    seed: int = 0
    epoch: int = 0
    allow_missing: bool = False  # a missing image comes as [None] instead of an error; for one sample at a time
    checks_sums: bool = False  # compare the checksum of each array that is touched, even if only a part is read
    moved_by: str | None = None  # an op that will crop samples or move them at random, so that tiles cannot be stitched
    padded_by: str | None = None  # an op that will add a margin, which the outputs for tiles must be without
    nbytes: int = 0


class Origin(NamedTuple):
    """The file of a sample and its place there, for messages."""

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
    times: for an export, the times that its source had, with NaT for none. Series and positions are then the source's.
    """

    paths: Array
    series: Array
    positions: Array
    whole_files: bool = False
    damage: tuple[DataError, ...] = ()
    windows: bool = False
    times: Array | None = None


class Trace(NamedTuple):
    """The stored samples behind some of those that were asked about: sample `rows[k]` is `indices[k]` of `dataset`.

    name: what the field that was asked about is called in `dataset`.
    partner: whether they are reached through a part of a join other than the first, or are the mosaics of cut-outs.
    windows: if they are frames, the dataset of their windows, and the index there of each one's window.
    """

    dataset: "Samples"
    rows: Array
    indices: Array
    name: str | None
    partner: bool = False
    windows: "tuple[Samples, Array] | None" = None


class Rare(NamedTuple):
    """A note that records may have rare features beyond the `known` ones, which are not `wanted` after `fields=`."""

    known: frozenset[str]
    wanted: bool


@dataclasses.dataclass
class Omissions:
    """What a dataset's sources hold that none of its fields gives, under the names that `field` would know it by.

    unchosen: what `fields=` or `hdu=` has left out.
    unread: what a format has passed over, such as the pickled members of an npz file.
    hdus: the further HDUs of FITS files, with whether each is an image.
    rare: records that may have rare features, by the prefix of their payload's name, such as "a/" for "a/record".
    on_request: what is a field only if it is asked for, such as the masks of annotations.
    """

    unchosen: list[str] = dataclasses.field(default_factory=list)
    unread: list[str] = dataclasses.field(default_factory=list)
    hdus: dict[str, bool] = dataclasses.field(default_factory=dict)
    rare: dict[str, Rare] = dataclasses.field(default_factory=dict)
    on_request: list[str] = dataclasses.field(default_factory=list)

    def add(self, other: "Omissions", prefix: str = "") -> None:
        """Take in those of another dataset, whose names get a prefix."""
        self.unchosen = list(dict.fromkeys([*self.unchosen, *(prefix + name for name in other.unchosen)]))
        self.unread = list(dict.fromkeys([*self.unread, *(prefix + name for name in other.unread)]))
        self.on_request = list(dict.fromkeys([*self.on_request, *(prefix + name for name in other.on_request)]))
        for name, readable in other.hdus.items():
            self.hdus[prefix + name] = readable and self.hdus.get(prefix + name, True)
        for start, (known, wanted) in other.rare.items():
            before = self.rare.get(prefix + start, Rare(known, wanted))
            self.rare[prefix + start] = Rare(known | before.known, wanted and before.wanted)


T = TypeVar("T")
Kind = TypeVar("Kind", bound="Node")


class Node(ABC):
    """A dataset or a stream, which may be made of others. These methods are for gpudata's own use."""

    is_synthetic = False  # its samples are made up in advance, and cost nothing to read

    def children(self) -> Sequence["Node"]:
        """The datasets or streams that it is made of."""
        return ()

    @abstractmethod
    def identity(self) -> str:
        """A digest of what decides its samples as things are now, which is equal in another process.

        Exports store it in order to resume, so the way in which it is made must not change.
        """

    def omissions(self) -> Omissions:
        """What its sources hold beyond its fields, which an export takes along or reports. No sample is read."""
        found = Omissions()
        for child in self.children():
            found.add(child.omissions())
        return found

    def check_fixed(self) -> None:
        """Raise a ValueError if an index stands for another sample in each epoch."""
        for child in self.children():
            child.check_fixed()

    def walk(self, kind: type[Kind]) -> list[Kind]:
        """The nodes of one class, each once, among this one and all that it is made of."""
        below = (node for child in self.children() for node in child.walk(kind))
        return list({id(node): node for node in (self, *below) if isinstance(node, kind)}.values())


class Samples(Node):
    """Samples by index, read a column at a time. They never change. These methods are for gpudata's own use."""

    fields: Mapping[str, Field]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        """The named fields of the samples at int64 `indices`, which are in range. Threads may call it at once."""

    @abstractmethod
    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        """Where a sample, or one field of it, is stored."""

    def blame(self, indices: Array, name: str | None, reading: Reading) -> Blame:
        """A function that makes the error for one row of a column that was read at `indices`."""
        return lambda row, cause, advice: self.origin(int(indices[row]), name, reading).error(cause, advice)

    def field(self, name: str) -> Field | None:
        """A field that `read` can give. There may be more than `fields` lists, such as "header/EXPTIME"."""
        return self.fields.get(name)

    def shape_of_all(self, name: str) -> Shape | None:
        """A field's shape if files with an unusual count of channels are counted too. None if that makes no change."""
        return None

    def unlisted(self) -> list[str]:
        """The names that `field` is known to answer to beyond `fields`."""
        return []

    def on_request(self) -> list[str]:
        """The unlisted names that are worth showing to a user, such as the masks of annotations. Nothing is read."""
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

    def check_cacheable(self) -> None:
        """Raise a ValueError if its own samples differ from call to call. The caller asks its children too."""

    def sample(self, index: int) -> Sample:
        """One sample's decoded values, with None for what is missing."""
        columns = self.read(np.array([index]), list(self.fields), Reading(allow_missing=True))
        return to_samples(columns, self.fields, 1)[0]


class Wrapper(Samples):
    """Samples that are those of `base`, to which it passes on every question that a subclass does not answer."""

    base: Samples

    def __len__(self) -> int:
        return len(self.base)

    def children(self) -> Sequence[Samples]:
        return [self.base]

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return self.base.origin(int(self._in_base(index)), name, reading)

    def field(self, name: str) -> Field | None:
        return self.fields.get(name) or self.base.field(name)

    def unlisted(self) -> list[str]:
        return self.base.unlisted()

    def on_request(self) -> list[str]:
        return self.base.on_request()

    def places(self, indices: Array) -> Places:
        return self.base.places(self._in_base(indices))

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        return self.base.headers(name, self._in_base(indices), reading)

    def is_as_stored(self) -> bool:
        return self.base.is_as_stored()

    def trace(self, indices: Array, name: str | None = None) -> Iterator[Trace]:
        return self.base.trace(self._in_base(indices), name)

    def _in_base(self, indices: int | Array) -> Any:
        """The indices that some of its samples have in `base`."""
        return indices


class SideBySide(Samples):
    """Samples whose fields come from several `parts`. A question about a field goes to the part that has it."""

    parts: Mapping[str, Samples]

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        routes = [self._route(name) for name in names]
        columns: dict[str, Columns] = {}
        for part in dict.fromkeys(part for part, _ in routes):
            wanted = dict.fromkeys(inner for other, inner in routes if other == part)
            columns[part] = self.parts[part].read(self._in_part(part, indices, reading), list(wanted), reading)
        return {name: columns[part][inner] for name, (part, inner) in zip(names, routes, strict=True)}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        part, inner = self._route(name or "")
        return self.parts[part].origin(int(self._in_part(part, np.array([index]), reading)[0]), inner or None, reading)

    def field(self, name: str) -> Field | None:
        if name in self.fields:
            return self.fields[name]
        part, inner = self._route(name)
        return self.parts[part].field(inner) if inner else None

    def headers(self, name: str, indices: Array, reading: Reading) -> list[str] | None:
        part, inner = self._route(name)
        return self.parts[part].headers(inner, self._in_part(part, indices, reading), reading)

    @abstractmethod
    def _route(self, name: str) -> tuple[str, str]:
        """The part that has a field, and its name there.

        If no part has it, this is the part that stands for a sample, and "".
        """

    def _in_part(self, part: str, indices: Array, reading: Reading) -> Array:
        """The indices that some of its samples have in a part."""
        return indices


def sifted(indices: Array, work: Callable[[Array], T]) -> Iterator[tuple[Array, T | DataError]]:
    """The indices in pieces, each with what `work` gives for it. A piece that fails is halved and tried again.

    So each bad sample ends up alone, with its DataError. A store that cannot be reached raises at once.
    """
    try:
        result = work(indices)
    except Unavailable:
        raise
    except DataError as error:
        if len(indices) == 1:
            yield indices, error.with_traceback(None)
            return
    else:
        yield indices, result
        return
    for half in np.array_split(indices, 2):
        yield from sifted(half, work)
