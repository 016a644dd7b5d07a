"""The flags that make a `gd.Recipe`. Each has the name of its argument in Python and of its key in TOML."""

import functools
import glob
import os
import re
import shlex
from concurrent.futures import Executor
from typing import Any

import click
from click.core import ParameterSource

from gpudata import Dataset, Recipe
from gpudata.datasets.files import describe
from gpudata.ops.presets import PRESETS
from gpudata.recipes.derivations import parse_derivation
from gpudata.recipes.recipe import read_config
from gpudata.recipes.spelling import op_kinds, parse_fields, parse_op
from gpudata.runtime.tensors import FRAMEWORKS
from gpudata_cli import console
from gpudata_cli.flags import (
    COUNT,
    DATA,
    GENERAL,
    JOINS,
    LOADER,
    OPS,
    STORAGE,
    Decorator,
    Function,
    any_folder,
    any_of,
    any_path,
    choice,
    flag,
)
from indexers.base.errors import suggestion
from indexers.storage.urls import scrub

_NAMED = re.compile(r"([^\W\d][\w-]*)=(.+)", re.DOTALL)


def _read_config(ctx: click.Context, _: click.Parameter, path: str | None) -> Recipe | None:
    if path is None or ctx.resilient_parsing:  # the Tab key must not import the code that a file names
        return None
    recipe, tables = read_config(path)
    ctx.meta["config"] = path
    names = {
        word.lstrip("-").replace("-", "_"): str(option.name) for option in ctx.command.params for word in option.opts
    }
    ctx.default_map = {}
    for key, value in tables.get(str(ctx.command.name), {}).items():
        if (name := names.get(key, key)) not in names.values():
            raise ValueError(f"{path}: [{ctx.command.name}] has no key {key!r}. {suggestion(key, names)}")
        ctx.default_map[name] = value
    return recipe


