"""A small TFRecord dataset of photo-like JPEGs, for a benchmark that was given no data."""

import os
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from indexers.arena import Array
from indexers.indexing.store import cache_folder, draft

_FOLDER = "sample-2"  # raise the number whenever the pictures change
_SHARDS, _PICTURES_A_SHARD, _CLASSES = 4, 128, 1000
_SIZES = ((375, 500), (333, 500), (500, 375), (400, 500))  # ImageNet's commonest
_SAMPLINGS = ("444", "420", "444", "Gray", *["444", "444", "444", "420"] * 2, *["444"] * 4)  # about as in ImageNet
_CANVAS, _QUALITY = 1024, 82


def sample_data(index_dir: str | os.PathLike[str] | None = None) -> tuple[Path, bool]:
    """Its folder, and whether it had to be made. It lies in the cache folder if that can be written."""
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
    from indexers.tfrecord.writing import encode_example, frame

    return frame(encode_example({"image/encoded": jpeg, "image/class/label": rng.integers(_CLASSES, size=1)}))
