"""Columns under a declared dtype, shape and default, and one column from a list of features."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpudata.datasets.columns import Instances, common_shape, rounds_integers, stacked_if_alike
from gpudata.datasets.stacked import stacked_image
from gpudata.fields import Field, Shape
from indexers.base.arena import Array
from indexers.base.gaps import gaps_in
from indexers.contract import Arrays, Blame, Blobs


def plain_values(column: Any) -> Array | list[Any]:
    """A format's column as an array or a list, in memory of its own."""
    if isinstance(column, Blobs):
        return column.tolist()
    if isinstance(column, Instances):
        return list(column)
    plain: Array | list[Any] = column.load() if isinstance(column, Arrays) else column
    return plain


@dataclass(frozen=True)
class Reinterpretation:
    """What a declared dtype, shape and default do to the stored values of the field `name`."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    raw_dtype: np.dtype[Any] | None  # what bytes are read as, in the declared byte order
    new_shape: Shape | None  # as it was declared, while `shape` is that of the result
    converts: bool  # whether the dtype changes
    default: Any

    @classmethod
    def declared(
        cls, name: str, source: Field, dtype: DTypeLike | None, shape: Sequence[int | None] | None, default: Any
    ) -> "Reinterpretation":
        wanted = source.dtype if dtype is None else np.dtype(dtype)
        if wanted != source.dtype and wanted.kind in "OSUT":
            raise ValueError(f"the dtype of {name!r} must be one of numbers, not {wanted}. Leave it out for bytes")
        raw = source.dtype.kind == "O" and wanted.kind != "O"
        new_shape = None if shape is None else _checked_shape(name, shape)
        if new_shape is not None and wanted.kind == "O":
            raise ValueError(f"{name!r} holds bytes, so a shape needs a dtype too")
        result: Shape | None = (None,) if raw else source.shape
        if new_shape is not None:
            result = _resolved(new_shape, None if raw else source.shape)
        native = wanted.newbyteorder("=")
        if default is not None and wanted.kind != "O":
            default = _default_array(name, default, native, result)
        return cls(name, native, result, wanted if raw else None, new_shape, native != source.dtype, default)

    @property
    def changes_nothing(self) -> bool:
        return not self.converts and self.new_shape is None

    def apply(self, column: Array | list[Any], blame: Blame) -> Array | list[Any]:
        """A column with the default in place of what is missing, in the declared dtype and shape."""
        if self.default is not None and isinstance(column, np.ndarray) and column.ndim == 1 and gaps_in(column).any():
            column = [None if is_gap else value for value, is_gap in zip(column, gaps_in(column), strict=True)]
        if self.changes_nothing and (self.default is None or isinstance(column, np.ndarray)):
            return column
        if isinstance(column, np.ndarray) and self.raw_dtype is None:
            shape = self._fitted(column[0], 0, blame).shape
            return converted(column, self.dtype, self.name, blame).reshape(len(column), *shape)
        return stacked_if_alike([self._one(value, row, blame) for row, value in enumerate(column)])

    def _one(self, value: Any, row: int, blame: Blame) -> Any:
        if value is None:
            return copy.copy(self.default)  # a batch is the user's to change
        if self.changes_nothing:
            return value
        if isinstance(value, str):
            raise blame(
                row, f"field {self.name!r} is the text {value!r:.80}, and not {self.dtype}", "Filter it out with where."
            )
        if self.raw_dtype is not None and isinstance(value, bytes | list):
            data = value if isinstance(value, bytes) else b"".join(value)
            if len(data) % self.raw_dtype.itemsize:
                cause = f"field {self.name!r} has {len(data):,} bytes, which is not a whole number of {self.dtype}"
                raise blame(row, cause, "Check the declared dtype.")
            value = np.frombuffer(data, self.raw_dtype)
        try:
            array = np.asarray(value)
        except ValueError:
            cause = f"field {self.name!r} has frames of unequal shapes"
            raise blame(row, cause, "Declare it before making windows.") from None
        fitted = self._fitted(array, row, blame)
        (result,) = converted(fitted[np.newaxis], self.dtype, self.name, lambda _, *words: blame(row, *words))
        return result

    def _fitted(self, value: Array, row: int, blame: Blame) -> Array:
        if self.new_shape is None:
            return value
        lengths = [-1 if length is None else length for length in self.new_shape]
        if lengths.count(-1) > 1:  # nothing can be worked out, so the value must have the shape already
            if value.ndim == len(lengths) and all(
                n in (-1, found) for n, found in zip(lengths, value.shape, strict=True)
            ):
                return value
            cause = f"field {self.name!r} has the shape {value.shape}, and not {self.new_shape}"
            raise blame(row, cause, "Check the declared shape. Only one length can be worked out from the size.")
        try:
            return value.reshape(lengths)
        except ValueError:
            cause = f"field {self.name!r} has {value.size:,} values, which do not fill the shape {self.new_shape}"
            raise blame(row, cause, "Check the declared dtype and shape.") from None


def converted(rows: Array, dtype: np.dtype[Any], name: str, blame: Blame) -> Array:
    """`rows` as another dtype. Integers must keep their values, and floats stay finite: NumPy is silent on both."""
    with np.errstate(invalid="ignore", over="ignore"):
        result = rows.astype(dtype)
    if dtype.kind in "iub":
        changed = result != rows
    elif dtype.kind == "f" and rows.dtype.kind in "iuf" and not np.can_cast(rows.dtype, dtype):
        changed = np.isinf(result) & np.isfinite(rows)
    else:
        return result
    if (lost := np.argwhere(changed)).size:
        cause = f"field {name!r} has the value {rows[tuple(lost[0])]}, which {dtype} cannot hold"
        raise blame(int(lost[0, 0]), cause, "Choose a wider dtype.")
    return result


def _checked_shape(name: str, shape: Any) -> Shape:
    lengths = tuple(shape) if np.iterable(shape) else (shape,)
    if not all(length is None or (isinstance(length, int | np.integer) and length >= -1) for length in lengths):
        raise ValueError(f"the shape of {name!r} must be whole numbers, with -1 or None for a free one, not {shape!r}")
    return tuple(None if length is None else int(length) for length in lengths)


def _resolved(shape: Shape, stored: Shape | None) -> Shape:
    """A declared shape with its -1 worked out, where the stored size is fixed and no other length is free."""
    size = math.prod(length or 0 for length in stored) if stored is not None else 0
    rest = math.prod(length or 0 for length in shape if length != -1) if shape.count(-1) == 1 else 0
    return tuple(length if length != -1 else (size // rest if size and rest else None) for length in shape)


def _default_array(name: str, default: Any, dtype: np.dtype[Any], shape: Shape | None) -> Array:
    value = np.asarray(default)
    if dtype.kind in "iub" and not (
        value.dtype.kind in "iubf" and np.isfinite(value).all() and (value.astype(dtype) == value).all()
    ):
        raise ValueError(f"the default of {name!r}, {default!r}, does not fit {dtype}: declare a dtype that holds it")
    if shape is None or None in shape:
        return np.array(value, dtype, ndmin=len(shape or ()))
    return np.broadcast_to(value.astype(dtype), tuple(length or 0 for length in shape)).copy()


def stacked_field(name: str, features: Sequence[str], parts: Sequence[Field]) -> Field:
    """The field that a list of features makes: the channels of an image, or the first axis of a value."""
    if not parts:
        raise ValueError(f"the list of features for {name!r} is empty: name at least one")
    first, shapes = parts[0], [part.shape for part in parts]
    listed = f"{name!r} cannot be made of {', '.join(features)} ({', '.join(map(str, parts))})"
    if first.has_instances:
        raise ValueError(f"{listed}: masks with a plane for each object need a field each")
    if not first.has_pixels:
        if any(part.dtype.kind not in "biufc" for part in parts):
            raise ValueError(f"{listed}: only numbers can be stacked. Give a dtype=, or a field for each")
        if rounds_integers({part.dtype for part in parts}):
            raise ValueError(f"{listed}: no dtype holds both uint64 and signed integers. Give a dtype=")
        shape = common_shape(shapes)
        dtype = np.result_type(*(part.dtype for part in parts))
        return Field("value", dtype, None if shape is None else (len(parts), *shape))
    if len({part.dtype for part in parts}) > 1:
        raise ValueError(f"{listed}: they differ in dtype. Give a dtype=, or a field for each")
    if any(part.encoded and part.kind == "mask" for part in parts):
        raise ValueError(f"{listed}: masks that are stored as pictures need a field each")
    return stacked_image(parts, listed)


def stacked_values(columns: Sequence[Any], name: str, field: Field, blame: Blame) -> Array | list[Any]:
    """Several value columns as one, along a new first axis. A sample that lacks every part is missing."""
    if all(isinstance(column, np.ndarray) and column.shape == columns[0].shape for column in columns):
        return np.stack(columns, axis=1, dtype=field.dtype)
    values = []
    for row, parts in enumerate(zip(*columns, strict=True)):
        shapes = [None if part is None else np.shape(part) for part in parts]
        if len(set(shapes)) > 1:
            cause = f"the features of field {name!r} have the shapes {', '.join(map(str, shapes))}"
            raise blame(row, cause, "Give a field for each, or a default= for those that are missing.")
        values.append(None if shapes[0] is None else np.array(parts, field.dtype))
    return stacked_if_alike(values)
