"""What is kept: indexes and seek points under a URL, and the disk cache."""

import gc
import gzip
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import gpudata as gd
from gpudata.benchmarking.supplies import drop_from_cache
from gpudata.datasets.files import opened_sources
from indexers.base.errors import Unavailable
from indexers.base.limits import disk_cache_bytes
from indexers.storage.remote.cache import BLOCK_BYTES, IDLE_SECONDS
from tests.gpudata_cli.conftest import run  # noqa: F401
from tests.makers.annotations import write_coco, write_pictures
from tests.makers.decoding import noise
from tests.makers.fits import compressed
from tests.makers.seek_points import PICTURES, points_of, tally_of_crops
from tests.stores.reading import assert_same, batches, numbers, own_caches, payload, put, reads, shard  # noqa: F401

ALL, RECORD_BYTES = list(range(20)), 100_000


def test_one_index_serves_all_nodes(place, private_place, proxy, tmp_path, monkeypatch):
    put(place, {"a/0": shard([0]), "b/1": shard([1])})
    assert opened_sources(gd.open(place.s3, index_dir=private_place.s3))[0].scanned == 2
    assert len(private_place.names()) == 2

    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("GPUDATA_INDEX_DIR", private_place.s3 + "/")
    (source,) = opened_sources(dataset := gd.open(place.s3))
    assert (source.scanned, source.index_dir, numbers(dataset)) == (0, private_place.s3, [0, 1])

    place.write("a/0", shard([2]))
    assert opened_sources(dataset := gd.open(place.s3))[0].scanned == 1
    put(private_place, dict.fromkeys(private_place.names(), b"damaged"))
    assert opened_sources(dataset := gd.open(place.s3))[0].scanned == 2
    assert numbers(dataset) == [2, 1]


def test_an_index_that_cannot_be_written_is_read_all_the_same(place, proxy, tmp_path):
    put(place, {"data/0": gzip.compress(shard([0]))})
    gd.open(f"{place.s3}/data", index_dir=f"{place.s3}/index")
    shutil.rmtree(tmp_path / "cache")  # as on a node that has no expanded copy yet
    proxy.answer(403, method="PUT")
    for index_dir in (place.s3, place.http):
        assert numbers(gd.open(f"{place.s3}/data", index_dir=f"{index_dir}/index")) == [0]
    place.write("data/1", shard([1]))
    with pytest.warns(gd.DataWarning, match="cannot save the index in s3://.*access is denied"):
        assert numbers(gd.open(f"{place.s3}/data", index_dir=f"{place.s3}/index")) == [0, 1]


def test_annotations_that_the_cache_refuses_are_parsed(place, proxy, tmp_path):
    """S3 refuses to tell those who may not list a bucket that an object is absent."""
    pictures, coco = write_pictures(tmp_path / "pictures"), write_coco(tmp_path / "a.json")
    expected = gd.open(pictures, annotations=coco, index_dir=place.s3)[1]["boxes"]
    proxy.answer(403, path="annotations")
    np.testing.assert_array_equal(gd.open(pictures, annotations=coco, index_dir=place.s3)[1]["boxes"], expected)


@pytest.mark.parametrize("shared", [True, False])
def test_seek_points_of_objects(place, private_place, proxy, shared):
    put(place, {f"{'ab'[n // 3]}/{n}.jpg": data for n, data in enumerate(PICTURES)})
    index_dir = private_place.s3 if shared else None
    gd.open(place.s3, index_dir=index_dir, seek_points=True)
    tally = tally_of_crops(gd.open(place.s3, index_dir=index_dir))
    assert (tally.cut, tally.ordinary) == (5, 1)
    if shared:
        stored = private_place.names()
        proxy.answer(503, method="GET", path=r"\.points")
        with pytest.raises(Unavailable):
            gd.open(place.s3, index_dir=index_dir, seek_points=True)
        assert private_place.names() == stored


def test_seek_points_of_rice_replace_stale_ones(place, run, tmp_path):  # noqa: F811
    for width in (2048, 2000):
        place.write("data/0.fits", content := compressed(noise(32, width).astype(np.int16)))
        run("index", f"{place.s3}/data", "--seek-points", "--verify", "--index-dir", f"{place.s3}/index")
    assert len([name for name in place.names() if name.endswith(".points")]) == 1
    (tmp_path / "0.fits").write_bytes(content)
    dataset = gd.open(f"{place.s3}/data", index_dir=f"{place.s3}/index")
    assert_same(dataset, gd.open(tmp_path / "0.fits"), [gd.CenterCrop(16)])
    assert points_of(dataset).tally.cut


def test_idx_files_go_to_a_folder_or_a_url(place, run, tmp_path):  # noqa: F811
    place.write("data/a", shard([1, 2]))
    for folder in ("idx", f"{place.s3}/idx"):
        assert run("index", f"{place.s3}/data", "--idx", folder, "--json").record["idx_files"] == [f"{folder}/a.idx"]
    size = len(shard([1]))
    assert place.read("idx/a.idx") == (tmp_path / "idx/a.idx").read_bytes() == f"0 {size}\n{size} {size}\n".encode()


@pytest.fixture
def source(place):
    place.write("a", shard(ALL, RECORD_BYTES))
    return f"{place.s3}/a"


@pytest.fixture
def blocks(tmp_path):
    return lambda: sorted((tmp_path / "cache" / "gpudata" / "objects").glob("*/*"))


def fetched_by_an_epoch(dataset, proxy):
    proxy.reset()
    for batch in batches(dataset, steps_per_epoch=5, threads=1):
        assert list(batch["blob"]) == [payload(number, RECORD_BYTES) for number in batch["n"]]
    return sum(request.nbytes for request in reads(proxy))


