"""Every format gives the same samples from a store as from a disk, in few requests."""

import gzip
import json
import pickle
import tracemalloc
from urllib.parse import unquote

import numpy as np
import pytest

import gpudata as gd
from gpudata.datasets.base import Reading
from gpudata.datasets.files import opened_sources
from indexers.storage.remote import objects as ranges
from indexers.storage.remote.objects import Access
from tests.makers import faults
from tests.makers.decoding import encode, noise
from tests.makers.faults import npy
from tests.makers.fits import compressed, plain
from tests.makers.shards import dict_node
from tests.stores.reading import assert_same, batches, numbers, own_caches, payload, put, reads, shard  # noqa: F401

CROP = [gd.RandomCrop(7), gd.RandomHorizontalFlip(), gd.RandomVerticalFlip()]


def values(number, shape=(20, 24), dtype=np.int16):
    return np.random.default_rng(number).integers(0, 200, shape).astype(dtype)


def several(suffix, make):
    return {f"{number}{suffix}": make(number) for number in range(5)}


def deflated(number):
    return npy(values(number), lambda out, array: np.savez_compressed(out, x=array, y=number))


FORMATS = {
    "tfrecord": (faults.shards(), CROP),
    "gzip and plain": ({"a-0-of-2": gzip.compress(shard(range(5))), "a-1-of-2": shard(range(5, 9))}, []),
    "npy": (several(".npy", lambda n: npy(values(n))), CROP),
    "npy whole": (several(".npy", lambda n: npy(values(n))), []),
    "npy interleaved": (several(".npy", lambda n: npy(values(n, (20, 24, 3)))), CROP),
    "npy fortran": (several(".npy", lambda n: npy(np.asfortranarray(values(n, (20, 24, 3))))), CROP),
    "npz": (several(".npz", lambda n: faults.npz(values(n))), []),
    "npz deflated": (several(".npz", deflated), []),
    "fits cube": (several(".fits", lambda n: plain(values(n, (3, 20, 24)), ("BSCALE", 0.5))), CROP),
    "fits.gz and plain": ({"0.fits.gz": gzip.compress(plain(values(0))), "1.fits": plain(values(1))}, CROP),
    "rice": (several(".fits", lambda n: compressed(values(n), checksum=True)), CROP),
    "fits gzip tiles": (several(".fits", lambda n: compressed(values(n), codec="GZIP_1")), CROP),
    "pictures": (
        {
            f"{'a b' if n % 2 else 'é+c'}/{n}.{kind}": encode(noise(20, 24 + n, 3), kind)
            for n, kind in enumerate(["jpeg", "png", "tiff", "webp"])
        },
        CROP,
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_prefix_reads_like_a_folder(private_place, tmp_path, name):
    files, ops = FORMATS[name]
    put(private_place, files | {"README.md": b"words", ".hidden/0.npy": b"x"})
    faults.write(tmp_path / "data", {})
    for path, content in files.items():
        (tmp_path / "data" / path).parent.mkdir(exist_ok=True)
        (tmp_path / "data" / path).write_bytes(content)
    remote = gd.open(private_place.s3)
    assert_same(remote, gd.open(tmp_path / "data"), ops)
    assert_same(pickle.loads(pickle.dumps(remote)), gd.open(tmp_path / "data"), ops)


@pytest.mark.parametrize("to", [{"to": "tfrecord"}, {"to": "npy", "stack": True}, {"to": "fits"}], ids=str)
def test_an_export_opens_by_its_manifest(place, tmp_path, to):
    faults.write(tmp_path / "data", several(".fits", lambda n: plain(values(n, (20, 20 + n)), ("EXPTIME", n))))
    gd.export(gd.open(tmp_path / "data"), tmp_path / "out", **to)
    place.upload(tmp_path / "out")
    for url in (place.s3, place.http + "/"):
        assert_same(gd.open(url), gd.open(tmp_path / "out"), CROP)


def test_an_export_of_many_files_is_listed_and_a_lost_one_is_named(place, proxy, tmp_path):
    gd.export(gd.arrays({"x": np.arange(60).reshape(20, 3)}), tmp_path / "out", to="npy")
    place.upload(tmp_path / "out")
    lost = next(name for name in place.names() if name.endswith(".npy"))
    place.remove(lost)
    with pytest.raises(gd.DataError, match=f"{lost}: no such object"):
        gd.open(place.s3)
    assert all(lost in unquote(request.path) for request in proxy.requests if ".npy" in request.path)
    with pytest.warns(gd.DataWarning, match=lost):
        assert len(gd.open(place.s3, on_error="skip")) == 19


def test_an_unfinished_export_is_refused(place):
    put(place, {"out/data/0.npy": npy(values(0)), "out/gpudata-unfinished.json": b"{}"})
    for source in ("", "/out", "/out/data/*.npy", "/out/data/0.npy", "/*/data/*.npy", "/**/*.npy"):
        with pytest.raises(gd.DataError, match="export is unfinished"):
            gd.open(place.s3 + source)
    place.write("other/0.npy", npy(values(0)))
    assert len(gd.open(f"{place.s3}/o*/*.npy")) == 1


@pytest.mark.parametrize("source", ["/out", "/out/data*", "/o*/data*", ""])
def test_an_export_that_ends_while_it_is_listed_is_not_taken_in_part(place, monkeypatch, source):
    put(place, {"out/data-0": shard([0]), "out/gpudata-unfinished.json": b"{}"})
    objects = Access.objects

    async def overtaken(self, start=""):
        found = await objects(self, start)
        await place.files._pipe_file(f"{place.key}/out/data-1", shard([1]))
        await place.files._rm_file(f"{place.key}/out/gpudata-unfinished.json")
        return found

    monkeypatch.setattr(Access, "objects", overtaken)
    with pytest.raises(gd.DataError, match="export is unfinished"):
        gd.open(place.s3 + source)


def test_odd_names_read_like_those_on_a_disk(place, tmp_path):
    names = ["a b", "a%20b", "a+b", "a#b", "a?b", "é", "a%41", "aB", "it's", "x?se=1", "a@b:c", "a*", "a\nb", "a%2Fb"]
    faults.write(tmp_path / "data", {f"{name}.npy": npy(values(number)) for number, name in enumerate(names)})
    local = gd.open(tmp_path / "data")
    (place / "data").upload(tmp_path / "data")
    gd.export(local, (place / "out").s3, to="npy")
    for url in (f"{place.s3}/data", f"{place.s3}/out", f"{place.http}/out"):
        np.testing.assert_equal(batches(gd.open(url)), batches(local))
    assert len(gd.open(f"{place.s3}/data/a*.npy")) == len(gd.open(tmp_path / "data" / "a*.npy")) == 1


def test_a_tfds_folder_has_its_splits_and_classes(place):
    splits = [{"name": name, "shardLengths": ["2"]} for name in ("train", "test")]
    side = {
        "dataset_info.json": json.dumps({"splits": splits}),
        "features.json": json.dumps(dict_node(n={"classLabel": {}})),
    }
    put(place, {name: text.encode() for name, text in (side | {"n.labels.txt": "a\r\nb\nc\nd\n"}).items()})
    put(place, {"x-train.tfrecord-00000-of-00001": shard([0, 1]), "x-test.tfrecord-00000-of-00001": shard([2, 3])})
    dataset = gd.open(place.s3, split="test")
    assert (numbers(dataset), dataset.fields["n"].classes) == ([2, 3], ("a", "b", "c", "d"))
    with pytest.raises(ValueError, match="several splits"):
        gd.open(place.s3)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a/train-1", [1]),
        ("a", [3, 2, 0, 1]),
        ("a/", [3, 2, 0, 1]),
        ("a/train-*", [0, 1]),
        ("a/train-?", [0, 1]),
        ("a/train-[1-9]", [1]),
        ("*/t*-0", [2, 0, 6, 4, 5]),
        ("a/**/train-0", [3, 0]),
        ("run [2]", [5]),
        ("run [2]/train-*", [5]),
        ("a?", [6]),
        ("a*/train-*", [0, 1, 6, 4]),
    ],
)
def test_files_prefixes_and_globs(place, source, expected):
    names = ["a/train-0", "a/train-1", "a/tail-0", "a/deep/train-0", "ab/train-0", "run [2]/train-0", "a?/train-0"]
    put(place, {name: shard([number]) for number, name in enumerate(names)} | {"a/train-0.idx": b"0 1\n"})
    assert numbers(gd.open(f"{place.s3}/{source}")) == expected


