"""Zarr stores give what zarr gives."""

import functools
import json
import shutil
import warnings

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import gpudata as gd
from indexers.base.errors import DataError
from tests.makers.batches import noise, one_batch
from tests.makers.chunked import assert_crops, hdf5, store
from tests.makers.web import PASSWORD, Handler, fresh_process, serving  # noqa: F401

CHUNKS, SHARDS = (2, 2, 7, 9), (4, 4, 14, 18)
V2 = {"zarr_format": 2}


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {}),
        ("u2", {"shards": SHARDS, "compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]}),
        ("u1", {"shards": {"shape": SHARDS, "index_location": "start"}, "compressors": None}),
        ("i2", {"compressors": codecs.BloscCodec(), "filters": [codecs.TransposeCodec(order=(2, 0, 3, 1))]}),
        ("f8", {"serializer": codecs.BytesCodec(endian="big"), "chunk_key_encoding": {"name": "v2"}}),
        ("f4", V2 | {"compressors": numcodecs.Blosc(shuffle=2), "order": "F"}),
        (">i4", V2 | {"compressors": numcodecs.Zlib(), "filters": [numcodecs.Shuffle(4)]}),
        ("u1", V2 | {"compressors": numcodecs.LZ4(), "chunk_key_encoding": {"name": "v2", "separator": "/"}}),
    ],
)
def test_common_codecs_are_decoded_in_compiled_code(tmp_path, dtype, options):
    values = noise((5, 3, 20, 23), dtype)
    values[:4, :, :14] = 0  # so that chunks and shards are left out
    path = store(tmp_path / "a.zarr", {"x": values}, chunks=CHUNKS, **options)
    assert assert_crops(path, values, "CHW", 6)["fallbacks"] == {}


def test_other_codecs_go_through_numcodecs(tmp_path):
    values = noise((5, 3, 20, 23), "i4")
    values[:2] = 0
    options = {"filters": [numcodecs.Delta("i4")], "compressors": numcodecs.BZ2(), "order": "F"}
    assert assert_crops(store(tmp_path / "a", {"x": values}, 2, chunks=CHUNKS, **options), values, "CHW", 6)[
        "fallbacks"
    ]


@pytest.mark.parametrize("version", [2, 3])
def test_a_folder_of_stores_with_groups_strings_and_scalars(tmp_path, version):
    for number in range(2):
        arrays = {"a/b/x": noise((6, 7), seed=number), "n": np.array(number), "when": np.array(["2020-01-02"], "M8[s]")}
        store(tmp_path / f"{number}.zarr", arrays | {"text": np.array(["", "é"], "T"), "u": np.array(["ab"])}, version)
    dataset = gd.open(tmp_path)
    assert dataset.paths() == [str(tmp_path / "0.zarr"), str(tmp_path / "1.zarr")]
    np.testing.assert_array_equal(dataset[1]["a/b/x"], noise((6, 7), seed=1))
    found = [np.asarray(dataset[1][name]).tolist() for name in ("n", "text", "u")]
    assert (found, dataset[1]["when"][0]) == ([1, ["", "é"], ["ab"]], np.datetime64("2020-01-02"))
    assert [sample["text"] for sample in gd.open(tmp_path / "*.zarr", "text", rows=True)] == ["", "é"] * 2
    assert list(gd.open(tmp_path / "0.zarr/a").fields) == ["b/x"]
    assert gd.open(tmp_path / "0.zarr/a/b/x").fields["data"].kind == "image"


def test_a_store_is_seen_as_it_is_now(tmp_path):
    path = store(tmp_path / "a.zarr", {"x": np.arange(1, 5)}, chunks=(2,))
    gd.export(gd.open(path, rows=True), tmp_path / "out", to="npy")
    zarr.open_array(path / "x", mode="a")[3] = 9
    with pytest.raises(ValueError, match="export of other data"):
        gd.export(gd.open(path, rows=True), tmp_path / "out", to="npy")
    zarr.open_array(path / "x", mode="a").append(np.array([7]))
    dataset = gd.open(path, rows=True)
    assert [sample["x"] for sample in dataset] == [1, 2, 3, 9, 7]
    path.rename(tmp_path / "moved")
    with pytest.raises(DataError, match="vanished"):  # and does not give the fill value
        dataset[0]
    store(path, {"x": np.ones(4)}, chunks=(2,))
    shutil.rmtree(tmp_path / "moved")
    with pytest.raises(DataError, match="after it was indexed"):
        dataset[0]
    dataset = gd.open(path)
    zarr.create_array(path / "x", data=np.ones(4, "i8"), chunks=(2,), overwrite=True)
    with pytest.raises(DataError, match="after it was indexed"):
        dataset[0]


