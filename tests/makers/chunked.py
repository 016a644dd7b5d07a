"""HDF5 files and Zarr stores, as their own libraries write them."""

import warnings

import h5py
import numpy as np
import zarr

import gpudata as gd
from tests.makers.batches import one_batch


def hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options)
    return path


def store(path, arrays, zarr_format=3, **options):
    with warnings.catch_warnings(action="ignore"):  # of what the specification lacks
        group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
        for name, values in arrays.items():
            group.create_array(name, shape=values.shape, **{"dtype": values.dtype} | options)[...] = values
    return path


def assert_crops(path, values, axes, size, **options):
    """The rows of the array "x", whole and cropped, are those of `values`. Gives the loader's statistics."""
    dataset = gd.open(path, {"x": gd.Image(axes=axes)}, rows=True, **options)
    held = gd.arrays({"x": values.astype(values.dtype.newbyteorder("="))}, {"x": gd.Image(axes=axes)})
    np.testing.assert_array_equal(one_batch(gd.open(path, {"x": gd.Value()}, rows=True))["x"], values)
    with gd.Loader(dataset, [gd.RandomCrop(size)], batch_size=len(values), shuffle=True, threads=1) as loader:
        (batch,) = loader
        np.testing.assert_array_equal(
            batch["x"], one_batch(held, [gd.RandomCrop(size)], shuffle=True)["x"], strict=True
        )
        return loader.stats()
