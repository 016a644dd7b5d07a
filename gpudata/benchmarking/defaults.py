"""The data and the loader that `gpudata bench` measures where its recipe leaves them open."""

import os
import re
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from gpudata.benchmarking.supplies import bytes_in
from gpudata.benchmarking.synthetic import synthetic
from gpudata.datasets.dataset import Dataset
from gpudata.loader import Loader, engine_of
from gpudata.ops.values import Cast
from gpudata.recipes.recipe import Recipe
from indexers.base.arena import Array
from indexers.index.cache import cache_folder
from indexers.storage.cache import draft

_FOLDER = "sample-2"  # raise the number whenever the pictures change
_SHARDS, _PICTURES_A_SHARD, _CLASSES = 4, 128, 1000
_SIZES = ((375, 500), (333, 500), (500, 375), (400, 500))  # ImageNet's commonest
_SAMPLINGS = ("444", "420", "444", "Gray", *["444", "444", "444", "420"] * 2, *["444"] * 4)  # about as in ImageNet
_CANVAS, _QUALITY = 1024, 82

PRESET = "imagenet-train"

_BATCH_BYTES, _MOST_SAMPLES = 40_000_000, 256


def sample_data(index_dir: str | os.PathLike[str] | None = None) -> tuple[Path, bool]:
    """A folder of TFRecords with photo-like JPEGs, in the cache if that can be written, and whether it is new."""
    try:
        return _made_in(cache_folder(index_dir) / _FOLDER)
    except OSError:
        return _made_in(Path(tempfile.gettempdir(), f"gpudata-{os.getuid()}", _FOLDER))


def sample_jpegs(count: int) -> Iterator[bytes]:
    """Pictures like those of the sample data: most of full colour, some subsampled and a few grey."""
    return _jpegs(_canvas(), np.random.default_rng(0), count)


def _made_in(folder: Path) -> tuple[Path, bool]:
    shards = [folder / f"train-{number:05}-of-{_SHARDS:05}.tfrecord" for number in range(_SHARDS)]
    missing = [number for number, shard in enumerate(shards) if not shard.exists()]
    canvas = _canvas() if missing else np.empty(0)
    for number in missing:
        rng = np.random.default_rng(number)
        with draft(shards[number]) as (file, path):
            file.writelines(_record(jpeg, rng) for jpeg in _jpegs(canvas, rng, _PICTURES_A_SHARD))
            file.flush()
            os.fsync(file.fileno())  # pages that are not written yet cannot be dropped for a cold run
            path.replace(shards[number])
    return folder, bool(missing)


def _canvas() -> Array:
    """Noise whose amplitude falls with frequency as a photograph's does, so that JPEG has as much to decode."""
    frequencies = np.hypot(np.fft.fftfreq(_CANVAS)[:, np.newaxis], np.fft.rfftfreq(_CANVAS))
    spectrum = np.fft.rfft2(np.random.default_rng(0).standard_normal((3, _CANVAS, _CANVAS), np.float32))
    brightness, *tints = np.fft.irfft2(spectrum / np.maximum(frequencies, 1 / 256) ** 1.1)
    colours = np.stack([brightness + 0.3 * tint for tint in (tints[0], -sum(tints) / 2, tints[1])], axis=-1)
    canvas: Array = (120 + colours * (55 / brightness.std())).clip(0, 255).astype(np.uint8)
    return canvas


def _jpegs(canvas: Array, rng: np.random.Generator, count: int) -> Iterator[bytes]:
    import simplejpeg

    for sampling in islice(cycle(_SAMPLINGS), count):
        height, width = _SIZES[rng.integers(len(_SIZES))]
        top, left = rng.integers(_CANVAS - height), rng.integers(_CANVAS - width)
        picture = np.ascontiguousarray(canvas[top : top + height, left : left + width])
        yield simplejpeg.encode_jpeg(picture, _QUALITY, colorsubsampling=sampling)


def _record(jpeg: bytes, rng: np.random.Generator) -> bytes:
    from indexers.formats.tfrecord.writing import encode_example, frame

    return frame(encode_example({"image/encoded": jpeg, "image/class/label": rng.integers(_CLASSES, size=1)}))


def loader_for(recipe: Recipe, dataset: Dataset) -> tuple[Loader, list[str]]:
    """The loader to measure, and notes on what was chosen for it.

    Unless the recipe says otherwise, it shuffles, takes a GPU if there is one, and makes batches of up to 40 MB or 256
    samples. Colour pictures without ops get a preset, and other fields of varying shape come as lists.
    """
    defaults = {"shuffle": True, "device": "auto", "shard": (0, 1)}  # under a launcher too, it measures all the data
    recipe, notes = recipe.updated(**defaults | dict(recipe.options)), []
    bare = not recipe.ops and recipe.preset is None
    if bare and recipe.fields is None and _has_one_photograph(dataset):
        recipe, bare = recipe.updated(preset=PRESET), False
        notes.append(f"No ops were given, so this is --preset {PRESET}.")
    if "batch_size" not in recipe.options:
        with recipe.loader(dataset, batch_size=1, ragged=True, last_batch="short", shard=(0, 1)) as probe:
            fitting = max(_BATCH_BYTES // max(bytes_in(engine_of(probe).examples(None)[0]), 1), 1)
        recipe = recipe.updated(batch_size=min(1 << fitting.bit_length() - 1, _MOST_SAMPLES, len(dataset)))
    if bare and not recipe.options.get("ragged") and _shapes_vary(dataset):
        recipe = recipe.updated(ragged=True)
        notes.append("Shapes may differ, so batches are lists. Give your ops with --op.")
    return recipe.loader(dataset), notes


def synthetic_recipe(recipe: Recipe, shape: str, dtype: str) -> tuple[Recipe, Dataset]:
    """The recipe and the made-up data for a shape such as "224x224x3". A number as `classes` is their count."""
    if not re.fullmatch(r"\d+([xX,]\d+){1,2}", shape):
        raise ValueError(
            f"a synthetic shape is HEIGHTxWIDTH or HEIGHTxWIDTHxCHANNELS, such as 224x224x3, not {shape!r}"
        )
    names = recipe.classes or ["1000"]
    classes = int(names[0]) if len(names) == 1 and names[0].isdecimal() else len(names)
    dataset = synthetic([int(length) for length in re.findall(r"\d+", shape)], classes=classes)
    return recipe if dtype == "uint8" else recipe.updated(ops=[*recipe.ops, Cast(dtype)]), dataset


def _has_one_photograph(dataset: Dataset) -> bool:
    """Whether its only image is a colour picture. A decoded copy counts too, to be measured as its source was."""
    images: list[Any] = [(field.dtype, field.shape) for field in dataset.fields.values() if field.has_pixels]
    return images == [(np.uint8, (None, None, 3))]


def _shapes_vary(dataset: Dataset) -> bool:
    return any(field.shape is None or None in field.shape for field in dataset.fields.values())