@pytest.mark.parametrize(("options", "cause"), [({}, r"chunk \(1,\).*zstd"), ({"shards": (8,)}, "shard is cut short")])
def test_a_chunk_that_is_cut_short_is_named(tmp_path, options, cause):
    path = store(tmp_path / "a.zarr", {"x": np.arange(1, 17)}, chunks=(4,), **options)
    (path / "x/c/1").write_bytes((path / "x/c/1").read_bytes()[:-3])
    assert gd.open(path, rows=True)[0]["x"] == 1
    with pytest.raises(DataError, match=cause):
        gd.open(path)[0]


def test_a_link_is_followed_only_to_where_the_description_lies(tmp_path):
    path = store(tmp_path / "a.zarr", {"x": np.ones(6, "u1")}, compressors=None)
    (tmp_path / "secret").write_bytes(b"secret")
    (tmp_path / "blobs").mkdir()
    for number, name in enumerate(["x/c/0", "x/zarr.json"]):  # as in the cache of the Hugging Face Hub
        (path / name).rename(tmp_path / f"blobs/{number}")
        (path / name).symlink_to(tmp_path / f"blobs/{number}")
    assert gd.open(path)[0]["x"].tolist() == [1] * 6
    (path / "x/c/0").unlink()
    (path / "x/c/0").symlink_to(tmp_path / "secret")
    with pytest.raises(DataError, match="leads out of its array's folder"):
        gd.open(path)[0]


def test_nothing_is_unpickled_and_a_damaged_description_is_named(tmp_path):
    path = store(tmp_path / "a.zarr", {"x": np.ones(2), "y": np.ones(2)}, 2)
    document = json.loads((path / "y/.zarray").read_text())
    (path / "y/.zarray").write_text(json.dumps(document | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(DataError, match="could run any code"):
        gd.open(path, ["y"])
    (path / "y/.zarray").write_text("{")
    with pytest.raises(DataError, match=r"y/\.zarray: this is no JSON object"):
        gd.open(path)


class Unlisted(Handler):
    def list_directory(self, _):
        return self.send_error(404)


@pytest.mark.parametrize(("version", "options"), [(2, {}), (3, {"shards": (2, 16, 16)})])
def test_from_a_web_server(tmp_path, monkeypatch, version, options):
    monkeypatch.setenv("GPUDATA_DISK_CACHE_DIR", str(tmp_path / "cache"))
    values = noise((3, 16, 16))
    values[2] = 0
    path = store(tmp_path / "site/stores/a b", {"x": values}, version, chunks=(1, 8, 16), **options)
    hdf5(tmp_path / "site/a.h5", {"x": values}, compression="gzip")
    with serving(functools.partial(Handler, directory=tmp_path / "site")) as host:
        for name in ("a.h5", "stores/"):
            assert_crops(f"http://me:{PASSWORD}@{host}/{name}", values, "HW", 6, disk_cache="1MB")
    with serving(functools.partial(Unlisted, directory=tmp_path / "site")) as host:
        url = f"http://me:{PASSWORD}@{host}/stores/a b"
        with pytest.raises(DataError, match="consolidate_metadata"):
            gd.open(url)
        with warnings.catch_warnings(action="ignore"):
            zarr.consolidate_metadata(path)
        np.testing.assert_array_equal(one_batch(gd.open(url, rows=True))["x"], values)
        summary = path / ("zarr.json" if version == 3 else ".zmetadata")
        summary.write_text(summary.read_text().replace('"x', '"../x'))
        with pytest.raises(DataError, match="leads out of the store"):
            gd.open(url)