def test_a_list_keeps_its_order_and_may_mix_places(place, tmp_path):
    put(place, {"0": shard([0]), "1": shard([1]), "empty.tfrecord": b""})
    (tmp_path / "2").write_bytes(shard([2]))
    sources = [f"{place.http}/1", tmp_path / "2", f"{place.s3}/0", f"{place.s3}/empty.tfrecord"]
    with pytest.warns(gd.DataWarning, match="an empty shard"):
        assert numbers(gd.open(sources)) == [1, 2, 0]


def test_parts_join_by_name_and_by_time(place, tmp_path):
    files = several(".fits", lambda n: plain(values(n), ("DATE-OBS", f"2020-01-0{n + 1}T00:00:00")))
    put(place, files)
    faults.write(tmp_path / "data", files)
    for rule in ({}, {"on": "time", "within": "1s"}):
        joined = gd.join({"far": place.s3, "near": tmp_path / "data"}, **rule)
        (batch,) = batches(joined, CROP, batch_size=5)
        np.testing.assert_array_equal(batch["far"], batch["near"])


@pytest.mark.parametrize(("count", "nbytes", "most"), [(3000, 100, 2), (200, 50_000, 3), (8, 1_200_000, 3)])
def test_indexing_streams_a_shard_once(place, proxy, count, nbytes, most):
    place.write("a.tfrecord", content := shard(range(count), nbytes))
    dataset = gd.open(place.s3)
    requests = reads(proxy, ".tfrecord")
    assert len(requests) <= most
    assert sum(request.nbytes for request in requests) <= len(content)
    assert (len(dataset), dataset[count - 1]["blob"]) == (count, payload(count - 1, nbytes))


