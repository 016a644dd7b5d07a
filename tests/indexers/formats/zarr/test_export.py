"""Exports to Zarr, read back by gpudata, zarr and xarray."""

import numpy as np
import pytest
import xarray as xr
import zarr

import gpudata as gd
from gpudata.exporting.job import ExportJob
from indexers.base.errors import DataError, DataWarning
from indexers.formats.zarr import writing
from tests.makers.batches import noise, one_batch
from tests.makers.exports import assert_same, contents, frames, pets

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")


def mixed(count=11):
    return {
        "image": noise((count, 2, 9, 10), "f4"),
        "label": np.arange(count),
        "flag": np.arange(count) % 2 == 0,
        "half": noise((count, 3), "f2"),
        "when": np.arange(count).astype("M8[s]"),
        "code": np.array([f"{number:03}" for number in range(count)]),
    }


@pytest.mark.parametrize("shard_size", [4, 10**9])
def test_every_library_reads_the_values_back(tmp_path, monkeypatch, shard_size):
    monkeypatch.setattr(writing, "_LARGEST_CHUNK", 400)
    arrays = mixed()
    dataset = gd.arrays(arrays, {"image": gd.Image(axes="CHW"), **{name: name for name in list(arrays)[1:]}})
    assert gd.export(dataset, tmp_path / "out", to="zarr", shard_size=shard_size, batch_size=3, verify=True).lossy == ()
    assert_same(gd.open(tmp_path / "out"), dataset)
    crops = [one_batch(one, [gd.RandomCrop(4)])["image"] for one in (gd.open(tmp_path / "out", rows=True), dataset)]
    np.testing.assert_array_equal(*crops)
    found, group = xr.open_zarr(tmp_path / "out"), zarr.open_group(tmp_path / "out", mode="r")
    assert (set(found.data_vars), found.sizes["sample"]) == (set(arrays), 11)
    for name, values in arrays.items():
        assert found[name].values.tolist() == group[name][...].tolist() == values.tolist()


def test_samples_that_differ_in_shape_are_padded_and_strings_stay_strings(tmp_path):
    samples = [
        {
            "a/b": noise((number % 3 * 2, 4), "f4"),
            "text": "é" * number,
            "blob": b"\0" * number,
            "wide": np.ones(3, "u1"),
        }
        for number in range(9)
    ]
    samples[5]["wide"] = np.arange(200, dtype="u1")  # which a stream's first samples do not foresee
    samples += [samples[0]] * 200
    gd.export(gd.source(samples), tmp_path / "out", to="zarr", shard_size=100, verify=True)
    found = xr.open_zarr(tmp_path / "out").load()
    for number, sample in enumerate(samples[:9]):
        height, width = found["a_b_shape"].values[number]
        np.testing.assert_array_equal(found["a_b"].values[number, :height, :width], sample["a/b"])
        assert np.isnan(found["a_b"].values[number, height:]).all()
        assert (found["text"].values[number], found["blob"].values[number]) == (sample["text"], sample["blob"])
    assert found["wide"].values[5].tolist() == gd.open(tmp_path / "out")[5]["wide"].tolist() == list(range(200))


def test_pictures_classes_and_headers_are_kept(tmp_path):
    gd.export(dataset := pets(tmp_path / "pets"), tmp_path / "a", to="zarr", verify=True)
    assert_same(gd.open(tmp_path / "a"), dataset)
    assert xr.open_zarr(tmp_path / "a")["label"].attrs["classes"] == ["cat", "dog"]
    gd.export(frames(tmp_path / "sun"), tmp_path / "b", to="zarr", shard_size=2)
    assert len(gd.open(tmp_path / "b").where("EXPTIME > 0")) == 2


def test_names_that_zarr_needs_are_kept_clear(tmp_path):
    samples = [{"x": np.ones(number + 1), "x_shape": number, "zarr.json": 1, "../up": "\ud800"} for number in range(3)]
    gd.export(gd.source(samples), tmp_path / "out", to="zarr", verify=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    with pytest.raises(DataError, match="has 2 axes, but 1"):
        gd.export(gd.source([np.ones(2)] * 99 + [np.ones((2, 2))]), tmp_path / "other", to="zarr")


def test_samples_that_are_skipped_leave_no_holes(tmp_path):
    class Faulty:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            if index in (1, 2, 7, 11):
                raise DataError("broken")
            return {"x": np.int64(index)}

    with pytest.warns(DataWarning):
        summary = gd.export(
            gd.source(Faulty()), tmp_path / "out", to="zarr", shard_size=4, on_error="skip", verify=True
        )
    assert (summary.samples, summary.skipped) == (8, 4)
    assert xr.open_zarr(tmp_path / "out")["x"].values.tolist() == [0, 3, 4, 5, 6, 8, 9, 10]


def test_a_stopped_export_is_no_store_and_is_finished_with_the_same_bytes(tmp_path, monkeypatch):
    dataset, options, write = gd.arrays(mixed()), {"to": "zarr", "shard_size": 4, "threads": 1}, ExportJob.write
    gd.export(dataset, tmp_path / "whole", **options)
    with monkeypatch.context() as patch:
        patch.setattr(ExportJob, "write", lambda job, number: write(job, number) if number < 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            gd.export(dataset, tmp_path / "out", **options)
    with pytest.raises(DataError, match="unfinished"):
        gd.open(tmp_path / "out")
    with pytest.raises(FileNotFoundError):
        zarr.open_group(tmp_path / "out", mode="r")
    assert gd.export(dataset, tmp_path / "out", **options).resumed == 8
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_lost_file_is_told_and_restored_and_overwriting_leaves_nothing_old(tmp_path):
    dataset, out = gd.arrays(mixed()), tmp_path / "out"
    gd.export(dataset, out, to="zarr", shard_size=4)
    written, opened = contents(out), gd.open(out)
    (out / "label/c/1").unlink()
    with pytest.raises(DataError, match="the chunk is missing"):
        opened[5]
    with pytest.raises(DataError, match="label/c/1"):
        gd.open(out)
    with pytest.warns(DataWarning):
        assert [sample["label"] for sample in gd.open(out, on_error="skip")] == [0, 1, 2, 3, 8, 9, 10]
    (out / "zarr.json").unlink()
    gd.export(dataset, out, to="zarr", shard_size=4)
    assert contents(out) == written
    gd.export(gd.open(out, ["label"])[:2].cache(), tmp_path / "fresh", to="zarr")
    gd.export(dataset.select(["label"])[:2], out, to="zarr", overwrite=True)
    assert contents(out).keys() == contents(tmp_path / "fresh").keys()
