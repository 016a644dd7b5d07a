import pickle

import numpy as np
import pytest

import gpudata as gd
from gpudata.datasets.base import Reading
from gpudata.datasets.columns import raster_as_array
from indexers.base.arena import Arena
from tests.makers.batches import one_batch
from tests.makers.sources import read

PIXELS = np.arange(4 * 5 * 6 * 3, dtype=np.uint16).reshape(4, 5, 6, 3)


def test_fields_are_values_until_declared():
    stored = {"x": PIXELS[:2], "n": [1, 2.5], "b": [b"a\0", None], "s": np.array(["a", "bc"]), "r": [[], [1, 2]]}
    dataset = gd.arrays(stored)
    assert list(map(str, dataset.fields.values())) == [
        "value uint16 5x6x3",
        "value float64",
        "value bytes",
        "value text",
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


class OnDisk:
    """Like an array of h5py's or netCDF4's. It counts the values that are read."""

    def __init__(self, values):
        self._values, self.shape, self.dtype, self.count = values, values.shape, values.dtype, 0

    def __getitem__(self, key):
        self.count += self._values[key].size
        return self._values[key].copy()

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("it is read whole")


@pytest.mark.parametrize("axes", ["HWC", "CHW"])
@pytest.mark.parametrize("as_list", [False, True])
def test_of_an_array_on_disk_only_the_crop_is_read(as_list, axes):
    values = (PIXELS if axes == "HWC" else PIXELS.transpose(0, 3, 1, 2)).astype(">u2")
    stored = list(map(OnDisk, values)) if as_list else [OnDisk(values)]
    dataset = gd.arrays({"x": stored if as_list else stored[0]}, {"x": gd.Image(axes=axes)})
    assert sum(one.count for one in stored) == 0
    column = dataset.read(np.array([3, 1]), ["x"], Reading())["x"]
    (part,) = column.read(np.array([1]), np.array([[1, 2, 3, 4]]), Arena())
    rasters = part.decode(Arena())
    assert np.array_equal(raster_as_array(rasters.table[0].tolist(), (3, 4, 3), column.dtype), PIXELS[1, 1:4, 2:6])
    assert sum(one.count for one in stored) == 3 * 4 * 3
    np.testing.assert_equal(read(dataset.select({"x": gd.Value()}), [3, 1, 1]), [{"x": values[k]} for k in (3, 1, 1)])


def test_masked_floats_become_nan():
    masked = np.ma.masked_equal([[1.0, 9], [9, 2]], 9)
    for stored in (masked, OnDisk(masked), [masked[0], masked[1]]):
        np.testing.assert_equal([sample["x"] for sample in gd.arrays({"x": stored})], [[1, np.nan], [np.nan, 2]])


def test_hdf5(tmp_path):
    h5py = pytest.importorskip("h5py")
    expected = {"x": PIXELS, "y": [3, 1, 2, 0], "s": [b"a", b"bc", b"", b"d"], "r": [[1], [2, 3], [], [4]]}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(x=PIXELS, y=expected["y"], s=np.array(expected["s"], h5py.string_dtype()))
        file.create_dataset("r", (4,), h5py.vlen_dtype("i2"))[:] = [np.int16(one) for one in expected["r"]]
    with h5py.File(tmp_path / "a.h5") as file:
        dataset = gd.arrays(dict(file))
        assert str(dataset.fields["r"]) == "value int16 ?"
        pickled = pickle.dumps(dataset)
    with pytest.raises(Exception, match="must stay open"):
        dataset[0]
    samples = read(pickle.loads(pickled), [3, 0, 1])
    np.testing.assert_equal(samples, [{name: values[k] for name, values in expected.items()} for k in (3, 0, 1)])


def test_a_list_of_text_arrays_keeps_their_dtype_and_shape():
    field = gd.arrays({"x": [np.array(["a", "bcd"]), np.array(["e", "f"])]}).fields["x"]
    assert (field.dtype, field.shape) == ("U3", (2,))


@pytest.mark.parametrize("make", [lambda ids: gd.arrays({"data": ids}), gd.source])
@pytest.mark.parametrize(
    "ids", [[2**63 + 1, 5], [True, 5, 2**63 + 1], [5, 2**64 - 1], [[2**63 + 1, 5], [6, 7]], [[5], [2**63 + 1, 5]]]
)
def test_64_bit_ids_are_not_rounded(make, ids):
    whole = make(ids)
    assert [np.asarray(sample["data"]).tolist() for sample in read(whole)] == ids
    for dataset in (whole, gd.concat([whole[:1], whole[1:]])):
        batch = one_batch(dataset, ragged=isinstance(ids[0], list))
        assert [np.asarray(one).tolist() for one in batch["data"]] == ids


def test_integers_that_no_dtype_holds_are_not_rounded():
    for ids in ([2**63 + 1, -1], [2**70 + 1, 1], [[2**63 + 1], [-1, 2]]):
        assert [sample["data"] for sample in gd.arrays({"data": ids})] == ids
    with pytest.raises(ValueError, match="no dtype holds both"):
        gd.arrays({"a": [2**63 + 1], "b": [-1]}, {"both": gd.Value(["a", "b"])})


def test_two_fields_may_read_the_same_bytes_in_different_orders():
    fields = {order: gd.Image("raw", dtype=f"{order}u2", shape=(1, 1)) for order in "<>"}
    assert {name: image.item() for name, image in gd.arrays({"raw": [b"\0\1"]}, fields)[0].items()} == {
        "<": 256,
        ">": 1,
    }


def test_strings_from_a_source_are_called_text():
    fields = gd.source([{"name": "a", "blob": b"a"}]).fields
    assert [str(field) for field in fields.values()] == ["value text", "value bytes"]
