import numpy as np
import pytest

import gpudata as gd
from gpudata.datasets.base import Reading
from tests.gpudata.datasets.making import read

PIXELS = np.arange(4 * 5 * 6 * 3, dtype=np.uint16).reshape(4, 5, 6, 3)


def test_fields_are_values_until_declared():
    stored = {"x": PIXELS[:2], "n": [1, 2.5], "b": [b"a\0", None], "s": np.array(["a", "bc"]), "r": [[], [1, 2]]}
    dataset = gd.arrays(stored)
    assert list(map(str, dataset.fields.values())) == [
        "value uint16 5x6x3",
        "value float64",
        "value bytes",
        "value bytes",
        "value int64 ?",
    ]
    np.testing.assert_equal(list(dataset), [{name: values[k] for name, values in stored.items()} for k in (0, 1)])
    assert dataset[0]["r"].dtype == np.int64


@pytest.mark.parametrize("declared", [gd.Value(), gd.Image()])
@pytest.mark.parametrize(
    "stored",
    [
        PIXELS,
        PIXELS.astype(">u2"),
        np.asfortranarray(PIXELS),
        PIXELS[::-1, :, ::-1],
        list(PIXELS),
        [*PIXELS[:3], PIXELS[3, :2]],
    ],
)
def test_any_layout_reads_into_memory_of_its_own(stored, declared):
    for sample, index in zip(read(gd.arrays({"x": stored}, {"x": declared}), [3, 1, 1]), (3, 1, 1), strict=True):
        np.testing.assert_array_equal(sample["x"], stored[index])
        assert sample["x"].dtype == np.uint16
        assert not np.shares_memory(sample["x"], stored[index])


def test_objects_are_copied_too():
    stored = [{"tags": ["a"]}]
    gd.arrays({"x": stored})[0]["x"]["tags"].clear()
    assert stored == [{"tags": ["a"]}]


def test_a_memmap_is_read_where_it_lies(tmp_path):
    np.save(tmp_path / "x.npy", PIXELS)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    dataset = gd.arrays({"x": mapped}, {"image": gd.Image("x"), "value": "x"})
    columns = dataset.read(np.array([2]), ["image", "value"], Reading())
    assert np.shares_memory(columns["image"].images, mapped)
    assert type(columns["value"]) is np.ndarray
    assert columns["value"].flags.writeable
    np.testing.assert_equal(dataset[2], {"image": PIXELS[2], "value": PIXELS[2]})


def test_wrong_calls():
    with pytest.raises(ValueError, match="'x' has 4, 'y' has 1"):
        gd.arrays({"x": PIXELS, "y": [1]})
    for wrong in (PIXELS, {}, {"x": 3}, {"x": "abc"}, {"x": np.float32(1)}, {"x": np.ma.masked_less([1, 2], 2)}):
        with pytest.raises(TypeError):
            gd.arrays(wrong)
