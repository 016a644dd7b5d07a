"""`gd.Recipe`: what to open, which ops to apply and how to load it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

from gpudata.datasets.dataset import Dataset
from gpudata.datasets.files import PathLike, Source, open_files
from gpudata.datasets.join import join
from gpudata.fields import Declarations
from gpudata.loader import Loader
from gpudata.ops.base import Op
from gpudata.ops.presets import preset
from indexers.base.errors import suggestion
from indexers.storage.urls import guarded

_OF_FILES = ("hdu", "split", "rows", "classes", "on_error", "index_dir", "seek_points", "disk_cache")
_OF_JOINS = ("on", "within", "missing", "time")


@dataclass(frozen=True)
class Recipe:
    """The arguments of `gd.open`, `gd.join`, `where`, `gd.preset` and `gd.Loader`, under their own names.

    Users get one from `load`, and change it with `updated`. The constructor and the attributes are gpudata's own.

    source: what `gd.open` takes, or a mapping of names to parts, which are joined. A part is a source, or a recipe
        whose options for its files come before this one's.
    ops: they follow the preset's.
    options: the loader's.
    """

    source: "Source | Mapping[str, Source | Recipe]" = ()
    fields: Declarations | None = None
    _: KW_ONLY
    hdu: int | str | Sequence[int | str] | None = None
    split: str | None = None
    rows: bool = False
    classes: Sequence[str] | None = None
    on_error: str = "raise"
    index_dir: PathLike | None = None
    seek_points: bool = False
    disk_cache: int | str | None = None
    on: str = "name"
    within: str | float | None = None
    missing: str = "raise"
    time: str | Mapping[str, str] | None = None
    where: str | Sequence[str] = ()
    preset: str | None = None
    ops: Sequence[Op] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("source", "index_dir"):  # so that no repr or pickle shows a URL's password
            object.__setattr__(self, name, guarded(getattr(self, name)))

    @classmethod
    def load(cls, path: PathLike) -> "Recipe":
        """The recipe in a TOML file."""
        from gpudata.recipes.config import read_config

        return read_config(path).recipe

    def updated(self, **settings: Any) -> Self:
        """With some settings replaced, be they the recipe's own or the loader's."""
        for wrong in settings.keys() - SETTINGS:
            raise ValueError(f"there is no setting {wrong!r}. {suggestion(wrong, SETTINGS)}")
        own = {name: settings.pop(name) for name in vars(self) if name in settings}
        return dataclasses.replace(self, **own, options={**self.options, **settings})

    def dataset(
        self, *, progress: Callable[[str, int, int], object] | None = None, executor: Executor | None = None
    ) -> Dataset:
        """The samples, before any preset. `progress` is called with "indexing", the bytes done and their total."""
        means: dict[str, Any] = {"progress": progress, "executor": executor}
        if isinstance(self.source, Mapping):
            parts = {name: self._part(part).dataset(**means) for name, part in self.source.items()}
            dataset: Dataset = join(parts, **self._changed(_OF_JOINS))
            dataset = dataset if self.fields is None else dataset.select(self.fields)
        else:
            for name in self._changed(_OF_JOINS):
                raise ValueError(f"{name!r} is for joins: give the sources as NAME=SOURCE")
            settings = {name: getattr(self, name) for name in _OF_FILES}
            settings["on_error"] = "skip" if self.on_error == "replace" else self.on_error
            means["progress"] = None if progress is None else partial(progress, "indexing")
            dataset = open_files(self.source, self.fields, **settings, **means)
        for condition in [self.where] if isinstance(self.where, str) else self.where:
            dataset = dataset.where(condition)
        return dataset

    def pipeline(self, dataset: Dataset | None = None) -> tuple[Dataset, list[Op]]:
        """The dataset and all the ops, the preset's included. Pass the result of `dataset()` if it is at hand."""
        dataset = self.dataset() if dataset is None else dataset
        dataset, ops = (dataset, []) if self.preset is None else preset(self.preset, dataset)
        return dataset, [*ops, *self.ops]

    def loader(self, dataset: Dataset | None = None, **options: Any) -> Loader:
        """A loader of `pipeline(dataset)`. `options` come before the recipe's."""
        return Loader(*self.pipeline(dataset), **{"on_error": self.on_error, **self.options, **options})

    def _part(self, part: "Source | Recipe") -> "Recipe":
        part = part if isinstance(part, Recipe) else Recipe(part)
        return part.updated(**self._changed(_OF_FILES) | part._changed(_OF_FILES))

    def _changed(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(Recipe, name)}


_OWN = [member.name for member in dataclasses.fields(Recipe) if member.name != "options"]
SETTINGS = (*_OWN, *(name for name in inspect.signature(Loader).parameters if name not in (*_OWN, "dataset")))
