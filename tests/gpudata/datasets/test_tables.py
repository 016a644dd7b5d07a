"""Tables as parts of joins, as DataFrames, and their labels as classes."""

import datetime

import numpy as np
import pandas as pd
import pytest

import gpudata as gd
from tests.makers.batches import one_batch
from tests.makers.tfrecord import example, write_shard

BY_ID = {"image": "name", "table": "id"}


def images(folder, *names):
    for mark, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, np.full((2, 2), mark))
    return gd.open([folder / name for name in names])


def column(dataset, name):
    return [sample[name] for sample in dataset]


@pytest.mark.parametrize(
    ("files", "ids"),
    [
        (["007.npy", "7.npy", "70.npy"], ["007", "7", "70"]),
        (["007.npy", "08.npy"], [7, 8]),
        (["e\u0301.npy", "\xe8.npy"], ["\xe9", "e\u0300"]),
        (["a.b.npy", "a.c.npy", "a.npy"], ["a.b", "a.c", "a"]),
        (["a.npy", "b.npy", "c.npy"], ["a", "b.npy", "c.JPG"]),
        (["cat/1.npy", "dog/1.npy", "1.npy"], ["cat/1", "dog\\1.npy", "./1.npy"]),
        (["train/cat/1.npy", "train/dog/1.npy"], ["/kaggle/input/cat/1.npy", "/kaggle/input/dog/1.npy"]),
        (["aia_20140101_000012.npy", "aia_20140102_000000.npy"], ["2014-01-01 00:00:12", "2014-01-02"]),
    ],
)
def test_a_name_finds_its_row_however_that_spells_it(tmp_path, files, ids):
    (tmp_path / "t.csv").write_text("id,mark\n" + "".join(f"{ids[at]},{at}\n" for at in range(len(ids))[::-1]))
    joined = gd.join({"image": images(tmp_path, *files), "table": tmp_path / "t.csv"}, on=BY_ID)
    assert [(sample["image"][0, 0], sample["table/mark"]) for sample in joined] == [(at, at) for at in range(len(ids))]


@pytest.mark.parametrize(
    ("files", "ids", "message"),
    [
        (["a.npy", "b.npy"], ["a", "c"], r"1 without a partner in 'table' \(.*b\.npy\).*'image' \(sample 1 .*: 'c'\)"),
        (["a.npy", "b.npy"], ["a", "b", "b"], "'table' has 2 with a duplicate key"),
        (["a.npy", "b.npy"], ["a", "b", ""], "'table' has 1 without a key"),
        (["cat/1.npy", "dog/1.npy"], ["1"], "'image' has 2 with a duplicate key"),
        (["test/1.npy"], ["train/1.npy"], "no samples pair up"),
        (["a.npy"], ["a.b"], "no samples pair up"),
    ],
)
def test_what_has_no_single_partner_is_named(tmp_path, files, ids, message):
    with pytest.raises(gd.DataError, match=message):
        gd.join({"image": images(tmp_path, *files), "table": gd.arrays({"id": ids})}, on=BY_ID)


def test_a_row_serves_many_samples_in_the_order_of_the_first_part():
    frames = gd.arrays({"x": np.zeros((5, 2, 2)), "n": range(5), "star": [7, 5, 7, 6, 5]}, {"x": gd.Image(), "n": "n"})
    stars = gd.arrays({"star": [4, 5, 7], "mass": [0.4, 0.5, 0.7]})
    with pytest.warns(gd.DataWarning, match="made 4 samples and dropped 2"):
        joined = gd.join({"f": frames, "s": stars}, on="star", missing="drop")
    assert (column(joined, "f/n"), column(joined, "s/mass")) == ([0, 1, 2, 4], [0.7, 0.5, 0.7, 0.5])
    assert joined.dropped == {"f": 1, "s": 1}
    assert column(gd.join({"s": stars[1:], "f": frames[[0, 1, 2, 4]]}, on="star"), "f/n") == [1, 4, 0, 2]
    with pytest.raises(gd.DataError, match="duplicate key"):
        gd.join({"f": frames, "g": frames[:2]}, on="star")


