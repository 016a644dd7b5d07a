"""Columns, which datasets give and ops work on, and the way between them and samples, which users see.

An image or mask column is a `Pixels`, with a row for each frame and for each plane of a volume. Masks with a plane for
each object are `Instances`. A box column is a list of float32 (count, 4) arrays in pixels, and keypoints are a list of
(count, points, 2 or 3). A value column is a dense array, or a list with None for what is missing.
"""

import ctypes
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from gpudata.datasets.given import GivenPicture, picture_field
from gpudata.fields import Field, Shape
from indexers.base.arena import Arena, Array, address_of
from indexers.base.axes import CHW, Axes, Rows, places_within
from indexers.contract import ADDRESS, COLUMN_STRIDE, ROW_STRIDE, TEXT, Blame, Pixels, Rasters, Stored, holds_pixels
from indexers.formats.catalogs import groups

T = TypeVar("T")
Counted = Callable[[int], None]

Sample = dict[str, Any]
Columns = dict[str, Any]

_FEWEST_BYTES_A_CALL = 2**18  # below this, a call into a part costs more than the copy that it saves
_MOST_BYTES_A_READ = 2**26


class HeldPixels(Pixels):
    """Images that are in memory, as a column. They have one dtype and count of channels, and are not copied.

    images: a sequence of arrays with these `axes`, or one array with an image at each place on its first axis.
    rows: for one array, which of its images to take; by default all.
    """

    def __init__(self, images: Array | Sequence[Array], axes: Axes, rows: Array | None = None) -> None:
        self.axes = axes
        self.images: Array | list[Array]
        if isinstance(images, np.ndarray):
            if rows is not None and not (images.flags.c_contiguous and images.flags.aligned and images.dtype.isnative):
                images, rows = images[rows], None  # so that only these are copied
            self.images, rows = _plain(images), np.arange(len(images)) if rows is None else rows
            addresses = address_of(self.images) + rows * self.images[0].nbytes
            lengths = np.full((len(rows), 5), axes.lengths(images.shape[1:]))
        else:
            self.images = [_plain(image) for image in images]
            addresses = np.array([address_of(image) for image in self.images])
            lengths = np.array([axes.lengths(image.shape) for image in self.images])
        held, self.dtype, self.channels = Rows(lengths, axes), self.images[0].dtype, int(lengths[0, 1])
        self.sizes, self.depths, self.table = held.sizes, held.depths, held.rasters(addresses, self.dtype.itemsize)

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        table = cropped(self.table[rows], regions, self.dtype.itemsize)
        return [HeldRegions(np.arange(len(rows)), Rasters(table, self.images))]


@dataclass
class HeldRegions(Stored):
    """Regions of images that are in memory already, and need no decoding."""

    picks: Array
    rasters: Rasters
    bytes_read: int = 0

    @property
    def nbytes(self) -> int:
        return self.bytes_read

    def decode(self, arena: Arena) -> Rasters:
        return self.rasters


class MixedPixels(Pixels):
    """Several image columns as one: row r is row `places[r]` of them laid end to end."""

    def __init__(self, columns: Sequence[Pixels], places: Array, depths: Array | None = None) -> None:
        self.columns, self.places, self.depths = columns, places, depths
        self.dtype, self.channels = columns[0].dtype, columns[0].channels
        self.reads_volumes_whole = any(column.reads_volumes_whole for column in columns)
        self.sizes = np.concatenate([column.sizes for column in columns])[places]
        firsts = np.cumsum([0, *(len(column.sizes) for column in columns)])
        self._numbers = firsts.searchsorted(places, "right") - 1
        self._rows = places - firsts[self._numbers]

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        found = []
        for number, picks in groups(self._numbers[rows]):
            for stored in self.columns[number].read(self._rows[rows[picks]], regions[picks], arena):
                stored.picks = picks[stored.picks]
                found.append(stored)
        return found

    def bands(self, row: int, step: int) -> Iterator[Rasters]:
        return self.columns[int(self._numbers[row])].bands(int(self._rows[row]), step)

    def reduced(self, most: Array) -> tuple[Pixels, Array]:
        lengths = [len(column.sizes) for column in self.columns]
        wanted = np.ones(sum(lengths))
        wanted[self.places] = most
        parts = zip(self.columns, np.split(wanted, np.cumsum(lengths)[:-1]), strict=True)
        columns, factors = zip(*(column.reduced(part) for column, part in parts), strict=True)
        return MixedPixels(columns, self.places), np.concatenate(factors)[self.places]

    def read_into(
        self, rows: Array, regions: Array, out: Array, arena: Arena, flips: Array | None = None
    ) -> int | None:
        numbers, total = self._numbers[rows], 0
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
        if out.nbytes < (len(edges) - 2) * _FEWEST_BYTES_A_CALL:
            return None
        for run in (slice(*ends) for ends in pairwise(edges)):
            nbytes = self.columns[numbers[run.start]].read_into(
                self._rows[rows[run]], regions[run], out[run], arena, None if flips is None else flips[run]
            )
            if nbytes is None:
                return None  # the caller will write all of `out` again
            total += nbytes
        return total


