import warnings

import numpy as np
import pytest

import gpudata as gd
from indexers.base.arena import Arena
from indexers.base.errors import DataError, DataWarning
from indexers.contract import Options
from indexers.index.opening import open_table
from tests.makers.decoding import encode, noise

PNG = encode(noise(4, 6), "PNG")


@pytest.fixture
def labels(tmp_path):
    """The classes and labels of a source with one picture in each of some folders."""

    def read(*folders, classes=None):
        for folder in folders:
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / "x.png").write_bytes(PNG)
        table = open_table([tmp_path / folder / "x.png" for folder in folders], Options({"classes": classes})).table
        if "label" not in table.features:
            return None
        column = table.read(np.arange(len(table)), ["label"], Arena())[0]["label"]
        assert column.dtype == np.int64
        return table.features["label"].classes, column.tolist()

    return read


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["dog", "cat"], (("cat", "dog"), [1, 0])),
        (["cat/images", "dog/images", "dog/more/deep", "dog"], (("cat", "dog"), [0, 1, 1, 1])),
        (["train/cat", "train/dog", "val/dog"], (("cat", "dog"), [0, 1, 1])),
        (["car", "train"], (("car", "train"), [0, 1])),
        (["train", "val"], None),
        (["train/images", "val/images"], None),
        (["train/train", "test/test"], None),
        (["train/train_images", "test1/test1/test"], None),
        (["seg_train/seg_train/cat", "seg_train/seg_train/dog", "seg_test/seg_test/dog"], (("cat", "dog"), [0, 1, 1])),
        (["train/train/cat", "train/train/dog", "test/cat", "test/dog"], (("cat", "dog"), [0, 1, 0, 1])),
        (["train/car", "train/train", "test/car", "test/train"], (("car", "train"), [0, 1, 0, 1])),
        (["cat"], None),
        ([".", "more"], None),
    ],
)
def test_class_folders(labels, folders, expected):
    assert labels(*folders) == expected


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["cat", "dog"], [2, 0]),
        (["cat"], [2]),
        (["cat/a", "cat/b"], [2, 2]),
        (["east/cat", "east/dog", "west/cat", "west/dog"], [2, 0, 2, 0]),
        (["dog/cat", "dog/dog"], [2, 0]),
    ],
)
def test_given_classes_fix_the_numbers(labels, folders, expected):
    assert labels(*folders, classes=("dog", "eel", "cat")) == (("dog", "eel", "cat"), expected)


def test_wrong_classes(labels):
    with pytest.raises(DataError, match=r"cats/x.png: its folder 'cats' is not among the classes. Did you mean 'cat'"):
        labels("dog", "cats", classes=("cat", "dog"))
    with pytest.raises(ValueError, match="once"):
        labels("cat", classes=("cat", "cat"))


def test_doubtful_layouts_are_warned_of(labels):
    with pytest.warns(DataWarning, match="beside its class folders"):
        assert labels(".", "cat", "dog") is None
    with pytest.warns(DataWarning, match="such as 'east'.*such as 'cat'"):
        labels("east/cat", "east/dog", "west/cat", "west/dog")


def test_files_come_as_they_are_whatever_their_names(tmp_path):
    files = {
        "a.JPEG": PNG,
        "b": encode(noise(4, 9, 3), "JPEG", icc_profile=bytes(200_000)),
        "c é.tif": encode(noise(4, 2000), "TIFF", compression="tiff_lzw"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    table = open_table(tmp_path, Options()).table
    feature = table.features["image"]
    assert (feature.kind, feature.dtype, feature.shape) == ("picture", np.uint8, (4, None, 3))
    columns, nbytes = table.read(np.array([2, 0, 1]), ["image"], Arena())
    assert columns["image"].tolist() == [files["c é.tif"], PNG, files["b"]]
    assert nbytes == sum(map(len, files.values()))
    assert columns["image"].blame(1, "cause", "advice").path == str(tmp_path / "a.JPEG")


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (PNG[:20], "truncated"), (b"<html>", "HTML")])
def test_a_bad_picture_is_an_error_or_skipped(tmp_path, content, cause):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "b.jpg").write_bytes(content)
    with pytest.raises(DataError, match=f"b.jpg: .*{cause}"):
        open_table(tmp_path, Options())
    indexed = open_table(tmp_path, Options(skip_bad=True))
    assert (len(indexed.table), len(indexed.damage)) == (1, 1)


def plant(top, *names):
    """A name that ends in a slash is an empty folder, one with a suffix is that file, and another has a picture."""
    for name in names:
        path = top / name if "." in name or name.endswith("/") else top / name / "x.png"
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            path.write_bytes(PNG)


