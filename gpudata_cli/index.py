"""`gpudata index`."""

import os
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

import click

from gpudata import DataError, Dataset, DataWarning, Recipe, text
from gpudata.datasets.opened import describe, opened_sources, seek_points_of, summary
from gpudata.inspecting.health import health, health_of_nothing, open_despite_damage
from gpudata_cli import console, seeking
from gpudata_cli.cluster import scheduler_option
from gpudata_cli.command import FAILED, command
from gpudata_cli.describing import field_table
from gpudata_cli.health import health_lines
from gpudata_cli.options import open_dataset, recipe_options, source_arguments
from indexers.indexing.opening import Indexed
from indexers.remote.urls import is_url

_MOST_DAMAGE = 5


@command
@recipe_options("threads")
@click.option("--verify", is_flag=True, help="Read and decode everything, list all damage, and exit with 1 if any.")
@click.option("--idx", metavar="DIR", help="Also write <shard name>.idx for DALI and the tfrecord package.")
@click.option("--seek-points", is_flag=True, help="Note where decoding can start in JPEGs and Rice tiles.")
@scheduler_option
def index(recipe: Recipe, verify: bool, idx: str | None, seek_points: bool, executor: Executor | None) -> None:
    """Index TFRecord shards, npy or FITS files, or pictures, and say what is in them.

    A SOURCE is a file, folder, glob or URL; NAME=SOURCE arguments are joined. Only changed files are read again.
    """
    warnings.filterwarnings("ignore", "left out ", DataWarning)  # the report lists it
    dataset, obstacle = _open_to_verify(recipe, executor) if verify else (open_dataset(recipe, executor), None)
    sources = opened_sources(dataset)
    if seek_points:
        seeking.find(seek_points_of(dataset), skip_bad=verify or recipe.on_error != "raise", executor=executor)
    record: dict[str, Any] = describe(dataset) | {
        "scanned_files": sum(source.scanned for source in sources),
        "index_dir": next((source.index_dir for source in sources if source.index_dir), None),
        "left_out": [str(error) for source in sources for error in source.damage],
        "idx_files": [] if idx is None else _write_idx(sources, idx),
        "seek_points": seeking.describe(seek_points_of(dataset)),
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
    from indexers.tfrecord.dali import upload_idx, write_idx

    if len(sources) > 1:
        raise ValueError("--idx takes one source at a time: index the parts of a join one by one")
    return [str(path) for path in (upload_idx if is_url(folder) else write_idx)(sources[0].table, folder)]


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
    yield from seeking.lines(record["seek_points"])
    if "health" in record and record["health"]["damage"]:
        yield "Next:  replace or remove what is listed, or go on without it with --on-error skip"
    else:
        yield f"Next:  gpudata bench {source_arguments()}"