_SOURCE = {
    "config": flag(
        "--config FILE.toml",
        "Take the source and any settings from this file. Flags replace them.",
        GENERAL,
        is_eager=True,
        callback=_read_config,
        shell_complete=any_path,
    ),
    "source": click.argument("source", nargs=-1, metavar="[SOURCE]...", shell_complete=any_path),
    "fields": flag(
        "--field NAME[=FEATURE]",
        "Keep only the named fields; repeat it for each. It can rename one (image=jpg), or say what it is "
        "(seg='Mask(\"png\")').",
        DATA,
        name="fields",
        multiple=True,
    ),
    "where": flag("--where CONDITION", "Keep the samples that meet it, such as 'label < 10'.", DATA, multiple=True),
    "split": flag("--split NAME", "Keep the folders or shards of one split, such as train.", DATA),
    "rows": flag("--rows", "Take each slice along an array's first axis as a sample.", DATA),
    "classes": flag("--classes A,B,...", "Name the classes, in the order of their labels.", DATA),
    "annotations": flag(
        "--annotations PATH",
        "Add boxes from a COCO JSON file or a folder of YOLO labels.",
        DATA,
        shell_complete=any_path,
    ),
    "hdu": flag("--hdu HDU", "Read this FITS HDU, by number or name; repeat it for several.", DATA, multiple=True),
    "derive": flag(
        "--derive CALL",
        "Make tiles, windows, cutouts or a split of the samples, such as 'tiles(256)'.",
        DATA,
        multiple=True,
    ),
    "on_error": flag(
        "--on-error ACTION",
        "For damaged data: raise (the default), skip, or replace it by another sample.",
        DATA,
        type=choice("raise", "skip", "replace"),
    ),
    "on": flag(
        "--on RULE",
        "Pair samples by name (the default), position, time, random, a field, or a (regex) on their names. "
        "Give NAME=FIELD for each source if their keys differ.",
        JOINS,
        multiple=True,
        shell_complete=any_of(["name", "position", "time", "random"]),
    ),
    "within": flag("--within TIME", "With --on time, allow partners this far apart, such as 90s.", JOINS),
    "time": flag(
        "--time KEYWORD", "With --on time, take it from this keyword or field, or 'name' for file names.", JOINS
    ),
    "missing": flag(
        "--missing ACTION",
        "For a sample without a partner: raise (the default) or drop.",
        JOINS,
        type=choice("raise", "drop"),
    ),
    "index_dir": flag(
        "--index-dir DIR",
        "Keep indexes in this folder or URL, not in your cache folder.",
        STORAGE,
        shell_complete=any_folder,
    ),
    "seek_points": flag(
        "--seek-points/--no-seek-points",
        "Find all seek points now, or store none. They speed up crops of JPEG and Rice images, and by default "
        "the first epoch finds them.",
        STORAGE,
    ),
    "disk_cache": flag("--disk-cache SIZE", "Keep this much of the data from URLs on disk, such as 20GB.", STORAGE),
}
_OPS = {
    "preset": flag(
        "--preset NAME", f"Apply ready-made ops: {', '.join(PRESETS)}.", OPS, shell_complete=any_of(PRESETS)
    ),
    "ops": flag(
        "--op OP",
        "Apply an op, spelled as in Python, such as 'Resize(256)'; repeat it for each.",
        OPS,
        name="ops",
        multiple=True,
        shell_complete=any_of(op_kinds()),
    ),
    "no_ops": flag("--no-ops", "Leave out the preset and the ops of --config.", OPS),
    "seed": flag("--seed N", "Seed the random ops and the order; 0 by default.", OPS, type=int),
}
_LOADER = {
    "batch_size": flag("--batch-size N", "Put N samples in a batch.", LOADER, type=COUNT),
    "shuffle": flag("--shuffle/--no-shuffle", "Read in a random order, or in the stored one.", LOADER),
    "threads": flag("--threads N", "Use N threads; by default, one for each core.", LOADER, type=COUNT),
    "device": flag(
        "--device DEVICE",
        "Run the ops on cpu, cuda or cuda:N. The default, auto, takes a GPU if there is one.",
        LOADER,
        shell_complete=any_of(["auto", "cpu", "cuda"]),
    ),
    "decode": flag(
        "--decode WHERE",
        "With a GPU, decode JPEG on: auto (the default), cpu or gpu.",
        LOADER,
        type=choice("auto", "cpu", "gpu"),
    ),
    "framework": flag(
        "--framework NAME",
        f"Deliver its arrays, not NumPy's: {', '.join(FRAMEWORKS)}.",
        LOADER,
        type=choice(*FRAMEWORKS),
    ),
    "layout": flag(
        "--layout AXES", "Deliver images as NHWC or NCHW, not as stored.", LOADER, type=choice("NHWC", "NCHW")
    ),
    "ragged": flag("--ragged", "Deliver lists, so that shapes may differ in a batch.", LOADER),
    "last_batch": flag(
        "--last-batch ACTION",
        "If it is not full: short (the default), drop or pad.",
        LOADER,
        type=choice("short", "drop", "pad"),
    ),
    "prefetch": flag("--prefetch N", "Make N batches ahead.", LOADER, type=COUNT),
    "processes": flag(
        "--processes N", "Run each Map in N processes, if it holds the GIL.", LOADER, type=click.IntRange(min=0)
    ),
    "repeats": flag("--repeats N", "Deliver each sample N times in a row, from one decode.", LOADER, type=COUNT),
    "shuffle_block": flag("--shuffle-block N", "Shuffle runs of N neighbours, which reads faster.", LOADER, type=COUNT),
    "max_errors": flag(
        "--max-errors N", "Let --on-error pass N bad samples; 100 by default.", LOADER, type=click.IntRange(min=0)
    ),
}
OP_FLAGS, LOADER_FLAGS = tuple(_OPS), tuple(_LOADER)


def recipe_options(*pipeline: str) -> Decorator:
    """Add SOURCE..., its flags and the named pipeline flags. The function gets them as `recipe`.

    `recipe.options` holds only the loader's options that were given, so each command has its own defaults.
    """
    options = _SOURCE | {name: (_OPS | _LOADER)[name] for name in pipeline}

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def with_recipe(config: Recipe | None, **arguments: Any) -> None:
            origin = click.get_current_context().get_parameter_source
            flags = {name: arguments.pop(name) for name in options if name != "config"}
            given = {name: value for name, value in flags.items() if origin(name) != ParameterSource.DEFAULT}
            if given.pop("no_ops", False) and config:
                config = config.updated(preset=None, ops=())
            settings = {name: _setting(name, value) for name, value in given.items() if value != ()}
            function(recipe=(config or Recipe()).updated(**settings), **arguments)

        decorated: Function = with_recipe
        for option in reversed(options.values()):
            decorated = option(decorated)
        return decorated

    return decorate


