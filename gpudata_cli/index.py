"""`gpudata index`."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import asdict
from typing import Any

import click

from gpudata import DataWarning, Recipe, text
from gpudata.datasets.files import describe, opened_sources, seek_points_of, summary
from gpudata_cli import console
from gpudata_cli.command import FAILED, command, scheduler_option
from gpudata_cli.console import field_table
from gpudata_cli.flags import any_folder, flag
from gpudata_cli.options import open_dataset, recipe_options, source_arguments
from indexers.index.indexing import Indexed
from indexers.index.seek_points import Advice, Coverage, SeekPoints, advise, coverage, find_seek_points, learnt_coverage

_MOST_DAMAGE = 5


def _find_seek_points(sources: list[SeekPoints], skip_bad: bool, executor: Executor | None) -> None:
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
        rest = f"; {one['ordinary']:,} can have none, and will be decoded without" if one["ordinary"] else ""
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
    if verify:
        from gpudata_cli import health  # it brings in the decoders, which plain indexing should not wait for

        dataset, obstacle = health.open_to_verify(recipe, executor)
    else:
        dataset = open_dataset(recipe, executor)
    sources = opened_sources(dataset)
    if finds:
        _find_seek_points(seek_points_of(dataset), skip_bad=verify or recipe.on_error != "raise", executor=executor)
    record: dict[str, Any] = describe(dataset) | {
        "scanned_files": sum(source.scanned for source in sources),
        "index_dir": next((source.index_dir for source in sources if source.index_dir), None),
        "left_out": [str(error) for source in sources for error in source.damage],
        "idx_files": [] if idx is None else _write_idx(sources, idx),
        "seek_points": _seek_points_record(seek_points_of(dataset)),
    }
    if verify:
        record["health"] = health.verify(dataset, recipe, obstacle)
    findings = health.lines(record) if verify else _left_out_lines(record["left_out"])
    console.report(record, _lines(record, findings))
    if verify and record["health"]["damage"]:
        raise click.exceptions.Exit(FAILED)


def _write_idx(sources: list[Indexed], folder: str) -> list[str]:
    from indexers.index.idx import write_idx

    if len(sources) > 1:
        raise ValueError("--idx takes one source at a time: index the parts of a join one by one")
    return write_idx(sources[0], folder)


def _left_out_lines(left_out: list[str]) -> Iterator[str]:
    if left_out:
        yield f"Left out {text.count(len(left_out), 'damaged part')}:"
    for damage in left_out[:_MOST_DAMAGE]:
        yield from text.wrap(damage, "  - ")
    yield from console.more_than(_MOST_DAMAGE, left_out)


def _lines(record: Mapping[str, Any], findings: Iterable[str]) -> Iterator[str]:
    yield from (summary(record), "", *field_table(record), "", *findings)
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
