"""The FITS headers that go with a dataset's images, from their files or from an export."""

from collections.abc import Sequence

import numpy as np

from gpudata.datasets.base import Reading, Samples
from gpudata.datasets.columns import MixedPixels, of_first_planes
from gpudata.datasets.files import opened_sources
from indexers.base.arena import Array
from indexers.codecs.cards import Cards
from indexers.contract import Pixels
from indexers.formats.registry import FORMATS


class Headers:
    """A reader of FITS headers, for the fields in `names` or else for all. `names` then has those that have any."""

    def __init__(self, dataset: Samples, names: Sequence[str] | None = None) -> None:
        names = list(dataset.fields) if names is None else names
        in_files = any(source.format.has_headers for source in opened_sources(dataset))
        fields = {name: field for name, field in dataset.fields.items() if name in names and field.frames is None}
        self._dataset = dataset
        self._images = [name for name, field in fields.items() if in_files and field.has_pixels and not field.encoded]
        self._texts = [name for name in names if dataset.headers(name, np.arange(0), Reading()) is not None]
        self.names = {*self._images, *self._texts}

    def read(self, indices: Array, reading: Reading) -> dict[str, list[Cards]]:
        columns = self._dataset.read(indices, self._images, reading) if self._images else {}
        headers = {
            name: of_first_planes(found, pixels) for name, pixels in columns.items() if (found := _headers_of(pixels))
        }
        for name in self._texts:
            found = headers.setdefault(name, [Cards() for _ in indices])
            if rows := [row for row, header in enumerate(found) if not header.entries]:
                for row, text in zip(rows, self._dataset.headers(name, indices[rows], reading) or (), strict=True):
                    found[row] = Cards(text)
        return headers


def _headers_of(pixels: Pixels) -> list[Cards] | None:
    if not isinstance(pixels, MixedPixels):
        return next(filter(None, (format.headers(pixels) for format in FORMATS.values())), None)
    found = [_headers_of(column) or [Cards() for _ in column.sizes] for column in pixels.columns]
    headers = [header for some in found for header in some]
    return [headers[place] for place in pixels.places.tolist()]
