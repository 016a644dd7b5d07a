"""HDF5 files give what h5py gives."""

import pickle

import h5py
import numpy as np
import pytest

import gpudata as gd
from indexers.base.errors import DataError, DataWarning
from indexers.formats.chunked import series, steps
from indexers.storage.files import FileSet
from tests.makers.batches import coordinates, noise, one_batch
from tests.makers.chunked import assert_crops, hdf5
from tests.makers.exports import picture

CHUNKS = {"chunks": (2, 2, 7, 9)}


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {}),
        (">i2", {}),
        ("u1", CHUNKS),
        ("f4", CHUNKS | {"compression": "gzip", "shuffle": True}),
        (">u2", CHUNKS | {"compression": "gzip", "shuffle": True, "fletcher32": True}),
        ("f8", CHUNKS | {"compression": "lzf", "shuffle": True}),
        ("u1", {"chunks": (1, 3, 7, 9), "fletcher32": True}),
        ("u1", CHUNKS | {"compression": "lzf"}),  # which gives up on noise, and stores it as it is
    ],
)
def test_common_filters_are_decoded_in_compiled_code(tmp_path, dtype, options):
    values, axes = noise((3, 7, 20, 11), dtype), "HWC" if dtype in ("u1", ">i2") else "CHW"
    assert assert_crops(hdf5(tmp_path / "a.h5", {"x": values}, **options), values, axes, 6)["fallbacks"] == {}


def test_other_filters_go_through_h5py_and_are_counted(tmp_path, monkeypatch):
    values = noise((5, 3, 20, 23), "i4")
    path = hdf5(tmp_path / "a.h5", {"x": values}, scaleoffset=0)
    assert assert_crops(path, values, "CHW", 6)["fallbacks"]["chunks decoded in Python"] >= 5
    monkeypatch.setattr(steps, "functions", lambda: np.zeros(20, np.int64))  # as without imagecodecs
    assert assert_crops(hdf5(tmp_path / "b.h5", {"x": values}, compression="gzip"), values, "CHW", 6)["fallbacks"]


def test_long_lines_and_many_chunks_are_read_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(series, "_SLAB_BYTES", 1000)
    values = noise((3, 9, 2100), "f4")
    assert_crops(hdf5(tmp_path / "a.h5", {"x": values}), values, "HW", 6)
    assert_crops(hdf5(tmp_path / "b.h5", {"x": values}, chunks=(2, 4, 50), compression="gzip"), values, "HW", 6)


@pytest.mark.parametrize(("axes", "size"), [("CDHW", (3, 4, 5)), ("DHWC", (3, 4, 5)), ("TCHW", 4), ("THWC", 4)])
def test_volumes_and_frames(tmp_path, axes, size):
    values = noise((3, 6, 10, 11, 12), "i2")
    assert_crops(hdf5(tmp_path / "a.h5", {"x": values}, chunks=(1, 4, 4, 4, 5), compression="gzip"), values, axes, size)


@pytest.mark.parametrize(("axes", "size", "chunks"), [("CHW", 8, 4 * 2 * 2), ("DHW", (8, 8, 8), 2 * 2 * 2)])
def test_only_the_chunks_under_a_crop_are_read_and_each_once(tmp_path, monkeypatch, axes, size, chunks):
    path, sizes, read = hdf5(tmp_path / "a.h5", {"x": noise((32, 32, 32))}, chunks=(8, 8, 8)), [], FileSet.read_ranges
    monkeypatch.setattr(FileSet, "read_ranges", lambda *given: sizes.extend(given[3]) or read(*given))
    one_batch(gd.open(path, {"x": gd.Image(axes=axes)}), [gd.CenterCrop(size)])
    assert sizes == [8**3] * chunks


