"""`gd.Recipe`: what to open, which ops to apply and how to load it; and reading one from a TOML file."""

import dataclasses
import inspect
import json
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import PathLike, Source, open_files
from gpudata.datasets.join import join
from gpudata.fields import Declarations
from gpudata.loader import Loader
from gpudata.ops.base import Op
from gpudata.ops.presets import preset
from gpudata.recipes.derivations import parse_derivation
from gpudata.recipes.spelling import parse_field, parse_fields, parse_op
from indexers.base.errors import suggestion
from indexers.base.splits import names_a_split
from indexers.formats.registry import is_named_like_table
from indexers.storage.urls import guarded, local_path, located, scrub

_OF_FILES = ("hdu", "split", "rows", "classes", "annotations", "on_error", "index_dir", "seek_points", "disk_cache")
_OF_JOINS = ("on", "within", "missing", "time")

VERSION = 1

_COMMANDS = ("index", "bench", "inspect", "export")


@dataclass(frozen=True)
class Recipe:
    """A dataset, its ops and its loader's options, as a config file or the flags of a command give them.

    Get one with `Recipe.load(path)`, change it with `updated`, and use it with `loader`, `pipeline` or `dataset`.
    Its settings are the arguments of `gd.open`, `gd.join` and `gd.Loader` under their own names, and those below. The
    constructor and the attributes are gpudata's own.

    source: what `gd.open` takes, or a mapping of names to parts, which are joined. A part is a source, or a recipe
        whose options for its files come before this one's. `split` passes by a part that is a table of all splits.
    where: conditions that samples must meet, as `Dataset.where` takes them.
    derive: steps from the filtered dataset to another, such as its windows or tiles.
    preset: the name of a `gd.preset`. ops: the ops that follow the preset's.
    """

    source: "Source | Mapping[str, Source | Recipe]" = ()
    fields: Declarations | None = None
    _: KW_ONLY
    hdu: int | str | Sequence[int | str] | None = None
    split: str | None = None
    rows: bool = False
    classes: Sequence[str] | None = None
    annotations: PathLike | None = None
    on_error: str = "raise"
    index_dir: PathLike | None = None
    seek_points: bool | None = None
    disk_cache: int | str | None = None
    on: str | Sequence[str] | Mapping[str, str | Sequence[str]] = "name"
    within: str | float | None = None
    missing: str = "raise"
    time: str | Mapping[str, str] | None = None
    where: str | Sequence[str] = ()
    derive: Sequence[Callable[[Dataset], Dataset]] = ()
    preset: str | None = None
    ops: Sequence[Op] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("source", "annotations", "index_dir"):  # so that no repr or pickle shows a URL's password
            object.__setattr__(self, name, guarded(getattr(self, name)))

    @classmethod
    def load(cls, path: PathLike) -> "Recipe":
        """The recipe in a TOML file, as `--config` takes it.

        Keys and choices may be in any letter case, and keys may have "-" for "_". `ops` and `derive` are lists,
        spelled as for `--op` and `--derive`. `fields` is a list spelled as for `--field`, or a table. For a join,
        `[source]` is a table of parts, each a source or a table with `source`, `fields`, `hdu`, `split`, `rows`,
        `classes`, `annotations`, `on_error` and `where`. Relative paths start from the file's folder. The tables
        `[index]`, `[bench]`, `[inspect]` and `[export]` hold flags of those commands, and are ignored here.

        The file may be UTF-8, UTF-16 or UTF-32. Its `version` is 1, which is also the default. A file with a `Map`
        imports the code that it names, so trust it as you would that code.
        """
        return read_config(path).recipe

    def updated(self, **settings: Any) -> Self:
        """A copy with some settings replaced, as in `recipe.updated(source="val/", shuffle=False)`."""
        if unknown := settings.keys() - SETTINGS:
            wrong = min(unknown)
            raise ValueError(f"there is no setting {wrong!r}. {suggestion(wrong, SETTINGS)}")
        own = {name: settings.pop(name) for name in vars(self) if name in settings}
        return dataclasses.replace(self, **own, options={**self.options, **settings})

    def dataset(
        self, *, progress: Callable[[str, int, int], object] | None = None, executor: Executor | None = None
    ) -> Dataset:
        """Open, join, filter and derive the samples. No preset is applied.

        progress: called with "indexing", the bytes done and their total. executor: as in `gd.open`.
        """
        means: dict[str, Any] = {"progress": progress, "executor": executor}
        if isinstance(self.source, Mapping):
            parts = {name: self._part(part).dataset(**means) for name, part in self.source.items()}
            dataset: Dataset = join(parts, **self._changed(_OF_JOINS))
            dataset = dataset if self.fields is None else dataset.select(self.fields)
        else:
            if of_joins := list(self._changed(_OF_JOINS)):
                raise ValueError(f"{of_joins[0]!r} is for joins: give the sources as NAME=SOURCE")
            settings = {name: getattr(self, name) for name in _OF_FILES}
            settings["on_error"] = "skip" if self.on_error == "replace" else self.on_error
            means["progress"] = None if progress is None else partial(progress, "indexing")
            dataset = open_files(self.source, self.fields, **settings, **means)
        for condition in [self.where] if isinstance(self.where, str) else self.where:
            dataset = dataset.where(condition)
        for derivation in self.derive:
            dataset = derivation(dataset)
        return dataset

    def pipeline(self, dataset: Dataset | None = None) -> tuple[Dataset, list[Op]]:
        """The dataset and all the ops, the preset's included. Pass the result of `dataset()` if it is at hand."""
        dataset = self.dataset() if dataset is None else dataset
        dataset, ops = (dataset, []) if self.preset is None else preset(self.preset, dataset)
        return dataset, [*ops, *self.ops]

    def loader(self, dataset: Dataset | None = None, **options: Any) -> Loader:
        """A `gd.Loader` of `pipeline(dataset)`. `options` are the loader's, and replace those of the recipe."""
        return Loader(*self.pipeline(dataset), **{"on_error": self.on_error, **self.options, **options})

    def _part(self, part: "Source | Recipe") -> "Recipe":
        part = part if isinstance(part, Recipe) else Recipe(part)
        shared = self._changed(_OF_FILES)
        if _is_table_of_all_splits(part.source):
            shared.pop("split", None)
        return part.updated(**shared | part._changed(_OF_FILES))

    def _changed(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(Recipe, name)}


