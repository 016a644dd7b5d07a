"""What lies behind a dataset's fields: records that can be copied as they are, and FITS headers."""

from dataclasses import dataclass

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.concatenation import Concatenation, MixedPixels
from gpudata.datasets.files import Files
from gpudata.datasets.joining import Join
from gpudata.datasets.opened import opened_sources
from gpudata.datasets.selection import Selection
from gpudata.datasets.subset import Subset
from indexers.arena import Arena, Array, Bytes
from indexers.columns import Blobs
from indexers.exports.records import ExportedRecords
from indexers.fits.cards import Cards
from indexers.fits.writing import source_headers
from indexers.pixels import Pixels
from indexers.tfrecord.records import RECORD, RecordTable


@dataclass(frozen=True)
class Records:
    """The records that are a dataset's samples, whole. `subsets` lead from its indices to the table's."""

    table: RecordTable
    subsets: tuple[Array, ...] = ()

    @classmethod
    def behind(cls, dataset: Dataset) -> "Records | None":
        subsets = []
        while isinstance(dataset, Subset) or (isinstance(dataset, Selection) and _changes_nothing(dataset)):
            subsets += [dataset.indices] if isinstance(dataset, Subset) else []
            dataset = dataset.base
        if isinstance(dataset, Files) and isinstance(dataset.table, RecordTable):
            return cls(dataset.table, tuple(subsets))
        return None

    def frames(self, indices: Array, arena: Arena) -> Bytes:
        """The framed records end to end, with their checksums checked."""
        payloads = ExportedRecords(self.table, {}, None).read(self._in_table(indices), [RECORD], arena)[0][RECORD]
        assert isinstance(payloads, Blobs)
        return payloads.data

    def mean_bytes(self, indices: Array) -> float:
        return float(self.table.extents(self._in_table(indices))[2].mean())

    def _in_table(self, indices: Array) -> Array:
        for subset in self.subsets:
            indices = subset[indices]
        return indices


def _changes_nothing(selection: Selection) -> bool:
    whole = Selection(selection.base, None)
    same = (repr(selection.binding(name)) == repr(whole.binding(name)) for name in whole.fields)
    return selection.fields == whole.fields and all(same)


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
        self._texts = {name: feature for name in fields if (feature := _header_feature(dataset, name))}

    def read(self, indices: Array, reading: Reading) -> dict[str, list[Cards]]:
        columns = self._dataset.read(indices, self._images, reading) if self._images else {}
        headers = {name: found for name, pixels in columns.items() if (found := _headers_of(pixels))}
        for name, feature in self._texts.items():
            found = headers.setdefault(name, [Cards() for _ in indices])
            if rows := [row for row, header in enumerate(found) if not header.entries]:
                for row, text in zip(rows, self._dataset.read(indices[rows], [feature], reading)[feature], strict=True):
                    found[row] = Cards(text or "")
        return headers


def _headers_of(pixels: Pixels) -> list[Cards] | None:
    if not isinstance(pixels, MixedPixels):
        return source_headers(pixels)
    found = [_headers_of(column) or [Cards() for _ in column.sizes] for column in pixels.columns]
    headers = [header for some in found for header in some]
    return [headers[place] for place in pixels.places.tolist()]


def _header_feature(dataset: Dataset, name: str) -> str | None:
    """The name under which a dataset gives the header of one of its fields."""
    found = None
    if isinstance(dataset, Files) and dataset.indexed.declared:
        owners = (
            owner for owner in dataset.fields if "header" not in dataset.fields and dataset.field(f"{owner}/header")
        )
        found = "header" if name == next(owners, None) else f"{name}/header"  # as a FITS source beside it would
    elif isinstance(dataset, Files):
        found = "header" if dataset.indexed.format == "fits" and name == next(iter(dataset.fields)) else None
    elif isinstance(dataset, Selection) and (features := dataset.binding(name).features):
        found = _header_feature(dataset.base, features[0])
    elif isinstance(dataset, Join) and name in dataset.fields:
        part, inner = dataset.routes[name]
        found = (within := _header_feature(dataset.parts[part], inner)) and f"{part}/{within}"
    elif isinstance(dataset, Concatenation):
        answers = {answer for part in dataset.parts if (answer := _header_feature(part, name))}
        if len(answers) == 1:  # unless it means another field's header in one of the parts
            (answer,) = answers
            knowing = (part for part in dataset.parts if part.field(answer))
            found = answer if all(_header_feature(part, name) for part in knowing) else None
    elif isinstance(base := getattr(dataset, "base", None), Dataset) and base.fields == dataset.fields:
        found = _header_feature(base, name)
    return found if found and found not in dataset.fields and dataset.field(found) else None
