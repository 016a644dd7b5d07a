import json

import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import dataset_of, magnetogram, noise
from tests.makers.exports import assert_same, contents, frames, pets
from tests.makers.tfrecord import example, write_shard


@pytest.mark.parametrize("options", [{"to": "tfrecord", "shard_size": 5}, {"to": "npy"}, {"to": "images"}])
def test_epochs_are_the_loaders(tmp_path, options):
    source, ops = pets(tmp_path / "pets"), [gd.RandomResizedCrop(8), gd.RandomHorizontalFlip()]
    gd.export(source, tmp_path / "out", ops, shuffle=True, seed=3, epochs=2, verify=True, **options)
    with gd.Loader(source, ops, batch_size=6, shuffle=True, seed=3) as loader:
        batches = [*loader, *loader]
    found = gd.open(tmp_path / "out")
    assert (found.fields["image"].shape, found.fields["label"].classes) == ((8, 8, 3), ("cat", "dog"))
    for name in found.fields:
        assert np.array_equal([sample[name] for sample in found], np.concatenate([batch[name] for batch in batches]))


def test_functions_mixes_and_reshapes_give_their_fields(tmp_path):
    def add_mean(sample, rng):
        return sample | {"mean": float(sample["image"].mean()), "name": "é"}

    ops = [gd.CenterCrop(8), gd.Map(add_mean), gd.MixUp(num_classes=2), gd.MapBatch(dict), gd.Reshape((-1,))]
    source = pets(tmp_path / "pets")
    gd.export(source, tmp_path / "out", ops, to="tfrecord", batch_size=6, verify=True)
    with gd.Loader(source, ops, batch_size=6) as loader:
        (batch,) = loader
    found = gd.open(tmp_path / "out")
    assert {name: field.shape for name, field in found.fields.items()} == {
        name: array.shape[1:] for name, array in batch.items()
    }
    for name in batch:
        assert np.array_equal([sample[name] for sample in found], batch[name])


def test_max_side_shrinks_what_is_larger_and_copies_the_rest(tmp_path):
    summary = gd.export(pets(tmp_path / "pets"), tmp_path / "out", to="images", max_side=26, verify=True)
    shapes = [sample["image"].shape[:2] for sample in gd.open(tmp_path / "out")]
    assert shapes == [(20, 24), (26, 24), (26, 20), (16, 26), (21, 26), (26, 26)]
    written = contents(tmp_path / "out")
    assert written["cat/1.jpg"] == (tmp_path / "pets/cat/1.jpg").read_bytes()
    assert written["cat/2.png"].startswith(b"\x89PNG")
    assert summary.lossy == ("images are shrunk to at most 26 pixels a side",)


def test_jpeg_is_only_by_request_and_never_for_masks(tmp_path):
    images = np.repeat(np.arange(32, dtype=np.uint8), 32).reshape(1, 32, 32)
    source = gd.arrays({"image": images, "mask": noise((1, 32, 32))}, {"image": gd.Image(), "mask": gd.Mask()})
    assert gd.export(source, tmp_path, to="images", quality=90, verify=True).lossy == ("image: JPEG of quality 90",)
    assert {"image/000000.jpg", "mask/000000.png"} < contents(tmp_path).keys()
    (found,) = gd.open(tmp_path)
    assert np.abs(found["image"].astype(int) - images[0]).max() <= 2
    assert np.array_equal(found["mask"], source[0]["mask"])


def test_quantising_and_narrowing_are_told(tmp_path):
    source = dataset_of([magnetogram(64)])
    summary = gd.export(source, tmp_path / "rice", to="fits", compress="rice", quantize=16, verify=True)
    assert summary.lossy == ("image: floats quantised to 1/16 of their noise",)
    assert 0 < np.nanmax(np.abs(gd.open(tmp_path / "rice")[0]["image"] - source[0]["image"])) < 100 / 4
    summary = gd.export(source, tmp_path / "half", [gd.Cast("float16")], to="npy")
    assert summary.lossy == ("image: float32 narrowed to float16",)
    summary = gd.export(gd.arrays({"n": np.arange(2)}), tmp_path / "n", [gd.Cast("float64", fields="n")], to="npy")
    assert summary.lossy == ("n: int64 narrowed to float64",)
    assert json.loads((tmp_path / "half/gpudata-export.json").read_text())["recipe"]["ops"] == ["Cast('float16')"]


def test_decoded_records_hold_pixels(tmp_path):
    source = pets(tmp_path / "pets")
    gd.export(source, tmp_path / "out", to="tfrecord", decoded=True, verify=True)
    assert not gd.open(tmp_path / "out").fields["image"].encoded
    assert_same(gd.open(tmp_path / "out"), source)


