"""A series is the same array of every file, which makes one feature of a table.

The scan of a file has a *form* for each array in its layout, with what many files share. Its numbers have the rest,
from the form's "at" on: an ENTRY, the shape, and any details of the format's own.
"""

import copy
import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from indexers.base.arena import Arena, Array
from indexers.base.errors import DataError, Unavailable
from indexers.codecs.raw import DecodedPixels, read_plain_box
from indexers.codecs.records import IMAGE
from indexers.contract import MOST_CHANNELS, Catalog, Feature, Scan, Stored, holds_pixels
from indexers.formats.base import SIZE, maybe
from indexers.formats.catalogs import (
    common_shape,
    commonest_dtype,
    groups,
    stored_dtype,
    unsound_index,
    unusual_dtype,
    words_at,
)

NO_CHECKSUM = -1

ENTRY = np.dtype(
    [
        ("offset", "<i8"),  # of the data as stored, compressed or not
        ("nbytes", "<i8"),
        ("header_offset", "<i8"),
        ("header_nbytes", "<i8"),
        ("checksum", "<i8"),
        ("scale", "<f8"),
        ("zero", "<f8"),
        ("blank", "<i8"),
    ]
)
ENTRY_WORDS = ENTRY.itemsize // 8
_ENTRY_PACKER = struct.Struct("<5q2dq")

Form = dict[str, Any]  # what a layout says of one array
FORM = {"at": SIZE, "ndim": range(64), "fortran": bool, "place": maybe(str)}  # the pattern that all forms have

DEFLATE_GROWTH = 1032  # the most that deflate can achieve
MOST_BYTES = 2**56  # that an array may span, counting an empty axis as one
_GROWTHS = {None: 1, "deflate": DEFLATE_GROWTH}


@dataclass
class StoredArray:
    """One array of a file.

    form: JSON, with what is likely to be the same in other files. Every format gives "place" (for messages),
        "stored" (the dtype on disk, as a npy header spells it), "fortran" and "encoding" (None for plain values).
    details: more numbers of the format's own.
    """

    form: Form
    shape: Sequence[int]
    offset: int
    nbytes: int
    header_offset: int
    header_nbytes: int
    checksum: int = NO_CHECKSUM
    scale: float = 1.0
    zero: float = 0.0
    blank: int = 0
    details: Sequence[int] = field(default_factory=tuple)


