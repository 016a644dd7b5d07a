"""The flags that make a `gd.Recipe`. Each has the name of its argument in Python and of its key in TOML."""

import functools
import glob
import os
import re
import shlex
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import click
from click.core import ParameterSource

from gpudata import Dataset, Recipe
from gpudata.ops.presets import PRESETS
from gpudata.recipes.derivations import parse_derivation
from gpudata.recipes.recipe import read_config
from gpudata.recipes.spelling import parse_fields, parse_op
from gpudata.runtime.tensors import FRAMEWORKS
from gpudata_cli import console
from gpudata_cli.command import DataOption, PipelineOption
from indexers.base.errors import suggestion
from indexers.storage.urls import scrub

Function = Callable[..., None]

OPS = ("preset", "ops", "no_ops", "seed")

_NAMED = re.compile(r"([^\W\d][\w-]*)=(.+)", re.DOTALL)
_COUNT = click.IntRange(min=1)


def _choice(*words: str) -> click.Choice[str]:
    return click.Choice(words, case_sensitive=False)


def _read_config(ctx: click.Context, _: click.Parameter, path: str | None) -> Recipe | None:
    if path is None:
        return None
    recipe, tables = read_config(path)
    ctx.meta["config"] = path
    names = {
        flag.lstrip("-").replace("-", "_"): str(option.name) for option in ctx.command.params for flag in option.opts
    }
    ctx.default_map = {}
    for key, value in tables.get(str(ctx.command.name), {}).items():
        if (name := names.get(key, key)) not in names.values():
            raise ValueError(f"{path}: [{ctx.command.name}] has no key {key!r}. {suggestion(key, names)}")
        ctx.default_map[name] = value
    return recipe


_data = functools.partial(click.option, cls=DataOption)
_pipeline = functools.partial(click.option, cls=PipelineOption)

_SOURCE = {
    "config": _data(
        "--config", metavar="FILE.toml", is_eager=True, callback=_read_config, help="Settings, which flags replace."
    ),
    "source": click.argument("source", nargs=-1, metavar="[SOURCE]..."),
    "fields": _data(
        "--field",
        "fields",
        multiple=True,
        metavar="NAME[=FEATURE]",
        help="Keep or rename a field, or declare it, as in seg='Mask(\"labels\")'.",
    ),
    "where": _data("--where", multiple=True, metavar="CONDITION", help="Keep samples, as in 'QUALITY == 0'."),
    "derive": _data(
        "--derive", multiple=True, metavar="CALL", help="Make windows, cutouts, tiles or a split, as in 'tiles(256)'."
    ),
    "hdu": _data("--hdu", multiple=True, metavar="HDU", help="The FITS HDU, by number or name."),
    "split": _data("--split", metavar="NAME", help="Such as train: it chooses among folders or shards."),
    "rows": _data("--rows", is_flag=True, help="Each slice along an array's first axis is a sample."),
    "classes": _data("--classes", metavar="A,B,...", help="Class folders in the order of their labels."),
    "annotations": _data("--annotations", metavar="PATH", help="A COCO JSON file, or a folder of YOLO labels."),
    "on": _data(
        "--on",
        multiple=True,
        metavar="RULE",
        help="Join by name, position, time, random, a (regex) or a field; or by PART=KEY for each part.",
    ),
    "within": _data("--within", metavar="TIME", help="How far apart partners may be, such as 90s."),
    "time": _data("--time", metavar="KEYWORD", help="Where a join finds the time; 'name' for file names."),
    "missing": _data("--missing", type=_choice("raise", "drop"), help="For a sample without a partner."),
    "on_error": _data("--on-error", type=_choice("raise", "skip", "replace"), help="For damaged data."),
    "index_dir": _data("--index-dir", metavar="DIR", help="Where indexes are kept: a folder or a URL."),
    "seek_points": _data(
        "--seek-points/--no-seek-points", help="Find all seek points now, or store none. By default loaders learn them."
    ),
    "disk_cache": _data("--disk-cache", metavar="SIZE", help="Keep so much of what URLs give, such as 20GB."),
}
_PIPELINE = {
    "preset": _pipeline("--preset", metavar="NAME", help=f"One of {', '.join(PRESETS)}."),
    "ops": _pipeline("--op", "ops", multiple=True, metavar="OP", help="An op as in Python: 'Resize(256)'."),
    "no_ops": _pipeline("--no-ops", is_flag=True, help="Leave out the preset and the ops of --config."),
    "seed": _pipeline("--seed", type=int, metavar="N", help="For the order and the random ops."),
    "batch_size": _pipeline("--batch-size", type=_COUNT, metavar="N", help="Samples in a batch."),
    "shuffle": _pipeline("--shuffle/--no-shuffle", help="Read in a random order."),
    "repeats": _pipeline("--repeats", type=_COUNT, metavar="N", help="Times that each chosen sample comes in a step."),
    "shuffle_block": _pipeline("--shuffle-block", type=_COUNT, metavar="N", help="Shuffle runs of N neighbours."),
    "layout": _pipeline("--layout", type=_choice("NHWC", "NCHW"), metavar="[NHWC|NCHW]", help="Of images."),
    "framework": _pipeline("--framework", type=_choice(*FRAMEWORKS), help="Whose arrays --step gets; else NumPy's."),
    "device": _pipeline("--device", metavar="DEVICE", help="auto (the default), cpu, cuda or cuda:N."),
    "decode": _pipeline("--decode", type=_choice("auto", "cpu", "gpu"), help="Where JPEG is decoded."),
    "threads": _pipeline("--threads", type=_COUNT, metavar="N", help="By default, one for each usable core."),
    "prefetch": _pipeline("--prefetch", type=_COUNT, metavar="N", help="Batches that are made ahead."),
    "processes": _pipeline(
        "--processes", type=click.IntRange(min=0), metavar="N", help="For a Map that holds the GIL."
    ),
    "last_batch": _pipeline("--last-batch", type=_choice("short", "drop", "pad"), help="If it is not full."),
    "max_errors": _pipeline(
        "--max-errors", type=click.IntRange(min=0), metavar="N", help="Bad samples that --on-error may go on past."
    ),
    "ragged": _pipeline("--ragged", is_flag=True, help="Let shapes differ within a batch."),
}
LOADER = tuple(_PIPELINE)


def recipe_options(*pipeline: str) -> Callable[[Function], Function]:
    """Add SOURCE..., its flags and the named pipeline flags. The function gets them as `recipe`.

    `recipe.options` holds only the loader's options that were given, so each command has its own defaults.
    """
    options = _SOURCE | {name: _PIPELINE[name] for name in pipeline}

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


def source_arguments() -> str:
    """The arguments of this call that say what the data is, to paste after another command."""
    ctx = click.get_current_context()
    words = list(_shortened(ctx.params["source"]))
    for option in ctx.command.params:
        name = str(option.name)
        if name in _SOURCE and name != "source" and ctx.get_parameter_source(name) == ParameterSource.COMMANDLINE:
            value = ctx.meta["config"] if name == "config" else ctx.params[name]
            for one in value if isinstance(value, tuple) else [value]:
                flag = option.secondary_opts[0] if one is False else option.opts[0]
                words += [flag] if isinstance(one, bool) else [flag, one]
    return shlex.join(map(scrub, words))


def _shortened(sources: tuple[str, ...]) -> tuple[str, ...]:
    """The glob that a shell expanded to these, if it can be found again."""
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
    """An argument that names existing files, such as year=2020/*.npy, is no NAME=SOURCE."""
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