@dataclass(frozen=True)
class Instances:
    """A column of masks that have a plane for each object. It is read like a list of arrays (objects, H, W).

    stacks: each sample's planes, as an array or as `Pixels` with a row for each. A sample without objects may have a
        height and width of 0, which means that they are unknown.
    """

    stacks: Sequence[Array | Pixels]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return len(self.stacks)

    def __getitem__(self, row: int) -> Array:
        stack = self.stacks[row]
        return np.concatenate(decode_whole(stack, True)) if isinstance(stack, Pixels) else stack.copy()

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    @property
    def shapes(self) -> Array:
        """Each sample's (objects, height, width)."""
        return np.array(
            [(len(one.sizes), *one.sizes[0]) if isinstance(one, Pixels) else one.shape for one in self.stacks]
        )

    def take(self, rows: Array) -> "Instances":
        return Instances([self.stacks[row] for row in rows.tolist()], self.dtype)

    def planes(self, row: int, picks: Array) -> Pixels:
        """Some of a sample's planes, as a row each. Nothing is decoded."""
        stack = self.stacks[row]
        return MixedPixels([stack], picks) if isinstance(stack, Pixels) else HeldPixels(stack, CHW, picks)

    def sized(self, sizes: Array) -> "Instances":
        """The same, with these sizes for the samples whose own are unknown."""
        stacks = list(self.stacks)
        for row in np.flatnonzero(~self.shapes[:, 1:].all(axis=1)).tolist():
            stacks[row] = np.empty((0, *sizes[row, -2:]), self.dtype)
        return Instances(stacks, self.dtype)


class Silhouettes(Pixels):
    """Instance masks as one image a sample, which is set where any object is. Ops plan their geometry on it."""

    def __init__(self, instances: Instances) -> None:
        self.instances, self.sizes = instances, instances.shapes[:, 1:].copy()
        self.dtype, self.channels = instances.dtype, 1

    def read(self, rows: Array, regions: Array, arena: Arena) -> list[Stored]:
        unions = [self.instances[row].any(axis=0).astype(self.dtype) for row in rows.tolist()]
        return HeldPixels(unions, CHW).read(np.arange(len(rows)), regions, arena)


def interleaved(pieces: Sequence[Any], places: Array) -> Any:
    """One column from several, whose sample s is sample `places[s]` of the pieces laid end to end."""
    if any(isinstance(piece, Instances) for piece in pieces):
        parts = (piece.stacks if isinstance(piece, Instances) else decode_whole(piece, True) for piece in pieces)
        return Instances([stack for part in parts for stack in part], pieces[0].dtype).take(places)
    if isinstance(pieces[0], Pixels):
        depths = np.concatenate([depths_of(piece) for piece in pieces])
        volumes = np.arange(len(depths)).reshape(len(places), -1)[places].ravel()  # a sample has one for each frame
        return MixedPixels(pieces, rows_of(volumes, depths), None if pieces[0].depths is None else depths[volumes])
    are_dense = all(isinstance(piece, np.ndarray) and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces)
    if are_dense and not rounds_integers({piece.dtype for piece in pieces}):
        return np.concatenate(pieces)[places]
    values = [value for piece in pieces for value in piece]
    return [values[place] for place in places.tolist()]


def depths_of(pixels: Pixels) -> Array:
    """How many rows each volume has, taking a flat image for a volume of one plane."""
    return np.ones(len(pixels.sizes), np.int64) if pixels.depths is None else pixels.depths


