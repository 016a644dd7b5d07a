"""What passes between formats, codecs and the library: scans of files, a table over them, its columns and pixels.

A format makes a `Scan` of each file, and a `Table` from the `Catalog` of all scans. A table gives a column for each
feature, in which row r belongs to the r-th index asked for. Images go from `Pixels`, whose sizes are known, through
`read` to `Stored` bytes, and through `decode` to `Rasters`. A *region* is a row of an int64 table: (top, left, height,
width), inside its image and at least 1x1.

A *seek point* is a place inside a compressed image at which decoding can start. The points of one image are its
*entry*, and entries are kept in files that are called *packs*.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from indexers.base.arena import Arena, Array, Bytes
from indexers.base.axes import Axes
from indexers.base.errors import DataError
from indexers.storage.files import FileSet

# Columns of `Rasters.table`. The address is that of the region's first pixel; strides are in elements, above zero.
ADDRESS, ROW_STRIDE, COLUMN_STRIDE, CHANNEL_STRIDE = range(4)

# The dtype of a feature whose values are `str` and not `bytes`. It equals `np.dtype(object)`: only its metadata tells.
TEXT = np.dtype(object, metadata={"text": True})

MOST_CHANNELS = 4  # an axis no longer than this, beside two longer ones, cannot be height or width
NOT_LOOKED_AT = -1  # the pack number of an item whose seek points have not been searched for
FOUND_PER_MILLE = 60  # the room for seek points that the user has asked for, in thousandths of the data
_BYTES_BESIDE_ENTRY = 44  # what a pack spends on an entry: its row, and a footer if it is the only one


def holds_pixels(dtype: np.dtype[Any]) -> bool:
    """Whether images may have this dtype."""
    return (dtype.kind in "buif" and dtype.itemsize <= 8) or dtype.name == "bfloat16"


_counting = threading.Lock()


@dataclass(frozen=True)
class Rasters:
    """Decoded regions, in native byte order and aligned for their dtype.

    table: int64 (n, 4), with the address and the three strides of each region.
    memory: what the addresses point into, which is kept alive by this.
    """

    table: Array
    memory: object = None
    fallbacks: Mapping[str, int] = field(default_factory=dict)  # how many regions took each slower path


class Stored(ABC):
    """The bytes under some regions, as the files hold them. A device may take them as they are."""

    codec = ""  # the name by which a device finds its own decoder for them, if it can have one
    picks: Array  # which of the regions that `read` was given these are, as places in that list

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """How many bytes were read to get them, not counting what `Table.read` had read already."""

    @abstractmethod
    def decode(self, arena: Arena) -> Rasters:
        """The regions, decoded on the CPU. They last until this arena or that of `read` is reset.

        It may work in place, so it is called only once.
        """


class Pixels(ABC):
    """A column of images with one dtype and channel count. Threads may read different rows at once.

    A sample has a row for each of its frames, and a volume one for each of its planes. So to read a range of planes
    is to read those rows.
    """

    dtype: np.dtype[Any]
    channels: int
    sizes: Array  # int64 (n, 2): height and width
    depths: Array | None = None  # int64: how many rows each volume has, one volume after another
    rows_together = 1  # how many large images it is quicker to decode in one call than one by one
    reads_volumes_whole = False  # whether planes share what is decoded, so that one call should take all of a volume's

    @abstractmethod
    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        """Fetch the bytes under `regions[k]` of image `rows[k]`: one Stored for each encoding among them."""

    def check_limits(self, regions: Array) -> None:  # noqa: B027
        """Raise a DataError if these regions, one for each row, are too large. No memory has been taken yet."""

    def bands(self, row: int, step: int) -> Iterator[Rasters]:
        """One image from top to bottom, `step` rows at a time. A band lasts until the next is asked for.

        An encoding that can be decoded only from the top overrides this, so that it need not start again for each.
        """
        (height, width), arena = self.sizes[row].tolist(), Arena()
        for top in range(0, height, step):
            (stored,) = self.read(np.array([row]), np.array([[top, 0, min(step, height - top), width]]), arena)
            yield stored.decode(arena)
            arena.reset()

    def reduced(self, most: Array) -> tuple["Pixels", Array]:
        """The same images, each up to `most` times smaller if that is quicker to decode, and by what whole factors."""
        return self, np.ones(len(most), np.int64)

    def read_into(
        self, rows: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
    ) -> int | None:
        """Read and decode regions of one size straight into `out`, and return the count of bytes read.

        This is a short cut, and None means that there is none, so that `read` must be used. `out` is C-contiguous, of
        this dtype, with a region for each place on its first axis and its axes in stored order. `flips` says for each
        whether to flip it along (y, x), and is for images stored a channel at a time.
        """
        return None


@dataclass
class Tally:
    """How many regions were decoded from seek points (`cut`), and how many without them (`ordinary`)."""

    cut: int = 0
    ordinary: int = 0

    def add(self, cut: int, ordinary: int) -> None:
        with _counting:
            self.cut, self.ordinary = self.cut + cut, self.ordinary + ordinary


@dataclass(frozen=True)
class Notebook:
    """Where a decoder leaves the seek points that it notes while it decodes the pictures of a column.

    rooms: by row, the most bytes that a new entry may take.
    keep: it takes rows, and their entries as data, starts and sizes. An entry is empty where none was noted.
    """

    rooms: Array
    keep: Callable[[Array, Bytes, Array, Array], None]


@dataclass(frozen=True)
class Entries:
    """Seek points as they were read, not checked yet. Entry k is `data[starts[k]:][:sizes[k]]`, and may be empty."""

    data: Bytes
    starts: Array
    sizes: Array
    tally: Tally
    notebook: Notebook | None = None


@dataclass(frozen=True)
class Directory:
    """Where the entry of each item lies in the packs.

    A pack number may be NOT_LOOKED_AT. A size of 0 means that the item can have no seek points.
    """

    packs: FileSet
    pack_numbers: Array
    offsets: Array
    sizes: Array
    tally: Tally

    def read_into(self, items: Array, offsets: Array, sizes: Array, out: Bytes, starts: Array) -> bool:
        """Copy `sizes[k]` bytes at `offsets[k]` of an item's entry to `out[starts[k]:]`. False if a pack is lost."""
        some = (sizes > 0) & (offsets + sizes <= self.sizes[items])
        items = items[some]
        numbers, offsets = self.pack_numbers[items].astype(np.int64), offsets[some] + self.offsets[items]
        try:
            self.packs.read_ranges(numbers, offsets, sizes[some], out, starts[some])
        except DataError:
            return False
        return True


