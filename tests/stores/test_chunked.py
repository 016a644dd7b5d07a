"""Zarr stores and HDF5 files in a bucket."""

import pytest

import gpudata as gd
from tests.makers.batches import noise
from tests.makers.chunked import assert_crops, hdf5, store


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (2, 16, 16)}])
def test_stores_are_found_in_a_folder_and_absent_chunks_are_filled(tmp_path, place, options):
    values = noise((3, 16, 16))
    values[2] = 0
    for name in ("a.zarr", "b.zarr"):
        store(tmp_path / "in/stores" / name, {"x": values}, chunks=(1, 8, 16), **options)
    hdf5(tmp_path / "in/a.h5", {"x": values}, compression="gzip")
    place.upload(tmp_path / "in")
    for source in ("stores", "stores/*.zarr"):
        assert gd.open(f"{place.s3}/{source}").paths() == [f"{place.s3}/stores/{name}.zarr" for name in "ab"]
    for source in ("stores/a.zarr", "a.h5"):
        assert_crops(f"{place.s3}/{source}", values, "HW", 6)
