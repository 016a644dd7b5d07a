"""Tiny batches on a GPU and on the CPU, for the kernels of ops that a loader's own self-check leaves out."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gpudata.backends.cuda.opening import on_gpu, one_line
from gpudata.datasets.dataset import Dataset
from gpudata.datasets.memory import arrays
from gpudata.fields import Image
from gpudata.loader import Loader
from gpudata.ops.base import Op
from gpudata.ops.choices import RandomChoice
from gpudata.ops.colour import ColorJitter
from gpudata.ops.degrading import GaussianBlur
from gpudata.ops.resampling import Resize
from gpudata.ops.stacking import Stack
from gpudata.ops.tones import RandomAdjustSharpness, RandomAutocontrast, RandomEqualize
from indexers.base.arena import Array

_SAMPLES = 12  # enough for each choice to be drawn
_TOLERANCE = 1  # in levels of 255, as a value may round the other way


def op_problem(index: int) -> str | None:
    """Which ops go wrong on a GPU that has passed its self-check, or None if none does."""
    for name, dataset, op in _cases():
        expected = _images(dataset, op, "cpu")
        try:
            found = on_gpu(index, partial(_images, dataset, op, f"cuda:{index}"))
        except Exception as error:
            return f"{name} failed: {one_line(error)}"
        if not (difference := np.abs(found - expected).max()) <= _TOLERANCE:
            return f"{name} gave pixels up to {difference:.3g} from the CPU's"
    return None


def _cases() -> Iterator[tuple[str, Dataset, Op]]:
    noise = np.random.default_rng(0).integers(60, 200, (_SAMPLES, 35, 37, 3), np.uint8)
    pictures = arrays({"image": noise, "other": noise[::-1]}, {"image": Image(), "other": Image()})
    tones = [RandomAutocontrast(1), RandomEqualize(1), ColorJitter(contrast=0.5), RandomAdjustSharpness(3, 1)]
    yield "blurring", pictures, GaussianBlur(5, (0.5, 2))
    yield "a choice of ops with statistics", pictures, RandomChoice(tones)
    yield "stacking", pictures, Stack(["image", "other"], into="image")
    yield "resizing volumes", arrays({"image": noise[:, :7]}, {"image": Image(axes="DHW")}), Resize((5, 9, 4))


def _images(dataset: Dataset, op: Op, device: str) -> Array:
    with Loader(dataset, [op], batch_size=_SAMPLES, device=device, threads=1, prefetch=1) as loader:
        images = next(iter(loader))["image"]
        return np.asarray(images if device == "cpu" else images.get(), np.float64)