def numbered(source, **options):
    """The label of each class that a source has pictures of."""
    dataset = gd.open(source, **options)
    if "label" not in dataset.fields:
        return None
    return {dataset.fields["label"].classes[sample["label"]]: int(sample["label"]) for sample in dataset}


@pytest.mark.parametrize(
    ("names", "source", "expected"),
    [
        (["a", "license", "notice", "x.log/y.png"], "", {"a": 0, "license": 1, "notice": 2, "x.log": 3}),
        (["a", "license"], "*", {"a": 0, "license": 1}),
        (["a", "b/", "c"], "", {"a": 0, "c": 2}),
        (["a", "b/.gitkeep", "b/Thumbs.db", "b/images/", "c"], "*/*.png", {"a": 0, "c": 2}),
        (["a", "b/x.jpg", "c"], "**/*.png", {"a": 0, "c": 2}),
        (["a", "annotations/a.json", "__MACOSX/a", ".cache/", "c"], "", {"a": 0, "c": 1}),
        (["a", "b", "c"], "[ac]", {"a": 0, "c": 1}),
        (["images", "outputs/"], "", None),
        (["train_station", "test_tube"], "", {"test_tube": 0, "train_station": 1}),
        (["train/a", "train/b", "train/c", "val/a", "val/c"], "val", {"a": 0, "c": 2}),
        (["train/a", "train/b", "train/c", "val/a", "val/c"], "train/../val/*/*.png", {"a": 0, "c": 2}),
        (["train/a", "train/b", "val/b"], "val", {"b": 1}),
        (["train/a", "train/b", "val/b"], "val/b", None),
        (["train/a", "train/b", "val/b"], "val/b/x.png", None),
        (["seg_train/images/a", "seg_train/images/b", "seg_test/images/b"], "seg_test", {"b": 1}),
        (["train2017/b", "train2017/c", "val2017/a", "val2017/c"], "val2017", {"a": 2, "c": 1}),
        (["train2017/b", "train2017/c", "val2017/a", "val2017/c"], "train2017", {"b": 0, "c": 1}),
        (["val/a", "val/c", "test/b", "test/c"], "val", {"a": 0, "c": 2}),
        (["train/b", "train/d", "test/a", "test/c"], "test", {"a": 0, "c": 1}),
        (["train/train/a", "train/train/b", "test/test/b"], "test/test", {"b": 1}),
        (["train/a", "train/b", "val/a", "test_hard/b"], "test_hard", {"b": 1}),
        (["train_images/a", "train_images/b", "val/b", "test/b"], "val", {"b": 1}),
        (["train/a", "train/b", "holdout/b"], "holdout", {"b": 1}),
        (["n2_train/b", "n2_train/c", "n2_val/c", "n3_train/a", "n3_train/b"], "n2_train", {"b": 0, "c": 1}),
        (["n2_train/b", "n2_train/c", "n2_val/c", "n3_train/a", "n3_train/b"], "n2_val", {"c": 1}),
        (["2019_train/a", "2019_train/b", "2020_test/b"], "2020_test", {"b": 1}),
        (["x_train/a", "x_train/b", "y_test/b", "y_test/c"], "y_test", {"b": 0, "c": 1}),
        (["train/a", "train/b", "test/unknown"], "test", None),
    ],
)
def test_a_class_has_one_number(tmp_path, names, source, expected):
    plant(tmp_path, *names)
    assert numbered(tmp_path / source) == expected


def test_a_list_of_a_splits_files_has_the_numbers_of_all_splits(tmp_path):
    plant(tmp_path, "train/a", "train/b", "train/c", "val/a", "val/c")
    assert numbered(sorted(tmp_path.glob("val/*/*"))) == {"a": 0, "c": 2}
    assert numbered([tmp_path / "train/a", tmp_path / "train/c"]) == {"a": 0, "c": 1}


def test_a_class_whose_pictures_are_all_left_out_keeps_its_number(tmp_path):
    plant(tmp_path, "a", "b", "c")
    (tmp_path / "b/x.png").write_bytes(PNG[:20])
    with pytest.warns(DataWarning, match="left out"):
        assert numbered(tmp_path, on_error="skip") == {"a": 0, "c": 2}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train2017", "val2017", "unlabeled2017"], None),
        (["train", "test", "extra"], None),
        (["train/b", "train/c", "val/a", "val/c"], {"a": 2, "b": 0, "c": 1}),
    ],
)
def test_splits_are_no_classes_and_mix_only_with_a_warning_or_a_list(tmp_path, names, expected):
    plant(tmp_path, *names)
    with pytest.warns(DataWarning, match="has the splits .*train.* which make one dataset"):
        assert numbered(tmp_path) == expected
    with warnings.catch_warnings(action="error"):
        assert numbered(list(tmp_path.iterdir())) == expected