def test_names_in_a_column_match_without_their_suffix_too():
    parts = {"a": gd.arrays({"path": ["1.png", "2.png"]}), "b": gd.arrays({"id": [2, 1]})}
    assert column(gd.join(parts, on={"a": "path", "b": "id"}), "b") == [1, 2]


def test_a_data_frame_has_the_values_of_its_file(tmp_path):
    frame = pd.DataFrame(
        {
            "text": ["007", None, "c"],
            "kind": pd.Categorical(["b", "a", None]),
            "count": pd.array([2**53 + 1, None, 3], "Int64"),
            "tame": pd.array([True, False, None], "boolean"),
            "mass": np.float32([0.5, np.nan, 2]),
            "seen": pd.to_datetime(["2024-01-01T01:00+01:00", None, "2024-01-03T00:00+01:00"]),
            "vector": list(np.eye(3)),
        },
        pd.Index(["x", "y", "z"], name="id"),
    )
    frame.to_parquet(tmp_path / "a.parquet")
    dataset, stored = gd.arrays(frame), gd.open(tmp_path / "a.parquet")
    np.testing.assert_equal(list(dataset), list(stored))
    assert column(dataset, "count") == [2**53 + 1, None, 3]
    assert dataset[0]["seen"] == datetime.datetime(2024, 1, 1)
    assert column(gd.arrays(frame[1:], {"mass": gd.Value(default=0)}), "mass") == [0, 2]


@pytest.mark.parametrize(
    ("labels", "options", "classes", "numbers"),
    [
        (["pug", "akita", "pug"], {"classes": True}, ("akita", "pug"), [1, 0, 1]),
        (
            ["pug", "akita"],
            {"classes": ["pug", "collie", "akita"], "dtype": "int8"},
            ("pug", "collie", "akita"),
            [0, 2],
        ),
        ([10, 9, 10], {"classes": True}, ("9", "10"), [1, 0, 1]),
        ([1, 0], {"classes": ["no", "yes"]}, ("no", "yes"), [1, 0]),
        (["b", "", None], {"classes": True, "default": -1}, ("b",), [0, -1, -1]),
        (["b", None], {"classes": True, "default": "a"}, ("a", "b"), [1, 0]),
        ([["b", "a"], ["c", "b"]], {"classes": True}, ("a", "b", "c"), [[1, 0], [2, 1]]),
    ],
)
def test_labels_become_the_numbers_of_their_classes(labels, options, classes, numbers):
    dataset = gd.arrays({"breed": labels}, {"label": gd.Value("breed", **options)})
    assert dataset.fields["label"].classes == classes
    found = one_batch(dataset)["label"]
    assert (found.tolist(), found.dtype) == (numbers, options.get("dtype", "int64"))


def test_the_labels_of_records_are_numbered_and_can_be_ordered_anew(tmp_path):
    shard = write_shard(tmp_path / "a.tfrecord", [example({"breed": name}) for name in ("pug", "akita", "pug")])
    dataset = gd.open(shard, {"breed": gd.Value(classes=True)})
    assert column(dataset, "breed") == [1, 0, 1]
    assert len(dataset.where("breed == 'pug'")) == 2
    assert column(dataset.select({"breed": gd.Value(classes=["pug", "akita"])}), "breed") == [0, 1, 0]


def test_a_label_outside_the_classes_is_named():
    with pytest.raises(gd.DataError, match=r"sample 1 .*'Pug', which is none of its classes\. Did you mean 'pug'"):
        one_batch(gd.arrays({"breed": ["pug", "Pug"]}, {"breed": gd.Value(classes=["pug"])}))
    for classes in ("pug", ["pug", "pug"]):
        with pytest.raises((TypeError, ValueError), match="classes"):
            gd.arrays({"breed": ["pug"]}, {"breed": gd.Value(classes=classes)})
