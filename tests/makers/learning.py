"""Data and loaders that learn seek points."""

import numpy as np

import gpudata as gd
from gpudata.datasets.files import seek_points_of
from tests.makers.decoding import by_pillow, encode, noise

PICTURES = [encode(noise(96, 160 + 2 * n, 3), "JPEG", quality=98, subsampling=n % 3) for n in range(16)]


def loader_of(dataset, **options):
    """Its function keeps it from running ahead into the next epoch."""
    ops = [gd.CenterCrop(24), gd.MapBatch(dict)]
    return gd.Loader(dataset, ops, batch_size=4, layout="NHWC", device="cpu", **options)


def middle(image, height, width):
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def used_in_epoch(loader, pictures=PICTURES):
    """Check an epoch's pixels, and count the pictures that were decoded from learnt points."""
    before = used_by(loader.dataset)
    found = np.concatenate([batch["image"] for batch in loader])
    assert np.array_equal(found, [middle(by_pillow(data), 24, 24) for data in pictures])
    return used_by(loader.dataset) - before


def used_by(dataset):
    subjects = (subject for points in seek_points_of(dataset) for subject in points.subjects)
    return sum(subject.learnt.tally.cut for subject in subjects if subject.learnt)


def used_in_run(source, pictures=PICTURES, part=slice(None), **options):
    with loader_of(gd.open(source, **options)[part]) as loader:
        return used_in_epoch(loader, pictures[part])


def stored(cache):
    return sorted(cache.rglob("*.points"))
