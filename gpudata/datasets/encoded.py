"""Picture columns that keep their bytes, so that a later `select` can declare them anew, say as masks."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from gpudata.datasets.columns import HeldPixels, MixedPixels
from gpudata.datasets.given import GivenPicture
from gpudata.fields import Field
from indexers.base.arena import Array
from indexers.base.axes import HWC
from indexers.base.errors import BadPicture, DataError
from indexers.codecs.pictures.column import Pictures
from indexers.codecs.pictures.headers import ORIENTATION
from indexers.codecs.pictures.readers import InMemory, PictureFile
from indexers.codecs.pictures.seeking import entries_of
from indexers.codecs.sliced import SlicedPixels
from indexers.contract import Blame, Blobs, Entries, Pixels, Tally

T = TypeVar("T")


class KeptPictures(Pixels):
    """A column of pictures that still has their files, as its `source`.

    exif: whether EXIF orientations are applied. None leaves them unapplied until a declaration asks for them. False is
        final: it is for pictures whose annotations were made without them.
    """

    exif: bool | None

    @property
    def turned(self) -> bool:
        return bool(self.exif)

    @property
    @abstractmethod
    def source(self) -> Blobs: ...

    @abstractmethod
    def file(self, row: int) -> PictureFile: ...

    @abstractmethod
    def orientations(self) -> Array:
        """The EXIF orientation that is applied to each picture, which is 1 for none."""

    @abstractmethod
    def held(self) -> list["HeldPicture"]:
        """What a cache keeps of each picture."""

    @abstractmethod
    def redeclared(self, field: Field, blame: Blame, exif: bool | None, alone: bool) -> "KeptPictures": ...


class _Encoded(Pictures, KeptPictures):
    """Pictures that are stored as files, and are decoded as they are read."""

    def __init__(self, blobs: Blobs, field: Field, exif: bool | None, alone: bool) -> None:
        expected = None if alone else (field.dtype, math.prod(field.channel_shape))
        super().__init__(blobs, mask=field.kind == "mask", exif=bool(exif), expected=expected)
        self._source, self.exif = blobs, exif

    @property
    def source(self) -> Blobs:
        return self._source

    def orientations(self) -> Array:
        return self._facts[:, ORIENTATION] if self.turned else np.ones(len(self.sizes), np.int64)

    def held(self) -> list["HeldPicture"]:
        if (points := self.source.seek_points) is None:
            return [HeldPicture(data, self.exif) for data in self.source.tolist()]
        pairs = zip(self.source.tolist(), entries_of(self.source, points), strict=True)
        return [HeldPicture(data, self.exif, entry, points.tally) for data, entry in pairs]

    def redeclared(self, field: Field, blame: Blame, exif: bool | None, alone: bool) -> KeptPictures:
        return _Encoded(self.source, field, exif, alone)


class _Given(HeldPixels, KeptPictures):
    """Pillow pictures. They are encoded only if their files are asked for."""

    def __init__(
        self, pictures: Sequence[GivenPicture], field: Field, blame: Blame, exif: bool | None, alone: bool
    ) -> None:
        images = [picture.pixels(field.kind == "mask", bool(exif)) for picture in pictures]
        dtype, channels = (
            (images[0].dtype, images[0].shape[2]) if alone else (field.dtype, math.prod(field.channel_shape))
        )
        for row, image in enumerate(images):
            if not image.size:
                raise blame(row, "the picture has no pixels", "Give every sample a picture.")
            if (image.dtype, image.shape[2]) != (dtype, channels):
                found = f"{image.dtype} with {image.shape[2]} channel(s)"
                cause = f"the picture is {found}, but others are {dtype} with {channels}"
                raise blame(row, cause, "Convert all pictures of a field to one mode.")
        super().__init__(images, HWC)
        self._pictures, self._blame, self.exif = pictures, blame, exif

    @cached_property
    def source(self) -> Blobs:
        return _as_blobs(self._pictures, self._blame)

    def file(self, row: int) -> PictureFile:
        return InMemory(self._pictures[row].encoded())

    def orientations(self) -> Array:
        return np.array([picture.orientation() if self.turned else 1 for picture in self._pictures])

    def held(self) -> list["HeldPicture"]:
        return [HeldPicture(picture, self.exif) for picture in self._pictures]

    def redeclared(self, field: Field, blame: Blame, exif: bool | None, alone: bool) -> KeptPictures:
        return _Given(self._pictures, field, blame, exif, alone)


def as_pictures(column: Any, name: str, field: Field, blame: Blame, *, exif: bool | None, alone: bool) -> Pixels:
    """Bytes or pictures as a column of this field. One that is read `alone` may differ in depth and channels."""
    if isinstance(column, MixedPixels):
        columns = [as_pictures(one, name, field, blame, exif=exif, alone=alone) for one in column.columns]
        return MixedPixels(columns, column.places)
    if isinstance(column, Pixels):
        kept = _kept(column, name)
        return kept.redeclared(field, blame, exif if kept.exif is None else kept.exif, alone)
    if isinstance(column, Blobs):
        return _Encoded(column, field, exif, alone)
    if _are_given(column):
        return _Given(column, field, blame, exif, alone)
    return _Encoded(_as_blobs(column, blame), field, exif, alone)


def as_volumes(column: Any, name: str, field: Field, blame: Blame, *, alone: bool) -> Pixels:
    """Bytes or pictures that are TIFF stacks, as a column of this field. One read `alone` may differ from it."""
    from indexers.codecs.pictures.stacks import stack_in  # it brings in tifffile

    files = as_files(column if isinstance(column, Pixels | Blobs) else _as_blobs(column, blame), name)

    @contextmanager
    def blamed(row: int) -> Iterator[None]:
        try:
            yield
        except BadPicture as error:
            raise blame(row, str(error), error.advice) from error

    def box(row: int, key: tuple[slice, ...]) -> tuple[Array, int]:
        with blamed(row):
            values, nbytes = stacks[row].box(key)
        return values, 0 if isinstance(files[row], InMemory) else nbytes

    stacks = []
    for row, file in enumerate(files):
        with blamed(row):
            stacks.append(stack := stack_in(file, field.axes or ""))
        is_like = (stack.dtype, field.stored_axes.split(stack.shape)[1]) == (field.dtype, field.channel_shape)
        if not is_like and not alone:
            cause = f"the stack is {stack.dtype} of shape {stack.shape}"
            raise blame(row, cause, f"Every sample must be like the rest: {field}.")
    return SlicedPixels([stack.shape for stack in stacks], stacks[0].dtype, field.stored_axes, box)


def as_bytes(column: Pixels | list[Any], name: str) -> list[bytes | None]:
    """The file of each picture, as bytes."""
    if isinstance(column, list):
        return _encoded(column)
    return _of_each(column, name, lambda kept: kept.source.tolist())


def as_files(column: Pixels | Blobs, name: str) -> list[PictureFile]:
    """The file of each picture, for a look at headers: no stored picture is copied, and no large one is read."""
    if isinstance(column, Blobs):
        spans = enumerate(zip(column.starts.tolist(), column.sizes.clip(0).tolist(), strict=True))
        return [column.unread.get(row) or InMemory(column.data.data[start:][:size]) for row, (start, size) in spans]
    return _of_each(column, name, lambda kept: [kept.file(row) for row in range(len(kept.sizes))])


@dataclass(frozen=True, slots=True)
class HeldPicture:
    """What a cache keeps of one picture: its file, the `exif` of its column, and any seek points that it has."""

    data: bytes | GivenPicture | None
    exif: bool | None
    entry: bytes = b""
    tally: Tally | None = None

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.data.__sizeof__() + len(self.entry)


def as_held(column: Pixels, name: str) -> list[HeldPicture]:
    """What a cache keeps of each picture of a column."""
    return _of_each(column, name, lambda kept: kept.held())


def from_held(values: list[HeldPicture], name: str, field: Field, blame: Blame) -> Pixels:
    """A column of pictures from a cache, each of which is turned as it was when it was first read."""
    groups: dict[bool | None, list[int]] = {}
    for row, value in enumerate(values):
        groups.setdefault(value.exif, []).append(row)

    def column(exif: bool | None, rows: list[int]) -> Pixels:
        def own_blame(row: int, cause: str, advice: str) -> DataError:
            return blame(rows[row], cause, advice)

        files = _held_files([values[row] for row in rows], own_blame)
        return as_pictures(files, name, field, own_blame, exif=exif, alone=False)

    columns = [column(exif, rows) for exif, rows in groups.items()]
    return columns[0] if len(columns) == 1 else MixedPixels(columns, np.concatenate([*groups.values()]).argsort())


def _held_files(values: list[HeldPicture], blame: Blame) -> Blobs | list[Any]:
    pictures = [value.data for value in values]
    if _are_given(pictures):
        return pictures
    blobs = _as_blobs(pictures, blame)
    if (tally := next((value.tally for value in values if value.tally), None)) is None:
        return blobs
    entries = _as_blobs([value.entry for value in values], blame)
    return replace(blobs, seek_points=Entries(entries.data, entries.starts, entries.sizes, tally))


def _of_each(column: Pixels, name: str, values_of: Callable[[KeptPictures], list[T]]) -> list[T]:
    if isinstance(column, MixedPixels):
        values = [value for one in column.columns for value in _of_each(one, name, values_of)]
        return [values[place] for place in column.places.tolist()]
    return values_of(_kept(column, name))


def _kept(column: Pixels, name: str) -> KeptPictures:
    if not isinstance(column, KeptPictures):
        raise ValueError(f"the pictures of {name!r} are decoded already: declare the field in gd.open itself")
    return column


def _are_given(column: Any) -> bool:
    return len(column) > 0 and all(isinstance(value, GivenPicture) for value in column)


def _encoded(column: Any) -> list[Any]:
    return [value.encoded() if isinstance(value, GivenPicture) else value for value in column]


def _as_blobs(column: Any, blame: Blame) -> Blobs:
    column = _encoded(column)
    for row, value in enumerate(column):
        if not isinstance(value, bytes | None):
            raise blame(
                row, f"a {type(value).__name__} stands where a picture should", "Give its bytes, or a Pillow picture."
            )
    sizes = np.array([-1 if value is None else len(value) for value in column])
    data = np.frombuffer(bytearray(b"".join(value or b"" for value in column)), np.uint8)
    return Blobs(data, np.cumsum(sizes.clip(0)) - sizes.clip(0), sizes, blame)