def _is_table_of_all_splits(source: object) -> bool:
    """Whether a source is one file such as labels.csv, among which no split can choose."""
    paths = [str(one) for one in (source if isinstance(source, list | tuple) else [source])]
    is_one_file = len(paths) == 1 and not re.search(r"[*\[{]", paths[0])
    return is_one_file and is_named_like_table(paths[0]) and not names_a_split(paths[0])


_OWN = [member.name for member in dataclasses.fields(Recipe) if member.name != "options"]
SETTINGS = (*_OWN, *(name for name in inspect.signature(Loader).parameters if name not in (*_OWN, "dataset")))

_KEYS = tuple(name for name in SETTINGS if name != "on_epoch_end")  # which takes a function
_OF_PARTS = ("source", "fields", "hdu", "split", "rows", "classes", "annotations", "on_error", "where")
_SYNONYMS = {"sources": "source", "field": "fields", "op": "ops"}  # the flags' names
_WORDS = ("preset", "on_error", "missing", "last_batch", "device", "decode", "framework")
_COUNTS = [name for name, one in inspect.signature(Loader).parameters.items() if one.annotation in (int, int | None)]
# A no-break space outside quotes, as text pasted from a web page has them, is a space.
_QUOTED_OR_NO_BREAK = re.compile(r"""("(?:\\.|[^"\\\n])*"|'[^'\n]*')|\xa0""")


class Config(NamedTuple):
    """A config file: its recipe, and a table of further flags for each command that has one."""

    recipe: Recipe
    commands: dict[str, dict[str, Any]]


