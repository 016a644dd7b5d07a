import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import gpudata as gd
from indexers.base.arena import Arena
from indexers.base.axes import CHW, HWC
from indexers.base.errors import DataError, DataWarning
from indexers.formats import npy
from tests.makers.arrays import assert_crop, assert_same, column, crops, open_files, regions_in

SAVERS = [np.savez, np.savez_compressed]


def ramp(shape, dtype="f4", order="C"):
    return np.asarray(np.arange(np.prod(shape)).reshape(shape), order=order).astype(dtype)


def saved(folder, *contents, **options):
    paths = [folder / f"{number}.npy" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    return open_files(npy, paths, **options)


def by_hand(header, data=b""):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + data


@pytest.mark.filterwarnings("ignore:Stored array in format")
@given(
    arrays.arrays(arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.sampled_from("CF"),
    st.sampled_from([None, (2, 0), (3, 0)]),
)
def test_any_array_loads_as_numpy_saved_it(tmp_path, array, order, version):
    with open(tmp_path / "a.npy", "wb") as stream:
        np.lib.format.write_array(stream, np.asarray(array, order=order), version)
    native = array.astype(array.dtype.newbyteorder("="))
    table = open_files(npy, [tmp_path / "a.npy"] * 2)
    found = column(table).load()
    assert (found.dtype, found.shape, found.tobytes()) == (native.dtype, (2, *array.shape), native.tobytes() * 2)
    assert (table.features["data"].dtype, table.features["data"].shape) == (native.dtype, array.shape)
    if array.ndim and len(array):
        assert column(open_files(npy, [tmp_path / "a.npy"], rows=True)).load().tobytes() == native.tobytes()


@given(
    arrays.array_shapes(min_dims=2, max_dims=4, max_side=21),
    st.sampled_from(["?", "u1", ">i2", "<f2", ">f4", "<u4", ">f8"]),
    st.sampled_from("CF"),
    st.booleans(),
    st.data(),
)
def test_any_region_in_any_order(tmp_path, shape, dtype, order, channels_first, data):
    array = np.asarray(np.random.default_rng(0).integers(0, 99, shape), dtype, order=order)
    region = data.draw(regions_in(*(shape[-2:] if channels_first else shape[:2])))
    assert_crop(saved(tmp_path, array), 0, array, region, channels_first)
    stack = np.asarray(np.stack([array[::-1], array], dtype=dtype), order=order)
    assert_crop(saved(tmp_path, stack, rows=True), 1, array, region, channels_first)


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize("width", [1030, 5000])
def test_large_images_cross_strips_and_crops_read_only_their_rows(tmp_path, dtype, width):
    array = ramp((2**20 // width + 9, width), dtype)
    table = saved(tmp_path, array)
    for region in [(0, 0, *array.shape), (3, 7, 100, 50), (1, 1, len(array) - 1, width - 1)]:
        assert_crop(table, 0, array, region)
    nbytes = crops(column(table).pixels(CHW), [0], [(3, 7, 100, 50)])[1]
    assert 100 * 50 * 4 <= nbytes <= 100 * (50 if width == 5000 else width) * 4


def test_one_batch_mixes_sizes_byte_orders_and_axis_orders(tmp_path):
    images = [ramp((5, 9), "<i2"), ramp((7, 6), ">i2"), ramp((6, 8), ">i2", "F")]
    table = saved(tmp_path, *images)
    assert (table.features["data"].kind, table.features["data"].shape) == ("image", (None, None))
    assert column(table).shapes() == [(5, 9), (7, 6), (6, 8)]
    found, _ = crops(column(table).pixels(HWC), [2, 0, 1], [(1, 2, 3, 4)] * 3)
    for crop, row in zip(found, [2, 0, 1], strict=True):
        assert_same(crop[0], images[row][1:4, 2:6])
        assert_same(column(table).load()[row], images[row])


def test_a_python_2_header_with_unaligned_data(tmp_path):
    array = ramp((2, 3), "<f8")
    table = saved(
        tmp_path, by_hand("{'descr':'<f8','fortran_order':False,'shape':(2L, 3L)}\n", array.tobytes() + b"xx")
    )
    assert_crop(table, 0, array, (0, 1, 2, 2))


def test_rows_span_files_of_unequal_length(tmp_path):
    parts = [ramp((3, 4)), ramp((0, 4)), ramp((1100, 4), order="F") + 50]
    table = saved(tmp_path, *parts, rows=True)
    assert (len(table), table.features["data"].kind, table.place(4)) == (1103, "value", "row 1")
    assert_same(column(table, indices=[1102, 0, 3]).load(), np.concatenate(parts)[[1102, 0, 3]])


def test_an_array_without_axes_has_no_rows(tmp_path):
    with pytest.raises(DataError, match=r"1\.npy: .*no rows"):
        saved(tmp_path, ramp((3,)), np.float32(1), rows=True)
    table = saved(tmp_path, ramp((3,)), np.float32(1), rows=True, skip_bad=True)
    assert (len(table), len(table.damage)) == (3, 1)


def test_the_odd_file_is_named(tmp_path):
    table = saved(tmp_path, ramp((2, 2, 3), "f8"), ramp((2, 2, 3)), ramp((2, 2, 3)), ramp((2, 2, 4)), ramp((5,)))
    for read in (lambda arrays: arrays.load(), lambda arrays: arrays.pixels(HWC)):
        with pytest.raises(DataError, match=r"0\.npy: the array is float64, but most are float32"):
            read(column(table, indices=[1, 0]))
    with pytest.raises(DataError, match=r"3\.npy: .*4 channels, but most have 3"):
        column(table, indices=[3]).pixels(HWC)
    with pytest.raises(DataError, match=r"4\.npy: .*shape \(5,\) is not an image"):
        column(table, indices=[4]).pixels(HWC)


def test_strings_of_unequal_length_are_one_feature(tmp_path):
    assert column(saved(tmp_path, np.array("a"), np.array("b"), np.array("long"))).load().tolist() == ["a", "b", "long"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (by_hand("{'descr':'<f4','fortran_order':False,'shape':(9,)}", bytes(8)), "expected 96 bytes.*found 68"),
        (by_hand("{'descr':'<f4','fortran_order':False,'shape':(9,)}")[:30], "cut short in its header"),
        (by_hand("{'descr':'<f4','fortran_order':False,'shape':(-1,)}"), "header is damaged"),
        (by_hand("__import__('os').abort()"), "header is damaged"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "over the limit.*GPUDATA_MAX_HEADER_BYTES"),
        (b"\x93NUMPY\7\0\0\0\0\0", "version 7.0"),
        (b"PK\3\4" + bytes(99), "cut short or damaged"),
        (np.array([{}]), "pickled"),
    ],
)
def test_refusals(tmp_path, content, cause):
    with pytest.raises(DataError, match=rf"0\.npy: .*{cause}"):
        saved(tmp_path, content)


def test_a_file_that_shrinks_is_an_error(tmp_path):
    pixels = column(saved(tmp_path, ramp((64, 64)))).pixels(CHW)
    os.truncate(tmp_path / "0.npy", 200)
    with pytest.raises(DataError, match=r"0\.npy: the file shrank"):
        pixels.read_into(np.array([0]), np.array([[9, 0, 8, 8]]), np.empty((1, 8, 8), "f4"), Arena())


def test_a_region_must_fit_its_image_and_its_output(tmp_path):
    pixels = column(saved(tmp_path, ramp((8, 8)))).pixels(CHW)
    with pytest.raises(ValueError, match="outside"):
        crops(pixels, [0], [(1, 0, 8, 8)])
    with pytest.raises(ValueError, match="do not fill"):
        pixels.read_into(np.array([0]), np.array([[0, 0, 8, 8]]), np.empty((1, 4, 4), "f4"), Arena())


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize("order", "CF")
def test_members_are_values_that_can_be_seen_as_images(tmp_path, save, order):
    x, y = ramp((4, 6, 7), ">i2", order), ramp((4,), "i8")
    save(tmp_path / "a.npz", x=x, y=y)
    table = open_files(npy, [tmp_path / "a.npz"])
    assert {name: feature.kind for name, feature in table.features.items()} == {"x": "value", "y": "value"}
    assert_same(column(table, "x").load()[0], x)
    for channels_first in (True, False):
        assert_crop(table, 0, x, (1, 2, 3, 4), channels_first, "x")
    table = open_files(npy, [tmp_path / "a.npz"] * 2, rows=True)
    for one in (table, pickle.loads(pickle.dumps(table))):
        assert_same(column(one, "y", [7, 0, 2]).load(), y[[3, 0, 2]])
        assert_crop(one, 6, x[2], (1, 2, 3, 4), name="x")


def test_an_absent_member_is_none(tmp_path):
    np.savez(tmp_path / "a.npz", x=1, y=2)
    np.savez(tmp_path / "b.npz", x=3)
    assert column(open_files(npy, [tmp_path / "b.npz", tmp_path / "a.npz"]), "y") == [None, 2]


def test_members_that_cannot_be_features_are_left_out_with_a_warning(tmp_path):
    np.savez(tmp_path / "a.npz", x=ramp((5, 9)), notes=np.array([{}]))
    np.savez(tmp_path / "b.npz", mean=ramp((9,)), x=ramp((5, 9)), version=1)
    with pytest.warns(DataWarning, match="pickled.*: notes"):
        assert list(open_files(npy, [tmp_path / "a.npz"]).features) == ["x"]
    with pytest.warns(DataWarning, match="rows.*: mean, version"):
        assert len(open_files(npy, [tmp_path / "b.npz"], rows=True)) == 5


@pytest.mark.parametrize("save", SAVERS)
def test_a_flipped_bit_in_a_member_is_found(tmp_path, save):
    save(path := tmp_path / "a.npz", x=np.random.default_rng(0).integers(0, 256, 9000, np.uint8))
    data = bytearray(path.read_bytes())
    data[5000] ^= 4
    path.write_bytes(data)
    table = open_files(npy, [path])
    for read in (column(table, "x").load, column(table, "x").load, lambda: table.check_sums(0)):
        with pytest.raises(DataError, match=r"a\.npz, member 'x': .*(damaged|cut short)"):
            read()


def test_an_archive_past_the_limit_or_without_arrays_is_refused(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(1000))
    monkeypatch.setenv("GPUDATA_MAX_EXPANDED_BYTES", "7999")
    with pytest.raises(DataError, match="8,000 decompressed bytes is over the limit"):
        open_files(npy, [tmp_path / "a.npz"])
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("a.txt", "")
    with pytest.raises(DataError, match="no npy array"):
        open_files(npy, [tmp_path / "b.zip"])


def test_indexing_needs_neither_numba_nor_astropy():
    code = (
        "import sys, indexers.formats.npy, indexers.formats.fits; assert not {'numba', 'astropy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_members_that_are_wanted_set_the_rows(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=ramp((60, 6)), y_train=np.arange(60), x_test=ramp((10, 6)), y_test=range(10))
    dataset = gd.open(tmp_path, {"x": gd.Value("x_test"), "y": "y_test"}, rows=True)
    assert (len(dataset), dataset[7]["y"]) == (10, 7)
    assert_same(dataset[7]["x"], ramp((10, 6))[7])
    with pytest.raises(DataError, match=r"a\.npz: .*equal numbers of rows \(y_train: 60, x_test: 10\)"):
        gd.open(tmp_path, ["x_test", "y_train"], rows=True)
