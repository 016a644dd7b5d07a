"""Turning a chunk into the bytes that go into files. Threads may encode chunks in any order."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpudata.datasets.base import Reading
from gpudata.exporting.extras import Kept
from gpudata.exporting.feed import Chunk, ExportFeed, Picture
from gpudata.exporting.schema import Names, Schema, quality_of
from gpudata.exporting.settings import targets_that
from indexers.base.arena import Array
from indexers.base.buffers import bytes_of
from indexers.base.errors import DataError
from indexers.codecs.cards import Cards, described
from indexers.codecs.pictures.headers import decode_alpha, extras_of, turn
from indexers.codecs.pictures.writing import Tags, encode_mask, encode_picture, fits_png, resized
from indexers.formats.registry import side_writer
from indexers.formats.writers import (
    NAMES,
    FileWriter,
    GridWriter,
    ShardWriter,
    StackWriter,
    StoredField,
    Trimmings,
    as_array,
)
from indexers.storage.folder import Buffer

_OPAQUE = 255

_ALIKE = "Make all samples alike with an op, or leave the field out."


class Piece(NamedTuple):
    """Some bytes to write: a whole file if they have a `path`, or else more of the part's file for a role and field.

    role: "data", "headers" or "further".
    shapes: those of the arrays in it, if they are stacked.
    """

    role: str
    field: str | None
    buffers: Sequence[Buffer]
    path: str | None = None
    shapes: Sequence[tuple[int, ...]] = ()

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.buffers))


@dataclass(frozen=True)
class Encoder:
    """The encoder of an export's chunks. `classes` has the folder of each class, if classes have names."""

    feed: ExportFeed
    schema: Schema
    names: Names | None
    classes: Sequence[str]

    def encode(self, chunk: Chunk) -> list[Piece]:
        settings = self.feed.settings
        if chunk.frames is not None:
            pieces = [Piece("data", None, [chunk.frames])]
        elif chunk.samples.fields.keys() != self.schema.keys():
            cause = f"the ops gave the fields {list(chunk.samples.fields)}, but {list(self.schema)} for another sample"
            raise self._error(chunk, None, 0, cause, "Return the same fields for every sample.")
        else:
            self._keep_extras(chunk)
            pieces = list(self._pieces(chunk))
            if (further := chunk.kept.further) and not settings.keeps_further:
                writer = side_writer()
                pieces.append(Piece("further", None, [writer.side_record(further[row]) for row in sorted(further)]))
        if not settings.writer.keeps_headers and any(stored.headers for stored in self.schema.values()):
            pieces.append(
                Piece("headers", None, [b"".join(self._header_line(chunk, row) for row in range(len(chunk)))])
            )
        return pieces

    def labels(self, chunk: Chunk) -> list[int]:
        """Each sample's class number, if labels are stored as folders."""
        names = [name for name, stored in self.schema.items() if stored.encoding == "folder"]
        return [int(label) for name in names for label in self.values(chunk, name)]

    def values(self, chunk: Chunk, name: str) -> Array | list[Any]:
        """A field's values as they are stored: bytes, lists of bytes or arrays, and None for a missing feature."""
        stored, column = self.schema[name], chunk.samples.columns[name]
        if stored.encoding == "picture":
            return [self._picture(chunk, name, row) for row in range(len(chunk))]
        dense = (
            isinstance(column, np.ndarray) and stored.encoding not in ("bytes", "text") and not column.dtype.hasobject
        )
        for row, value in enumerate(column[:1] if dense else column):
            if problem := self._misfit(column[row, ...] if dense else value, stored):
                raise self._error(chunk, name, row, f"the field {name!r} {problem[0]}", problem[1])
        if stored.encoding == "planes":
            return [list(map(encode_mask, masks)) for masks in column]
        return column if dense else [_plain(value, stored) for value in column]

    def _keep_extras(self, chunk: Chunk) -> None:
        """Decide what becomes of the alpha, orientation and colour profile of each picture that was decoded."""
        for name, pictures in chunk.samples.pictures.items():
            stored, column, has_ops = self.schema[name], chunk.samples.columns[name], bool(self.feed.ops)
            is_jpeg, frames = quality_of(stored, self.feed.settings) is not None, max(len(pictures) // len(chunk), 1)
            for place, picture in enumerate(pictures):
                if picture and not isinstance(pixels := column[row := place // frames], bytes):
                    tags = _tags_for(chunk.kept, row, name, picture, pixels, stored, is_jpeg, has_ops)
                    chunk.kept.tags[name, row] = tags

    def _misfit(self, value: Any, stored: StoredField) -> tuple[str, str] | None:
        """Why a value cannot be stored and what to do about it, or None if it can be."""
        to, writer = self.feed.settings.to, self.feed.settings.writer
        dtype, shape = stored.declared["dtype"], stored.declared["shape"]
        if value is None:
            if writer.keeps_missing:
                return None
            able = targets_that(lambda other: other.keeps_missing)
            cure = f"Export to {able}, or give it a default with gd.Value(..., default=...)."
            return f"is missing, which {to} cannot hold", cure
        if stored.encoding in ("bytes", "text"):
            fits = isinstance(value, bytes if stored.encoding == "bytes" else str)
            return None if fits else (f"is a {type(value).__name__}, but {stored.encoding} in other samples", _ALIKE)
        if dtype.hasobject:
            kind, words = (str, "texts") if stored.encoding == "texts" else (bytes, "byte strings")
            fits = isinstance(value, list | np.ndarray) and all(isinstance(one, kind) for one in value)
            return None if fits else (f"is no list of {words}, as it is in other samples", _ALIKE)
        if _is_uneven(value):
            if writer.keeps_uneven and stored.encoding == "list" and not any(one is None for one in value):
                return None
            able = targets_that(lambda other: other.keeps_uneven)
            cure = f"Export to {able}. If they are a window's, export the frames, and make windows of the export."
            return "has lists or frames of unequal shapes in one sample", cure
        array = np.asarray(value)
        if array.dtype != dtype:
            return f"is {array.dtype}, but {dtype} in other samples", _ALIKE
        if stored.encoding in ("list", "scalar", "folder") and array.ndim != len(shape):
            return f"has shape {array.shape}, but {shape} in other samples", _ALIKE
        if isinstance(writer, GridWriter) and array.ndim != (ndim := len((stored.feature or {})["room"])):
            return f"has {array.ndim} axes, but {ndim} in other samples", "Export to npy or tfrecord."
        if stored.encoding == "array" and not writer.holds_shape(array.shape):
            able = targets_that(lambda other: other.is_general)
            return f"has shape {array.shape}, which {to} cannot hold", f"Export to {able}."
        return None

    def _picture(self, chunk: Chunk, name: str, row: int) -> bytes:
        value, stored = chunk.samples.columns[name][row], self.schema[name]
        if isinstance(value, bytes):
            return value
        pixels = np.atleast_3d(value) if stored.declared["axes"] != "CHW" else value.transpose(1, 2, 0)
        if pixels.dtype != stored.declared["dtype"] or pixels.ndim != 3 or not fits_png(pixels.dtype, pixels.shape[2]):
            cause = f"the field {name!r} is {value.dtype} of shape {value.shape}, which cannot be saved as a picture"
            raise self._error(chunk, name, row, cause, "Export to npy, or to tfrecord with decoded pixels.")
        return encode_picture(pixels, quality_of(stored, self.feed.settings), chunk.kept.tags.get((name, row), Tags()))

    def _pieces(self, chunk: Chunk) -> Iterator[Piece]:
        match writer := self.feed.settings.writer:
            case FileWriter():
                yield from self._files(chunk, writer)
            case StackWriter() | GridWriter():
                yield from self._stacks(chunk)
            case ShardWriter():
                columns = {name: self.values(chunk, name) for name in self.schema}
                if self.names:
                    columns[NAMES] = self.names.of(self.feed.dataset, chunk.picks)
                further = chunk.kept.further if self.feed.settings.keeps_further else {}
                yield Piece("data", None, [writer.records(self.schema, columns, further)])

    def _stacks(self, chunk: Chunk) -> Iterator[Piece]:
        for name in self.schema:
            if isinstance(values := self.values(chunk, name), np.ndarray):
                yield Piece("data", name, [bytes_of(values)], shapes=[values.shape[1:]] * len(values))
            else:
                arrays = list(map(as_array, values))
                buffers = [np.concatenate(list(map(bytes_of, arrays)))]
                yield Piece("data", name, buffers, shapes=[array.shape for array in arrays])

    def _files(self, chunk: Chunk, writer: FileWriter) -> Iterator[Piece]:
        assert self.names is not None
        names, settings = self.names.of(self.feed.dataset, chunk.picks), self.feed.settings
        for row, label in enumerate(self.labels(chunk)):
            folder = self.classes[label] if 0 <= label < len(self.classes) else str(label)
            names[row] = f"{folder}/{names[row].removeprefix(f'{folder}/')}"
        for name, stored in self.schema.items():
            values = self.values(chunk, name) if stored.encoding != "folder" else []
            quantize = settings.quantize if stored.declared["kind"] == "image" else None
            for row in range(len(values)):
                value: Any = values[row, ...] if isinstance(values, np.ndarray) else values[row]
                others = chunk.kept.hdus[name][row] if chunk.kept.hdus else b""
                trimmings = Trimmings(_header(chunk, name, row), others, settings.compress, quantize)
                suffix, buffers = writer.file(value, trimmings)
                yield Piece("data", name, buffers, f"{stored.folder}/{names[row]}{suffix}".lstrip("/"))

    def _header_line(self, chunk: Chunk, row: int) -> bytes:
        texts = {}
        for name in (name for name, stored in self.schema.items() if stored.headers):
            header, value = _header(chunk, name, row), chunk.samples.columns.get(name, {row: None})[row]
            texts[name] = str(described(header, value.dtype, value.shape) if isinstance(value, np.ndarray) else header)
        return json.dumps(texts).encode() + b"\n"

    def _error(self, chunk: Chunk, name: str | None, row: int, cause: str, advice: str) -> DataError:
        dataset, reading = self.feed.dataset, Reading(seed=self.feed.settings.seed, epoch=chunk.picks.epoch)
        origin = dataset.origin(int(chunk.picks.indices[row]), name if name in dataset.fields else None, reading)
        return origin.error(cause, advice)


def _tags_for(
    kept: Kept, row: int, name: str, picture: Picture, pixels: Array, stored: StoredField, lossy: bool, has_ops: bool
) -> Tags:
    """What goes into a picture's new file besides its pixels. The rest of the old file is kept apart or listed as lost.

    No other EXIF tag is carried over, so the new file has no place or date.

    lossy: whether the new file is a JPEG.
    """
    declared = stored.declared
    extras, is_file = extras_of(picture.data, declared["kind"] == "mask"), stored.encoding == "picture"
    for what in (*extras.other, *(["further frames"] if extras.frames else [])):
        kept.lose(f"{name}: {what}")
    orientation, profile = 1 if picture.turned else extras.orientation, extras.profile
    alpha = decode_alpha(picture.data) if extras.alpha else None
    if alpha is not None and (alpha == _OPAQUE).all():
        alpha = None
    elif alpha is not None and (has_ops or not picture.is_traced):
        alpha = None
        kept.lose(f"{name}: alpha, which cannot follow the ops")
    elif alpha is not None:
        size = pixels.shape[-2:] if declared["axes"] == "CHW" else pixels.shape[:2]
        alpha = resized(turn(alpha, extras.orientation if picture.turned else 1), *size)
    if not picture.is_traced:
        if orientation != 1:
            kept.lose(f"{name}: the EXIF orientation, which gd.Image(exif=True) would apply")
        if profile is not None:
            kept.lose(f"{name}: the colour profile")
        return Tags()

    is_colour = math.prod(pixels.shape[2:]) == 3 and pixels.dtype == np.uint8
    tags = Tags(
        alpha if is_file and is_colour and not lossy else None,
        orientation if is_file else 1,
        profile if is_file and profile and (profile[16:20] == b"RGB ") == is_colour else None,
    )
    if alpha is not None and tags.alpha is None:
        kept.add(row, f"{name}/alpha", alpha)
        kept.lose(f"{name}: alpha is not among its channels, and is kept apart as {name}/alpha")
    if orientation != tags.orientation:
        kept.add(row, f"{name}/orientation", np.int64(orientation))
        kept.lose(f"{name}: the EXIF orientation is not applied, and is kept apart as {name}/orientation")
    if profile is not None and tags.profile is None:
        kept.add(row, f"{name}/profile", profile)
    return tags


def _header(chunk: Chunk, name: str, row: int) -> Cards:
    return chunk.headers[name][row] if name in chunk.headers else Cards()


def _plain(value: Any, stored: StoredField) -> Any:
    if value is None or stored.encoding == "bytes":
        return value
    if stored.encoding == "text":
        return value.encode(errors="surrogatepass")
    if stored.encoding == "texts":
        return [text.encode(errors="surrogatepass") for text in value]
    return list(value) if stored.declared["dtype"].hasobject or _is_uneven(value) else np.asarray(value)


def _is_uneven(value: Any) -> bool:
    """Whether a value is a list whose members differ in shape, so that it makes no array."""
    if not isinstance(value, list):
        return False
    return any(map(_is_uneven, value)) or len({None if one is None else np.shape(one) for one in value}) > 1
