"""From one feature of a parsed batch to a column.

A value is missing if its key is absent or its Feature has no kind. An empty list is missing unless the feature's length
varies, and an empty byte string is missing where a picture or a tensor is due.
"""

import io
import itertools
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexers.base.arena import Array, Bytes
from indexers.base.errors import BadPicture, DataError, warn
from indexers.base.limits import PIXELS, RECORD_BYTES
from indexers.codecs.pictures.headers import read_header
from indexers.contract import Blame, Blobs, Column
from indexers.formats.tfrecord import wire
from indexers.formats.tfrecord.examples import Lists, read_lists
from indexers.formats.tfrecord.schema import DTYPES, FeatureSpec, Shape
from indexers.formats.tfrecord.tensor import parse_tensor

CHECK_WRITER = 'Check the program that wrote it, or give the loader on_error="skip".'
_KIND_NAMES = {wire.BYTES: "byte strings", wire.FLOATS: "floats", wire.INTEGERS: "integers"}


@dataclass(frozen=True)
class ColumnReader:
    """The reader of one feature in a parsed batch."""

    spec: FeatureSpec
    data: Bytes
    blame: Blame
    surprises: set[str]  # the features whose unforeseen shapes have been warned of

    def read(self, spans: Array) -> Column:
        if self.spec.key.stepped:
            return self._steps(spans)
        lists = self._lists(spans)
        if self.spec.kind != wire.BYTES:
            return self._values(lists)
        if self.spec.encoding in ("raw", "zlib"):
            return _stacked([self._raw_array(row, strings) for row, strings in enumerate(self._split(lists))])
        if self.spec.shape != ():
            return self._values(lists)
        if lists.counts.max(initial=0) > 1:
            if self.spec.encoding == "bytes":
                return self._values(lists)
            row = int(lists.counts.argmax())
            raise self._error(row, f"holds {lists.counts[row]} byte strings, not one {self.spec.encoding}")
        blobs = self._blobs(lists)
        if self.spec.encoding not in ("tensor", "bands"):
            return blobs
        return _stacked([None if data is None else self._decoded(row, data) for row, data in enumerate(blobs.tolist())])

    def _error(self, row: int, cause: str, advice: str = CHECK_WRITER) -> DataError:
        return self.blame(row, f"feature {self.spec.key.name!r} {cause}", advice)

    def _lists(self, spans: Array) -> Lists:
        """The parsed lists, checked to be of one kind."""
        kind = self.spec.kind
        if kind == wire.NO_KIND:  # the index saw no values
            found = read_lists(self.data, spans, kind)
            kind = int(found.kinds[found.counts.argmax()]) if found.counts.any() else kind
        expected = min(spans.shape[1] * math.prod(filter(None, self.spec.shape)), len(self.data))
        lists = read_lists(self.data, spans, kind, expected=expected)
        other = lists.kinds != kind
        if other.any() and (wrong := (lists.kinds == wire.BROKEN) | (other & (lists.counts > 0))).any():
            row = int(wrong.argmax())
            if lists.kinds[row] == wire.BROKEN:
                raise self._error(row, "is not a valid Feature message")
            raise self._error(row, f"holds {_KIND_NAMES[lists.kinds[row]]}, not {_KIND_NAMES[kind]} as elsewhere")
        return lists

    def _blobs(self, lists: Lists) -> Blobs:
        starts, ends = np.ascontiguousarray(lists.values.T)
        sizes = ends - starts
        if len(starts) < len(lists.counts):
            present, found = lists.counts > 0, (starts, sizes)
            starts, sizes = np.zeros(len(present), np.int64), np.full(len(present), -1, np.int64)
            starts[present], sizes[present] = found
        if self.spec.encoding != "bytes":  # no picture or tensor is empty
            sizes[sizes == 0] = -1
        return Blobs(self.data, starts, sizes, self.blame)

    def _split(self, lists: Lists) -> list[Any]:
        """Each row's array of numbers or list of byte strings, or None where it has no kind."""
        values: Any = lists.values
        if values.ndim == 2:
            view = self.data.data
            values = [bytes(view[start:end]) for start, end in values.tolist()]
        return _cut(values, lists.counts, lists.kinds != wire.NO_KIND)

    def _values(self, lists: Lists) -> Array | list[Any]:
        counts, numeric = lists.counts, lists.values.ndim == 1
        if self.spec.kind in DTYPES and self.spec.feature.dtype != lists.values.dtype:
            lists = Lists(lists.kinds, counts, self._as_declared(lists))
        alike = numeric and len(counts) and (counts == counts[0]).all() and (counts[0] or lists.kinds.all())
        if alike and (shape := self._shape(0, int(counts[0]))) is not None:
            return lists.values.reshape(len(counts), *shape)
        column, shapes = self._split(lists), {}
        for row, value in enumerate(column):
            if value is not None:
                if len(value) not in shapes:
                    shapes[len(value)] = self._shape(row, len(value))
                if (shape := shapes[len(value)]) is None:
                    column[row] = None
                elif numeric:
                    column[row] = value.reshape(shape)
                elif not shape:
                    column[row] = value[0]
        return column

    def _as_declared(self, lists: Lists) -> Array:
        """The values in the dtype that TFDS declares, which it stores as int64 or float32."""
        dtype = self.spec.feature.dtype
        with np.errstate(all="ignore"):
            values = lists.values.astype(dtype)
        if dtype.kind != "f" and (changed := values.astype(np.int64) != lists.values).any():
            row = int(lists.counts.cumsum().searchsorted(changed.argmax(), "right"))
            raise self._error(row, f"holds {lists.values[changed.argmax()]}, which is no {dtype.name}")
        return values

    def _shape(self, row: int, count: int) -> tuple[int, ...] | None:
        """The shape of a row's `count` values, or None if the row is missing because it has none."""
        if (shape := _fit(self.spec.shape, count)) is not None or count == 0:
            return shape
        self._surprise(row, f"holds {count:,} values", self.spec.shape)
        return (count,)

    def _surprise(self, row: int, finding: str, shape: Shape | None) -> None:
        """Warn once of a value whose shape the index did not foresee, or raise if the dataset declares the shape."""
        if self.spec.declared:
            raise self._error(row, f"{finding}, but features.json gives it shape {shape}")
        if self.spec.key.name not in self.surprises:
            self.surprises.add(self.spec.key.name)
            cause = f"{finding}, but had shape {shape} in the records that the index sampled"
            advice = "Such values are delivered whole, so expect this feature's shape to vary."
            warn(str(self._error(row, cause, advice)))

    def _steps(self, spans: Array) -> Array | list[Any]:
        steps = read_lists(self.data, spans, wire.BYTES, expected=spans.shape[1], steps=True)
        if (broken := steps.kinds == wire.BROKEN).any():
            raise self._error(int(broken.argmax()), "is not a valid FeatureList message")
        present, ends, shape = spans[1] > 0, steps.counts.cumsum(), self.spec.feature.shape
        if shape and shape[0] and (unlike := present & (steps.counts != shape[0])).any():
            self._surprise(int(unlike.argmax()), f"has {steps.counts[unlike.argmax()]:,} steps", shape)

        def blame(step: int, cause: str, advice: str) -> DataError:
            return self.blame(int(ends.searchsorted(step, "right")), cause, advice)

        reader = ColumnReader(self.spec, self.data, blame, self.surprises)
        column = _cut(reader._values(reader._lists(steps.values.T)), steps.counts, present)
        if self.spec.kind not in DTYPES or None in self.spec.shape:
            return [None if value is None else list(value) for value in column]
        nothing = np.empty((0, *filter(None, self.spec.shape)), self.spec.feature.dtype)
        return _stacked([(_stacked(value) if value else nothing) if type(value) is list else value for value in column])

    def _decoded(self, row: int, data: bytes) -> Array:
        """The array in a serialised tensor, or in a picture of the encoding "bands"."""
        dtype, shape, is_tensor = self.spec.feature.dtype, self.spec.feature.shape, self.spec.encoding == "tensor"
        try:
            array = parse_tensor(data) if is_tensor else _decode_bands(data, dtype, shape or ())
        except BadPicture as error:
            raise self._error(row, f"cannot be read: {error}") from None
        except DataError as error:
            raise self._error(row, f"cannot be read: {error.cause}", error.advice or CHECK_WRITER) from None
        if array.dtype != dtype:
            raise self._error(row, f"holds a tensor of {array.dtype.name}, not {dtype.name} as elsewhere")
        if shape != array.shape and not _matches(shape, array.shape):
            self._surprise(row, f"has shape {array.shape}", shape)
        return array

    def _raw_array(self, row: int, strings: list[bytes] | None) -> Array | None:
        if strings is None:
            return None
        if self.spec.encoding == "zlib":
            strings = self._inflated(row, strings)
        dtype, declared, content = self.spec.feature.dtype, self.spec.feature.shape or (), bytearray().join(strings)
        shape = _fit(declared, len(content) // dtype.itemsize)
        if shape is None or len(content) % dtype.itemsize:
            if not content:
                return None
            raise self._error(row, f"holds {len(content):,} bytes, which make no {dtype.name} of shape {declared}")
        return np.frombuffer(content, dtype).reshape(shape)

    def _inflated(self, row: int, strings: list[bytes]) -> list[bytes]:
        parts, room = [], RECORD_BYTES.value
        for string in strings:
            stream = zlib.decompressobj()
            try:
                parts.append(stream.decompress(string, room + 1))
            except zlib.error as error:
                raise self._error(row, f"cannot be decompressed: {error}") from None
            room -= len(parts[-1])
            if room < 0:
                advice = f"If the file is sound, set {RECORD_BYTES.variable} higher."
                raise self._error(row, f"expands past the limit of {RECORD_BYTES.value:,} bytes", advice)
            if not stream.eof:
                raise self._error(row, "cannot be decompressed: its stream is cut short")
        return parts


def _decode_bands(data: bytes, dtype: np.dtype[Any], shape: Shape) -> Array:
    """Every band of a picture, as TFDS delivers those with alpha, and floats, whose four bytes are an RGBA pixel.

    It raises BadPicture, or a DataError for too many pixels.
    """
    from PIL import Image

    header = read_header(data)
    PIXELS.check(header.height * header.width)
    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "BMP", "GIF")) as picture:
            if header.dtype != "uint8" or (dtype.kind == "f" and picture.mode != "RGBA"):
                raise BadPicture(f"a {picture.mode} picture of {header.dtype} does not hold the declared {dtype}")
            bands = np.array(picture.convert("LA" if shape[-1] == 2 else "RGBA"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadPicture(f"the picture cannot be decoded ({error})") from None
    return bands.view("<f4") if dtype.kind == "f" else bands


def _fit(shape: Shape, count: int) -> tuple[int, ...] | None:
    """`shape` with its free length chosen so that it holds `count` values, if that can be done."""
    fixed = math.prod(length for length in shape if length is not None)
    fitted = tuple(count // max(1, fixed) if length is None else length for length in shape)
    return fitted if math.prod(fitted) == count else None


def _matches(pattern: Shape | None, shape: tuple[int, ...]) -> bool:
    if pattern is None or len(pattern) != len(shape):
        return pattern is None
    return all(wanted in (None, length) for wanted, length in zip(pattern, shape, strict=True))


def _cut(values: Any, counts: Array, present: Array) -> list[Any]:
    spans = itertools.pairwise([0, *counts.cumsum().tolist()])
    return [values[start:end] if there else None for (start, end), there in zip(spans, present.tolist(), strict=True)]


def _stacked(values: list[Any]) -> Array | list[Any]:
    """One array if all are arrays of one shape."""
    alike = values and all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values)
    return np.stack(values) if alike else values
