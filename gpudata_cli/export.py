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
from gpudata_cli.flags import COUNT, any_folder, choice, flag
from gpudata_cli.options import OP_FLAGS, open_dataset, recipe_options, warn_of_rows
from indexers.base.errors import printable
from indexers.formats.registry import targets
from indexers.storage.urls import name_of

_OF_THE_LOADER = ("shuffle", "batch_size", "device", "decode", "threads")
_COMPRESSIONS = {
    codec: " or ".join(name for name, other in targets().items() if codec in other.compressions)
    for target in targets().values()
    for codec in target.compressions
}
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
_FILES, _LOSSY = "Files", "Smaller files that lose detail"


@command
@flag("--to FORMAT", f"Write this format: {', '.join(targets())}.", required=True, type=choice(*targets()))
@flag("--out DIR", "Write to this folder, or s3:// or gs:// URL.", required=True, shell_complete=any_folder)
@flag("--dry-run", "Write nothing, and estimate the size.")
@flag("--verify", "Read the result back, and compare it with the source.")
@flag("--overwrite", "Replace an earlier export in DIR, once this one is whole.")
@flag("--epochs N", "Write the data N times, with new random draws each time.", type=COUNT, default=1)
@flag("--shard-size SIZE", "Fill each shard with this many samples, or bytes such as 128MB (the default).", _FILES)
@flag("--name NAME", "Call the shards NAME-00000-of-0000N; data by default.", _FILES, default="data")
@flag(
    "--compress CODEC",
    f"Compress without loss: {', '.join(f'{codec} for {names}' for codec, names in _COMPRESSIONS.items())}.",
    _FILES,
    type=choice(*_COMPRESSIONS),
)
@flag("--stack", "With npy, put many samples in each file, not one.", _FILES)
@flag("--decoded", "Store pictures as pixels, as npy and fits always do.", _FILES)
@flag("--idx DIR", "Also write .idx files, for DALI and the tfrecord package.", _FILES, shell_complete=any_folder)
@flag("--max-side PIXELS", "Shrink larger images. They become PNG, unless --quality is given.", _LOSSY, type=COUNT)
@flag("--quality 1..100", "Store pictures as JPEG of this quality.", _LOSSY, type=click.IntRange(1, 100))
@flag(
    "--quantize LEVELS",
    "With --compress rice, round floats to this many levels for each standard deviation of their noise.",
    _LOSSY,
    type=float,
)
@recipe_options(*OP_FLAGS, *_OF_THE_LOADER)
@scheduler_option
def export(recipe: gd.Recipe, out: str, **options: Any) -> None:
    """Convert data to another format, with any ops applied. Nothing is lost unless a flag asks for it.

    A SOURCE is a file, folder, glob or URL. If an export is stopped, the same command goes on from there.

    \b
    Examples:
      gpudata export photos/ --to webdataset --out shards/
      gpudata export photos/ --to tfrecord --out 256/ --max-side 256 --quality 90
    """
    start = time.perf_counter()
    opened = open_dataset(recipe, options["executor"])
    warn_of_rows(opened)
    dataset, ops = recipe.pipeline(opened)
    options |= {"device": "auto", "index_dir": recipe.index_dir, "notes": _choices(recipe)}
    options |= {"on_error": "raise" if recipe.on_error == "raise" else "skip"}
    options |= {name: recipe.options[name] for name in ("seed", *_OF_THE_LOADER) if name in recipe.options}
    with console.progress_bars(" samples") as progress:
        summary = gd.export(dataset, out, ops, progress=progress, **options)
    seconds = time.perf_counter() - start
    record = dataclasses.asdict(summary) | {"dry_run": options["dry_run"], "seconds": seconds}
    console.report(record, _lines(summary, name_of(out), seconds, bool(ops)))


def _choices(recipe: gd.Recipe) -> dict[str, Any]:
    """The settings that made the dataset out of its sources, for the notes of the manifest."""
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
        yield from text.wrap(f"{', '.join(summary.further)}, which --field can name", "Also:     ")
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
        yield f"Open:     gd.open({out!r}){', without the ops, which are applied' if has_ops else ''}"
        yield f"Next:     gpudata bench {shlex.quote(out)}"
