"""What can have seek points, and where they are once it has."""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from indexers.access.files import FileSet
from indexers.arena import Arena, Array, Bytes
from indexers.errors import DataError

NOT_LOOKED_AT = -1

_counting = threading.Lock()


@dataclass
class Tally:
    """Of the regions read where seek points exist: those that used them, and those that took the ordinary path."""

    cut: int = 0
    ordinary: int = 0

    def add(self, cut: int, ordinary: int) -> None:
        with _counting:
            self.cut, self.ordinary = self.cut + cut, self.ordinary + ordinary


@dataclass(frozen=True)
class Entries:
    """Seek points as they were read, not checked yet. Entry k is `data[starts[k]:][:sizes[k]]`, and may be empty."""

    data: Bytes
    starts: Array
    sizes: Array
    tally: Tally


@dataclass(frozen=True)
class Directory:
    """Where each item's entry lies. `pack_numbers` may be NOT_LOOKED_AT, and a size of 0 means "cannot be cut"."""

    packs: FileSet
    pack_numbers: Array
    offsets: Array
    sizes: Array
    tally: Tally

    def read(self, items: Array, arena: Arena, parts: tuple[Array, Array] | None = None) -> Entries:
        """Whole entries, or (offsets, sizes) within them. They come empty if a pack can no longer be read."""
        offsets, sizes = self.offsets[items], self.sizes[items].astype(np.int64)
        if parts is not None:
            offsets, sizes = offsets + parts[0], np.where(parts[0] + parts[1] <= sizes, parts[1], 0)
        starts, some = sizes.cumsum() - sizes, sizes > 0
        data, numbers = arena.take(int(sizes.sum())), self.pack_numbers[items][some].astype(np.int64)
        try:
            self.packs.read_ranges(numbers, offsets[some], sizes[some], data, starts[some])
        except DataError:
            sizes[:] = 0
        return Entries(data, starts, sizes, self.tally)


@dataclass(frozen=True)
class Forecast:
    """What seek points would bring to a subject, judged from a few of its items.

    share: of its bytes, those that can be cut.
    room_a_byte: what they may take, for each byte that `items` gives.
    seconds_a_byte: what finding them typically takes one core.
    saving: the share of the time that they typically save in decoding `crops`.
    """

    share: float
    room_a_byte: float
    seconds_a_byte: float
    saving: float
    crops: str


class Subject(ABC):
    """Items that get an entry each: a feature's pictures, or an image of each FITS file."""

    name: str
    noun: str
    directory: Directory | None = None

    @abstractmethod
    def items(self) -> tuple[Array, Array, Array]:
        """For each item its file, a number that tells it from the file's others, and roughly its bytes."""

    @abstractmethod
    def find(self, items: Array, arena: Arena) -> list[Bytes]:
        """Each item's entry, which may lie in the arena. Damage gives an empty one, or a DataError."""

    @abstractmethod
    def forecast(self, items: Array) -> Forecast:
        """It compiles no kernels of seek points."""
