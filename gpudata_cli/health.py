"""`gpudata index --verify`, and its health report as text."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import click

from gpudata import DataError, Dataset, Recipe, text
from gpudata.inspecting.census import MISSING
from gpudata.inspecting.health import health, health_of_nothing, open_despite_damage
from gpudata.text import percent
from gpudata_cli import console
from gpudata_cli.command import FAILED
from gpudata_cli.console import shape
from gpudata_cli.options import open_dataset

_MOST_SHAPES, _MOST_LABELS = 4, 5
_USUAL = 0.8  # the share of samples with one shape that makes the others worth naming


def open_to_verify(recipe: Recipe, executor: Executor | None) -> tuple[Dataset, DataError | None]:
    """What `open_despite_damage` gives. If no file at all can be indexed, the command ends here with that report."""
    try:
        return open_despite_damage(recipe, partial(open_dataset, executor=executor))
    except DataError as error:
        if not error.others:
            raise
        record = {"samples": 0, "health": health_of_nothing(error)}
    console.report(record, lines(record))
    raise click.exceptions.Exit(FAILED)


def verify(dataset: Dataset, recipe: Recipe, obstacle: DataError | None) -> dict[str, Any]:
    """The health report, made with a progress bar. A missing value is damage if --field has asked for it."""
    with console.progress_bar("verifying", " samples") as progress:
        strict, threads = recipe.fields is not None, recipe.options.get("threads")
        return health(dataset, strict=strict, obstacle=obstacle, threads=threads, progress=progress)


def lines(record: Mapping[str, Any]) -> Iterator[str]:
    """The health report as text. `record` is a dataset's description, with the report under "health"."""
    report = record["health"]
    for name, found in report["fields"].items():
        if remarks := list(_field_lines(found, record["fields"][name], report["readable"])):
            yield from (f"{name}:", *remarks, "")
    if any(MISSING in found["odd"] for found in report["fields"].values()):
        yield from ("A loader stops at a missing value: give it a Value(default=...), or leave its field out.", "")
    if not report["as_asked"]:
        yield from text.wrap("The samples could not be joined or filtered as asked, so all were read as they are.")
        yield from ("Parts shorter than the longest were repeated, in the counts too.", "")
    if damage := report["damage"]:
        yield f"Damage ({len(damage):,}):"
        for fault in damage:
            yield f"  - {fault['message']}" + (f" ({fault['samples']:,} samples)" if fault["samples"] > 1 else "")
        yield ""
    yield f"Health: {_verdict(report)}"


def _verdict(report: Mapping[str, Any]) -> str:
    if not report["damage"]:
        return f"no damage in {text.count(report['readable'], 'sample')}"
    left_out = sum(fault["found_on"] == "indexing" for fault in report["damage"])
    parts = [text.count(len(report["damage"]), "fault"), f"{text.count(report['readable'], 'sample')} can be read"]
    parts += [f"{report['unreadable']:,} cannot"] if report["unreadable"] else []
    return ", ".join(parts + ([f"{text.count(left_out, 'part')} could not be indexed"] if left_out else []))


def _field_lines(found: Mapping[str, Any], field: Mapping[str, Any], samples: int) -> Iterator[str]:
    if found["labels"]:
        yield from _label_lines(found["labels"], field["classes"], "pixel" if field["kind"] == "mask" else "time")
    shapes = found["shapes"]
    rows = [(trait, odd["count"], odd["examples"]) for trait, odd in found["odd"].items()]
    if shapes["count"] > 1 and field["kind"] == "boxes":
        yield f"  {shapes['smallest'][0]:,} to {shapes['largest'][0]:,} boxes a sample"
    elif shapes["count"] > 1:
        noun = "lengths" if len(shapes["largest"]) == 1 else "shapes"
        yield f"  {shapes['count']:,} {noun}, from {shape(shapes['smallest'])} to {shape(shapes['largest'])}"
        commonest = shapes["commonest"][:_MOST_SHAPES]
        if commonest[0]["count"] >= _USUAL * samples or (noun == "shapes" and shapes["count"] <= _MOST_SHAPES):
            rows = [(shape(one["shape"]), one["count"], one["examples"]) for one in commonest] + rows
    if found["nan_share"]:
        yield f"  {percent(found['nan_share'])} of all values are NaN"
    if rows:
        cells = [(what, f"{count:,}", percent(count / samples), _example(count, some)) for what, count, some in rows]
        yield from text.table(cells, "<>><")


def _example(count: int, examples: Sequence[Mapping[str, Any]]) -> str:
    first = examples[0]
    origin = ", ".join(filter(None, (first["path"], first["place"])))
    return f"{'such as ' if count > 1 else ''}#{first['sample']} {origin}"


def _label_lines(labels: Mapping[str, Any], classes: Sequence[str] | None, unit: str) -> Iterator[str]:
    def named(value: int) -> str:
        return f"{value} ({text.shorten(classes[value], 30)})" if classes and 0 <= value < len(classes) else str(value)

    counts = labels["counts"]
    yield f"  {text.count(len(counts), 'label')}, from {labels['min']} to {labels['max']}"
    rarest, commonest = min(counts, key=counts.get), max(counts, key=counts.get)
    if counts[rarest] == counts[commonest]:
        yield f"  each {text.count(counts[rarest], unit)}"
    else:
        listed, total = counts if len(counts) <= _MOST_LABELS else (commonest, rarest), sum(counts.values())
        yield f"  the commonest is {text.number(counts[commonest] / counts[rarest])} times as common as the rarest"
        rows = [(named(value), text.count(counts[value], unit), percent(counts[value] / total)) for value in listed]
        yield from (f"  {line}" for line in text.table(rows, "<>>"))
    if labels["unused"]:
        more = labels["unused"] - len(labels["first_unused"])
        yield f"  never used: {', '.join(map(named, labels['first_unused']))}" + (f" and {more:,} more" if more else "")
    if labels["without_class"]:
        yield f"  outside the {text.count(len(classes or ()), 'class')}: {text.count(labels['without_class'], unit)}"
    if labels["min"] == 1 < labels["max"] and not classes and unit != "pixel":
        yield "  labels start at 1: if the model counts from 0, add LabelOffset(-1)"
