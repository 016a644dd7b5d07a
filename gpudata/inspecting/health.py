"""`gpudata index --verify`: reading every sample, and the health report on what was found."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gpudata.datasets.base import Reading, sifted
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import opened_sources
from gpudata.fields import Field
from gpudata.inspecting.census import EXAMPLES, MISSING, Census, Occurrences
from gpudata.inspecting.chunks import each_chunk
from gpudata.recipes.recipe import Recipe
from indexers.base.arena import Array
from indexers.base.errors import DataError, Unavailable
from indexers.base.tasks import Progress
from indexers.contract import Table

Fault = tuple[str | None, str | None, str, str | None]  # path, place, cause and advice

_ODD_AREA = 25  # an image with this many times more or less area than the median is huge or tiny
_MOST_SHAPES = 20

Examples = Callable[[Sequence[int]], list[dict[str, Any]]]


def fault_of(error: DataError) -> Fault:
    """An error as plain data, which keeps no traceback and so no batch alive. An outage is no fault, and is raised."""
    if isinstance(error, Unavailable):
        raise error
    return error.path, error.place, error.cause, error.advice


@dataclass
class _Examination:
    """What reading some samples has found: a census of each field, the faults, and how many were unreadable."""

    fields: dict[str, Census]
    faults: Occurrences[Fault] = field(default_factory=Occurrences)
    unreadable: int = 0

    def update(self, other: "_Examination") -> None:
        for name, census in other.fields.items():
            self.fields[name].update(census)
        self.faults.update(other.faults)
        self.unreadable += other.unreadable


class _Examiner:
    """Reads every sample as training would, and goes on past damage. With `strict`, a missing value is a fault."""

    def __init__(self, dataset: Dataset, strict: bool) -> None:
        self._dataset, self._strict, self._names = dataset, strict, list(dataset.fields)
        self._box_labels = {label for described in dataset.fields.values() for label in described.labels}
        sources = opened_sources(dataset)
        self._has_picture_files = any(source.format.is_pictures for source in sources)
        self._unsummed: dict[str | None, list[tuple[Table, int]]] = {}
        for table in (source.table for source in sources if source.table.has_sums()):
            for number, path in enumerate(table.files.paths):
                self._unsummed.setdefault(path, []).append((table, number))

    def run(self, threads: int | None, progress: Progress) -> _Examination:
        total = self._nothing()
        for findings in each_chunk(self._dataset, self._verify, threads, progress):
            total.update(findings)
        return total

    def _nothing(self) -> _Examination:
        fields = self._dataset.fields.items()
        return _Examination(
            {name: Census.empty(name, described, name in self._box_labels) for name, described in fields}
        )

    def _verify(self, indices: Array) -> _Examination:
        findings = self._nothing()
        self._check_sums(indices, findings)
        for some, found in sifted(indices, lambda some: self._count(some, self._names)):
            findings.update(self._unreadable(some, found) if isinstance(found, DataError) else found)
        return findings

    def _check_sums(self, indices: Array, findings: _Examination) -> None:
        """Check a file's sums just before its samples are read, so that it comes from the disk once."""
        reading = Reading()
        for index in indices.tolist():
            for name in self._names if self._unsummed else ():
                for table, number in self._unsummed.pop(self._dataset.origin(index, name, reading).path, ()):
                    try:
                        table.check_sums(number)
                    except DataError as error:
                        findings.faults.add(fault_of(error), [index], count=0)

    def _unreadable(self, indices: Array, first: DataError) -> _Examination:
        """The faults of one damaged sample."""
        findings, faults = self._nothing(), [fault_of(first)]
        for name in self._names if len(self._names) > 1 else ():  # each file of a joined sample may be damaged
            try:
                self._count(indices, [name])
            except DataError as error:
                faults.append(fault_of(error))
        for fault in dict.fromkeys(faults):
            findings.faults.add(fault, indices)
        findings.unreadable = 1
        return findings

    def _count(self, indices: Array, names: Sequence[str]) -> _Examination:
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


def open_despite_damage(recipe: Recipe, opener: Callable[[Recipe], Dataset]) -> tuple[Dataset, DataError | None]:
    """The dataset, and any damage that stopped its join or filter. Its samples are then neither paired nor filtered."""
    recipe, joined = recipe.updated(on_error="skip"), isinstance(recipe.source, Mapping)
    try:
        return opener(recipe), None
    except DataError as error:
        if isinstance(error, Unavailable) or not (joined or recipe.where or recipe.derive):
            raise
        recipe = recipe.updated(on="random", within=None, time=None) if joined else recipe
        return opener(recipe.updated(where=(), derive=())), error


