"""Datasets that are made of another, spelled as the Python call without that one: "tiles(256, overlap=32)"."""

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpudata.datasets.cutouts import cutouts
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.tiles import tiles
from gpudata.datasets.windows import windows
from indexers.base.errors import suggestion
from indexers.storage.urls import guarded, located, scrub

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cutouts": cutouts,
    "split": Dataset.split,
    "tiles": tiles,
    "where": Dataset.where,
    "windows": windows,
}


@dataclass(frozen=True)
class Derivation:
    """A call with all its arguments but the dataset. `part` chooses among those of a split."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    part: int | None

    def __call__(self, dataset: Dataset) -> Dataset:
        try:
            made = _FUNCTIONS[self.name](dataset, *self.arguments, **self.keywords)
        except TypeError as error:  # in a text, a wrong type is a wrong value
            raise ValueError(f"{self.name}: {error}") from None
        if self.part is not None and not -len(made) <= self.part < len(made):
            raise ValueError(f"the split has {len(made)} parts, counted from 0, so there is no [{self.part}]")
        derived: Dataset = made if self.part is None else made[self.part]
        return derived


def parse_derivation(text: str, folder: Path | None = None) -> Derivation:
    """The derivation that a text spells. The path of a catalogue starts from `folder`."""
    try:
        node, part = ast.parse(text.strip(), mode="eval").body, None
        if isinstance(node, ast.Subscript):
            part, node = int(ast.literal_eval(node.slice)), node.value
        if not isinstance(node, ast.Call):
            raise SyntaxError
        arguments = list(map(ast.literal_eval, node.args))
        keywords = {keyword.arg or "**": ast.literal_eval(keyword.value) for keyword in node.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        example = "Spell it as in Python without the dataset, with text in quotes: tiles(256, overlap=32)"
        raise ValueError(f"cannot read {scrub(text)!r:.200}. {example}") from None
    name = ast.unparse(node.func).removeprefix("gd.")
    if name not in _FUNCTIONS:
        raise ValueError(f"no dataset is derived with {name!r}. {suggestion(name, _FUNCTIONS)}")
    if (name == "split") != (part is not None):
        raise ValueError('only a split has parts, and one must be chosen, as in split(0.8, 0.2, by="name")[0]')
    signature = inspect.signature(_FUNCTIONS[name])
    try:
        bound = signature.bind(None, *arguments, **keywords)
    except TypeError as error:
        raise ValueError(f"{name}: {error}. It takes {', '.join(list(signature.parameters)[1:])}") from None
    if isinstance(catalogue := bound.arguments.get("catalogue"), str):
        bound.arguments["catalogue"] = guarded(catalogue if folder is None else located(catalogue, folder))
    return Derivation(name, bound.args[1:], bound.kwargs, part)