def test_the_second_epoch_comes_from_the_disk(source, place, proxy, blocks):
    dataset = gd.open(source, disk_cache="10MB")
    assert fetched_by_an_epoch(dataset, proxy) == len(shard(ALL, RECORD_BYTES))
    assert fetched_by_an_epoch(gd.open(source, disk_cache="10MB"), proxy) == 0

    whole = [path for path in blocks() if path.stat().st_size > BLOCK_BYTES]
    whole[0].write_bytes(whole[1].read_bytes()[:9] + whole[0].read_bytes()[9:])
    whole[1].write_bytes(b"")
    assert [fetched_by_an_epoch(dataset, proxy) for _ in range(2)] == [2 * BLOCK_BYTES, 0]

    place.write("b", shard(ALL, RECORD_BYTES))
    numbers(gd.open(f"{place.s3}/b", disk_cache="10MB"))
    count = len(blocks())
    drop_from_cache(dataset)
    assert len(blocks()) == count // 2


def test_the_cache_is_private_and_keeps_no_outdated_block_or_draft(source, place, blocks, tmp_path):
    home = tmp_path / "cache" / "gpudata" / "objects"
    (home / "00").mkdir(parents=True, mode=0o700)
    for left in ("draft", f"00/{'0' * 32}-0.block"):
        (home / left).write_bytes(b"left over")
    place.write("b", shard([1]))
    numbers(gd.open([source, f"{place.s3}/b"], disk_cache="10MB"))
    place.write("a", shard([7]))
    assert numbers(gd.open(source, disk_cache="10MB")) == [7]
    assert [path.stat().st_size for path in blocks()] == [len(shard([1])) + 4] * 2
    assert int((home / "bytes").read_text()) == 2 * 4096
    assert [path.name for path in home.iterdir() if path.is_file()] == ["bytes"]
    assert not any(path.stat().st_mode & 0o077 for path in home.rglob("*"))


def test_a_full_cache_keeps_what_it_has_until_that_is_idle(source, place, proxy, blocks):
    dataset = gd.open(source, disk_cache="1MB")
    fetched_by_an_epoch(dataset, proxy)
    kept = blocks()
    assert 500_000 < sum(path.stat().st_size for path in kept) <= 1_000_000
    proxy.reset()
    assert [dataset[number]["n"] for number in ALL] == ALL
    assert sum(request.nbytes for request in reads(proxy)) < 1_500_000

    place.write("b", shard(ALL[::-1], RECORD_BYTES))
    source = f"{place.s3}/b"
    del dataset
    gc.collect()  # a live dataset keeps its blocks
    numbers(gd.open(source, disk_cache="1MB"))
    assert set(kept) <= set(blocks())
    for path in kept:
        os.utime(path, (0, path.stat().st_mtime - 2 * IDLE_SECONDS))
    numbers(gd.open(source, disk_cache="1MB"))
    assert not set(kept) <= set(blocks())
    assert sum(path.stat().st_size for path in blocks()) <= 1_000_000


def test_processes_keep_to_one_limit(tmp_path, blocks):
    code = """
import sys
from indexers.storage.remote import cache, objects
def fill(wanted):
    for part in wanted:
        part.out[:] = part.name.encode() * len(part.out)
objects.fill, disk = fill, cache.DiskCache.of_size(2**20)
print(flush=True), input()
for size in range(1, 300):
    for name in sys.argv[1]:
        disk.fill([objects.Range(name, objects.Version(size, 0), 0, out := memoryview(bytearray(size)))])
        assert out == name.encode() * size
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen([sys.executable, "-c", code, names], **pipes) for names in ("ab", "bc", "ca")]
    for child in children:
        child.stdout.readline()
    for child in children:
        os.write(child.stdin.fileno(), b"\n")
    assert [(child.communicate(), child.returncode)[1] for child in children] == [0, 0, 0]
    assert len(blocks()) == 2**20 // 4096


def test_a_cache_that_cannot_be_written_is_a_warning(source, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUDATA_DISK_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(gd.DataWarning, match="cannot add to the disk cache"):
        assert gd.open(source, disk_cache="1GB")[3]["n"] == 3


@pytest.mark.parametrize("how", ["flag", "toml", "variable"])
def test_the_cache_has_one_name(source, run, tmp_path, monkeypatch, blocks, how):  # noqa: F811
    (tmp_path / "c.toml").write_text(f'source = "{source}"\n' + 'disk_cache = "1GiB"' * (how == "toml"))
    monkeypatch.setenv("GPUDATA_DISK_CACHE", "1e" if how == "flag" else "1gb" * (how == "variable"))
    run("inspect", "--config", "c.toml", *["--disk-cache", "1 GB"] * (how == "flag"))
    assert blocks()


def test_sizes():
    assert [disk_cache_bytes(size) for size in (None, 0, "0", 5, "1.5kB", "2 MiB")] == [0, 0, 0, 5, 1500, 2**21]
    for wrong in (True, -1, "lots", "20G"):
        with pytest.raises(ValueError, match="disk_cache is a size such as 256MB"):
            disk_cache_bytes(wrong)


def test_bench_reads_cold_past_the_disk_cache(source, run, proxy):  # noqa: F811
    run("index", source, "--verify", "--disk-cache", "10MB")
    proxy.reset()
    flags = "--field n --batch-size 4 --seconds 0.05 --device cpu --disk-cache 10MB --cold --json"
    storage = run("bench", source, *flags.split()).record["storage"]
    assert (storage["remote"], storage["disk_cache"], storage["uncached_share"]) == (True, True, None)
    assert sum(request.nbytes for request in reads(proxy)) > len(ALL) * RECORD_BYTES
