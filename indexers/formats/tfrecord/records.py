"""Random access to the records of indexed shards."""

import bisect
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from indexers.base.arena import Arena, Array, Bytes
from indexers.base.errors import DataError, despite_damage, suggestion, warn
from indexers.base.limits import RECORD_BYTES, Limit
from indexers.codecs.pictures.headers import describe_picture
from indexers.contract import Blame, Blobs, Catalog, Column, Feature, Options, Table
from indexers.formats.tfrecord import wire
from indexers.formats.tfrecord.description import with_declarations
from indexers.formats.tfrecord.examples import Examples, verdicts_of
from indexers.formats.tfrecord.scanning import Survey, spread
from indexers.formats.tfrecord.schema import BYTE_STRINGS, FeatureSpec, from_json, specs_of
from indexers.formats.tfrecord.signature import FRAME_SIZE, HEADER_SIZE
from indexers.formats.tfrecord.tfds import stated_counts
from indexers.formats.tfrecord.values import CHECK_WRITER, ColumnReader
from indexers.formats.writers import RECORD

SEARCH_BYTES = Limit("bytes sampled for a feature", "GPUDATA_MAX_SEARCH_BYTES", 2**28)

_PAYLOAD = Feature("value", BYTE_STRINGS, ())
_SEARCH_STEP = 2**23
_LINES_AT_ONCE = 2**16
_PICTURES_TRIED = 8
_LONG_SEARCH_BYTES = 2**32  # a search of more is announced, since the name may only be misspelt
_FETCH_AGAIN = 'Copy or download the file again, or give the loader on_error="skip".'
_STALE = ("the record is not where the index has it", "Delete the index, and open the dataset again.")
_FAULTS = {
    wire.BAD_LENGTH: ("the length fails its checksum (CRC)", _FETCH_AGAIN),
    wire.OTHER_LENGTH: _STALE,
    wire.BAD_PAYLOAD: ("the payload fails its checksum (CRC)", _FETCH_AGAIN),
}