def test_what_was_never_written_has_the_fill_value(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=1024) as file:
        file.create_dataset("x", (4, 30, 30), "f4", chunks=(1, 8, 8), compression="gzip", fillvalue=-7)[2, 9:, :3] = 1
        file.create_dataset("none", (4, 2), "i2", fillvalue=5)
        file["plain"] = np.arange(4)
        values = file["x"][:]
    assert_crops(tmp_path / "a.h5", values, "HW", 20)
    sample = gd.open(tmp_path / "a.h5", rows=True)[3]
    assert (sample["none"].tolist(), sample["plain"]) == ([5, 5], 3)


def test_a_sample_is_a_file_and_arrays_go_by_path(tmp_path):
    for number in range(3):
        arrays = {"climate/data": noise((6, 7 + number, 16), "f4", number), "climate/stats": np.arange(4), "n": number}
        hdf5(tmp_path / f"{number}.h5", arrays | ({"rare": 1.5} if number == 1 else {}))
    dataset = pickle.loads(pickle.dumps(gd.open(tmp_path)))
    assert {name: field.shape for name, field in dataset.fields.items()} == {
        "climate/data": (6, None, 16),
        "climate/stats": (4,),
        "n": (),
        "rare": (),
    }
    assert [(sample["n"], sample["rare"]) for sample in dataset] == [(0, None), (1, 1.5), (2, None)]
    chosen = gd.open(tmp_path, {"x": gd.Image("/climate/data", axes="HWC")})
    np.testing.assert_array_equal(chosen[2]["x"], noise((6, 9, 16), "f4", 2))


def test_weights_beside_other_data_are_passed_over(tmp_path):
    hdf5(tmp_path / "weights.h5", {"x": [1]})
    np.save(tmp_path / "0.npy", 0)
    with pytest.raises(DataError, match="mixes formats"):
        gd.open(tmp_path)
    np.save(tmp_path / "1.npy", 1)
    with pytest.warns(DataWarning, match=r"weights\.h5: passed over"):
        assert len(gd.open(tmp_path)) == 2


def test_only_a_lone_large_array_is_an_image_undeclared(tmp_path):
    path = hdf5(tmp_path / "a.h5", {"x": noise((3, 8, 8)), "mask": noise((3, 8, 8)), "boxes": noise((3, 9, 4))})
    assert {field.kind for field in gd.open(path, rows=True).fields.values()} == {"value"}
    assert [field.kind for field in gd.open(path, ["x", "boxes"], rows=True).fields.values()] == ["image", "value"]


def test_strings_records_and_pictures(tmp_path):
    records = np.array([(1, 2.5), (3, 4.5)], [("a", "u1"), ("b", "f8")])
    jpeg = picture(coordinates(16, 16), "PNG")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"], file["fixed"], file["flag"], file["record"] = (
            ["é", ""],
            np.array([b"ab", b"c"]),
            [True, False],
            records,
        )
        file.create_dataset("png", (2,), h5py.vlen_dtype("u1"))[0] = np.frombuffer(jpeg, "u1")
        file.create_dataset("list", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2, 3]
        file.create_dataset("pair", (2,), np.dtype("(2,)i2"))[:] = np.array([[1, 2], [3, 4]], "i2")
        file["alias"] = h5py.SoftLink("/flag")
    first = gd.open(tmp_path / "a.h5", rows=True)[0]
    expected = {"text": "é", "fixed": b"ab", "flag": True, "alias": True, "record": records[0], "png": jpeg}
    assert {name: first[name] for name in expected} == expected
    assert (first["list"].tolist(), first["pair"].tolist()) == ([1, 2, 3], [1, 2])
    image = gd.open(tmp_path / "a.h5", {"png": gd.Image()}, rows=True)[0]["png"]
    np.testing.assert_array_equal(image, coordinates(16, 16))


