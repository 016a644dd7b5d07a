"""Small images, and the shortest way through a loader."""

import numpy as np

import gpudata as gd


def coordinates(height, width, dtype=np.uint8):
    """A picture whose pixels say where they are: (y, x, a mix of both)."""
    y, x = np.mgrid[:height, :width]
    return np.dstack([y % 256, x % 256, (7 * y + 13 * x) % 256]).astype(dtype)


def noise(shape, dtype=np.uint8, seed=0):
    rng = np.random.default_rng(seed)
    return (
        rng.integers(0, 256, shape).astype(dtype)
        if np.dtype(dtype).kind in "iu"
        else rng.normal(0, 100, shape).astype(dtype)
    )


def magnetogram(size, seed=0):
    """Signed float32 values, with NaN off the limb."""
    y, x = np.mgrid[:size, :size] + 0.5 - size / 2
    return np.where(np.hypot(y, x) < 0.45 * size, noise((size, size), np.float32, seed), np.float32("nan"))


def dataset_of(images, kind=gd.Image):
    return gd.arrays({"image": list(images)}, {"image": kind(axes="HW" if images[0].ndim == 2 else "HWC")})


def one_batch(dataset, ops=(), **options):
    with gd.Loader(dataset, ops, **{"batch_size": len(dataset), "threads": 1, "prefetch": 1} | options) as loader:
        return next(iter(loader))


def through(images, ops, kind=gd.Image, **options):
    """Each image after the ops."""
    return one_batch(dataset_of(images, kind), ops, ragged=True, **options)["image"]