class RecordTable(Table):
    """A sample for each record, with the features of its Example.

    A feature that is too rare for the index to list can still be named: see `spec`. A value of a shape that the index
    did not foresee is delivered whole, with one warning for its feature.
    """

    def __init__(self, catalog: Catalog, options: Options) -> None:
        self.files, self._offsets = catalog.files, catalog.numbers
        self.first_samples = catalog.number_starts - np.arange(len(catalog.number_starts))
        schema = from_json(layout["features"] for layout in catalog.layouts)
        self._specs = with_declarations(specs_of(schema), self.files.paths)
        self.features = {name: spec.feature for name, spec in self._specs.items()} or {RECORD: _PAYLOAD}
        sampled = np.array([bool(layout["sampled"]) for layout in catalog.layouts], np.bool_)[catalog.layout_ids]
        self._unsurveyed: list[int] = np.flatnonzero(sampled).tolist() if self._specs else []  # file numbers
        self._sampled = False
        self._surprises: set[str] = set()

        # For each file with gaps, the count of records before each; and the end of each record that a gap follows.
        self._gaps: dict[int, list[int]] = {}
        ends: dict[int, int] = {}
        gapped = np.array([bool(layout["gaps"]) for layout in catalog.layouts], np.bool_)
        for number in np.flatnonzero(gapped[catalog.layout_ids]).tolist():
            gaps = catalog.layouts[catalog.layout_ids[number]]["gaps"]
            self._gaps[number] = [before for before, _ in gaps]
            ends |= {int(self.first_samples[number]) + before - 1: start for before, start in gaps[::-1] if before}
        self._before_gaps, self._gap_starts = np.array(sorted(ends.items()), np.int64).reshape(-1, 2).T
        self.damage = self._miscounted()
        if self.damage and not options.skip_bad:
            raise self.damage[0]

    def _miscounted(self) -> list[DataError]:
        """The errors for shards with other counts than TFDS states. Nothing else shows a cut between two records."""
        paths, counts = self.files.paths, np.diff(self.first_samples)
        advice = 'Fetch or prepare the dataset again, or open it with on_error="skip" to take the shard as it is.'
        errors = []
        for number, stated in stated_counts(paths).items():
            if counts[number] != stated and number not in self._gaps:
                cause = f"holds {counts[number]:,} records, but dataset_info.json says {stated:,}"
                errors.append(DataError(cause, path=paths[number], advice=advice))
        return errors

    def place(self, index: int) -> str:
        number, record = (int(found[0]) for found in self.locate(np.array([index])))
        return f"record {record + bisect.bisect_right(self._gaps.get(number, []), record)}"

    def feature(self, name: str) -> Feature | None:
        """A feature by name, which may also be "record", or one that the index's sample missed."""
        spec = self.spec(name)
        return spec.feature if spec else _PAYLOAD if name == RECORD else None

    def further_features(self) -> dict[str, bool]:
        """The features that the index's sample missed. Every record is read for this, once."""
        self._survey_all()
        return {name: True for name in self._specs if name not in self.features}

    def listed_keys(self) -> frozenset[str] | None:
        known = frozenset(spec.key.name for name in self.features if (spec := self.spec(name)))
        may_hold_more = self._unsurveyed or self._specs.keys() - self.features.keys()
        return known if may_hold_more and RECORD not in self.features else None

    def has_sums(self) -> bool:
        """Never: each record has checksums of its own, which every read compares."""
        return False

    def idx_lines(self, file_number: int) -> Iterator[bytes]:
        """The text index that DALI and the `tfrecord` package read: a line of offset and size for each record."""
        first, end = self.first_samples[file_number : file_number + 2].tolist()
        for start in range(first, end, _LINES_AT_ONCE):
            _, offsets, sizes = self.extents(np.arange(start, min(end, start + _LINES_AT_ONCE)))
            yield b"%d %d\n" * len(sizes) % tuple(np.column_stack([offsets, sizes]).ravel().tolist())

    def spec(self, name: str) -> FeatureSpec | None:
        """How to read a feature. One that the index missed is sought in a larger sample, and then in every record."""
        if name in self._specs or name == RECORD or not self._unsurveyed:
            return self._specs.get(name)
        nbytes = int(self.files.sizes.sum())
        if nbytes <= SEARCH_BYTES.value:
            self._survey_all()
        elif not self._sampled:
            indices = spread(len(self), nbytes, SEARCH_BYTES.value)
            self._survey(np.array_split(indices, min(len(indices), SEARCH_BYTES.value // _SEARCH_STEP + 1)))
            self._sampled = True
        # Any dataset is asked for FITS headers in passing, which is not worth reading it through.
        if name not in self._specs and "header" not in name.split("/"):
            if nbytes > _LONG_SEARCH_BYTES:
                warn(
                    f"a sample of the records has no feature {name!r}, so all {nbytes / 1e9:,.0f} GB are searched "
                    f"for it. {suggestion(name, self._specs)}"
                )
            self._survey_all()
        return self._specs.get(name)

    def _survey_all(self) -> None:
        if self._unsurveyed:
            self._survey(run for number in self._unsurveyed for run in self._runs(number))
            self._unsurveyed = []

    def _survey(self, parts: Iterable[Array]) -> None:
        """Learn the features of some records. Damaged ones are passed over, since reading names them."""
        survey, arena = Survey(), Arena()
        for part in parts:
            if len(readable := part[self.extents(part)[2] - FRAME_SIZE <= RECORD_BYTES.value]):
                survey.add(*self._fetch(readable, arena))
                arena.reset()
        self._specs = with_declarations(specs_of(survey.schema()), self.files.paths) | self._specs

    def _runs(self, number: int) -> list[Array]:
        """A file's records, as runs of neighbours that start within one step."""
        first, end = self.first_samples[number : number + 2].tolist()
        steps = self._offsets[first + number : end + number] // _SEARCH_STEP
        return np.split(np.arange(first, end), np.flatnonzero(np.diff(steps)) + 1)

    def extents(self, indices: Array) -> tuple[Array, Array, Array]:
        """Each record's file number, offset and size, frame included."""
        numbers = self.locate(indices)[0]
        places = indices + numbers
        offsets, ends = self._offsets[places], self._offsets[places + 1]
        if len(self._before_gaps):
            nearest = self._before_gaps.searchsorted(indices).clip(max=len(self._before_gaps) - 1)
            ends = np.where(self._before_gaps[nearest] == indices, self._gap_starts[nearest], ends)
        sizes = ends - offsets
        wrong = (offsets < 0) | (ends < offsets) | (sizes < FRAME_SIZE) | (ends > self.files.sizes[numbers])
        if wrong.any():
            raise self.blame(int(indices[wrong.argmax()]), *_STALE)
        return numbers, offsets, sizes

    def _fetch(self, indices: Array, arena: Arena) -> tuple[Bytes, Array]:
        """Framed records end to end, and their bounds. Neighbours in a file are read in one call."""
        numbers, offsets, sizes = self.extents(indices)
        if sizes.max(initial=0) - FRAME_SIZE > RECORD_BYTES.value:
            row = sizes.argmax()
            place = self.place(int(indices[row]))
            RECORD_BYTES.check(int(sizes[row]) - FRAME_SIZE, path=self.files.paths[numbers[row]], place=place)
        bounds = np.zeros(len(indices) + 1, np.int64)
        sizes.cumsum(out=bounds[1:])
        data = arena.take(int(bounds[-1]))
        apart = np.ones(len(bounds), np.bool_)
        apart[1:-1] = (offsets[1:] != offsets[:-1] + sizes[:-1]) | (numbers[1:] != numbers[:-1])
        runs = np.flatnonzero(apart)
        firsts = runs[:-1]
        self.files.read_ranges(numbers[firsts], offsets[firsts], np.diff(bounds[runs]), data, bounds[firsts])
        return data, bounds

    def checked_records(self, indices: Array, arena: Arena) -> tuple[Bytes, Array]:
        """Framed records end to end whose checksums are right, and their bounds."""
        data, bounds = self._fetch(indices, arena)
        if (verdicts := verdicts_of(data, bounds)).any():
            row = int(np.flatnonzero(verdicts)[0])
            raise self.blame(int(indices[row]), *_FAULTS[verdicts[row]])
        return data, bounds

    def read(self, indices: Array, names: Sequence[str], arena: Arena) -> tuple[dict[str, Column], int]:
        (data, bounds), blame = self.checked_records(indices, arena), self.blame_among(indices)
        specs = {name: spec for name in names if (spec := self.spec(name))}
        columns = self._parse(data, bounds, specs, blame) if specs else {}
        if RECORD in names and RECORD not in specs:
            columns[RECORD] = Blobs(data, bounds[:-1] + HEADER_SIZE, np.diff(bounds) - FRAME_SIZE, blame)
        return {name: columns[name] for name in names}, len(data)

    def _parse(self, data: Bytes, bounds: Array, specs: dict[str, FeatureSpec], blame: Blame) -> dict[str, Column]:
        examples = Examples(data, bounds, len(self._specs))
        if examples.broken.any():
            advice = f'{CHECK_WRITER} The feature "{RECORD}" gives any payload as bytes.'
            raise blame(int(examples.broken.argmax()), "the payload is not an Example", advice)
        spans = examples.spans_of([spec.key for spec in specs.values()])
        return {
            name: ColumnReader(spec, data, blame, self._surprises).read(spans[place])
            for place, (name, spec) in enumerate(specs.items())
        }


def has_other_pictures(table: Table) -> bool:
    """Whether one of a few pictures has another dtype or other channels than its feature."""
    features = {name: feature for name, feature in table.features.items() if feature.kind == "picture"}
    if not features:
        return False
    for index in np.linspace(0, len(table) - 1, min(len(table), _PICTURES_TRIED)).astype(np.int64):
        with despite_damage():  # which is told when the sample is read
            for name, column in table.read(np.array([index]), list(features), Arena())[0].items():
                data = column.tolist()[0] if isinstance(column, Blobs) else None
                if data and (found := describe_picture(data)) and _pixels_of(found) != _pixels_of(features[name]):
                    return True
    return False


def _pixels_of(feature: Feature) -> tuple[object, ...]:
    return feature.dtype, (feature.shape or ())[2:]