def rows_of(volumes: Array, depths: Array) -> Array:
    """The rows of some volumes, one after another, among volumes of these depths."""
    rows: Array = (depths.cumsum() - depths)[volumes].repeat(depths[volumes]) + places_within(depths[volumes])
    return rows


def of_first_planes(by_row: list[T], pixels: Pixels) -> list[T]:
    """The entry of each image or volume, from a list that has an entry for each row."""
    depths = depths_of(pixels)
    return [by_row[row] for row in (depths.cumsum() - depths).tolist()]


def sample_sizes(pixels: Pixels, field: Field) -> Array:
    """Each sample's (height, width), or (depth, height, width) for a volume."""
    if (depths := pixels.depths) is None:
        return pixels.sizes[:: field.frames]
    return np.column_stack((depths, pixels.sizes[depths.cumsum() - depths]))[:: field.frames]


def _plain(array: Array) -> Array:
    return np.require(array, array.dtype.newbyteorder("="), ("C_CONTIGUOUS", "ALIGNED"))


def cropped(rasters: Array, regions: Array, itemsize: int) -> Array:
    """The table of rasters for some regions, from that of their whole images."""
    rasters = rasters.copy()
    elements = regions[:, 0] * rasters[:, ROW_STRIDE] + regions[:, 1] * rasters[:, COLUMN_STRIDE]
    rasters[:, ADDRESS] += elements * itemsize
    return rasters


def raster_as_array(raster: Sequence[int], shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """One row of `Rasters.table` as an (H, W, C) array, which does not keep its memory alive."""
    address, *strides = raster
    extent = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) + 1
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory), strides=[stride * dtype.itemsize for stride in strides])


def decoded_regions(
    pixels: Pixels, rows: Array, regions: Array, arena: Arena, counted: Counted | None = None
) -> Iterator[tuple[int, Array]]:
    """Regions of some rows as (H, W, C) arrays, each with its place in `rows`. One lasts until the next is taken.

    counted: it is told how many bytes each read took.
    """
    sizes = regions[:, 2:].tolist()
    for stored in pixels.read(rows, regions, arena):
        rasters = stored.decode(arena)
        for pick, raster in zip(stored.picks.tolist(), rasters.table.tolist(), strict=True):
            yield pick, raster_as_array(raster, (*sizes[pick], pixels.channels), pixels.dtype)
        if counted is not None:
            counted(stored.nbytes)


def decode_whole(pixels: Pixels, channels_first: bool, counted: Counted | None = None) -> list[Array]:
    """Every image in memory of its own, as (C, H, W) or (H, W, C). `counted` is told the bytes read for each."""
    if pixels.depths is not None:
        volumes = _decode_volumes(pixels, channels_first, counted)
        return [plane for volume in volumes for plane in np.moveaxis(volume, int(channels_first), 0)]
    pixels.check_limits(np.hstack((0 * pixels.sizes, pixels.sizes)))
    images, arena = [], Arena()
    for row, (height, width) in enumerate(pixels.sizes.tolist()):
        rows, regions = np.array([row]), np.array([[0, 0, height, width]])
        shape = (height, width, pixels.channels)
        image = np.empty((pixels.channels, height, width) if channels_first else shape, pixels.dtype)
        nbytes = pixels.read_into(rows, regions, image[np.newaxis], arena) if pixels.channels == 1 else None
        if nbytes is None:
            for _, values in decoded_regions(pixels, rows, regions, arena, counted):
                image[...] = values.transpose(2, 0, 1) if channels_first else values
        elif counted is not None:
            counted(nbytes)
        images.append(image)
        arena.reset()
    return images


def _decode_volumes(pixels: Pixels, channels_first: bool, counted: Counted | None = None) -> list[Array]:
    """Every volume in memory of its own, as (C, D, H, W) or (D, H, W, C). Planes are read many at a time."""
    pixels.check_limits(np.hstack((0 * pixels.sizes, pixels.sizes)))
    volumes, arena = [], Arena()
    for first, stop in pairwise([0, *depths_of(pixels).cumsum().tolist()]):
        *size, channels = shape = (stop - first, *pixels.sizes[first].tolist(), pixels.channels)
        volumes.append(np.empty((channels, *size) if channels_first else shape, pixels.dtype))
        planes = np.moveaxis(volumes[-1], 0, -1) if channels_first else volumes[-1]
        for plane, values in decoded_rows(pixels, np.arange(first, stop), arena, counted):
            planes[plane] = values
    return volumes


