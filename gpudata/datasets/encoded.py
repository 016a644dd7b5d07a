"""Picture columns that keep their bytes, so that a later `select` can declare them anew, say as masks."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpudata.datasets.concatenation import MixedPixels
from gpudata.fields import Field
from indexers.columns import Blame, Blobs
from indexers.images.pictures import Pictures
from indexers.pixels import Pixels
from indexers.seek.subjects import Entries, Tally


class KeptPictures(Pictures):
    def __init__(self, blobs: Blobs, field: Field, exif: bool, alone: bool) -> None:
        expected = None if alone else (field.dtype, math.prod(field.channel_shape))
        super().__init__(blobs, mask=field.kind == "mask", exif=exif, expected=expected)
        self.source, self.turned = blobs, exif


def as_pictures(column: Any, name: str, field: Field, blame: Blame, *, exif: bool, alone: bool) -> Pixels:
    """A picture that is read `alone` shares no batch, so it may differ from the field in depth and channels."""
    if isinstance(column, MixedPixels):
        columns = [as_pictures(one, name, field, blame, exif=exif, alone=alone) for one in column.columns]
        return MixedPixels(columns, column.places)
    if isinstance(column, Pixels):
        kept = _kept(column, name)
        return KeptPictures(kept.source, field, exif or kept.turned, alone)
    return KeptPictures(column if isinstance(column, Blobs) else _as_blobs(column, blame), field, exif, alone)


def as_bytes(column: Pixels, name: str) -> list[bytes | None]:
    if isinstance(column, MixedPixels):
        values = [value for one in column.columns for value in as_bytes(one, name)]
        return [values[place] for place in column.places.tolist()]
    return _kept(column, name).source.tolist()


@dataclass(frozen=True, slots=True)
class Held:
    """A picture's bytes and its entry of seek points, which may be empty."""

    data: bytes | None
    entry: bytes
    tally: Tally | None

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.data.__sizeof__() + len(self.entry)


def as_held(column: Pixels, name: str) -> list[Held]:
    if isinstance(column, MixedPixels):
        values = [value for one in column.columns for value in as_held(one, name)]
        return [values[place] for place in column.places.tolist()]
    blobs = _kept(column, name).source
    if (points := blobs.seek_points) is None:
        return [Held(data, b"", None) for data in blobs.tolist()]
    spans = zip(blobs.tolist(), points.starts.tolist(), points.sizes.tolist(), strict=True)
    return [Held(data, points.data[start : start + size].tobytes(), points.tally) for data, start, size in spans]


def from_held(values: list[Held], blame: Blame) -> Blobs:
    blobs = _as_blobs([value.data for value in values], blame)
    if (tally := next((value.tally for value in values if value.tally), None)) is None:
        return blobs
    entries = _as_blobs([value.entry for value in values], blame)
    return replace(blobs, seek_points=Entries(entries.data, entries.starts, entries.sizes, tally))


def _kept(column: Pixels, name: str) -> KeptPictures:
    if not isinstance(column, KeptPictures):
        raise ValueError(f"the pictures of {name!r} are decoded already: declare the field in gd.open itself")
    return column


def _as_blobs(column: Any, blame: Blame) -> Blobs:
    for row, value in enumerate(column):
        if not isinstance(value, bytes | None):
            raise blame(row, f"a {type(value).__name__} stands where an encoded picture should", "Give its bytes.")
    sizes = np.array([-1 if value is None else len(value) for value in column])
    data = np.frombuffer(bytearray(b"".join(value or b"" for value in column)), np.uint8)
    return Blobs(data, np.cumsum(sizes.clip(0)) - sizes.clip(0), sizes, blame)