def read_config(path: PathLike) -> Config:
    """The contents of a config file. Relative paths in it start from its folder."""
    path = local_path(path, "a config file")
    try:
        data = path.read_bytes()
        table = _folded(_parse(data.decode(json.detect_encoding(data))))
        if (version := table.pop("version", VERSION)) not in (VERSION, str(VERSION)):
            raise ValueError(f"this gpudata reads version = {VERSION}, not {version!r}. Upgrade gpudata")
        commands = {name: _folded(_expect(name, table.pop(name), dict)) for name in _COMMANDS if name in table}
        return Config(_recipe(table, path.absolute().parent, _KEYS), commands)
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {scrub(str(error))}") from None


def _parse(text: str) -> dict[str, Any]:
    text = _QUOTED_OR_NO_BREAK.sub(lambda found: found[1] or " ", re.sub(r"\r+\n?", "\n", text))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.rstrip().split("\n")[int(place[1]) - 1 if place else -1 :][:1]
        rules = "Text needs straight quotes, single ones if it holds a backslash; true and false are lower case"
        raise ValueError(f"{error}: {scrub(''.join(line)).strip():.100}. {rules}") from None


def _folded(table: Mapping[str, Any]) -> dict[str, Any]:
    """A table with its keys in one spelling, so that `Batch-Size` is `batch_size`."""
    folded: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if (name := _SYNONYMS.get(name, name)) in folded:
            raise ValueError(f"{name!r} is given twice")
        folded[name] = value
    return folded


def _recipe(table: Mapping[str, Any], folder: Path, keys: Sequence[str]) -> Recipe:
    if wrong := [key for key in table if key not in keys]:
        raise ValueError(f"there is no key {wrong[0]!r}. {suggestion(wrong[0], keys)}")
    return Recipe().updated(**{key: _setting(key, value, folder) for key, value in table.items()})


def _setting(key: str, value: Any, folder: Path) -> Any:
    match key:
        case "source" if isinstance(value, dict):
            return {name: _part(name, part, folder) for name, part in value.items()}
        case "source":
            return tuple(located(text, folder) for text in _texts(key, value))
        case "annotations" | "index_dir":
            return located(_expect(key, value, str), folder)
        case "fields" if isinstance(value, dict):
            return {name: parse_field(_feature(name, text)) for name, text in value.items()}
        case "fields":
            return parse_fields(_texts(key, value))
        case "ops":
            return tuple(parse_op(text, folder) for text in _texts(key, value))
        case "derive":
            return tuple(parse_derivation(text, folder) for text in _texts(key, value))
        case "where" | "classes":
            return _texts(key, value)
        case "rows" | "seek_points" | "shuffle" | "repeat":
            return _expect(key, value, bool)
        case "on" if isinstance(value, dict):
            return {name: keys if isinstance(keys, str) else _texts(f"on.{name}", keys) for name, keys in value.items()}
        case "on" if isinstance(value, list):
            return _texts(key, value)
        case "split" | "on":
            return _expect(key, value, str)
        case "layout":
            return _expect(key, value, str).upper()
    if key in _COUNTS and isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    if key in _WORDS:
        return _expect(key, value, str).lower()
    return tuple(value) if isinstance(value, list) else value


def _part(name: str, part: Any, folder: Path) -> Any:
    if name.lower() in set(_KEYS) - {"source", "output", "weights", "annotations"}:  # which may well name a part
        raise _misplaced("source", name)
    if isinstance(part, dict):
        return _recipe(_folded(part), folder, _OF_PARTS)
    return _setting("source", part, folder)


def _texts(key: str, value: Any) -> tuple[str, ...]:
    return tuple(_expect(key, item, str) for item in (value if isinstance(value, list) else [value]))


def _feature(name: str, value: Any) -> str:
    if name.lower() in _KEYS and not isinstance(value, str):
        raise _misplaced("fields", name)
    return str(_expect(f"fields.{name}", value, str))


def _misplaced(table: str, key: str) -> ValueError:
    return ValueError(f"{key!r} comes after [{table}], which makes it part of that table. Move it above")


def _expect(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        wanted = {str: "text in quotes", bool: "true or false", dict: f"a table, [{key}]"}[kind]
        raise ValueError(f"{key} must be {wanted}, not {scrub(repr(value)):.100}")
    return value