def scan_of(entries: Iterable[StoredArray], damage: Sequence[DataError] = (), **layout: Any) -> Scan:
    """The scan of a file with these arrays. `layout` has further members of its layout."""
    forms, packed = [], bytearray()
    for entry in entries:
        forms.append(entry.form | {"at": len(packed) // 8, "ndim": len(entry.shape)})
        packed += _ENTRY_PACKER.pack(*(getattr(entry, name) for name in ENTRY.names or ()))
        packed += struct.pack(f"<{len(entry.shape) + len(entry.details)}q", *entry.shape, *entry.details)
    return Scan({"arrays": forms, **layout}, np.frombuffer(packed, np.int64), tuple(damage))


def _majority(values: Array) -> Array | None:
    """A mask of the values that equal the one which over half of them have, or None if there is no such value."""
    alike: Array = values == np.median(values)
    return alike if 2 * np.count_nonzero(alike) > len(values) else None


class Images(NamedTuple):
    """Each file's sample, seen as an image."""

    records: Array  # of IMAGE
    sizes: Array
    channels: int  # the commonest count
    fit: Array  # whether it is an image with that count and the feature's dtype


class Series(ABC):
    """The same array of every file. Its attributes go by file number, or by layout where they say `forms`.

    A sample is a file's whole array or, with `rows`, one slice along its first axis.
    """

    channels_first = False

    def __init__(self, catalog: Catalog, forms: Sequence[Form | None], rows: bool) -> None:
        self.files, self.forms, self.form_ids, self.rows = catalog.files, forms, catalog.layout_ids, rows
        self.stored_dtypes = [stored_dtype(form["stored"] if form else "u1") for form in forms]
        self.present = self.per_file([form is not None for form in forms])
        self.plain = self.per_file([form is not None and form["encoding"] is None for form in forms])
        self.inflated = self.per_file([form is not None and form["encoding"] == "deflate" for form in forms])
        self.fortran = self.per_file([form is not None and form["fortran"] for form in forms])
        self.itemsizes = self.per_file([dtype.itemsize for dtype in self.stored_dtypes])

        axes = self.per_file([form["ndim"] if form else 0 for form in forms])
        self.entries = np.zeros(len(axes), ENTRY)
        lengths = np.ones((len(axes), int(axes.max()) + 1), np.int64)  # padded with ones
        for form_id, numbers in groups(self.form_ids):
            if form := forms[form_id]:
                self.entries[numbers] = words_at(catalog, numbers, form["at"], ENTRY_WORDS).view(ENTRY)[:, 0]
                lengths[numbers, : form["ndim"]] = words_at(catalog, numbers, form["at"] + ENTRY_WORDS, form["ndim"])
        if (impossible := self._impossible(lengths)).any():
            raise unsound_index(catalog, int(impossible.argmax()))

        self.counts = np.where(axes > 0, lengths[:, 0], -1) if rows else np.ones(len(axes), np.int64)  # -1: no rows
        self.ndims: Array = np.maximum(axes - rows, 0)
        self.lengths: Array = lengths[:, 1:] if rows else lengths
        self.sample_nbytes = self.lengths.prod(1) * self.itemsizes
        self.unchecked = self.present & (self.entries["checksum"] != NO_CHECKSUM)
        self.checks_whole_reads = (self.files.has_sums or bool(self.unchecked.any())) and not rows
        self._images: dict[bool, Images] = {}
        self._failed_sums: dict[int, DataError] = {}

    def _impossible(self, lengths: Array) -> Array:
        """A mask of the files for which a stored index has numbers that no scan would give."""
        with np.errstate(over="ignore", invalid="ignore"):
            claimed = lengths.prod(1, np.float64) * self.itemsizes
            wrong: Array = (lengths < 0).any(1) | (lengths.clip(1).prod(1, np.float64) * self.itemsizes > MOST_BYTES)
        growth = self.per_file([_GROWTHS.get(form["encoding"], np.inf) if form else 1 for form in self.forms])
        wrong |= claimed > np.maximum(self.entries["nbytes"], 1) * growth
        for part in ("", "header_"):
            offsets, sizes = self.entries[f"{part}offset"], self.entries[f"{part}nbytes"]
            wrong |= (offsets < 0) | (sizes < 0) | (offsets > self.files.sizes)
        wrong &= self.present
        wrong |= self.entries["nbytes"] > self.files.sizes - self.entries["offset"]
        return wrong

    def per_file(self, by_form: Sequence[Any]) -> Array:
        """An array with an entry for each file, from a list with one for each form."""
        return np.asarray(np.array(by_form)[self.form_ids])

    @functools.cached_property
    def dtypes(self) -> list[np.dtype[Any]]:
        """What each form's values are delivered as."""
        return [dtype.newbyteorder("=") for dtype in self.stored_dtypes]

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the feature, which is that of most files."""
        return commonest_dtype(self.dtypes, self.form_ids[self.present])

    @functools.cached_property
    def of_feature_dtype(self) -> Array:
        kind = self.dtype.kind
        return self.per_file([dtype.kind == kind if kind in "SU" else dtype == self.dtype for dtype in self.dtypes])

    @functools.cached_property
    def loads_as_stored(self) -> Array:
        """Whether each file's sample is one run of bytes that needs at most a swap of byte order."""
        same = self.per_file([stored.newbyteorder("=") == self.dtype for stored in self.stored_dtypes])
        return np.asarray(same & self.plain & ~self.fortran)

    @functools.cached_property
    def swapped(self) -> Array:
        return self.per_file([dtype != dtype.newbyteorder("=") for dtype in self.stored_dtypes])

    def feature(self, may_be_image: bool) -> Feature:
        """The feature of the series. With `may_be_image` it is an image if most files have two or more axes."""
        ndims, lengths = self.ndims[self.present], self.lengths[self.present]
        image = may_be_image and holds_pixels(self.dtype) and 2 * np.count_nonzero(ndims >= 2) > len(ndims)
        shape, shape_of_all = common_shape(lengths, ndims), None
        if image and (usual := self._usual_images(ndims, lengths)) is not None:
            alike = ndims == ndims[usual][0]
            shape, shape_of_all = (common_shape(lengths[some], ndims[some]) for some in (usual, alike))
        return Feature("image" if image else "value", self.dtype, shape, self.channels_first, shape_of_all=shape_of_all)

    def _usual_images(self, ndims: Array, lengths: Array) -> Array | None:
        """A mask of the files that have the axes and channels of most, or None if all do or there is no telling.

        The feature then takes its shape from those, so that reading an odd file is an error that names it.
        """
        if (usual := _majority(ndims)) is None:
            return None
        ndim = int(ndims[usual][0])
        if self.channels_first:
            axes = list(range(ndim - 2))
        else:
            axes = [axis for axis in (0, 2) if ndim == 3 and np.median(lengths[usual, axis]) <= MOST_CHANNELS]
        for axis in axes:
            if (alike := _majority(lengths[usual, axis])) is not None:
                usual[usual] = alike
        if usual.all():
            return None
        channels = self.describe_images(self.channels_first or axes != [2])["channels"][self.present]
        # Reading goes by the count of channels. It would take (3, 2) of them for (2, 3), so such files stay values.
        return None if channels[usual][0] > 1 and channels[usual][0] in channels[~usual] else usual

    def form(self, number: int) -> Form:
        return self.forms[self.form_ids[number]] or {}

    def offsets(self, numbers: Any, slots: Any) -> Any:
        """Where some samples start in their files, if they are plain and in C order. A slot is a row of the file."""
        return self.entries["offset"][numbers] + slots * self.sample_nbytes[numbers]

    def shape(self, number: int) -> tuple[int, ...]:
        return tuple(self.lengths[number, : self.ndims[number]].tolist())

    def place(self, number: int, slot: int | None = None, *within: str) -> str | None:
        row = f"row {slot}" if self.rows and slot is not None else None
        return ", ".join(filter(None, (self.form(number).get("place"), row, *within))) or None

    def error(self, number: int, slot: int | None, cause: str, advice: str, *within: str) -> DataError:
        return DataError(cause, path=self.files.paths[number], place=self.place(number, slot, *within), advice=advice)

    def other_dtype(self, number: int, slot: int) -> DataError:
        return self.error(number, slot, *unusual_dtype(self.dtypes[self.form_ids[number]], self.dtype))

    def images(self, channels_first: bool) -> Images:
        if channels_first not in self._images:
            records = self.describe_images(channels_first)
            counts, votes = np.unique(records["channels"][self.present], return_counts=True)
            channels = int(counts[votes.argmax()])
            fit = self.of_feature_dtype & holds_pixels(self.dtype) & (records["channels"] == channels)
            fit &= (self.ndims >= 2) & (self.sample_nbytes > 0)
            sizes = np.column_stack((records["height"], records["width"]))
            self._images[channels_first] = Images(records, sizes, channels, fit)
        return self._images[channels_first]

    def describe_images(self, channels_first: bool) -> Array:
        """An IMAGE record for each file, which tells compiled code how its sample lies and converts."""
        lengths = np.pad(self.lengths, ((0, 0), (0, 2)), constant_values=1)
        every = np.arange(len(lengths))
        first = np.maximum(self.ndims - 2, 0) if channels_first else np.zeros_like(self.ndims)
        height, width = lengths[every, first], lengths[every, first + 1]
        lengths[every, first] = lengths[every, first + 1] = 1
        images = np.zeros(len(lengths), IMAGE)
        images["height"] = np.where(self.ndims >= 2, height, 1)
        images["width"] = np.where(self.ndims >= 2, width, height)
        images["channels"] = lengths.prod(1)
        images["offset"], images["itemsize"], images["swap"] = self.entries["offset"], self.itemsizes, self.swapped
        images["transposed"] = self.fortran
        images["interleaved"] = self.fortran == channels_first
        # Fortran order scatters a row over the file, and numbers the channels of several axes in another order.
        images["plain"] = self.plain & ~(self.fortran & (self.rows | ((lengths > 1).sum(1) > 1)))
        return images

    def notice_whole_reads(self, numbers: Array) -> None:
        """Compare the checksums of files that are read whole, each only once. Inflating compares its own."""
        self.files.map(self.files.check_sum, set(numbers.tolist()) if self.files.has_sums else ())
        self.files.map(self.check_sum_once, set(numbers[self.unchecked[numbers] & ~self.inflated[numbers]].tolist()))

    def check_sum_once(self, number: int) -> None:
        """Raise a DataError if an array fails its checksum. It is read only once, however many rows ask."""
        if self.unchecked[number] and number not in self._failed_sums:
            try:
                self.check_sum(number)
                self.unchecked[number] = False
            except Unavailable:
                raise
            except DataError as error:
                self._failed_sums[number] = copy.copy(error)  # a copy has no traceback, which would hold buffers
        if number in self._failed_sums:
            raise copy.copy(self._failed_sums[number])

    @abstractmethod
    def check_sum(self, number: int) -> None:
        """Raise a DataError if the array's checksum is wrong."""

    @abstractmethod
    def fetch(self, number: int, slot: int) -> tuple[Array, int]:
        """Any one sample, in new memory and native byte order, and the bytes read for it."""

    def box(self, number: int, slot: int, key: tuple[slice, ...]) -> tuple[Array, int]:
        """The part of a sample under a slice along each axis, and the bytes read for it.

        This reads plain arrays, in C or Fortran order. A subclass adds the compressed ones.
        """
        shape, order = self.shape(number), -1 if self.fortran[number] else 1
        if self.rows:
            shape, key = (int(self.counts[number]), *shape), (slice(slot, slot + 1), *key)
        image = self.images(True).records[number]
        box, nbytes = read_plain_box(self.files, number, image, shape[::order], key[::order], self.dtype)
        box = box.T if self.fortran[number] else box
        return box[0] if self.rows else box, nbytes

    def decodes_planes(self, numbers: Array) -> bool:
        """Whether `read_planes` can take these files."""
        return False

    def read_planes(self, numbers: Array, slots: Array, planes: Array, regions: Array, arena: Arena) -> Stored:
        """Regions of single planes of samples that are not `plain`, counting all leading axes as one."""
        raise NotImplementedError

    def read_encoded(
        self, numbers: Array, slots: Array, regions: Array, picks: Array, channels_first: bool, arena: Arena
    ) -> list[Stored]:
        """Regions of images that are not `plain`."""
        crops, nbytes = [], 0
        fetched = self.files.map(lambda at: self.fetch(*at), zip(numbers.tolist(), slots.tolist(), strict=True))
        for (array, count), (top, left, height, width) in zip(fetched, regions, strict=True):
            if channels_first:
                array = array.reshape(-1, *array.shape[-2:])
            else:
                array = array.reshape(*array.shape[:2], -1).transpose(2, 0, 1)
            crops.append(array[:, top : top + height, left : left + width])
            nbytes += count
        return [DecodedPixels(picks, crops, nbytes)]

    def decode_into(self, numbers: Array, slots: Array, regions: Array, out: Array, arena: Arena) -> int | None:
        """`Pixels.read_into` for images that are not `plain`."""
        return None
