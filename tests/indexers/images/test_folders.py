import numpy as np
import pytest

from indexers.arena import Arena
from indexers.errors import DataError, DataWarning
from indexers.indexing.opening import open_table
from indexers.table import Options
from tests.indexers.images.decoding import encode, noise

PNG = encode(noise(4, 6), "PNG")


@pytest.fixture
def labels(tmp_path):
    """The classes and labels of a source with one picture in each of some folders."""

    def read(*folders, classes=None):
        for folder in folders:
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / "x.png").write_bytes(PNG)
        table = open_table([tmp_path / folder / "x.png" for folder in folders], Options(classes=classes)).table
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
