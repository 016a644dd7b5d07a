"""What samples hold beyond their fields: whole records, further HDUs, and features too rare for the index to list.

An export takes it along, or says that it is lost.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from gpudata.datasets.base import Rare, Reading
from gpudata.datasets.columns import MixedPixels, of_first_planes
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import opened_sources
from gpudata.datasets.join import dropped_in
from gpudata.exporting.settings import Settings
from indexers.base.arena import Arena, Array, Bytes
from indexers.base.errors import despite_damage
from indexers.codecs.pictures.writing import Tags
from indexers.contract import Pixels
from indexers.formats.registry import FORMATS, side_writer
from indexers.formats.writers import AS_FOUND, RECORD, Copier, ShardWriter

BY_CHOICE = "which is not among the chosen fields"
BY_OPS = "which cannot follow the ops or max_side"
_MOST_NAMED = 20


@dataclass(frozen=True)
class Records:
    """The stored records behind a dataset's samples, for an export that copies them whole."""

    copier: Copier
    dataset: Dataset

    @classmethod
    def behind(cls, dataset: Dataset, settings: Settings) -> "Records | None":
        """A dataset's records, or None unless the target can take them as they are."""
        if not (isinstance(settings.writer, ShardWriter) and dataset.is_as_stored()):
            return None
        sources = opened_sources(dataset)
        copier = settings.writer.copier(sources[0].table) if sources else None
        return cls(copier, dataset) if copier else None

    def frames(self, indices: Array, arena: Arena) -> Bytes:
        """The framed records end to end, with their checksums checked."""
        return self.copier.records(self._in_table(indices), arena)

    def mean_bytes(self, indices: Array) -> float:
        return float(self.copier.sizes(self._in_table(indices)).mean())

    def _in_table(self, indices: Array) -> Array:
        return next(self.dataset.trace(indices)).indices


def other_hdus_of(pixels: Pixels) -> list[bytes | None]:
    """The other HDUs of each image's file, or None for an image that is no whole HDU."""
    if not isinstance(pixels, MixedPixels):
        own = next(filter(None, (format.other_hdus(pixels) for format in FORMATS.values())), None)
        return [None] * len(pixels.sizes) if own is None else list(own)
    found = [hdus for column in pixels.columns for hdus in other_hdus_of(column)]
    return [found[place] for place in pixels.places.tolist()]


@dataclass
class Kept:
    """What the samples of a chunk hold beyond their fields.

    further: by row, the values that the side writer has encoded. A key is a name, and whether it is a feature list.
    hdus: by field, the other HDUs of each row's FITS file.
    tags: by field and row, what goes into a new picture file besides its pixels.
    lossy: what these samples lose, in words. It is a dict so as to keep their order.
    """

    further: dict[int, dict[tuple[str, bool], bytes]] = field(default_factory=lambda: defaultdict(dict))
    hdus: dict[str, list[bytes]] = field(default_factory=dict)
    tags: dict[tuple[str, int], Tags] = field(default_factory=dict)
    lossy: dict[str, None] = field(default_factory=dict)

    def add(self, row: int, name: str, value: Any) -> None:
        if (encoded := side_writer().encoded(name, value)) is None:
            self.lose(f"{name}, which no record can hold")
        else:
            self.further[row][name, False] = encoded

    def lose(self, what: str) -> None:
        self.lossy[what] = None