def open_dataset(recipe: Recipe, executor: Executor | None = None) -> Dataset:
    """`recipe.dataset()`, with a progress bar."""
    if not recipe.source:
        raise click.UsageError("give a SOURCE: a file, folder, glob or URL, or NAME=SOURCE for each part of a join.")
    with console.progress_bars() as progress:
        return recipe.dataset(progress=progress, executor=executor)


def warn_of_rows(dataset: Dataset) -> None:
    """Say, before any work on it, if the dataset's one sample is likely to be a stack of many."""
    for line in console.rows_tip(describe(dataset)):
        console.note(line)


def source_arguments() -> str:
    """The arguments of this call that say what the data is, to paste after another command."""
    ctx = click.get_current_context()
    words = list(_shortened(ctx.params["source"]))
    for option in ctx.command.params:
        name = str(option.name)
        if name in _SOURCE and name != "source" and ctx.get_parameter_source(name) == ParameterSource.COMMANDLINE:
            value = ctx.meta["config"] if name == "config" else ctx.params[name]
            for one in value if isinstance(value, tuple) else [value]:
                word = option.secondary_opts[0] if one is False else option.opts[0]
                words += [word] if isinstance(one, bool) else [word, one]
    return shlex.join(map(scrub, words))


def _shortened(sources: tuple[str, ...]) -> tuple[str, ...]:
    """The glob that a shell expanded to these sources, if it can be found again, and else the sources."""
    if len(sources) < 3:
        return sources
    folder, name = os.path.split(sources[0])
    names = (re.sub(r"\d(.*\d)?", "*", name), re.sub(r"\d.*", "*", name), f"*{os.path.splitext(name)[1]}", "*")
    patterns = (os.path.join(folder, name) for name in names)
    return next(((pattern,) for pattern in patterns if sorted(glob.glob(pattern)) == list(sources)), sources)


def _setting(name: str, value: Any) -> Any:
    match name:
        case "source":
            return _source(value)
        case "fields":
            return parse_fields(value)
        case "ops":
            return tuple(map(parse_op, value))
        case "derive":
            return tuple(map(parse_derivation, value))
        case "classes":
            return tuple(part.strip() for part in value.split(","))
        case "on":
            return _keys(value)
        case "hdu":
            hdus = tuple(int(hdu) if hdu.lstrip("-").isdecimal() else hdu for hdu in value)
            return hdus[0] if len(hdus) == 1 else hdus
    return value


def _keys(arguments: tuple[str, ...]) -> str | list[str] | dict[str, list[str]]:
    """What --on gives: a rule, keys such as "HARPNUM,T_REC", or "image=name,table=id" in one flag or several."""
    if len(arguments) == 1 and ("(" in arguments[0].partition("=")[0] or not re.search("[=,]", arguments[0])):
        return arguments[0]
    keys: dict[str, list[str]] = {}
    part = ""
    for word in (word.strip() for argument in arguments for word in argument.split(",")):
        if named := _NAMED.fullmatch(word):
            part, word = named.groups()
        keys.setdefault(part, []).append(word)
    if "" in keys and len(keys) > 1:
        raise ValueError(f"--on {keys[''][0]} names no part. Give each its key, as in --on image=name --on table=id")
    return keys.get("") or keys


def _source(arguments: tuple[str, ...]) -> tuple[str, ...] | dict[str, tuple[str, ...]]:
    """The sources, or those of each part of a join. What names existing files, such as year=2020/, is no part."""
    parts: dict[str, tuple[str, ...]] = {}
    plain = []
    for argument in arguments:
        named = _NAMED.fullmatch(argument)
        if named and not os.path.lexists(argument) and not glob.glob(argument):
            parts[named[1]] = (*parts.get(named[1], ()), named[2])
        else:
            plain.append(argument)
    if parts and plain:
        raise ValueError(
            f"{scrub(plain[0])} has no name. To join, give every source as NAME=SOURCE, with globs in quotes"
        )
    return parts or arguments
