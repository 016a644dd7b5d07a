"""What lies behind a dataset's fields: records that can be copied as they are, and FITS headers."""

from dataclasses import dataclass

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.concatenation import MixedPixels
from gpudata.datasets.files import Files
from gpudata.datasets.opened import opened_sources
from indexers.arena import Arena, Array, Bytes
from indexers.columns import Blobs
from indexers.exports.records import ExportedRecords
from indexers.fits.cards import Cards
from indexers.fits.writing import other_hdus, source_headers
from indexers.pixels import Pixels
from indexers.tfrecord.records import RECORD, RecordTable


@dataclass(frozen=True)
class Records:
    """The records of `table` that are a dataset's samples, whole."""

    table: RecordTable
    dataset: Dataset

    @classmethod
    def behind(cls, dataset: Dataset) -> "Records | None":
        tables = [source.table for source in opened_sources(dataset)] if dataset.is_as_stored() else []
        return cls(tables[0], dataset) if tables and isinstance(tables[0], RecordTable) else None

    def frames(self, indices: Array, arena: Arena) -> Bytes:
        """The framed records end to end, with their checksums checked."""
        payloads = ExportedRecords(self.table, {}, None).read(self._in_table(indices), [RECORD], arena)[0][RECORD]
        assert isinstance(payloads, Blobs)
        return payloads.data

    def mean_bytes(self, indices: Array) -> float:
        return float(self.table.extents(self._in_table(indices))[2].mean())

    def _in_table(self, indices: Array) -> Array:
        return next(self.dataset.trace(indices)).indices


def has_headers(dataset: Dataset) -> bool:
    """Whether any of its files do, in or beside them."""
    sources = (files for files in dataset.walk(Files) if files.indexed.format == "fits" or files.indexed.declared)
    return any("header" not in files.fields and files.field("header") for files in sources)


class Headers:
    """Reads the headers of the fields that have some."""

    def __init__(self, dataset: Dataset) -> None:
        from_fits = any(source.format == "fits" for source in opened_sources(dataset))
        fields = {name: field for name, field in dataset.fields.items() if field.frames is None}
        self._dataset = dataset
        self._images = [name for name, field in fields.items() if from_fits and field.has_pixels and not field.encoded]
        self._texts = [name for name in dataset.fields if dataset.headers(name, np.arange(0), Reading()) is not None]

    def read(self, indices: Array, reading: Reading) -> dict[str, list[Cards]]:
        columns = self._dataset.read(indices, self._images, reading) if self._images else {}
        headers = {name: found for name, pixels in columns.items() if (found := _headers_of(pixels))}
        for name in self._texts:
            found = headers.setdefault(name, [Cards() for _ in indices])
            if rows := [row for row, header in enumerate(found) if not header.entries]:
                for row, text in zip(rows, self._dataset.headers(name, indices[rows], reading) or (), strict=True):
                    found[row] = Cards(text)
        return headers


def _headers_of(pixels: Pixels) -> list[Cards] | None:
    if not isinstance(pixels, MixedPixels):
        return source_headers(pixels)
    found = [_headers_of(column) or [Cards() for _ in column.sizes] for column in pixels.columns]
    headers = [header for some in found for header in some]
    return [headers[place] for place in pixels.places.tolist()]


def other_hdus_of(pixels: Pixels) -> list[bytes | None]:
    """The other HDUs of each image's file, or None for an image that is no whole HDU."""
    if not isinstance(pixels, MixedPixels):
        return [None] * len(pixels.sizes) if (own := other_hdus(pixels)) is None else list(own)
    found = [hdus for column in pixels.columns for hdus in other_hdus_of(column)]
    return [found[place] for place in pixels.places.tolist()]
