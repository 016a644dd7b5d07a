"""Tiny batches that are made on the GPU and on the CPU, and compared, before the GPU is trusted with real ones."""

import io
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gpudata.backends.base import Backend, Rendering
from gpudata.backends.cpu.backend import CpuBackend
from gpudata.backends.cuda.backend import CudaBackend
from gpudata.backends.cuda.fetching import BY_CPU, JPEG_ON_CPU
from gpudata.datasets.columns import HeldPixels, decode_whole
from gpudata.plans import steps
from gpudata.plans.plan import Plan, scaling
from gpudata.runtime.meter import Meter
from gpudata.runtime.workers import Workers
from indexers.base.arena import Array
from indexers.base.axes import HWC
from indexers.base.errors import DataError
from indexers.codecs.jpeg.decoder import find_points
from indexers.codecs.pictures.column import Pictures
from indexers.contract import Blobs, Entries, Pixels, Tally

_SIZES = ((61, 83), (48, 40), (50, 56))
_KINDS = (("RGB", "4:2:0", 0), ("RGB", "4:4:4", 0), ("L", "4:4:4", 0))  # nvJPEG takes another path for each
# For our own decoder: mode, subsampling and MCUs between restart markers; and how many times smaller it is decoded.
_OUR_KINDS = (*_KINDS, ("RGB", "4:2:2", 5), ("RGB", "4:2:0", 3), ("RGB", "4:2:2", 0))
_FACTORS = (1, 1, 1, 1, 4, 8)
_NOISE_SHAPE, _ROOM = (75, 117, 3), 200  # bytes of an entry, for a few points in each row
_TOLERANCES = {"cpu": 0.01, "nvimgcodec": 6.0, "engines": 6.0}  # in levels of 255; JPEG decoders round differently


def self_check(index: int, decode: str) -> None:
    """Raise unless a batch that CudaBackend makes with this `decode` is the CPU's. Call it in a thread on that GPU."""
    workers, meter, labels = Workers(1), Meter(), np.array([7, -1, 0])
    pixels = HeldPixels(_images(), HWC) if decode == "cpu" else Pictures(_encoded(_images(), _KINDS))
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


def check_jpeg_kernels(index: int) -> None:
    """Raise unless our decoder takes a crop of each kind of JPEG, and gives the CPU's very pixels."""
    count, meter = len(_OUR_KINDS), Meter()
    blobs = _encoded(list(np.random.default_rng(0).integers(256, size=(count, *_NOISE_SHAPE), dtype="u1")), _OUR_KINDS)
    notes = find_points(blobs, np.arange(count), np.full(count, _ROOM))
    entries = Entries(notes.data, notes.starts, notes.sizes, Tally())
    pixels, _ = Pictures(replace(blobs, seek_points=entries)).reduced(np.array(_FACTORS))
    plan, corners = Plan(pixels.sizes, pixels.channels, pixels.dtype), pixels.sizes // 3
    plan.move(scaling(1, corners, count), pixels.sizes - corners)
    with closing(CudaBackend(index, "auto", Workers(1), meter, 1)) as gpu:
        with gpu.job() as job:
            batch = job.deliver({"image": job.render(Rendering(pixels, plan, False, False))})
        found = [image.get() for image in gpu.hand_over(batch, None)["image"]]
    if refused := meter.counts[BY_CPU]:
        raise RuntimeError(f"they refused {refused} of {count} sound pictures")
    for image, whole, (top, left) in zip(found, decode_whole(pixels, False), corners, strict=True):
        if not np.array_equal(image, whole[top:, left:]):
            raise RuntimeError("their pixels are not the CPU's")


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
    """Images that are smooth, so that JPEG decoders agree on them, and steep enough to show a misplaced crop."""
    waves = (np.indices(size).transpose(1, 2, 0) @ [[0.15, 0, 0.1], [0, 0.15, -0.1]] for size in _SIZES)
    return [(128 + 100 * np.sin(wave)).astype(np.uint8) for wave in waves]


def _encoded(images: list[Array], kinds: Sequence[tuple[str, str, int]]) -> Blobs:
    from PIL import Image

    files = [io.BytesIO() for _ in images]
    for image, (mode, subsampling, interval), file in zip(images, kinds, files, strict=True):
        options = {"quality": 95, "subsampling": subsampling, "restart_marker_blocks": interval}
        Image.fromarray(image).convert(mode).save(file, "JPEG", **options)
    sizes = np.array([file.tell() for file in files])
    data = np.frombuffer(bytearray().join(file.getvalue() for file in files), np.uint8)
    return Blobs(data, sizes.cumsum() - sizes, sizes, lambda _row, cause, _advice: DataError(cause))
