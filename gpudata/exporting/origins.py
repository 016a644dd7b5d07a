"""The time and the neighbours that each sample had in its source, which an export records."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpudata.datasets.base import Origin, Places, Reading, Samples, sifted
from gpudata.datasets.columns import Columns
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import opened_sources
from gpudata.datasets.fingerprints import fingerprint
from gpudata.datasets.join import Join
from gpudata.datasets.scalars import HEADER, scalars
from gpudata.datasets.times import times_of
from gpudata.datasets.windows import numbered
from gpudata.fields import Field
from gpudata.loading.order import Picks
from indexers.base.arena import Array
from indexers.base.errors import DataError
from indexers.codecs.cards import Header
from indexers.index.exports.manifest import NO_SERIES, TIME, Part, Runs, runs_of

_HEADERS_AT_ONCE = 1024
_PLACES_AT_ONCE = 2**18
_MOST_SHUFFLED = 2**18  # a shuffle gives each sample a run of its own, so larger ones keep none unless they have times


@dataclass(frozen=True)
class Origins:
    """Where and when each sample lay in its source. With this, windows and splits of the export match the source's.

    runs: the runs of samples that were neighbours.
    times: each sample's time, or None if none has one.
    """

    runs: Runs
    times: Array | None

    @classmethod
    def of(cls, dataset: Dataset, shuffle: bool) -> "Origins":
        unknown = cls(Runs(np.array([[NO_SERIES, 0, len(dataset)]])), None)
        is_large_shuffle = shuffle and len(dataset) > _MOST_SHUFFLED
        has_single_frames = any(len(source.table) <= len(source.table.files) for source in opened_sources(dataset))
        if not has_single_frames and (runs := _runs_of_records(dataset)) is not None:
            return unknown if is_large_shuffle else cls(runs, None)
        indices = np.arange(len(dataset))
        try:
            places = dataset.places(indices)
        except ValueError:  # other samples in each epoch
            return unknown
        times = places.times
        if times is None and places.whole_files:
            chunks = np.split(indices, range(_HEADERS_AT_ONCE, len(indices), _HEADERS_AT_ONCE))
            times = np.concatenate([_times_of_files(dataset, places, chunk) for chunk in chunks])
        known = 0 if times is None else np.count_nonzero(~np.isnat(times))
        if is_large_shuffle and not known:
            return unknown
        if has_single_frames and 2 * known <= len(dataset):  # so windows go by the numbers in their names
            places = numbered(dataset, places)
        return cls(Runs(runs_of(places.series, places.positions)), times if known else None)

    def add_to(self, part: Part, picks: Picks, epochs: int) -> None:
        """Record the origins of a part's next samples. No series runs on from one epoch into the next."""
        series, positions = self.runs.at(picks.indices)
        if series[0] == NO_SERIES:
            positions = picks.positions
        else:
            series = series * epochs + picks.epoch
        runs = runs_of(series, positions).ravel().tolist()
        if part.runs and runs[:2] == [part.runs[-3], part.runs[-2] + part.runs[-1]]:
            part.runs[-1] += runs[2]
            del runs[:3]
        part.runs += runs
        if self.times is not None:
            times = self.times[picks.indices].astype(TIME)
            part.times += np.where(np.isnat(times), None, times.view(np.int64)).tolist()  # type: ignore[call-overload]


def _runs_of_records(dataset: Dataset) -> Runs | None:
    """The runs of records without times, or None for other samples.

    They are found a piece at a time, since the places of all samples at once take 40 bytes for each.
    """
    if dataset.walk(Join):  # which numbers its series anew in each piece
        return None
    runs = []
    for start in range(0, len(dataset), _PLACES_AT_ONCE):
        places = dataset.places(np.arange(start, min(start + _PLACES_AT_ONCE, len(dataset))))
        if places.whole_files or (places.times is not None and not np.isnat(places.times).all()):
            return None
        runs.append(runs_of(places.series, places.positions))
    return Runs(np.concatenate(runs))


def _times_of_files(dataset: Dataset, places: Places, indices: Array) -> Array:
    """The time of each file. One that cannot be read gets NaT, and its error comes when its sample is read."""

    def read(some: Array) -> Array:
        texts = scalars(dataset, ["header"], some)["header"] if "header" not in dataset.fields else []
        return times_of(_FewFiles(places.paths[some], texts), None)

    runs = (np.full(1, "NaT", TIME) if isinstance(found, DataError) else found for _, found in sifted(indices, read))
    return np.concatenate(list(runs))


class _FewFiles(Samples):
    """A dataset of the names and headers of a few files. A look-up in their own dataset would read all its files."""

    def __init__(self, paths: Array, texts: Sequence[str | None]) -> None:
        self.fields, self._paths = {}, paths
        self._headers = (
            [Header((text or "").encode(errors="replace"), "", None) for text in texts] if any(texts) else []
        )

    def __len__(self) -> int:
        return len(self._paths)

    def identity(self) -> str:
        return fingerprint(self._paths, [header.cards for header in self._headers])

    def field(self, name: str) -> Field | None:
        return Field("value", np.dtype(object), ()) if self._headers and name.startswith(HEADER) else None

    def read(self, indices: Array, names: Sequence[str], reading: Reading) -> Columns:
        return {name: [self._headers[index].get(name.removeprefix(HEADER)) for index in indices] for name in names}

    def origin(self, index: int, name: str | None, reading: Reading) -> Origin:
        return Origin(self._paths[index], None)

    def places(self, indices: Array) -> Places:
        return Places(self._paths[indices], np.zeros_like(indices), indices, whole_files=True)
