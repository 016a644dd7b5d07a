"""Annotated pictures through every command."""

import pytest

import gpudata as gd
from tests.makers.annotations import CLASSES, assert_scenes, write_coco, write_pictures, write_yolo
from tests.makers.batches import one_batch

ALL = ["image", "boxes", "classes", "masks", "keypoints"]
COCO = ["images", "--annotations", "a.json"]


@pytest.fixture(autouse=True)
def data(tmp_path):
    write_pictures(tmp_path / "images")
    write_coco(tmp_path / "a.json")


@pytest.mark.parametrize("to", ["tfrecord", "npy"])
def test_one_command_converts_coco(run, to):
    assert run("export", *COCO, "--to", to, "--out", "out", "--verify", "--json").record["lossy"] == []
    dataset = gd.open("out")
    assert_scenes(dataset.select(ALL))
    assert (dataset.fields["classes"].classes, dataset.fields["keypoints"].flip_pairs) == (CLASSES, ((0, 1),))
    ops = [gd.RandomIoUCrop(), gd.RandomHorizontalFlip(), gd.PadBatch()]
    found, expected = (
        one_batch(dataset, ops),
        one_batch(gd.open("images", list(dataset.fields), annotations="a.json"), ops),
    )
    assert {name: found[name].tolist() for name in found} == {name: expected[name].tolist() for name in expected}


def test_pictures_are_copied_as_they_are(run, tmp_path):
    run("export", *COCO, "--to", "tfrecord", "--out", "out")
    assert gd.open("out", {"image": gd.Value()})[0]["image"] == (tmp_path / "images" / "0.png").read_bytes()


@pytest.mark.parametrize(("kind", "more"), [("polygons", "masks"), ("points", "keypoints")])
def test_one_command_converts_yolo(run, tmp_path, kind, more):
    (write_yolo(tmp_path / "labels", kind) / "classes.txt").write_text("\n".join(CLASSES))
    run("export", "images", "--annotations", "labels", "--to", "tfrecord", "--out", "out", "--verify")
    dataset = gd.open("out")
    assert (list(dataset.fields), dataset.fields["classes"].classes) == ([*ALL[:3], more], CLASSES)
    assert_scenes(dataset)


def test_an_export_after_ops_and_one_of_chosen_fields(run):
    run("export", *COCO, "--op", "CenterCrop(20)", "--to", "tfrecord", "--out", "small", "--verify")
    assert [one["masks"].shape for one in gd.open("small")] == [(2, 20, 20), (0, 20, 20), (0, 20, 20), (2, 20, 20)]
    chosen = run("export", *COCO, "--field", "image", "--field", "boxes", "--to", "tfrecord", "--out", "some", "--json")
    assert "masks" in chosen.record["lossy"][0]


def test_what_comes_on_request_is_named(run):
    assert "can also name: masks, keypoints, iscrowd" in run("inspect", *COCO).stdout
    assert "Did you mean 'masks'?" in run("inspect", *COCO, "--field", "mask", code=2).output


def test_a_config_file_and_the_other_commands(run, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.toml").write_text(
        """
        source = "../images"
        annotations = "../a.json"
        fields = ["image", "boxes", "classes", 'm=Mask("masks", per="boxes")', 'p=KeyPoints("keypoints")']
        ops = ["RandomZoomOut()", "RandomIoUCrop()", "ScaleJitter(32)", "SanitizeBoundingBoxes()", "PadBatch(8)"]
        """
    )
    assert run("index", "--config", "in/a.toml", "--verify", "--json").record["fields"]["p"]["kind"] == "keypoints"
    assert (
        "[0 (cat), 1 (dog), 2 (no)]" in run("inspect", "--config", "in/a.toml", "--stats", "--preview", "a.png").stdout
    )
