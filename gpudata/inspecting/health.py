"""The health report of `gpudata index --verify`, as JSON. docs/damage.md says what is in it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpudata.datasets.base import Dataset, Reading
from gpudata.datasets.opened import opened_sources
from gpudata.fields import Field
from gpudata.inspecting.census import EXAMPLES, Census, Tally
from gpudata.inspecting.verifying import Fault, Verifier, fault_of
from gpudata.recipes.recipe import Recipe
from indexers.errors import DataError, Unavailable
from indexers.indexing.scanning import Progress

_ODD_AREA = 25  # times the median, or that many times less
_MOST_SHAPES = 20

Examples = Callable[[Sequence[int]], list[dict[str, Any]]]


def open_despite_damage(recipe: Recipe, opener: Callable[[Recipe], Dataset]) -> tuple[Dataset, DataError | None]:
    """Where damage stops a join or a filter: all samples, neither paired nor filtered, and the error."""
    recipe, joined = recipe.updated(on_error="skip"), isinstance(recipe.source, Mapping)
    try:
        return opener(recipe), None
    except DataError as error:
        if isinstance(error, Unavailable) or not (joined or recipe.where):
            raise
        recipe = recipe.updated(on="random", within=None, time=None) if joined else recipe
        return opener(recipe.updated(where=())), error


def health(
    dataset: Dataset,
    *,
    strict: bool = False,
    obstacle: DataError | None = None,
    threads: int | None = None,
    progress: Progress = lambda _done, _total: None,
) -> dict[str, Any]:
    """Read everything. With `strict`, a missing value is damage. `obstacle` is what `open_despite_damage` met."""
    findings = Verifier(dataset, strict).run(threads, progress)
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
    damage = [_damage(fault_of(one), "indexing", Tally()) for one in (error, *error.others)]
    return {"readable": 0, "unreadable": 0, "as_asked": True, "damage": damage, "fields": {}}


def _damage(fault: Fault, stage: str, tally: Tally[Fault]) -> dict[str, Any]:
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
    odd: Tally[str] = Tally()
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


def _odd_sizes(shapes: Tally[tuple[int, ...]]) -> Tally[str]:
    """Images far smaller or larger than the median, with the most extreme as examples."""
    ordered, odd = sorted(shapes.counts, key=math.prod), Tally[str]()
    if ordered:
        below = np.cumsum([shapes.counts[shape] for shape in ordered])
        median = math.prod(ordered[below.searchsorted(below[-1] / 2)])
        tiny = [("tiny", shape) for shape in ordered if math.prod(shape) * _ODD_AREA <= median]
        huge = [("huge", shape) for shape in reversed(ordered) if math.prod(shape) >= median * _ODD_AREA]
        for trait, shape in tiny + huge:
            odd.add(trait, shapes.examples[shape], shapes.counts[shape])
    return odd


def _shapes(shapes: Tally[tuple[int, ...]], examples: Examples) -> dict[str, Any]:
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
    """Without class names, the values that go unused are those between the least and the greatest."""
    low, high = min(counts), max(counts)
    wanted = range(len(classes)) if classes else range(low, high + 1)
    unused = (value for value in wanted if value not in counts)
    return {
        "min": low,
        "max": high,
        "counts": dict(sorted(counts.items())),
        "unused": wanted.stop - wanted.start - sum(value in wanted for value in counts),
        "first_unused": [value for _, value in zip(range(EXAMPLES), unused, strict=False)],
        "without_class": sum(count for value, count in counts.items() if value not in wanted),
    }
