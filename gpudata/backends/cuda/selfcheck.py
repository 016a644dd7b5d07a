"""A tiny batch on both back ends, before the GPU is trusted with real ones."""

import io
from contextlib import closing
from typing import Any

import numpy as np

from gpudata.backends.base import Backend, Rendering
from gpudata.backends.cpu.backend import CpuBackend
from gpudata.backends.cuda.backend import CudaBackend
from gpudata.backends.cuda.fetching import JPEG_ON_CPU
from gpudata.datasets.columns import HeldPixels
from gpudata.plans import steps
from gpudata.plans.plan import Plan, scaling
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.base.arena import Array
from indexers.base.axes import HWC
from indexers.base.errors import DataError
from indexers.codecs.pictures.column import Pictures
from indexers.contract import Blobs, Pixels

_SIZES = ((61, 83), (48, 40), (50, 56))
_KINDS = (("RGB", "4:2:0"), ("RGB", "4:4:4"), ("L", "4:4:4"))  # nvJPEG takes another path for each
_TOLERANCES = {"cpu": 0.01, "gpu": 6.0, "engines": 6.0}  # in levels of 255; JPEG decoders round differently


def self_check(index: int, decode: str) -> None:
    """Raise whatever goes wrong with a `decode` of CudaBackend's. Call it in a thread whose device is `index`."""
    workers, meter, labels = Workers(1), Meter(), np.array([7, -1, 0])
    pixels = HeldPixels(_images(), HWC) if decode == "cpu" else _encoded()
    with closing(CpuBackend(workers, Meter(), 0)) as cpu, closing(CudaBackend(index, decode, workers, meter, 1)) as gpu:
        expected, batch = _batch(cpu, pixels, labels), _batch(gpu, pixels, labels)
        found = {name: array.get() for name, array in batch.items()}
    if refused := meter.counts[JPEG_ON_CPU]:
        advice = "Is nvJPEG installed?" if refused == len(_SIZES) else "Update it and nvJPEG."
        raise RuntimeError(
            f'nvImageCodec refused {refused} of {len(_SIZES)} JPEGs. {advice} decode="cpu" needs neither'
        )
    difference = np.abs(found["image"] - expected["image"]).max()
    if not (difference <= _TOLERANCES[decode] and np.array_equal(found["label"], labels)):
        raise RuntimeError(f"its batch is not the CPU's: labels {found['label']}, pixels up to {difference:.3g} apart")


def _batch(backend: Backend, pixels: Pixels, labels: Array) -> dict[str, Any]:
    """Crop, resize and shift the values, with the kernels that the commonest pipeline compiles anyway."""
    plan, count = Plan(pixels.sizes, pixels.channels, pixels.dtype), len(labels)
    plan.move(scaling(1, (3, 5), count), plan.sizes - 8)
    sizes = np.full((count, 2), (18, 37))
    plan.resample(scaling(plan.sizes / sizes, 0, count), sizes, steps.BILINEAR, antialias=True)
    plan.change_values(steps.SHIFT_SCALE, (100, 110, 120), -1)
    plan.dtype = np.dtype(np.float32)
    with backend.job() as job:
        batch = job.deliver({"image": job.render(Rendering(pixels, plan, False, True)), "label": labels})
    return backend.hand_over(batch, None)


def _images() -> list[Array]:
    """Smooth, so that JPEG decoders agree on them, and steep enough to show a misplaced crop."""
    waves = (np.indices(size).transpose(1, 2, 0) @ [[0.15, 0, 0.1], [0, 0.15, -0.1]] for size in _SIZES)
    return [(128 + 100 * np.sin(wave)).astype(np.uint8) for wave in waves]


def _encoded() -> Pixels:
    from PIL import Image

    files = [io.BytesIO() for _ in _SIZES]
    for image, (mode, subsampling), file in zip(_images(), _KINDS, files, strict=True):
        Image.fromarray(image).convert(mode).save(file, "JPEG", quality=95, subsampling=subsampling)
    sizes = np.array([file.tell() for file in files])
    data = np.frombuffer(bytearray().join(file.getvalue() for file in files), np.uint8)
    return Pictures(Blobs(data, sizes.cumsum() - sizes, sizes, lambda _row, cause, _advice: DataError(cause)))
