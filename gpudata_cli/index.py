"""`gpudata index`, with its health report and its seek points."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from gpudata import DataError, Dataset, DataWarning, Recipe, text
from gpudata.datasets.files import describe, opened_sources, seek_points_of, summary
from gpudata.inspecting.census import MISSING
from gpudata.inspecting.health import health, health_of_nothing, open_despite_damage
from gpudata.inspecting.samples import percent
from gpudata_cli import console
from gpudata_cli.command import FAILED, command, scheduler_option
from gpudata_cli.console import field_table, shape
from gpudata_cli.flags import any_folder, flag
from gpudata_cli.options import open_dataset, recipe_options, source_arguments
from indexers.index.indexing import Indexed
from indexers.index.seek_points import Advice, Coverage, SeekPoints, advise, coverage, find_seek_points, learnt_coverage

_MOST_SHAPES, _MOST_LABELS = 4, 5
_USUAL = 0.8  # the share of samples with one shape that makes the others worth naming

_MOST_DAMAGE = 5


def health_lines(record: Mapping[str, Any]) -> Iterator[str]:
    """The health report as text. `record` is a dataset's description, with the report under "health"."""
    report = record["health"]
    for name, found in report["fields"].items():
        if lines := list(_field_lines(found, record["fields"][name], report["readable"])):
            yield from (f"{name}:", *lines, "")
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


def find(sources: list[SeekPoints], skip_bad: bool, executor: Executor | None) -> None:
    for source in sources:
        with console.progress_bar("seek points") as progress:
            find_seek_points(source, skip_bad=skip_bad, recheck=True, progress=progress, executor=executor)
    if not any(source.subjects for source in sources):
        console.warn("seek points are for JPEG pictures and Rice images with a tile a row, and this source has none.")


def _seek_points_record(sources: list[SeekPoints]) -> dict[str, Any]:
    advice = advise(sources)
    return {
        "stored": [_keyed(one) for source in sources for one in coverage(source)],
        "learnt": [_keyed(one) for source in sources for one in learnt_coverage(source)],
        "advice": advice and _keyed(advice),
    }


def _keyed(found: Advice | Coverage) -> dict[str, Any]:
    """The same record, in the words of the other JSON keys."""
    return {{"nbytes": "bytes", "noun": "kind"}.get(name, name): value for name, value in asdict(found).items()}


def _seek_points_lines(described: Mapping[str, Any]) -> Iterator[str]:
    for one in described["stored"]:
        rest = f"; {one['ordinary']:,} cannot be cut and will take the ordinary path" if one["ordinary"] else ""
        yield from text.wrap(
            f"points for {text.count(one['cut'], one['kind'])}, {text.size(one['bytes'])}{rest}", "Seek:  "
        )
    for one in described["learnt"]:
        yield f"Seek:  loaders have learnt points for {text.count(one['cut'], one['kind'])}, {text.size(one['bytes'])}"
    if advice := described["advice"]:
        cost = f"up to {text.size(advice['bytes'])} and about {text.duration(max(advice['seconds'], 1))}"
        gain = f"{advice['crops']} decode about {advice['gain']:.1f} times as fast, with the same pixels"
        yield from text.wrap(f"For {cost}, seek points make {gain}:", "Tip:   ")
        yield f"       gpudata index {source_arguments().replace(' --no-seek-points', '')} --seek-points"


@command
@recipe_options("threads")
@flag("--verify", "Read and decode everything, list all damage, and exit with 1 if there is any.")
@flag("--idx DIR", "Also write .idx files, for DALI and the tfrecord package.", shell_complete=any_folder)
@scheduler_option
def index(recipe: Recipe, verify: bool, idx: str | None, executor: Executor | None) -> None:
    """Index shards, archives, pictures, arrays or tables, and say what is in them.

    A SOURCE is a file, folder, glob or URL. A later run reads only the files that have changed.

    \b
    Examples:
      gpudata index photos/ --verify
      gpudata index image=photos/ table=notes.csv --on image=name --on table=id
    """
    warnings.filterwarnings("ignore", "left out ", DataWarning)  # the report lists it
    if finds := recipe.seek_points:  # afterwards, with a progress bar and a check of what is stored
        recipe = recipe.updated(seek_points=None)
    dataset, obstacle = _open_to_verify(recipe, executor) if verify else (open_dataset(recipe, executor), None)
    sources = opened_sources(dataset)
    if finds:
        find(seek_points_of(dataset), skip_bad=verify or recipe.on_error != "raise", executor=executor)
    record: dict[str, Any] = describe(dataset) | {
        "scanned_files": sum(source.scanned for source in sources),
        "index_dir": next((source.index_dir for source in sources if source.index_dir), None),
        "left_out": [str(error) for source in sources for error in source.damage],
        "idx_files": [] if idx is None else _write_idx(sources, idx),
        "seek_points": _seek_points_record(seek_points_of(dataset)),
    }
    if verify:
        with console.progress_bar("verifying", " samples") as progress:
            strict, threads = recipe.fields is not None, recipe.options.get("threads")
            record["health"] = health(dataset, strict=strict, obstacle=obstacle, threads=threads, progress=progress)
    console.report(record, _lines(record))
    if verify and record["health"]["damage"]:
        raise click.exceptions.Exit(FAILED)


def _open_to_verify(recipe: Recipe, executor: Executor | None) -> tuple[Dataset, DataError | None]:
    try:
        return open_despite_damage(recipe, partial(open_dataset, executor=executor))
    except DataError as error:
        if not error.others:
            raise
        record = {"samples": 0, "health": health_of_nothing(error)}
    console.report(record, health_lines(record))
    raise click.exceptions.Exit(FAILED)


def _write_idx(sources: list[Indexed], folder: str) -> list[str]:
    from indexers.index.idx import write_idx

    if len(sources) > 1:
        raise ValueError("--idx takes one source at a time: index the parts of a join one by one")
    return write_idx(sources[0], folder)


def _lines(record: Mapping[str, Any]) -> Iterator[str]:
    yield from (summary(record), "", *field_table(record), "")
    if "health" in record:
        yield from health_lines(record)
    elif left_out := record["left_out"]:
        yield f"Left out {text.count(len(left_out), 'damaged part')}:"
        for damage in left_out[:_MOST_DAMAGE]:
            yield from text.wrap(damage, "  - ")
        if left_out[_MOST_DAMAGE:]:
            yield f"  and {len(left_out) - _MOST_DAMAGE:,} more, which --json lists"
    scanned = record["scanned_files"]
    state = f"{text.count(scanned, 'file')} read" if scanned else "up to date"
    yield f"Index: {record['index_dir'] or 'not saved'} ({state})"
    if written := record["idx_files"]:
        yield f"Wrote: {text.count(len(written), '.idx file')} in {os.path.dirname(written[0]) or '.'}"
    yield from console.rows_tip(record)
    yield from _seek_points_lines(record["seek_points"])
    if "health" in record and record["health"]["damage"]:
        yield "Next:  replace or remove what is listed, or go on without it with --on-error skip"
    else:
        yield f"Next:  gpudata bench {source_arguments()}"