def test_big_arrays_give_only_headers_and_the_rows_of_a_crop(place, proxy):
    image = values(0, (1000, 1000))
    put(place, {"npy/0.npy": npy(image), "fits/0.fits": plain(image) + plain(image, name="MORE")})
    for kind in ("npy", "fits"):
        dataset = gd.open(f"{place.s3}/{kind}")
        assert sum(request.nbytes for request in reads(proxy, kind)) <= 2**16
        proxy.reset()
        crop = batches(dataset, [gd.CenterCrop(10)])[0]["data"][0]
        np.testing.assert_array_equal(crop, image[495:505, 495:505])
        assert {request.asked for request in reads(proxy, kind)} == {10 * 1000 * 2}


def test_a_very_wide_image_is_cropped_line_by_line(place, proxy):
    place.write("0.npy", npy(image := values(0, (8, 100_000))))
    crop = batches(gd.open(place.s3), [gd.CenterCrop(4)])[0]["data"][0]
    np.testing.assert_array_equal(crop, image[2:6, 49_998:50_002])
    assert reads(proxy)[-1].asked == 4 * 2


def test_a_known_source_costs_a_listing_and_no_request_for_each_object(place, proxy):
    put(place, {f"class{n % 10}/{n}.jpg": faults.jpeg(n % 20) for n in range(40)})
    gd.open(place.s3)
    proxy.reset()
    assert opened_sources(gd.open(place.s3))[0].scanned == 0
    assert len(proxy.requests) < 13  # three of them ask whether it is a Zarr store


def test_near_ranges_share_a_request_and_far_ones_do_not(place, proxy):
    place.write("a.tfrecord", shard(range(40), 20_000))
    dataset = gd.open(place.s3)[[39, 2, 0, 20, 2]]
    proxy.reset()
    columns = dataset.read(np.arange(5), ["n"], Reading())
    assert (columns["n"].tolist(), len(proxy.requests)) == ([39, 2, 0, 20, 2], 3)


def test_the_gaps_between_ranges_are_not_held(place, monkeypatch):
    monkeypatch.setattr(ranges, "LARGEST_REQUEST", 2**17)
    monkeypatch.setattr("indexers.storage.remote.requests._MOST_AT_ONCE", 1)
    place.write("a.tfrecord", content := shard(range(8), 2**20))
    files, offsets = opened_sources(gd.open(place.s3))[0].table.files, np.arange(0, len(content), 60_000)
    out, ones = np.empty(len(offsets), np.uint8), np.ones_like(offsets)
    tracemalloc.start()
    try:
        files.read_ranges(ones - 1, offsets, ones, out, np.arange(len(offsets)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert out.tobytes() == content[::60_000]
    assert peak < len(content) / 3


def test_a_loader_has_threads_to_wait_with_and_works_with_processes(place, tmp_path):
    put(place, {"a": shard(range(8))})
    (tmp_path / "a").write_bytes(shard(range(8)))
    dataset = gd.open(place.s3, ["n"])
    with gd.Loader(dataset, batch_size=4) as far, gd.Loader(gd.open(tmp_path / "a", ["n"]), batch_size=4) as near:
        assert far.threads > near.threads
        assert far.state_dict() == near.state_dict()
    read_there = gd.Map(lambda sample, rng: {"n": dataset[7 - int(sample["n"])]["n"]})
    found = batches(dataset, [read_there], shuffle=False, processes=1, batch_size=8)
    assert found[0]["n"].tolist() == [7, 6, 5, 4, 3, 2, 1, 0]
