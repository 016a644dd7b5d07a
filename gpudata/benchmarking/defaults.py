"""A loader to measure, for a recipe that leaves things open."""

import re
from typing import Any

import numpy as np

from gpudata.benchmarking.batches import bytes_in
from gpudata.benchmarking.synthetic import synthetic
from gpudata.datasets.base import Dataset
from gpudata.loader import Loader
from gpudata.ops.values import Cast
from gpudata.recipes.recipe import Recipe

PRESET = "imagenet-train"

_BATCH_BYTES, _MOST_SAMPLES = 40_000_000, 256


def loader_for(recipe: Recipe, dataset: Dataset) -> tuple[Loader, list[str]]:
    """It shuffles and takes a GPU if there is one, as training would. The notes say what else was chosen."""
    defaults = {"shuffle": True, "device": "auto", "shard": (0, 1)}  # under a launcher too, it measures all the data
    recipe, notes = recipe.updated(**defaults | dict(recipe.options)), []
    bare = not recipe.ops and recipe.preset is None
    if bare and recipe.fields is None and _has_one_photograph(dataset):
        recipe, bare = recipe.updated(preset=PRESET), False
        notes.append(f"No ops were given, so this is --preset {PRESET}.")
    if "batch_size" not in recipe.options:
        with recipe.loader(dataset, batch_size=1, ragged=True, last_batch="short", shard=(0, 1)) as probe:
            fitting = max(_BATCH_BYTES // max(bytes_in(next(iter(probe))), 1), 1)
        recipe = recipe.updated(batch_size=min(1 << fitting.bit_length() - 1, _MOST_SAMPLES, len(dataset)))
    if bare and not recipe.options.get("ragged") and _shapes_vary(dataset):
        recipe = recipe.updated(ragged=True)
        notes.append("Shapes may differ, so batches are lists. Give your ops with --op.")
    return recipe.loader(dataset), notes


def synthetic_recipe(recipe: Recipe, shape: str, dtype: str) -> tuple[Recipe, Dataset]:
    """For a shape such as "224x224x3". A number as the recipe's `classes` is their count."""
    if not re.fullmatch(r"\d+([xX,]\d+){1,2}", shape):
        raise ValueError(
            f"a synthetic shape is HEIGHTxWIDTH or HEIGHTxWIDTHxCHANNELS, such as 224x224x3, not {shape!r}"
        )
    names = recipe.classes or ["1000"]
    classes = int(names[0]) if len(names) == 1 and names[0].isdecimal() else len(names)
    dataset = synthetic([int(length) for length in re.findall(r"\d+", shape)], classes=classes)
    return recipe if dtype == "uint8" else recipe.updated(ops=[*recipe.ops, Cast(dtype)]), dataset


def _has_one_photograph(dataset: Dataset) -> bool:
    """Encoded or not, so that a decoded copy is measured as its source was."""
    images: list[Any] = [(field.dtype, field.shape) for field in dataset.fields.values() if field.has_pixels]
    return images == [(np.uint8, (None, None, 3))]


def _shapes_vary(dataset: Dataset) -> bool:
    return any(field.shape is None or None in field.shape for field in dataset.fields.values())