class Keeper:
    """A reader of what a dataset's sources hold beyond its fields. `lossy` lists what is lost for all samples."""

    def __init__(self, dataset: Dataset, settings: Settings, changes_pixels: bool) -> None:
        self._dataset, self._changes_pixels, found = dataset, changes_pixels, dataset.omissions()
        self._rare = {start: rare for start, rare in found.rare.items() if dataset.field(start + RECORD)}
        self._in_files: list[str] = []  # the fields whose files take their sources' other HDUs
        self._images: list[str] = []
        self.lossy = [f"what was not chosen: {_listed(found.unchosen)}"] if found.unchosen else []
        for part, count in dropped_in(dataset):
            self.lossy.append(f"{count:,} of the samples of {part!r}, for which the join has no partner")
        if unread := found.unread + found.on_request:
            self.lossy.append(f"{_listed(unread)}, which the source was opened without")
        if found.hdus and changes_pixels:
            self.lossy.append(f"{_listed(list(found.hdus))}, {BY_OPS}")
        elif found.hdus and settings.writer.keeps_headers and not found.unchosen and self._has_whole_hdus():
            self._in_files = list(dataset.fields)
        elif found.hdus:
            self._images = [
                name for name, readable in found.hdus.items() if readable and dataset.field(name + AS_FOUND)
            ]
            if others := [name for name in found.hdus if name not in self._images]:
                self.lossy.append(f"{_listed(others)}: only whole FITS files keep HDUs that are no image of a sample")

    def read(self, indices: Array, reading: Reading, has_all_fields: bool) -> Kept:
        """What some samples hold beyond their fields. `has_all_fields` is False if an op has removed a field."""
        kept = Kept()
        for start, rare in self._rare.items():
            self._add_rare(kept, indices, reading, start, rare._replace(wanted=rare.wanted and has_all_fields))
        for name in self._images:
            self._add_image(kept, indices, reading, name)
        past_caches = replace(reading, allow_missing=True)
        for name, pixels in (
            self._dataset.read(indices, self._in_files, past_caches) if self._in_files else {}
        ).items():
            found = of_first_planes(other_hdus_of(pixels), pixels)
            kept.hdus[name] = [hdus or b"" for hdus in found]
            if None in found:
                kept.lose(f"the other HDUs of those samples of {name!r} that do not come straight from FITS files")
        return kept

    def _has_whole_hdus(self) -> bool:
        fields = self._dataset.fields
        if all(field.has_pixels and field.frames is None for field in fields.values()):
            for index in range(min(len(self._dataset), _MOST_NAMED)):
                with despite_damage():
                    columns = self._dataset.read(np.array([index]), list(fields), Reading(allow_missing=True))
                    return all(None not in other_hdus_of(pixels) for pixels in columns.values())
        return False

    def _add_image(self, kept: Kept, indices: Array, reading: Reading, name: str) -> None:
        """Keep a further image HDU. Samples are read one by one, since some parts of a concatenation may lack it."""
        feature, reading = name + AS_FOUND, replace(reading, allow_missing=True)
        for row in range(len(indices)):
            (found,) = self._dataset.read(indices[row : row + 1], [feature], reading)[feature]
            frames = found if isinstance(found, list) else [found]  # a list comes from a window
            kinds = {None if frame is None else (frame.dtype, frame.shape) for frame in frames}
            if len(kinds) > 1:
                kept.lose(f"{name}, in which the frames of a window differ")
            elif None not in kinds:
                kept.add(row, name, np.asarray(found))

    def _add_rare(self, kept: Kept, indices: Array, reading: Reading, start: str, rare: Rare) -> None:
        """Keep the features that the index does not list, from the records whose fields begin with `start`."""
        declared = self._dataset.field(start + RECORD)
        assert declared is not None
        column = self._dataset.read(indices, [start + RECORD], reading)[start + RECORD]
        is_windows = declared.shape != ()
        payloads = [payload or b"" for payload in (chain.from_iterable(column) if is_windows else column)]
        for found in side_writer().unlisted(payloads, rare.known):
            name = start + found.name
            if not rare.wanted:
                kept.lose(f"{name}, {BY_CHOICE}")
            elif is_windows:
                kept.lose(f"{name}, which few frames have")
            elif self._changes_pixels and not found.numeric:
                kept.lose(f"{name}, {BY_OPS}")  # it may be a mask, or a picture
            else:
                kept.further[found.row][name, found.stepped] = found.encoded


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more
