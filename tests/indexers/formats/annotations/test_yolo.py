"""YOLO labels."""

from functools import partial

import numpy as np
import pytest
from pycocotools import mask as reference

import gpudata as gd
from indexers.base.errors import DataWarning
from tests.makers.annotations import CLASSES, assert_scenes, write_coco, write_pictures, write_yolo
from tests.makers.web import PASSWORD, Handler, serving

USUAL = ["image", "boxes", "classes"]


@pytest.fixture
def pictures(tmp_path):
    return write_pictures(tmp_path / "images" / "train")


@pytest.mark.parametrize(("kind", "more"), [("boxes", []), ("polygons", ["masks"]), ("points", ["keypoints"])])
def test_each_kind_of_line(pictures, tmp_path, kind, more):
    labels = write_yolo(tmp_path / "labels" / "train", kind)
    dataset = gd.open(pictures, USUAL + more, annotations=labels)
    assert_scenes(dataset)
    assert (dataset.fields["classes"].classes, dataset.unlisted()) == (("0", "1", "2"), [])
    assert gd.open(pictures, annotations=labels, classes=CLASSES).fields["classes"].classes == CLASSES


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "names: [cat, dog, no]"),
        ("data.yaml", "nc: 3\nnames:\n  1: dog\n  0: cat\n  2: no # a comment\n"),
        ("labels/train/classes.txt", "cat\r\ndog\r\nno\r\n\r\n"),
        ("Data.YAML", "names: [cat, dog, no]"),
        ("labels/train/classes.TXT", "cat\ndog\nno"),
        ("obj.names", "cat\ndog\nno"),
    ],
)
def test_the_names_of_classes(pictures, tmp_path, name, text):
    labels = write_yolo(tmp_path / "labels" / "train")
    (tmp_path / name).write_text(text)
    assert gd.open(pictures, annotations=labels).fields["classes"].classes == CLASSES


def test_a_description_says_that_pairs_of_numbers_are_keypoints(pictures, tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "0.txt").write_text("0 .5 .5 .5 .5 .25 .5 .75 .5")
    (tmp_path / "pose.yaml").write_text("names: [cat]\nkpt_shape: [2, 2]\nflip_idx: [1, 0]")
    dataset = gd.open(pictures, [*USUAL, "keypoints"], annotations=tmp_path / "pose.yaml")
    assert dataset[0]["keypoints"].tolist() == [[[10, 15], [30, 15]]]
    assert dataset.fields["keypoints"].flip_pairs == ((0, 1),)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_polygons_equal_those_of_pycocotools(pictures, tmp_path):
    polygons = np.random.default_rng(0).uniform(-0.1, 1.1, (200, 5, 2)).round(2)
    (tmp_path / "0.txt").write_text("\n".join(" ".join(map(str, [0, *one.flat])) for one in polygons))
    expected = reference.decode(reference.frPyObjects((polygons * (40, 30)).reshape(200, -1).tolist(), 30, 40))
    np.testing.assert_array_equal(
        gd.open(pictures, "masks", annotations=tmp_path)[0]["masks"], expected.transpose(2, 0, 1)
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace(" ", "\t").encode("utf-16"),
        lambda text: text.replace(".", ",").encode(),
        lambda text: text.replace(" ", ", ").encode(),
        lambda text: f"# made by a tool\n{text.strip()}".encode(),
    ],
)
def test_as_people_save_them(pictures, tmp_path, save):
    labels = write_yolo(tmp_path / "labels" / "train")
    for path in labels.iterdir():
        path.write_bytes(save(path.read_text()))
    (labels / "1.txt").touch()
    (labels / "README.txt").write_text("Some labels")
    assert_scenes(gd.open(pictures, annotations=labels))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cat .5 .5 .1 .1", "not a class number"),
        ("0 .5 .5 .1", "not a class number and at least four"),
        ("0 .5 .5 .1 .1 .9", "6 numbers"),
        ("0 20 15 4 3", "20 for a coordinate"),
        ("0 .5 nan .1 .1", "nan for a coordinate"),
        ("0 .5 .5 -.1 .1", "negative"),
        (".5 .5 .1 .1 1", "starts with 0.5"),
        ("3 .5 .5 .1 .1", "one of the 3 that have names"),
    ],
)
def test_a_wrong_line_is_named_or_costs_its_picture(pictures, tmp_path, line, words):
    labels = write_yolo(tmp_path / "labels")
    (labels / "classes.txt").write_text("\n".join(CLASSES))
    (labels / "2.txt").write_text(f"0 .5 .5 .1 .1\n\n{line}\n")
    with pytest.raises(gd.DataError, match=f"2.txt, line 3: .*{words}"):
        gd.open(pictures, annotations=labels)
    with pytest.warns(DataWarning, match="2.txt"):
        assert [len(one["boxes"]) for one in gd.open(pictures, annotations=labels, on_error="skip")] == [3, 0, 2]


