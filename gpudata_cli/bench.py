"""`gpudata bench`."""

import os
import shlex
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

import click

import gpudata
from gpudata import Recipe
from gpudata.benchmarking import machine
from gpudata.benchmarking.defaults import PRESET, loader_for, sample_data, synthetic_recipe
from gpudata.benchmarking.remedies import SOURCE
from gpudata.benchmarking.report import lines, parse_threshold, read_report
from gpudata.recipes.spelling import import_function, op_flags
from gpudata_cli import console
from gpudata_cli.command import FAILED, command
from gpudata_cli.flags import any_path, flag
from gpudata_cli.options import LOADER_FLAGS, OP_FLAGS, open_dataset, recipe_options, source_arguments, warn_of_rows

_POSITIVE = click.FloatRange(min=0, min_open=True)
_OTHER_INPUT, _RESULTS = "In place of a SOURCE", "Saving and comparing"


@command
@recipe_options(*OP_FLAGS, *LOADER_FLAGS)
@flag("--step-ms MS", "Simulate a training step of this many milliseconds.", type=_POSITIVE)
@flag("--step MODULE:FUNCTION", "Run your training step. It is given each batch.", shell_complete=any_path)
@flag("--details", "Also show each stage's capacity, the waits and the memory.")
@flag("--cold", "Read from storage, not from the page cache.")
@flag("--sweep NAME=A,B", "Try several values of a flag, such as threads=1,2,4.", multiple=True)
@flag("--seconds S", "Run each measurement this long; 2 by default.", type=_POSITIVE, default=2.0)
@flag(
    "--loader MODULE:FUNCTION",
    "Measure the loader that your function returns, such as a PyTorch DataLoader.",
    _OTHER_INPUT,
    shell_complete=any_path,
)
@flag(
    "--synthetic HxWxC", "Measure with made-up images, such as 224x224x3. --classes then takes a count.", _OTHER_INPUT
)
@flag("--dtype DTYPE", "Give those images this dtype; uint8 by default.", _OTHER_INPUT)
@flag("--compare OLD.json", "Compare with the --json of an earlier run.", _RESULTS, shell_complete=any_path)
@flag("--fail-below RATE|N%", "Exit with 1 below this many samples/s, or this share of the compared run.", _RESULTS)
@flag("--plot FILE", "Draw the report to a .png or .svg file.", _RESULTS, shell_complete=any_path)
@flag("--trace FILE.json", "Write what each thread did when, for ui.perfetto.dev.", _RESULTS, shell_complete=any_path)
def bench(
    recipe: Recipe,
    seconds: float,
    step_ms: float | None,
    step: str | None,
    loader: str | None,
    synthetic: str | None,
    dtype: str | None,
    details: bool,
    cold: bool,
    sweep: tuple[str, ...],
    compare: str | None,
    fail_below: str | None,
    plot: str | None,
    trace: str | None,
) -> None:
    """Measure whether input slows training, why, and what to change.

    A SOURCE is a file, folder, glob or URL. With none, bench makes a small dataset of photo-like JPEGs. It shuffles
    unless you say otherwise. Add --step-ms or --step for a verdict on training.

    \b
    Examples:
      gpudata bench photos/ --preset imagenet-train --batch-size 64 --step-ms 90
      gpudata bench photos/ --op 'RandomResizedCrop(128)' --sweep threads=1,2
    """
    if sum(map(bool, (click.get_current_context().params["source"], loader, synthetic))) > 1:
        raise click.UsageError("give only one of SOURCE, --loader and --synthetic.")
    if dtype and not synthetic:
        raise click.UsageError(f"--dtype is for --synthetic. For real data, add --op 'Cast(\"{dtype}\")'.")
    if loader and recipe != Recipe():
        raise click.UsageError("--loader is measured as it is: set its batch size and the rest in its function.")
    if loader and (fail_below or "").endswith("%") and not (step or step_ms or compare):
        raise click.UsageError("with --loader, a percentage needs --step, --step-ms or --compare.")
    _check_outputs(fail_below, plot, trace)
    old, sweeps = compare and read_report(compare), _parse_sweeps(sweep)

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # the user's functions may print
        function = import_function(step) if step else None
        given, data, notes = recipe, source_arguments(), list[str]()
        if not (recipe.source or loader or synthetic):
            recipe, note = _with_sample_data(recipe)
            data, notes = shlex.quote(str(recipe.source)), [note]
        started, compiled = time.perf_counter(), machine.compile_seconds()
        measured: Iterable[Any]
        if loader:
            measured = _foreign(loader)
        else:
            if synthetic:
                recipe, dataset = synthetic_recipe(recipe, synthetic, dtype or "uint8")
            else:
                warn_of_rows(dataset := open_dataset(recipe))
            ours, chosen = loader_for(recipe, dataset)
            measured, notes = stack.enter_context(ours), notes + chosen
        compiling = machine.compile_seconds() - compiled
        opening = time.perf_counter() - started - compiling
        status = stack.enter_context(console.status("measuring"))
        options: dict[str, Any] = {"step": function, "step_ms": step_ms, "seconds": seconds, "cold": cold}
        report = gpudata.bench(measured, sweep=sweeps, progress=status, **options)

    report["startup"]["seconds"] += opening
    report["startup"]["compile_seconds"] += compiling
    report["notes"][:0] = notes
    for remedy in report["remedies"]:
        remedy["change"] = _pastable(remedy["change"], data, given)
    if old:
        report.compare(old)
    missed = fail_below and report.falls_below(fail_below)
    console.report(report, lines(report, details))
    for path, write in [(plot, report.plot), (trace, report.trace)]:
        if path:
            write(path)
            console.note(f"Wrote {path}")
    if missed:
        console.note(f"error: {missed}")
        click.get_current_context().exit(FAILED)


