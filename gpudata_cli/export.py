"""`gpudata export`."""

import dataclasses
import shlex
import time
from collections.abc import Iterator, Mapping
from typing import Any

import click

import gpudata as gd
from gpudata import text
from gpudata.exporting.summary import Summary
from gpudata_cli import console
from gpudata_cli.command import command, scheduler_option
from gpudata_cli.options import OPS, open_dataset, recipe_options
from indexers.base.errors import printable
from indexers.formats.registry import targets
from indexers.storage.urls import name_of

_OF_THE_LOADER = ("shuffle", "batch_size", "device", "decode", "threads")
_COMPRESSIONS = list(dict.fromkeys(name for format in targets().values() for name in format.compressions))
_OF_THE_DATASET = (
    "fields",
    "hdu",
    "split",
    "rows",
    "classes",
    "annotations",
    "on",
    "within",
    "missing",
    "time",
    "where",
    "preset",
)
_MOST_NAMED = 10
_COUNT = click.IntRange(min=1)


@command
@click.option("--to", required=True, type=click.Choice(list(targets()), case_sensitive=False), help="The format.")
@click.option("--out", required=True, metavar="DIR", help="The folder to write, or an s3:// or gs:// URL.")
@click.option("--name", default="data", metavar="NAME", help="Shards are NAME-00000-of-0000N; data by default.")
@click.option("--shard-size", metavar="SIZE", help="Samples, or bytes such as 128MB (the default).")
@click.option("--stack", is_flag=True, help="npy shards of many samples, not a file for each.")
@click.option("--compress", type=click.Choice(_COMPRESSIONS, case_sensitive=False), help="For tfrecord, or fits.")
@click.option("--quantize", type=float, metavar="LEVELS", help="Lossy Rice for floats, such as 16 levels a sigma.")
@click.option("--decoded", is_flag=True, help="Store pictures in tfrecord as pixels, as npy and fits do.")
@click.option(
    "--quality", type=click.IntRange(1, 100), metavar="1..100", help="Store pictures as JPEG, which is lossy."
)
@click.option("--max-side", type=_COUNT, metavar="PIXELS", help="Shrink larger images: to PNG, unless with --quality.")
@click.option("--epochs", type=_COUNT, default=1, metavar="N", help="Write N passes, each with its own draws.")
@click.option("--idx", metavar="DIR", help="Also write .idx files for DALI and the tfrecord package.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in DIR, once this one is whole.")
@click.option("--verify", is_flag=True, help="Read the result back and compare it.")
@click.option("--dry-run", is_flag=True, help="Only estimate the size.")
@recipe_options(*OPS, *_OF_THE_LOADER)
@scheduler_option
def export(recipe: gd.Recipe, out: str, **options: Any) -> None:
    """Write data in another format, or after ops. Nothing is lost unless a flag asks for it.

    A SOURCE is a file, folder, glob or URL; NAME=SOURCE arguments are joined. If an export is stopped, the same command
    goes on from there.
    """
    start = time.perf_counter()
    dataset, ops = recipe.pipeline(open_dataset(recipe, options["executor"]))
    options |= {"device": "auto", "index_dir": recipe.index_dir, "notes": _choices(recipe)}
    options |= {"on_error": "raise" if recipe.on_error == "raise" else "skip"}
    options |= {name: recipe.options[name] for name in ("seed", *_OF_THE_LOADER) if name in recipe.options}
    with console.progress_bars(" samples") as progress:
        summary = gd.export(dataset, out, ops, progress=progress, **options)
    seconds = time.perf_counter() - start
    record = dataclasses.asdict(summary) | {"dry_run": options["dry_run"], "seconds": seconds}
    console.report(record, _lines(summary, name_of(out), seconds, bool(ops)))


def _choices(recipe: gd.Recipe) -> dict[str, Any]:
    """What made the dataset out of its sources."""
    choices = {name: getattr(recipe, name) for name in _OF_THE_DATASET}
    parts = {"parts": list(recipe.source)} if isinstance(recipe.source, Mapping) else {}
    return parts | {name: value for name, value in choices.items() if value != getattr(gd.Recipe, name)}


def _lines(summary: Summary, out: str, seconds: float, has_ops: bool) -> Iterator[str]:
    samples, size = text.count(summary.samples, "sample"), text.size(summary.bytes)
    if summary.files is None:
        yield f"Would write {samples} as {summary.format} to {out}: about {size}"
    else:
        files = text.count(summary.files, "file")
        yield f"Exported {samples} as {summary.format} to {out}: {files}, {size}, in {text.duration(seconds)}"
    yield from text.wrap(", ".join(summary.fields), "Fields:   ")
    if summary.further:
        yield from text.wrap(", ".join(summary.further), "Also:     ")
    yield from text.wrap("; ".join(summary.lossy) or "nothing", "Lossy:    ")
    if summary.skipped:
        yield f"Left out: {summary.skipped:,}"
        yield from (f"          {printable(line)}" for line in summary.left_out[:_MOST_NAMED])
        if summary.left_out[_MOST_NAMED:]:
            yield "          --json lists them all"
    if summary.resumed:
        yield f"Resumed:  an earlier run had written {text.count(summary.resumed, 'sample')}"
    if summary.verified:
        yield "Verified: every checksum and every sample"
    if summary.files is not None:
        ops = "without the ops, which are applied" if has_ops else "with the same ops and step"
        yield f"Use:      gd.open({out!r}), or as a SOURCE {ops}"
        yield f"Next:     gpudata bench {shlex.quote(out)}"
