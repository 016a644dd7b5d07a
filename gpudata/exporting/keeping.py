"""Taking along what samples hold beyond their fields, or saying that it is lost."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.samples import to_samples
from gpudata.exporting.omissions import Rare, omissions_of
from gpudata.exporting.settings import Settings
from gpudata.exporting.tracing import other_hdus_of
from indexers.arena import Array
from indexers.errors import despite_damage
from indexers.images.writing import Tags
from indexers.limits import RECORD_BYTES
from indexers.tfrecord import wire
from indexers.tfrecord.examples import Examples, Key, read_lists
from indexers.tfrecord.records import RECORD
from indexers.tfrecord.signature import FRAME_SIZE, HEADER_SIZE
from indexers.tfrecord.writing import TENSOR_CODES, encode_feature, encode_tensor

BY_CHOICE = "which is not among the chosen fields"
BY_OPS = "which cannot follow the ops or max_side"
_MOST_NAMED = 20


@dataclass
class Kept:
    """What goes with the samples of a chunk.

    further: by row, features as an Example stores them.
    hdus: by field, the other HDUs of each row's FITS file.
    tags: by field and row, what goes into a new picture file besides its pixels.
    lossy: what these samples lose, in words.
    """

    further: dict[int, dict[Key, bytes]] = field(default_factory=lambda: defaultdict(dict))
    hdus: dict[str, list[bytes]] = field(default_factory=dict)
    tags: dict[tuple[str, int], Tags] = field(default_factory=dict)
    lossy: dict[str, None] = field(default_factory=dict)

    def add(self, row: int, name: str, value: Any) -> None:
        """An array becomes a tensor."""
        if isinstance(value, np.ndarray) and (value.dtype not in TENSOR_CODES or value.nbytes > RECORD_BYTES.value / 2):
            self.lose(f"{name}, which no record can hold")
        else:
            stored = encode_tensor(value) if isinstance(value, np.ndarray) else value
            self.further[row][Key(name, False)] = encode_feature(name, stored)

    def lose(self, what: str) -> None:
        self.lossy[what] = None


class Keeper:
    """Reads what a dataset's fields leave of its sources. `lossy` has what is given up whatever the samples are."""

    def __init__(self, dataset: Dataset, settings: Settings, changes_pixels: bool) -> None:
        self._dataset, self._changes_pixels, found = dataset, changes_pixels, omissions_of(dataset)
        self._rare = {start: rare for start, rare in found.rare.items() if dataset.field(start + RECORD)}
        self._in_files: list[str] = []  # the fields whose files take their sources' other HDUs
        self._images: list[str] = []
        self.lossy = [f"what was not chosen: {_listed(found.unchosen)}"] if found.unchosen else []
        if found.unread:
            self.lossy.append(f"{_listed(found.unread)}, which the source was opened without")
        if found.hdus and changes_pixels:
            self.lossy.append(f"{_listed(list(found.hdus))}, {BY_OPS}")
        elif found.hdus and settings.to == "fits" and not found.unchosen and self._has_whole_fits_files():
            self._in_files = list(dataset.fields)
        elif found.hdus:
            self._images = [name for name, readable in found.hdus.items() if readable and dataset.field(name)]
            if others := [name for name in found.hdus if name not in self._images]:
                self.lossy.append(f"{_listed(others)}: only FITS keeps HDUs that are no image of every sample")

    def read(self, indices: Array, reading: Reading, has_all_fields: bool) -> Kept:
        """has_all_fields: False if an op has removed fields, and so has chosen among them."""
        kept = Kept()
        for start, rare in self._rare.items():
            self._add_rare(kept, indices, reading, start, rare._replace(wanted=rare.wanted and has_all_fields))
        for name in self._images:
            self._add_image(kept, indices, reading, name)
        for name, pixels in (self._dataset.read(indices, self._in_files, reading) if self._in_files else {}).items():
            found = other_hdus_of(pixels)
            kept.hdus[name] = [hdus or b"" for hdus in found]
            if None in found:
                kept.lose(f"the other HDUs of those samples of {name!r} that do not come straight from FITS files")
        return kept

    def _has_whole_fits_files(self) -> bool:
        fields = self._dataset.fields
        if all(field.has_pixels and field.frames is None for field in fields.values()):
            for index in range(min(len(self._dataset), _MOST_NAMED)):
                with despite_damage():
                    columns = self._dataset.read(np.array([index]), list(fields), Reading())
                    return all(None not in other_hdus_of(pixels) for pixels in columns.values())
        return False

    def _add_image(self, kept: Kept, indices: Array, reading: Reading, name: str) -> None:
        """One sample at a time, since those from another part of a concatenation have none."""
        declared = self._dataset.field(name)
        assert declared is not None
        for row in range(len(indices)):
            columns = self._dataset.read(indices[row : row + 1], [name], replace(reading, allow_missing=True))
            if (image := to_samples(columns, {name: declared}, 1)[0][name]) is not None:
                kept.add(row, name, np.asarray(image))

    def _add_rare(self, kept: Kept, indices: Array, reading: Reading, start: str, rare: Rare) -> None:
        declared = self._dataset.field(start + RECORD)
        assert declared is not None
        column = self._dataset.read(indices, [start + RECORD], reading)[start + RECORD]
        is_windows = declared.shape != ()
        payloads = [payload or b"" for payload in (chain.from_iterable(column) if is_windows else column)]
        # Examples are parsed in their frames, but these need not be true ones.
        data = np.frombuffer(bytearray(FRAME_SIZE).join([b"", *payloads, b""]), np.uint8)[FRAME_SIZE - HEADER_SIZE :]
        bounds = np.cumsum([0, *map(len, payloads)]) + FRAME_SIZE * np.arange(len(payloads) + 1)
        examples = Examples(data, bounds, len(rare.known) + 1)
        numbers = [number for number, key in enumerate(examples.keys) if key.name not in rare.known]
        for entry in np.flatnonzero(np.isin(examples.key_numbers, numbers)).tolist():
            key, span = examples.keys[examples.key_numbers[entry]], examples.spans[:, entry : entry + 1]
            name = start + key.name
            if not rare.wanted:
                kept.lose(f"{name}, {BY_CHOICE}")
            elif is_windows:
                kept.lose(f"{name}, which few frames have")
            elif self._changes_pixels and (key.stepped or read_lists(data, span, wire.NO_KIND).kinds[0] == wire.BYTES):
                kept.lose(f"{name}, {BY_OPS}")  # it may be a mask, or a picture
            else:
                kept.further[int(examples.rows[entry])][Key(name, key.stepped)] = data[slice(*span[:, 0])].tobytes()


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more