class Learnt(Protocol):
    """The seek points that loaders have noted as they decoded, with an entry for each part of a `Subject`.

    An entry takes at most `per_mille` thousandths of the size of its part.
    """

    per_mille: int
    tally: Tally

    @property
    def takes_notes(self) -> bool: ...

    def sizes(self, parts: Array) -> Array:
        """The bytes of each entry, or 0 for none."""

    def lacks(self, parts: Array) -> Array:
        """Whether each part is still to be searched for seek points."""

    def read_into(self, parts: Array, offsets: Array, sizes: Array, out: Bytes, starts: Array) -> None:
        """Copy parts of entries, as `Directory.read_into` does."""

    def keep(self, parts: Array, data: Bytes, starts: Array, sizes: Array, replace: Array | bool = False) -> None:
        """Take new entries, of whole words. An empty one marks a part that can have no seek points.

        An entry that is known already stays, unless `replace` is set for it.
        """


def room_for(nbytes: Array, per_mille: int = FOUND_PER_MILLE) -> Array:
    """The most bytes that the entry of so much data may take, leaving room for what its pack says of it."""
    return np.asarray((nbytes * per_mille // 1000 - _BYTES_BESIDE_ENTRY).clip(0, 2**32 - 1) // 8 * 8)


@dataclass(frozen=True)
class Forecast:
    """What seek points would bring to a subject, judged from a few of its items.

    share: the share of its bytes that can have seek points.
    room_a_byte: the room that they may take, for each byte that `items` gives.
    seconds_a_byte: how long one core typically takes to find them.
    saving: the share of the time that they typically save in decoding `crops`.
    crops: words for the crops that gain.
    """

    share: float
    room_a_byte: float
    seconds_a_byte: float
    saving: float
    crops: str


class Subject(ABC):
    """A set of items that can have seek points: the pictures of a feature, or an image of each FITS file.

    A search for all points makes an entry for each *item*. Loaders learn one for each *part*, which is an item or a
    piece of one. `noun` and `part_noun` are the words for them in messages.
    """

    name: str
    noun: str
    part_noun: str
    files: FileSet | None = None  # that `items` numbers, if they need not be the table's
    directory: Directory | None = None  # of what was found on request
    learnt: Learnt | None = None  # once a loader has begun

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"learnt": None}

    @abstractmethod
    def items(self) -> tuple[Array, Array, Array]:
        """Each item's file, a number that tells it from the file's others, and roughly its bytes."""

    def parts(self, per_mille: int) -> tuple[Array, Array]:
        """The file of each part that loaders learn an entry for, and a number that tells it from the file's others."""
        return self.items()[:2]

    @abstractmethod
    def find(self, items: Array, arena: Arena) -> list[Bytes]:
        """Each item's entry, which may lie in the arena. Damage gives an empty one, or a DataError."""

    @abstractmethod
    def forecast(self, items: Array, learnt_per_mille: int) -> Forecast:
        """What a search would add to the points that loaders learn, judged from some items.

        `learnt_per_mille` is 0 if they learn none. This compiles no kernels.
        """


class Blame(Protocol):
    def __call__(self, row: int, cause: str, advice: str, /) -> DataError:
        """An error that names the file and record behind a row."""


@dataclass(frozen=True)
class Blobs:
    """A column of byte strings. Row r is `data[starts[r] : starts[r] + sizes[r]]`, or is missing if its size is -1.

    unread: by row, the picture codecs' `LargeFile` for each file that is read in part. Its size here is 0.
    """

    data: Bytes
    starts: Array
    sizes: Array
    blame: Blame
    seek_points: Entries | None = None  # a row's entry, if these are pictures
    unread: Mapping[int, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.starts)

    def tolist(self) -> list[bytes | None]:
        if len(self) > 1 and 0 < (size := int(self.sizes.min())) == self.sizes.max():  # NumPy makes these faster
            everywhere = np.ndarray(len(self.data) - size + 1, f"V{size}", self.data, strides=(1,))
            return everywhere[self.starts].tolist()  # type: ignore[no-any-return]
        view = self.data.data
        spans = zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        strings = [view[start : start + size].tobytes() if size >= 0 else None for start, size in spans]
        for row, file in self.unread.items():
            strings[row] = file.whole()
        return strings


class Arrays(ABC):
    """A column of stored arrays that are not read yet."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def shapes(self) -> list[tuple[int, ...]]: ...

    @abstractmethod
    def load(self) -> Array | list[Array]:
        """The whole arrays, in new memory and native byte order. They are stacked if shapes and dtypes agree."""

    @abstractmethod
    def pixels(self, axes: Axes) -> Pixels | None:
        """The arrays as images with these axes, or None if frames or planes cannot be read apart.

        A DataError names the file whose dtype or channel count is not the feature's.
        """


# The values of one feature for some samples. An array has a sample at each place on its first axis, and owns its
# memory. A list holds values of unequal shape (arrays, or lists of bytes), and None where one is missing.
Column = Array | list[Any] | Blobs | Arrays


@dataclass(frozen=True)
class Feature:
    """What the index saw of one stored feature.

    kind: "picture" comes as Blobs of encoded pictures, "image" (FITS, npy of two or more axes) as Arrays, and
        "value" as any column.
    dtype: after decoding, in native byte order; `object` for byte strings, and TEXT for text.
    shape: of one sample after decoding, with None for a length that varies; None if even the axes vary.
    channels_first: whether the format itself says that the last two axes are height and width.
    classes: the names of a label's values, where they are known.
    shape_of_all: set if `shape` ignores a few files with another count of channels. It counts those too, and is the
        one that holds if the user declares that axis as the planes of a volume.
    """

    kind: Literal["picture", "image", "value"]
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    channels_first: bool = False
    classes: tuple[str, ...] | None = None
    shape_of_all: tuple[int | None, ...] | None = None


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
    """How a source is to be opened."""

    given: Mapping[str, Any] = field(default_factory=dict)  # the formats' own options that were set: `Format.options`
    skip_bad: bool = False
    seek_points: bool | None = False  # True: find those that are missing. None: let loaders learn them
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

    def place(self, index: int) -> str | None:
        """Where a sample lies in its file, for messages: "record 7", "HDU 1", "row 3". None if it is the whole file."""
        return None

    def blame(self, index: int, cause: str, advice: str) -> DataError:
        """An error that names the file and the place of a sample."""
        path = self.files.paths[int(self.locate(np.array([index]))[0][0])]
        return DataError(cause, path=path, place=self.place(index), advice=advice)

    def blame_among(self, indices: Array) -> Blame:
        """The `Blame` for a column of these samples."""
        return lambda row, cause, advice: self.blame(int(indices[row]), cause, advice)

    def feature(self, name: str) -> Feature | None:
        """A feature by name. A format may know more than `features` lists, such as a FITS file's "header/EXPTIME"."""
        return self.features.get(name)

    def further_features(self) -> dict[str, bool]:
        """The names of what the files hold beyond `features`, each with whether `read` can give it for every sample."""
        return {}

    def listed_keys(self) -> frozenset[str] | None:
        """The stored names of `features`, if the payloads in the feature "record" may hold others too. Else None."""
        return None

    def file_sets(self) -> list[FileSet]:
        """All files that features are read from. For members of archives, those are the archives."""
        return [self.files.holders]

    def rows_read_together(self) -> int:
        """How many neighbouring samples typically have to be read to get any one of them."""
        return 1

    def has_sums(self) -> bool:
        """Whether `check_sums` has anything to compare."""
        return self.files.has_sums

    def check_sums(self, file_number: int) -> None:
        """Raise a DataError if a file fails a checksum that reading a part of it does not compare.

        Exports and `index --verify` call this. Any file has such a sum if it is a member of a zip archive.
        """
        self.files.check_sum(file_number)

    def seek_subjects(self) -> Sequence[Subject]:
        """What can have seek points, other than features of the kind "picture"."""
        return ()

    @abstractmethod
    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        """Columns of the named features for int64 `indices` (in range, in any order), and the bytes read so far.

        Blobs may point into the arena. Nothing else does.
        """