@pytest.mark.parametrize(("size", "shards"), [(30, 4), ("30", 4), ("41kB", 10), ("0.1 MiB", 4), (None, 1)])
def test_shard_sizes_and_the_estimate(tmp_path, size, shards):
    source, out = gd.arrays({"x": noise((100, 1000), np.float32)}), tmp_path / "out"
    estimate = gd.export(source, out, to="tfrecord", shard_size=size, dry_run=True)
    assert not out.exists()
    summary = gd.export(source, out, to="tfrecord", shard_size=size)
    assert (summary.files, summary.samples, estimate.samples) == (shards, 100, 100)
    assert estimate.bytes == summary.bytes == sum(path.stat().st_size for path in out.glob("*.tfrecord"))


@pytest.mark.parametrize("options", [{"to": "tfrecord"}, {"to": "npy"}, {"to": "npy", "stack": True, "shard_size": 1}])
def test_damaged_samples_are_left_out_only_by_request(tmp_path, options):
    shard = write_shard(tmp_path / "shard", [example({"n": n, "mark": b"mark%d" % n}) for n in range(5)])
    shard.write_bytes(shard.read_bytes().replace(b"mark3", b"MARK3"))
    with pytest.raises(gd.DataError, match="record 3"):
        gd.export(shard, tmp_path / "out", **options)
    with pytest.warns(gd.DataWarning, match="left out .*record 3"):
        summary = gd.export(shard, tmp_path / "out", on_error="skip", verify=True, **options)
    assert (summary.samples, summary.skipped) == (4, 1)
    assert [sample["n"] for sample in gd.open(tmp_path / "out")] == [0, 1, 2, 4]


def test_names_that_would_collide_are_numbered(tmp_path):
    (source := tmp_path / "in").mkdir()
    for value, name in enumerate(["A.npy", "a.data", "b.npy"]):
        with (source / name).open("wb") as file:
            np.save(file, np.full(2, value))
    gd.export(source, tmp_path / "out", to="fits", epochs=2)
    stems = ["A-000000", "a-000001", "b-000002"]
    assert {path.name for path in (tmp_path / "out").glob("*.fits")} == {
        f"{stem}-epoch{epoch}.fits" for stem in stems for epoch in (0, 1)
    }
    gd.export(frames(tmp_path / "sun")[[1, 1]], tmp_path / "twice", to="npy")
    assert len(gd.open(tmp_path / "twice")) == len(list((tmp_path / "twice").glob("sun-1-*.npy"))) == 2


@pytest.mark.parametrize("batch_size", [1, 2])
def test_names_that_would_collide_in_their_class_folder_are_numbered(tmp_path, batch_size):
    (tmp_path / "in" / "7").mkdir(parents=True)
    for value, name in enumerate(["7/a.npy", "a.npy"]):
        np.save(tmp_path / "in" / name, np.full((1, 1), value, np.uint8))
    source, label = gd.open(tmp_path / "in", {"image": gd.Image("data")}), gd.Map(lambda one, _: one | {"label": 7})
    gd.export(source, tmp_path / "out", [label], to="images", batch_size=batch_size)
    assert {path.name for path in (tmp_path / "out" / "7").iterdir()} == {"a-000000.png", "a-000001.png"}
    assert [sample["image"].item() for sample in gd.open(tmp_path / "out")] == [0, 1]


def test_names_from_the_data_stay_inside(tmp_path):
    names = ["../up", "..", str(tmp_path / "rooted"), "a/b", "a_b", "A_B", "gpudata-export.json", "x" * 300, "\0"]
    source = gd.arrays({name: np.arange(2) + number for number, name in enumerate(names)})
    gd.export(source, tmp_path / "deep" / "out", to="npy")
    assert all(path.startswith("deep/out/") for path in contents(tmp_path))
    assert_same(gd.open(tmp_path / "deep" / "out"), source)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"to": "tfrecords"}, "Did you mean 'tfrecord'"),
        ({"to": "npy", "compress": "rice"}, "rice is for fits"),
        ({"to": "fits", "quantize": 4}, "goes with"),
        ({"to": "npy", "quality": 90}, "quality is for JPEG"),
        ({"to": "tfrecord", "quality": 90}, "here is none"),
        ({"to": "npy", "shard_size": 3}, "stacked npy"),
        ({"to": "tfrecord", "shard_size": "3M"}, "256MB"),
        ({"to": "tfrecord", "shard_size": 0}, "shard_size"),
        ({"to": "tfrecord", "name": "../x"}, "plain file name"),
        ({"to": "tfrecord", "name": 3}, "plain file name"),
        ({"to": "tfrecord", "overwrite": "False"}, "overwrite must be True or False"),
        ({"to": "tfrecord", "shuffle": "no"}, "shuffle must be True or False"),
        ({"to": "tfrecord", "progress": True}, "progress must be a function"),
        ({"to": "tfrecord", "compress": "gzip", "idx": "idx"}, "not compressed"),
    ],
)
def test_wrong_options_are_refused(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        gd.export(gd.arrays({"x": np.ones(2)}), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
