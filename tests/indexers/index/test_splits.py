"""`split=` among folders and shards, of any format and inside archives."""

from itertools import compress

import numpy as np
import pytest

import gpudata as gd
from indexers.base.splits import of_split
from tests.makers.archives import npy, picture, same_samples, samples, saved, tar_of, unpacked, zip_of

VEHICLES = {
    f"{folder}/{number}.jpg": picture(number)
    for number, folder in enumerate(["train/bus", "train/car", "train/train", "valid/car", "valid/train"])
}


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        ("train/train/1 train/car/2 val/train/3", "train", "train/train/1 train/car/2"),
        ("images/train2017/1 images/val2017/2 images/val2014/3", "val2017", "images/val2017/2"),
        ("Training/1 Validation/2 extra/3", "val", "Validation/2"),
        ("train/1 val/2 extra/3", "extra", "extra/3"),
        ("train/1 val/2 dev/3", "val", "val/2"),
        ("train-00000-of-00001 validation-00000-of-00001", "val", "validation-00000-of-00001"),
        ("test_set-train-0.tar test_set-test-0.tar", "test", "test_set-test-0.tar"),
        ("train-0.tar train_extra-0.tar val-0.tar", "train", "train-0.tar"),
        ("x_train.npy y_train.npy x_test.npy", "train", "x_train.npy y_train.npy"),
        ("fold1-0.tar fold10-0.tar", "fold1", "fold1-0.tar"),
        ("train/a/1 train/b/2", "train", "train/a/1 train/b/2"),
        ("train/bus_1.npy train/train_1.npy", "train", "train/bus_1.npy train/train_1.npy"),
    ],
)
def test_names_tell_the_split(names, split, expected):
    paths = names.split()
    assert list(compress(paths, of_split([f"/data/{path}" for path in paths], split))) == expected.split()


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        ("train/1 val/2", "tran", "Did you mean 'train'"),
        ("train-0.tar val-0.tar", "test", "train, val"),
        ("train2017/1 val2017/2", "val2014", "Did you mean 'val2017'"),
        ("bus/bus_1.jpg train/train_1.jpg", "train", "finds no folder or shard"),
        ("train/a/1 train/b/2", "val", "finds no folder or shard"),
    ],
)
def test_a_split_that_is_not_there_is_refused(names, split, message):
    with pytest.raises(ValueError, match=message):
        of_split([f"/data/{path}" for path in names.split()], split, required=True)


@pytest.mark.parametrize("name", ["folder", "all.zip", "all.tar", "zips", "tars"])
def test_every_split_has_the_classes_of_the_training_split(tmp_path, name):
    source = unpacked(tmp_path / "folder", VEHICLES)
    if name in ("zips", "tars"):
        for split in ("train", "valid"):
            own = {path.partition("/")[2]: data for path, data in VEHICLES.items() if path.startswith(split)}
            suffix, data = ("zip", zip_of(own)) if name == "zips" else ("tar.gz", tar_of(own, mode="w:gz"))
            source = saved(tmp_path / name / f"{split}.{suffix}", data).parent
    elif name != "folder":
        source = saved(tmp_path / name, (zip_of if name == "all.zip" else tar_of)(VEHICLES))
    found = gd.open(source, split="val")
    assert [sample["label"] for sample in found] == [1, 2]
    same_samples(found, gd.open(tmp_path / "folder/valid"))
    assert len(gd.open(source, split="train")) == 3
    with pytest.warns(gd.DataWarning, match="split="):
        gd.open(source)


def test_shards_and_keys_are_chosen_and_other_splits_are_not_read(tmp_path):
    unpacked(tmp_path / "a", {"ds-train-0.tar": tar_of(samples([1, 2])), "ds-val-0.tar": tar_of(samples([3]))[:700]})
    assert len(gd.open(tmp_path / "a", split="train")) == 2
    both = saved(tmp_path / "both.tar", tar_of(samples([1, 2], "train/") | samples([3], "val/")))
    assert [sample["cls"] for sample in gd.open(both, split="val")] == [3]
    with pytest.raises(ValueError, match="finds no folder or shard"):
        gd.open(saved(tmp_path / "one.tar", tar_of(samples([1]))), split="val")
    unpacked(tmp_path / "b", {"x_train.npy": npy(np.zeros((3, 2))), "x_test.npy": npy(np.zeros((5, 2)))})
    assert len(gd.open(tmp_path / "b", split="test", rows=True)) == 5


def test_all_members_of_shards_that_are_named_for_the_split_are_taken(tmp_path):
    for shard in range(2):
        saved(tmp_path / f"train-{shard}.tar", tar_of(samples([1], "a/train_") | samples([2], "b/bus_")))
        saved(
            tmp_path / f"zips/train-{shard}.zip", zip_of({f"a/{shard}.jpg": picture(1), f"b/{shard}.jpg": picture(2)})
        )
    assert len(gd.open(tmp_path / "*.tar", split="train")) == len(gd.open(tmp_path / "zips", split="train")) == 4


def test_a_split_that_is_an_export_opens_as_one(tmp_path):
    parts = {split: gd.arrays({"a": np.arange(n), "b": np.ones((n, 2))}) for split, n in [("train", 3), ("val", 2)]}
    for split, dataset in parts.items():
        gd.export(dataset, tmp_path / split, to="npy", stack=True)
    same_samples(gd.open(tmp_path, split="val"), parts["val"])