def test_rows_run_through_files_and_unequal_arrays_are_named(tmp_path):
    for number, count in enumerate([2, 0, 3]):
        hdf5(tmp_path / f"{number}.h5", {"x": np.full((count, 9), number), "y": np.arange(count), "names": [1] * 7})
    with pytest.warns(DataWarning, match=r"'names' \(it has 7 rows, and 'x' 2\)"):
        dataset = gd.open(tmp_path, rows=True)
    assert [(sample["x"][0], sample["y"]) for sample in dataset] == [(0, 0), (0, 1), (2, 0), (2, 1), (2, 2)]
    with pytest.raises(DataError, match="array 'names': it has 7 rows"):
        gd.open(tmp_path / "0.h5", ["x", "names"], rows=True)


@pytest.mark.parametrize("name", ["link", "group/secret", "stored", "virtual", "soft"])
def test_nothing_that_leads_to_another_file_is_followed(tmp_path, name):
    secret = hdf5(tmp_path / "secret.h5", {"secret": np.arange(8, dtype="u1")})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["soft"] = np.arange(3), h5py.SoftLink("/group/secret")
        file["link"], file["group"] = h5py.ExternalLink(secret, "secret"), h5py.ExternalLink(secret, "/")
        file.create_dataset("stored", (8,), "u1", external=[(str(secret), 0, 8)])
        layout = h5py.VirtualLayout((8,), "u1")
        layout[:] = h5py.VirtualSource(secret, "secret", (8,))
        file.create_virtual_dataset("virtual", layout)
    with pytest.warns(DataWarning, match="5 of the arrays are left out"):
        assert list(gd.open(tmp_path / "a.h5").fields) == ["x"]
    with pytest.raises(DataError, match=r"it is not read, since .*(other file|a link)"):
        gd.open(tmp_path / "a.h5", [name])


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}])
def test_a_damaged_chunk_is_named_and_costs_only_its_samples(tmp_path, options):
    path = hdf5(tmp_path / "a.h5", {"x": noise((4, 16, 16))}, chunks=(1, 8, 16), **options)
    with h5py.File(path) as file:
        chunk = file["x"].id.get_chunk_info_by_coord((2, 8, 0))
    data = bytearray(path.read_bytes())
    data[chunk.byte_offset + 20] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"a\.h5, array 'x', chunk \(2, 1, 0\): the chunk is damaged"):
        gd.open(path, rows=True)[2]
    with pytest.warns(DataWarning):
        assert len(one_batch(gd.open(path, rows=True), on_error="skip")["x"]) == 3
    path.write_bytes(data[:-100])
    with pytest.raises(DataError, match="cut short"):
        gd.open(path)


def test_what_a_header_claims_is_bounded(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**6, 10**6), "f4", chunks=(100, 100))
    dataset = gd.open(tmp_path / "a.h5")
    assert not one_batch(dataset, [gd.RandomCrop(8)])["x"].any()
    with pytest.raises(DataError, match="over the limit"):
        dataset[0]
    with pytest.raises(DataError, match="over the limit"):
        one_batch(dataset)


def test_arrays_with_other_rows_are_counted_and_given_a_way_in(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train/x"] = np.zeros(9)
        file.update({f"test/{name}": np.zeros(2) for name in "abcdefg"})
    told = r"'test/d', 'test/e' \(it has 2 rows, and 'train/x' 9\); and 2 more\. To read .* with fields="
    with pytest.warns(DataWarning, match=told):
        assert len(gd.open(tmp_path / "a.h5", rows=True)) == 9
    assert len(gd.open(tmp_path / "a.h5", ["test/g"], rows=True)) == 2


@pytest.mark.parametrize(
    ("usual", "odd", "axes"), [((3, 9, 8), (4, 9, 8), None), ((9, 8, 3), (9, 8, 1), "HWC"), ((9, 8, 3), (9, 8), None)]
)
def test_a_file_with_odd_channels_is_named(tmp_path, usual, odd, axes):
    for name, shape in {"a": usual, "b": odd, "c": usual}.items():
        hdf5(tmp_path / f"{name}.h5", {"x": noise(shape, "u1")})
    with pytest.raises(ValueError, match=r"leave out .*b\.h5: its shape is"):
        gd.open(tmp_path, {"x": gd.Image(axes=axes)})
