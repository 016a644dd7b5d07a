"""Reading every sample as training would, and going on past the damaged ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.opened import opened_sources
from gpudata.inspecting.census import MISSING, Census, Tally
from gpudata.inspecting.chunks import each_chunk
from indexers.arena import Array
from indexers.arrays.table import ArrayTable
from indexers.errors import DataError, Unavailable
from indexers.indexing.scanning import Progress

Fault = tuple[str | None, str | None, str, str | None]  # path, place, cause and advice


def fault_of(error: DataError) -> Fault:
    """Unlike the error, it keeps no traceback and so no batch alive. An outage is no fault, and is raised."""
    if isinstance(error, Unavailable):
        raise error
    return error.path, error.place, error.cause, error.advice


@dataclass
class Findings:
    """fields: of the samples that could be read. unreadable: the count of the others."""

    fields: dict[str, Census]
    faults: Tally[Fault] = field(default_factory=Tally)
    unreadable: int = 0

    def update(self, other: "Findings") -> None:
        for name, census in other.fields.items():
            self.fields[name].update(census)
        self.faults.update(other.faults)
        self.unreadable += other.unreadable


class Verifier:
    """strict: whether a missing value is a fault, as it is for a field that training will ask for."""

    def __init__(self, dataset: Dataset, strict: bool) -> None:
        self._dataset, self._strict, self._names = dataset, strict, list(dataset.fields)
        self._box_labels = {label for described in dataset.fields.values() for label in described.labels}
        sources = opened_sources(dataset)
        self._has_picture_files = any(source.format == "images" for source in sources)
        self._unsummed: dict[str | None, list[tuple[ArrayTable, int]]] = {}
        for table in (source.table for source in sources if isinstance(source.table, ArrayTable)):
            for number, path in enumerate(table.files.paths):
                self._unsummed.setdefault(path, []).append((table, number))

    def run(self, threads: int | None, progress: Progress) -> Findings:
        total = self._nothing()
        for findings in each_chunk(self._dataset, self._verify, threads, progress):
            total.update(findings)
        return total

    def _nothing(self) -> Findings:
        fields = self._dataset.fields.items()
        return Findings({name: Census.empty(name, described, name in self._box_labels) for name, described in fields})

    def _verify(self, indices: Array) -> Findings:
        findings = self._nothing()
        self._check_sums(indices, findings)
        findings.update(self._sift(indices))
        return findings

    def _check_sums(self, indices: Array, findings: Findings) -> None:
        """Just before a file's samples are read, so that it comes from the disk once."""
        reading = Reading()
        for index in indices.tolist():
            for name in self._names if self._unsummed else ():
                for table, number in self._unsummed.pop(self._dataset.origin(index, name, reading).path, ()):
                    try:
                        table.check_sums(number)
                    except DataError as error:
                        findings.faults.add(fault_of(error), [index], count=0)

    def _sift(self, indices: Array) -> Findings:
        """Halve a chunk until its damaged samples stand alone."""
        try:
            return self._count(indices, self._names)
        except DataError as error:
            faults = [fault_of(error)]
        findings = self._nothing()
        if len(indices) > 1:
            for half in np.array_split(indices, 2):
                findings.update(self._sift(half))
            return findings
        for name in self._names if len(self._names) > 1 else ():  # each file of a joined sample may be damaged
            try:
                self._count(indices, [name])
            except DataError as error:
                faults.append(fault_of(error))
        for fault in dict.fromkeys(faults):
            findings.faults.add(fault, indices)
        findings.unreadable = 1
        return findings

    def _count(self, indices: Array, names: Sequence[str]) -> Findings:
        findings, columns = self._nothing(), self._dataset.read(indices, names, Reading())
        for name, column in columns.items():
            census, described = findings.fields[name], self._dataset.fields[name]
            if described.has_pixels:
                census.count_pixels(column, described, indices)
            else:
                census.count_values(column, described.dtype, indices)
            if described.encoded:
                census.count_pictures(column, name, described, indices, partial(self._own_path, name))
            if described.kind == "boxes":
                self._check_boxes(name, columns, indices, census)
            if self._strict and name not in self._box_labels and MISSING in census.traits.counts:
                advice = "Give it a default with gd.Value(..., default=...), or leave it out with fields=."
                raise self._error(census.traits.examples[MISSING][0], name, f"the field {name!r} is missing", advice)
        return findings

    def _check_boxes(self, name: str, columns: Mapping[str, Any], indices: Array, census: Census) -> None:
        described, counts = self._dataset.fields[name], np.array([len(boxes) for boxes in columns[name]])
        census.traits.add("no boxes", indices[counts == 0])
        census.traits.add(f"over max_count={described.max_count}", indices[counts > (described.max_count or 0)])
        for label in (label for label in described.labels if label in columns):
            for index, count, value in zip(indices.tolist(), counts.tolist(), columns[label], strict=True):
                if (entries := 0 if value is None else len(np.atleast_1d(value))) != count:
                    cause = f"{label!r} has {entries} entries for the {count} boxes of {name!r}"
                    raise self._error(index, label, cause, "Each box needs one: check labels= of gd.Boxes.")

    def _own_path(self, name: str, index: int) -> str | None:
        return self._dataset.origin(index, name, Reading()).path if self._has_picture_files else None

    def _error(self, index: int, name: str, cause: str, advice: str) -> DataError:
        return self._dataset.origin(index, name, Reading()).error(cause, advice)
