"""`gpudata inspect`."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from gpudata import Dataset, Op, Recipe, text
from gpudata.datasets.files import describe, opened_sources, summary
from gpudata.datasets.scalars import spread
from gpudata.inspecting.samples import Shown, show
from gpudata.inspecting.statistics import statistics
from gpudata.recipes.spelling import for_shell
from gpudata_cli import console
from gpudata_cli.command import command
from gpudata_cli.console import field_table
from gpudata_cli.flags import COUNT, any_path, flag
from gpudata_cli.options import OP_FLAGS, open_dataset, recipe_options

_LISTED, _DRAWN = 3, 6  # samples, by default
_MOST_ROWS = 40  # of a sample's fields, or of a field's channels


@command
@recipe_options(*OP_FLAGS, "threads")
@flag("--preview SHEET.png", "Draw the samples before and after the ops.", shell_complete=any_path)
@flag("--stats", "Show each channel's mean, deviation, range and share of NaN, after the ops.")
@flag("--limit N", "Take --stats from N random samples, not from all.", type=COUNT)
@flag("--count N", "Show N samples, up to 100; by default 3, or 6 with --preview.", type=click.IntRange(0, 100))
@flag("--sample INDEX", "Show this sample; repeat it for several.", name="samples", type=int, multiple=True)
def inspect(
    recipe: Recipe, count: int | None, samples: Sequence[int], stats: bool, limit: int | None, preview: str | None
) -> None:
    """Show a dataset's fields and a few samples, and on request its statistics and a preview.

    A SOURCE is a file, folder, glob or URL.

    \b
    Examples:
      gpudata inspect photos/ --stats
      gpudata inspect photos/ --preset imagenet-train --preview sheet.png
    """
    if limit and not stats:
        raise ValueError("--limit is for --stats. To show fewer samples, use --count")
    if preview is not None and not preview.lower().endswith(".png"):
        raise ValueError(f"--preview takes the name of a .png file to write, not {preview!r}")
    dataset, ops = recipe.pipeline(open_dataset(recipe))
    options = {"on_error": recipe.on_error, **recipe.options}
    count = (_DRAWN if preview else _LISTED) if count is None else count
    shown = show(dataset, ops, samples or spread(len(dataset), count).tolist(), options)
    record = describe(dataset) | {
        "ops": [repr(op) for op in ops],
        "shown": [_described(one) for one in shown],
        "preview": preview,
        "stats": None,
    }
    if preview:
        _draw(dataset, ops, shown, summary(record), preview)
    if stats:
        with console.progress_bar("statistics", " samples") as progress:
            record["stats"] = statistics(dataset, ops, options, limit=limit, progress=progress)
    console.report(record, _lines(record, dataset.on_request()))


def _described(shown: Shown) -> dict[str, Any]:
    after = shown.after and shown.after.in_words()
    return {"sample": shown.index, **shown.origin._asdict(), "values": shown.before.in_words(), "after_ops": after}


def _draw(dataset: Dataset, ops: Sequence[Op], shown: Sequence[Shown], title: str, path: str) -> None:
    from gpudata.inspecting.preview import sheet

    inputs = (file for source in opened_sources(dataset) for file in source.table.files.holders.paths)
    if os.path.exists(path) and any(os.path.exists(file) and os.path.samefile(path, file) for file in inputs):
        raise ValueError(f"{path} is one of the dataset's files. Write the preview somewhere else")
    sheet(shown, ops, title).save(path, "PNG")


def _lines(record: Mapping[str, Any], on_request: Sequence[str]) -> Iterator[str]:
    yield from (summary(record), "", *field_table(record))
    if on_request:
        yield f"  --field can also name: {', '.join(on_request)}"
    yield from console.rows_tip(record)
    for shown in record["shown"]:
        yield from ("", f"#{shown['sample']} {', '.join(filter(None, (shown['path'], shown['place'])))}")
        yield from _sample_lines(shown["values"], shown["after_ops"] or {})
    if record["stats"]:
        yield from ("", *_stats_lines(record["stats"], after_ops=bool(record["ops"])))
    if record["preview"]:
        yield from ("", f"Wrote: {record['preview']}")


def _sample_lines(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    rows = []
    for name in {**before, **after}:
        rows.append((name, before.get(name, "(made by the ops)")))
        if after and after.get(name) != before.get(name):
            rows.append(("", f"-> {after.get(name, '(removed)')}"))
    return text.table(rows[:_MOST_ROWS], "<<") + console.more_than(_MOST_ROWS, rows)


def _stats_lines(stats: Mapping[str, Any], after_ops: bool) -> Iterator[str]:
    yield f"Statistics of {text.count(stats['samples'], 'sample')}{', after the ops' if after_ops else ''}:"
    if not stats["fields"]:
        yield "  no field holds numbers"
        return
    rows: list[tuple[str, ...]] = [("field", "channel", "mean", "std", "min", "max", "NaN", "infinite")]
    for name, found in stats["fields"].items():
        for channel in range(min(channels := len(found["mean"]), _MOST_ROWS)):
            figures = [f"{found[key][channel]:.6g}".replace("nan", "-") for key in ("mean", "std", "min", "max")]
            shares = [text.percent(found[key][channel]) for key in ("nan_share", "infinite_share")]
            rows.append((name if channel == 0 else "", str(channel) if channels > 1 else "", *figures, *shares))
        rows += [("", f"{channels - _MOST_ROWS:,} more", *[""] * 6)] if channels > _MOST_ROWS else []
    columns = 8 if any(any(found["infinite_share"]) for found in stats["fields"].values()) else 7
    yield from text.table([row[:columns] for row in rows], "<" + ">" * (columns - 1))
    for name in (name for name, found in stats["fields"].items() if found["axes_unknown"]):
        declaration = shlex.quote(f'{name}=Image(axes="CHW")')
        yield from text.wrap(f"The channels of {name} are pooled. To part them, give its axes, as in:")
        yield f"  --field {declaration}"
    if images := {name: found for name, found in stats["fields"].items() if found["normalize"]}:
        yield from ("", f"To give mean 0 and deviation 1, add{' after the ops' if after_ops else ''}:")
        yield from (f"  --op {shlex.quote(for_shell(found['normalize']))}" for found in images.values())
        if any(any(found["nan_share"]) for found in images.values()):
            yield "and then, to put the mean where there is NaN: --op 'FillNaN(0)'"