def decoded_rows(
    pixels: Pixels, rows: Array, arena: Arena, counted: Counted | None = None
) -> Iterator[tuple[int, Array]]:
    """Whole rows of one size, as `decoded_regions` gives them. They are read a bounded amount at a time."""
    height, width = pixels.sizes[rows[0]].tolist()
    step = max(_MOST_BYTES_A_READ // (height * width * pixels.channels * pixels.dtype.itemsize), 1)
    for first in range(0, len(rows), step):
        some = rows[first : first + step]
        regions = np.tile([0, 0, height, width], (len(some), 1))
        for pick, values in decoded_regions(pixels, some, regions, arena, counted):
            yield first + pick, values
        arena.reset()


def to_samples(
    columns: Columns, fields: Mapping[str, Field], count: int, counted: Counted | None = None
) -> list[Sample]:
    """The decoded samples of whole columns."""
    decoded, firsts = dict(columns), dict[int, str]()
    for name, column in columns.items():
        if isinstance(column, Pixels):
            if (first := firsts.setdefault(id(column), name)) == name:
                decoded[name] = decoded_images(column, fields[name], counted)
            else:  # two fields of one picture
                decoded[name] = [image.copy() for image in decoded[first]]
    return [{name: column[row] for name, column in decoded.items()} for row in range(count)]


def decoded_images(pixels: Pixels, field: Field, counted: Counted | None = None) -> list[Array]:
    """Each sample's image in memory of its own, in the field's shape."""
    if field.encoded and pixels.channels != math.prod(field.channel_shape):  # an odd picture, read on its own
        return decode_whole(pixels, False, counted)
    decode = decode_whole if pixels.depths is None else _decode_volumes
    images = decode(pixels, field.channels_first, counted)
    if field.frames is not None:
        images = [np.stack(images[first : first + field.frames]) for first in range(0, len(images), field.frames)]
    sizes = sample_sizes(pixels, field).tolist()
    return [image.reshape(field.shape_at(*size)) for image, size in zip(images, sizes, strict=True)]


def to_column(values: Array | Sequence[Any], name: str, field: Field, blame: Blame) -> Any:
    """One field's values, a sample each, as a column. Images are not copied."""
    if field.has_instances or _vary_in_planes(values, field):
        return to_instances(values, name, field, blame)
    if field.has_pixels:
        return _to_pixels(values, name, field, blame)
    if field.kind == "keypoints":
        return [_as_points(points, row, name, field, blame) for row, points in enumerate(values)]
    if field.kind == "boxes":
        return [np.asarray(() if boxes is None else boxes, np.float32).reshape(-1, 4) for boxes in values]
    return stacked_if_alike(values)


def _vary_in_planes(values: Iterable[Any], field: Field) -> bool:
    """Whether some masks of (C, H, W) have no planes, or not as many as their field, and so are masks of objects."""
    if (field.kind, field.axes, field.frames, len(field.shape or ())) != ("mask", "CHW", None, 3):
        return False
    counts = {value.shape[:1] for value in values if isinstance(value, np.ndarray)}
    return bool(counts - {field.channel_shape}) or (0,) in counts


def to_instances(values: Iterable[Any], name: str, field: Field, blame: Blame) -> Instances:
    """Arrays of (objects, H, W), or `Pixels`, as instance masks. Anything empty or missing is a sample with none."""
    stacks: list[Array | Pixels] = []
    for row, value in enumerate(values):
        if isinstance(value, Pixels):
            stacks.append(value)
        elif value is None or np.shape(value)[:1] == (0,):
            stacks.append(np.empty(np.shape(value) if np.ndim(value) == 3 else (0, 0, 0), field.dtype))
        elif (array := np.asarray(value)).ndim == 3 and array.size and array.dtype.newbyteorder("=") == field.dtype:
            stacks.append(array)
        else:
            cause = f"field {name!r} is {array.dtype} of shape {array.shape}"
            raise blame(
                row, cause, f"Every sample needs {field.dtype} of (objects, height, width), or declare a dtype=."
            )
    return Instances(stacks, field.dtype)


def _as_points(value: Any, row: int, name: str, field: Field, blame: Blame) -> Array:
    shape = tuple(length or 0 for length in (field.shape or ())[1:])
    try:
        points = np.array(() if value is None else value, np.float32)
    except (TypeError, ValueError):
        raise blame(row, f"keypoints {name!r} are not an array of numbers", "Give every box as many points.") from None
    is_flat = points.ndim == 1 or points.shape[1:] == (math.prod(shape),)
    if points.size and (points.size % math.prod(shape) or not (is_flat or points.shape[1:] == shape)):
        raise blame(row, f"keypoints {name!r} have the shape {points.shape}", f"Each box needs {shape}.")
    return points.reshape(-1, *shape)


def stacked_if_alike(values: Array | Sequence[Any]) -> Array | list[Any]:
    """One array if the values are numbers of one shape, and else a list."""
    alike = all(map(_is_numeric, values)) and len({np.shape(value) for value in values}) == 1
    return array if alike and (array := exact_array(values)).dtype.kind != "O" else list(values)


def exact_array(values: Any) -> Array:
    """`np.array(values)`, but without rounding integers.

    NumPy makes floats of them where only some need uint64, as half of all 64-bit hashes do. Here they all become
    uint64, or Python objects if some are negative.
    """
    array, first = np.array(values), values
    if array.dtype != np.float64:
        return array
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, float) or np.asarray(first).dtype.kind not in "biu" or not (array >= 2**53).any():
        return array
    objects = np.array(values, object)
    if not all(isinstance(number, int | np.integer) for number in objects.flat):
        return array
    return objects if (array < 0).any() else objects.astype(np.uint64)


