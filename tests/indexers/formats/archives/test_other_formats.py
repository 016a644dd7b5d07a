"""Shards, tables, chunked arrays and annotations inside archives."""

import h5py
import numpy as np
import pytest

import gpudata as gd
from gpudata.datasets.files import opened_sources
from indexers.index.idx import write_idx
from tests.makers.annotations import CLASSES, assert_scenes, write_coco, write_pictures, write_yolo
from tests.makers.archives import picture, same_samples, saved, tar_of, unpacked, zip_of
from tests.makers.batches import noise, one_batch

pytestmark = pytest.mark.parametrize("suffix", ["zip", "tar"])


def packed(folder, suffix):
    members = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return saved(folder.with_suffix(f".{suffix}"), (zip_of if suffix == "zip" else tar_of)(members))


@pytest.mark.parametrize("to", ["tfrecord", "parquet"])
def test_shards(tmp_path, suffix, to):
    gd.export(gd.arrays({"a": np.arange(5)}), tmp_path / "out", to=to, shard_size=2)
    same_samples(dataset := gd.open(packed(tmp_path / "out", suffix)), gd.open(tmp_path / "out/data-*"))
    with pytest.raises(ValueError, match="archive of folders"):
        write_idx(opened_sources(dataset)[0], tmp_path / "idx")


def test_chunked_arrays(tmp_path, suffix):
    (folder := tmp_path / "in").mkdir()
    frames = noise((3, 20, 30), np.int16)
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=frames, chunks=(1, 8, 8), compression="gzip")
        file["y"] = frames
    dataset = gd.open(packed(folder, suffix), {"x": gd.Image(), "y": gd.Image()}, rows=True)
    batch = one_batch(dataset, [gd.CenterCrop(10)])
    np.testing.assert_equal([batch["x"], batch["y"]], [frames[:, 5:15, 10:20]] * 2)


def test_a_table_is_joined_to_the_pictures_beside_it(tmp_path, suffix):
    table = {"train.csv": b"id,score\nb,2\na,1\n"}
    archive = packed(unpacked(tmp_path / "all", table | {"x/a.jpg": picture(0), "x/b.jpg": picture(1)}), suffix)
    joined = gd.join({"image": archive, "table": archive / "train.csv"}, on={"image": "name", "table": "id"})
    assert [sample["table/score"] for sample in joined] == [1, 2]
    same_samples(gd.open(packed(unpacked(tmp_path / "alone", table), suffix)), gd.open(tmp_path / "alone/train.csv"))


def test_annotations(tmp_path, suffix):
    pictures = write_pictures(tmp_path / "all/images/train")
    write_yolo(tmp_path / "all/labels/train")
    (tmp_path / "all/data.yaml").write_text("names: [cat, dog, no]")
    archive = packed(tmp_path / "all", suffix)
    (tmp_path / "coco/annotations").mkdir(parents=True)
    write_coco(tmp_path / "coco/annotations/instances.json")
    coco = packed(tmp_path / "coco", suffix) / "annotations/instances.json"
    for source, annotations in [(archive, archive / "labels"), (archive, archive / "data.yaml"), (pictures, coco)]:
        dataset = gd.open(source, annotations=annotations)
        assert_scenes(dataset)
        assert dataset.fields["classes"].classes == CLASSES
    with pytest.raises(gd.DataError, match="no COCO JSON file"):
        gd.open(pictures, annotations=archive / "absent.json")