def _pastable(change: str, data: str, given: Recipe) -> str:
    """A remedy as it can be pasted, with the real source in place of SOURCE.

    One more --op must not displace the ops that were implied, and an export must not apply those of a config file.
    """
    ctx = click.get_current_context()
    if change.startswith("--op ") and not ctx.params["ops"]:
        implied = [] if given.ops or given.preset else ["--preset", PRESET]
        return f"{shlex.join(implied + op_flags(given.ops))} {change}".strip()
    if change.endswith(" --seek-points"):
        data = data.replace(" --no-seek-points", "")
    without_ops = " --no-ops" if change.startswith("gpudata export") and "config" in ctx.meta else ""
    return change.replace(f" {SOURCE} --", f" {data}{without_ops} --", 1)


def _with_sample_data(recipe: Recipe) -> tuple[Recipe, str]:
    folder, made = sample_data(recipe.index_dir)
    console.note(f"{'Made' if made else 'Using the'} sample data in {folder}")
    preset = recipe.preset or (None if recipe.ops else PRESET)
    note = f"With no SOURCE, this is made-up sample data{f' and --preset {preset}' if preset else ''}."
    return recipe.updated(source=folder, preset=preset), note


def _foreign(name: str) -> Any:
    """The loader that --loader names: what a function or class returns, or else the object itself."""
    found = import_function(name)
    return found() if callable(found) and (isinstance(found, type) or not isinstance(found, Iterable)) else found


def _check_outputs(fail_below: str | None, plot: str | None, trace: str | None) -> None:
    """Check the files to write before measuring, so that a slip costs no run."""
    if fail_below:
        parse_threshold(fail_below)
    if plot:
        from gpudata.benchmarking.plot import check_suffix

        check_suffix(plot)
    for path in filter(None, (plot, trace)):
        if os.path.isdir(path) or not os.access(Path(path).parent, os.W_OK):
            raise ValueError(f"cannot write {path}: name a file in a folder that exists and may be written")


def _parse_sweeps(texts: tuple[str, ...]) -> dict[str, list[int | str]]:
    sweeps: dict[str, list[int | str]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        values = [value.strip() for value in listed.split(",")]
        if not all(values):
            raise ValueError(f"a sweep is spelled as threads=1,2,4, not {text!r}")
        sweeps.setdefault(name.replace("-", "_"), []).extend(
            int(value) if value.isdecimal() else value for value in values
        )
    return sweeps
