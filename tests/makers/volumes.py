"""Volumes whose values say where they are."""

import numpy as np

import gpudata as gd
from gpudata.loader import engine_of


def numbered_volume(axes, depth=9, dtype=np.float32, start=0, size=(10, 12)):
    """Each value differs from all others. It has two channels if `axes` has any."""
    shape = [{"T": 2, "C": 2, "D": depth, "H": size[0], "W": size[1]}[letter] for letter in axes]
    return (start + np.arange(np.prod(shape))).reshape(shape).astype(dtype)


def volumes_of(images, axes, masks=None):
    fields = {"image": gd.Image(axes=axes)} | ({} if masks is None else {"mask": gd.Mask(axes="DHW")})
    return gd.arrays({"image": images} | ({} if masks is None else {"mask": masks}), fields)


def source_of(crop, volume, axes):
    """What a volume holds from where a crop's first value lies, in the directions that the crop's corners show."""
    first, last = (np.argwhere(volume == crop.flat[place])[0] for place in (0, -1))
    spans = [np.linspace(a, b, abs(b - a) + 1).astype(int) for a, b in zip(first, last, strict=True)]
    return volume[np.ix_(*spans)], tuple(bool(first[axes.index(side)] > last[axes.index(side)]) for side in "DHW")


def bytes_read(dataset, ops, epochs=1):
    """What a loader reads for the first batch of the last of some epochs."""
    with gd.Loader(dataset, ops, batch_size=len(dataset), threads=1) as loader:
        engine = engine_of(loader)
        for epoch in range(epochs):
            before = engine.meter.totals().counts["nbytes"]
            engine.pipeline.make(engine.order.picks(epoch, 0))
        return engine.meter.totals().counts["nbytes"] - before