def health(
    dataset: Dataset,
    *,
    strict: bool = False,
    obstacle: DataError | None = None,
    threads: int | None = None,
    progress: Progress = lambda _done, _total: None,
) -> dict[str, Any]:
    """Read and decode every sample as the loader's CPU decoders do, check the files' own sums, and report as JSON.

    Only the dataset's fields and samples are read, and pictures that come as lists of bytes are not decoded. Each
    thread holds about 8 MiB of samples at a time, or one larger sample.

    strict: count a missing value as damage. obstacle: the error that `open_despite_damage` met.

    `damage` has each fault with its place, when it was found ("indexing", "opening" or "reading"), the first `sample`
    that it costs and how many. `as_asked` is false if a join or filter had to be given up. `fields` has each field's
    `shapes`, picture `formats`, `odd` samples (a count and five examples of each kind), `nan_share` and `labels`.
    Labels are counted for masks, boxes, classes and integer fields named like a label, up to 131,072 different values.
    """
    findings = _Examiner(dataset, strict).run(threads, progress)
    left_out = [error for source in opened_sources(dataset) for error in source.damage]
    faults = dict.fromkeys(map(fault_of, left_out), "indexing") | dict.fromkeys(findings.faults.counts, "reading")
    if obstacle is not None:
        faults.setdefault(fault_of(obstacle), "opening")
    return {
        "readable": len(dataset) - findings.unreadable,
        "unreadable": findings.unreadable,
        "as_asked": obstacle is None,
        "damage": [_damage(fault, stage, findings.faults) for fault, stage in faults.items()],
        "fields": {
            name: _field(census, dataset.fields[name], partial(_examples, dataset, name))
            for name, census in findings.fields.items()
        },
    }


def health_of_nothing(error: DataError) -> dict[str, Any]:
    """The report on a source of which no file could be indexed."""
    damage = [_damage(fault_of(one), "indexing", Occurrences()) for one in (error, *error.others)]
    return {"readable": 0, "unreadable": 0, "as_asked": True, "damage": damage, "fields": {}}


def _damage(fault: Fault, stage: str, tally: Occurrences[Fault]) -> dict[str, Any]:
    path, place, cause, advice = fault
    return {
        "message": str(DataError(cause, path=path, place=place, advice=advice)),
        "path": path,
        "place": place,
        "cause": cause,
        "advice": advice,
        "found_on": stage,
        "sample": next(iter(tally.examples.get(fault, ())), None),
        "samples": tally.counts[fault],
    }


def _examples(dataset: Dataset, name: str, indices: Sequence[int]) -> list[dict[str, Any]]:
    return [{"sample": index, **dataset.origin(index, name, Reading())._asdict()} for index in indices]


def _field(census: Census, described: Field, examples: Examples) -> dict[str, Any]:
    odd: Occurrences[str] = Occurrences()
    odd.update(census.traits)
    formats = census.formats.counts.most_common()
    for rarer, count in formats[1:]:
        odd.add(f"{rarer} among {formats[0][0]}", census.formats.examples[rarer], count)
    if described.has_pixels:
        odd.update(_odd_sizes(census.shapes))
    return {
        "shapes": _shapes(census.shapes, examples),
        "formats": dict(formats),
        "odd": {key: {"count": n, "examples": examples(odd.examples[key])} for key, n in odd.counts.most_common()},
        "nan_share": census.nans / census.floats if census.floats else None,
        "labels": _labels(census.labels, described.classes) if census.labels else None,
    }


def _odd_sizes(shapes: Occurrences[tuple[int, ...]]) -> Occurrences[str]:
    """Images far smaller or larger than the median, with the most extreme as examples."""
    ordered, odd = sorted(shapes.counts, key=math.prod), Occurrences[str]()
    if ordered:
        below = np.cumsum([shapes.counts[shape] for shape in ordered])
        median = math.prod(ordered[below.searchsorted(below[-1] / 2)])
        tiny = [("tiny", shape) for shape in ordered if math.prod(shape) * _ODD_AREA <= median]
        huge = [("huge", shape) for shape in reversed(ordered) if math.prod(shape) >= median * _ODD_AREA]
        for trait, shape in tiny + huge:
            odd.add(trait, shapes.examples[shape], shapes.counts[shape])
    return odd


def _shapes(shapes: Occurrences[tuple[int, ...]], examples: Examples) -> dict[str, Any]:
    return {
        "count": len(shapes.counts),
        "smallest": min(shapes.counts, key=math.prod, default=None),
        "largest": max(shapes.counts, key=math.prod, default=None),
        "commonest": [
            {"shape": shape, "count": count, "examples": examples(shapes.examples[shape])}
            for shape, count in shapes.counts.most_common(_MOST_SHAPES)
        ],
    }


def _labels(counts: Counter[int], classes: Sequence[str] | None) -> dict[str, Any]:
    """The record of a label field. Without class names, unused values are those between the least and the greatest."""
    low, high = min(counts), max(counts)
    wanted = range(len(classes)) if classes else range(low, high + 1)
    unused = (value for value in wanted if value not in counts)
    return {
        "min": low,
        "max": high,
        "counts": dict(sorted(counts.items())),
        "unused": wanted.stop - wanted.start - sum(value in wanted for value in counts),
        "first_unused": list(itertools.islice(unused, EXAMPLES)),
        "without_class": sum(count for value, count in counts.items() if value not in wanted),
    }