def rounds_integers(dtypes: set[np.dtype[Any]]) -> bool:
    """Whether these are dtypes of integers that NumPy would combine into floats, as it does int64 and uint64."""
    return all(dtype.kind in "biu" for dtype in dtypes) and np.result_type(*dtypes).kind == "f"


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic | int | float) and not isinstance(value, bytes | str)


def _to_pixels(values: Array | Sequence[Any], name: str, field: Field, blame: Blame) -> HeldPixels:
    """Arrays as an image column, or a DataError for the first that does not fit the field."""
    dense = isinstance(values, np.ndarray)
    for row, value in enumerate(values[:1] if dense else values):
        if problem := _misfit(value, field):
            raise blame(row, f"field {name!r} {problem}", f"Every sample must be like the rest: {field}.")
    return HeldPixels(values, field.stored_axes)


def _misfit(value: Any, field: Field) -> str | None:
    """Why a value cannot be an image of this field, or None if it can."""
    if value is None:
        return "is missing"
    if not isinstance(value, np.ndarray) or not holds_pixels(value.dtype):
        return f"is a {getattr(value, 'dtype', type(value).__name__)}, not an array of numbers"
    if value.dtype.newbyteorder("=") != field.dtype:
        return f"has dtype {value.dtype}"
    return None if field.fits(value.shape) else f"has shape {value.shape}"


def field_of(value: Any) -> Field:
    """The field that one value suggests, where nothing is declared."""
    if isinstance(value, GivenPicture):
        return picture_field(value)
    if _is_numeric(value):
        return Field("value", np.asarray(value).dtype.newbyteorder("="), np.shape(value))
    return Field("value", TEXT if isinstance(value, str) else np.dtype(object), ())


def common_shape(shapes: Iterable[Shape | None]) -> Shape | None:
    """What several shapes agree on, in the terms of `Field.shape`."""
    distinct = set(shapes)
    known = [shape for shape in distinct if shape is not None]
    if None in distinct or len({len(shape) for shape in known}) != 1:
        return None
    return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*known, strict=True))


def content(value: Any) -> bytes:
    """Bytes that are equal for equal values, in any process. Objects of other types count only by their type."""
    if isinstance(value, np.ndarray | np.generic):
        return content(value.tolist()) if value.dtype.kind == "O" else value.tobytes()
    if isinstance(value, GivenPicture):
        return content([value.values, value.palette])
    if isinstance(value, list):
        return b",".join(map(content, value))
    return repr(value if isinstance(value, bytes | str | int | float) else type(value).__name__).encode()
