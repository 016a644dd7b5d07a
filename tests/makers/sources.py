"""Small sources whose pixels say which sample they are."""

import io

import numpy as np
import PIL.Image
from astropy.io import fits

import gpudata as gd
from gpudata.datasets.base import Reading
from gpudata.datasets.columns import to_samples
from tests.makers.tfrecord import example, write_shard


def write_npy(folder, values, shape=(4, 6)):
    """`values` maps a file's name to the number that fills it."""
    for name, value in values.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb") as file:
            np.save(file, np.full(shape, value, np.float32))
    return folder


def write_fits(folder, headers):
    """`headers` maps a file's name to its keywords, or lists them. The k-th file is filled with k."""
    folder.mkdir(parents=True, exist_ok=True)
    named = headers if isinstance(headers, dict) else {f"{k:03}.fits": header for k, header in enumerate(headers)}
    for k, (name, header) in enumerate(named.items()):
        fits.writeto(folder / name, np.full((4, 6), k, np.float32), fits.Header(header))
    return folder


def write_examples(path, examples):
    return write_shard(path, [example(features) for features in examples])


def open_examples(folder, examples, fields=None):
    return gd.open(write_examples(folder / "a.tfrecord", examples), fields)


def png(pixels, palette=False, **options):
    picture, out = PIL.Image.fromarray(pixels), io.BytesIO()
    if palette:
        picture.putpalette([255 - k // 3 for k in range(768)])
    picture.save(out, "PNG", **options)
    return out.getvalue()


def read(dataset, indices=None, **circumstances):
    """Samples from one call, as a batch is read."""
    indices = np.arange(len(dataset)) if indices is None else np.array(indices)
    columns = dataset.read(indices, list(dataset.fields), Reading(**circumstances))
    return to_samples(columns, dataset.fields, len(indices))


def marks(dataset, name="data", **circumstances):
    """The number that fills each sample's field."""
    return [int(np.ravel(sample[name])[0]) for sample in read(dataset, **circumstances)] if len(dataset) else []
