import numpy as np
import pytest

import gpudata as gd
from gpudata.datasets.base import Reading
from indexers.base.arena import Arena
from tests.makers.sources import marks, png, read, write_fits, write_npy


def images(values, shape=(4, 6), dtype="float32", declared=gd.Image()):  # noqa: B008
    return gd.arrays({"data": np.array([np.full(shape, value, dtype) for value in values])}, {"data": declared})


def test_any_order_across_formats(tmp_path):
    parts = [gd.open(write_fits(tmp_path / "f", [{}] * 2)), images([2], (3, 3)), images([9])[:0], images([3, 4])]
    dataset = gd.concat([gd.concat(parts), gd.open(write_npy(tmp_path / "n", {"a.npy": 5, "b.npy": 6}))])
    order = [6, 0, 3, 2, 5, 1, 4, 0]
    assert marks(dataset[order]) == order
    assert dataset.fields["data"].shape == (None, None)
    assert dataset[2]["data"].shape == (3, 3)
    assert dataset.origin(6, "data", Reading()).path.endswith("b.npy")


def test_values_of_every_sort():
    a = gd.arrays({"n": [1, 2], "s": [b"a", b"b"], "r": [[1], [2, 3]]})
    b = gd.arrays({"r": np.array([[4, 5, 6]]), "n": [3], "s": [b"c"]})
    np.testing.assert_equal(read(gd.concat([a, b]), [2, 0, 1]), [b[0], a[0], a[1]])


def test_frames_stay_together():
    dataset = gd.concat([gd.windows(images([0, 1, 2]), 2), gd.windows(images([7, 8]), 2)])
    assert [sample["data"][:, 0, 0].tolist() for sample in read(dataset, [1, 2, 0])] == [[1, 2], [7, 8], [0, 1]]


def test_regions_are_read_late_from_their_own_parts(tmp_path):
    shape = (512, 256)
    parts = [gd.open(write_npy(tmp_path / str(k), {"a.npy": k, "b.npy": k + 1}, shape)) for k in (0, 2)]
    reading = Reading()
    pixels = gd.concat(parts).read(np.array([3, 0, 1, 2]), ["data"], reading)["data"]
    assert reading.nbytes == 0
    rows, regions = np.array([2, 0, 1]), np.tile([0, 0, *shape], (3, 1))
    assert [stored.picks.tolist() for stored in pixels.read(rows, regions, Arena())] == [[0, 2], [1]]
    out = np.empty((3, *shape), np.float32)
    assert pixels.read_into(rows, regions, out, Arena()) == out.nbytes
    assert [np.unique(image).tolist() for image in out] == [[1], [3], [0]]


def test_keywords_are_absent_from_parts_without_them(tmp_path):
    parts = [gd.open(write_fits(tmp_path / str(k), [{"X": value}])) for k, value in enumerate((1, 2.5))]
    dataset = gd.concat([*parts, images([7])])
    assert [sample["x"] for sample in read(dataset.select({"x": "header/X"}))] == [1, 2.5, None]
    assert marks(dataset.where("X is None")) == [7]


def test_names_survive_for_a_join(tmp_path):
    parts = [gd.open(write_npy(tmp_path / name, {f"{name}.npy": k})) for k, name in enumerate("ba")]
    joined = gd.join({"x": gd.concat(parts)[::-1], "y": write_npy(tmp_path / "y", {"a.npy": 10, "b.npy": 0})})
    assert (marks(joined, "x"), marks(joined, "y")) == ([1, 0], [10, 0])


def test_pictures_can_still_be_declared_anew():
    encoded = [png(np.full((2, 2), k, np.uint8), palette=True) for k in (3, 4)]
    dataset = gd.concat([gd.arrays({"p": [one]}, {"p": gd.Image()}) for one in encoded])[::-1]
    assert marks(dataset.select({"p": gd.Mask()}), "p") == [4, 3]
    assert [sample["p"] for sample in read(dataset.select({"p": gd.Value()}))] == encoded[::-1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (gd.arrays({"x": [1]}), r"has the fields \['data'\], but dataset 1 has \['x'\]"),
        (images([1], dtype="uint8"), "image float32 4x6 and image uint8 4x6"),
        (images([1], (5, 6, 3)), "4x6 and image float32 5x6x3"),
        (images([1], declared=gd.Mask()), "and mask"),
    ],
)
def test_fields_must_agree(other, message):
    with pytest.raises(ValueError, match=message):
        gd.concat([images([1]), other])


def test_shapes_of_values_must_agree():
    with pytest.raises(ValueError, match="float64 3 and value float64 4"):
        gd.concat([gd.arrays({"x": np.zeros((1, length))}) for length in (3, 4)])


def test_classes_must_agree(tmp_path):
    for name in ("a/cat", "a/dog", "b/dog", "b/eel"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.png").write_bytes(png(np.zeros((2, 2), np.uint8)))
    with pytest.raises(ValueError, match="same classes="):
        gd.concat([gd.open(tmp_path / part) for part in "ab"])
    dataset = gd.concat([gd.open(tmp_path / part, classes=["cat", "dog", "eel"]) for part in "ab"])
    assert marks(dataset, "label") == [0, 1, 1, 2]


@pytest.mark.parametrize("wrong", [[], ["folder/"], images([1])])
def test_it_takes_a_list_of_datasets(wrong):
    with pytest.raises(TypeError, match="list of datasets"):
        gd.concat(wrong)


def test_pictures_are_reduced_only_if_every_part_allows_it():
    exact, reduced = (
        gd.arrays({"i": [png(np.zeros((2, 2, 3), np.uint8))]}, {"i": gd.Image(reduce=r)}) for r in (False, True)
    )
    assert [gd.concat([reduced, other]).fields["i"].reduce for other in (exact, reduced)] == [False, True]