@pytest.mark.filterwarnings("ignore:.*has the splits")
def test_splits_never_take_each_others_labels(pictures, tmp_path):
    write_yolo(tmp_path / "labels" / "train")
    (tmp_path / "labels" / "val").mkdir()
    (tmp_path / "labels" / "val" / "1.txt").write_text("0 .5 .5 .1 .1")
    for labels in (tmp_path / "labels", tmp_path):
        assert_scenes(gd.open(pictures, annotations=labels))
    others = write_pictures(tmp_path / "images" / "test")
    with pytest.raises(gd.DataError, match="none of the pictures, such as"):
        gd.open(others, annotations=tmp_path / "labels")
    with pytest.raises(gd.DataError, match=r"none of the pictures in .*test has a label"):
        gd.open(tmp_path / "images", annotations=tmp_path / "labels")
    with pytest.raises(gd.DataError, match="'0' may be"):
        gd.open(tmp_path / "images", annotations=tmp_path / "labels" / "train")


def test_a_label_without_a_picture_is_named(pictures, tmp_path):
    labels = write_yolo(tmp_path / "labels")
    (labels / "9.txt").write_text("0 .5 .5 .1 .1")
    with pytest.warns(DataWarning, match="such as '9'"):
        assert_scenes(gd.open(pictures, annotations=labels))


def test_wrong_places(pictures, tmp_path):
    for place in (tmp_path / "nothing", pictures):
        with pytest.raises(gd.DataError, match="no COCO JSON file, and no folder with YOLO labels"):
            gd.open(pictures, annotations=place)
    np.save(tmp_path / "0.npy", np.zeros((4, 4)))
    with pytest.raises(ValueError, match="for picture files"):
        gd.open(tmp_path / "0.npy", annotations=write_yolo(tmp_path / "labels"))


def test_on_a_web_server(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    write_yolo(tmp_path / "labels" / "train")
    write_coco(tmp_path / "a.json")
    (tmp_path / "data.yaml").write_text("names: [cat, dog, no]")
    for folder, suffix in ((pictures, "png"), (tmp_path / "labels" / "train", "txt")):
        (folder / f"3.{suffix}").rename(folder / f"3 %#.{suffix}")
    with serving(partial(Handler, directory=tmp_path)) as host:
        site = f"http://me:{PASSWORD}@{host}"
        for images in (f"{site}/images/train", pictures):
            dataset = gd.open(images, annotations=f"{site}/labels/train")
            assert_scenes(dataset)
            assert dataset.fields["classes"].classes == CLASSES
        (pictures / "3 %#.png").rename(pictures / "3.png")
        assert_scenes(gd.open(f"{site}/images/train", annotations=f"{site}/a.json"))


def test_the_cache_that_ultralytics_leaves_is_no_data(pictures, tmp_path):
    write_yolo(tmp_path / "labels" / "train")
    with (tmp_path / "labels" / "train.cache").open("wb") as file:
        np.save(file, {"labels": []})
    assert len(gd.open(tmp_path)) == len(gd.open(pictures))


def test_an_empty_description_is_warned_of(pictures, tmp_path):
    (tmp_path / "data.yaml").touch()
    with pytest.warns(DataWarning, match=r"data\.yaml: it is empty"):
        gd.open(pictures, annotations=write_yolo(tmp_path / "labels" / "train"))
