import errno
import fcntl
import os
import shutil
import signal
import stat
import warnings

import numpy as np
import pytest

import gpudata as gd
from gpudata.datasets.files import seek_points_of
from indexers.index import learning, packs
from indexers.index.seek_points import advise, learnt_coverage
from tests.makers import fits
from tests.makers.decoding import encode, noise
from tests.makers.learning import PICTURES, loader_of, middle, stored, used_by, used_in_epoch, used_in_run
from tests.makers.tfrecord import example, write_shard


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDATA_INDEX_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    for n, data in enumerate(PICTURES):
        (tmp_path / "data" / "ab"[n // 8]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / "ab"[n // 8] / f"{n:02}.jpg").write_bytes(data)
    return tmp_path / "data"


@pytest.fixture
def shard(tmp_path):
    return write_shard(tmp_path / "train.tfrecord", [example({"image": data}) for data in PICTURES])


def stored_bytes(cache):
    return sum(path.stat().st_size for path in stored(cache))


def stored_rows(cache):
    return sum(len(packs.load(str(path), thorough=True).rows) for path in stored(cache))


def fork(work):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if child := os.fork():
            return child
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("source", ["folder", "shard"])
def test_later_epochs_and_runs_use_what_the_first_epoch_noted(source, request, cache):
    source = request.getfixturevalue(source)
    with loader_of(gd.open(source)) as loader:
        assert [used_in_epoch(loader), used_in_epoch(loader)] == [0, 16]
        assert used_in_run(source) == 16
        assert loader.stats()["fallbacks"] == {}
    assert 0 < stored_bytes(cache) <= 0.015 * sum(map(len, PICTURES))
    assert [one.cut for one in learnt_coverage(*seek_points_of(gd.open(source)))] == [16]


@pytest.mark.parametrize(("small", "fewest"), [(1, 17), (8, 24), (100, 40)])
def test_large_pictures_spare_room_for_small_ones_within_the_bound(tmp_path, cache, small, fewest):
    pictures = [*PICTURES, *[encode(noise(96, 60, 3), "JPEG", quality=85)] * small]
    dataset = gd.open(write_shard(tmp_path / "train.tfrecord", [example({"image": data}) for data in pictures]))
    with gd.Loader(dataset, [gd.CenterCrop(8)], batch_size=len(pictures), threads=1, prefetch=1) as loader:
        next(iter(loader))
    assert stored_rows(cache) >= fewest
    assert stored_bytes(cache) <= 0.015 * sum(map(len, pictures))


def test_false_stores_none_but_uses_what_is_stored(shard, cache):
    assert [used_in_run(shard, seek_points=False), used_in_run(shard, seek_points=False)] == [0, 0]
    assert not (cache / "seek").exists()
    used_in_run(shard)
    assert used_in_run(shard, seek_points=False) == 16


@pytest.mark.parametrize(("line", "learnt"), [("", 16), ("seek_points = false", 0), ("seek_points = true", 0)])
def test_a_config_file_chooses(shard, line, learnt):
    (config := shard.with_name("data.toml")).write_text(f"source = '{shard.name}'\n{line}")
    with loader_of(gd.Recipe.load(config).dataset()) as loader:
        assert [used_in_epoch(loader), used_in_epoch(loader)] == [0, learnt]


def test_found_points_serve_beside_learnt_ones(folder, cache):
    gd.open(folder / "a", seek_points=True)
    found = stored(cache)
    used_in_run(folder)
    assert stored_rows(cache) == 16
    dataset = gd.open(folder)
    with loader_of(dataset) as loader:
        used_in_epoch(loader)
    assert seek_points_of(dataset)[0].tally.cut == 16
    assert set(found) < set(stored(cache))


def test_a_cache_of_stored_bytes_has_points_from_its_first_epoch(shard):
    with loader_of(gd.open(shard).cache()) as loader:
        assert [used_in_epoch(loader), used_in_epoch(loader)] == [15, 15]  # one is read before any epoch


def test_one_pass_jobs_store_none(shard, cache, tmp_path):
    dataset = gd.open(shard)
    assert dataset[3]["image"].shape == (96, 166, 3)
    gd.export(dataset, tmp_path / "out", [gd.CenterCrop(32)], to="npy")
    assert not (cache / "seek").exists()


def test_they_are_their_owners_alone(shard, cache):
    used_in_run(shard)
    assert [stat.S_IMODE(path.stat().st_mode) for path in stored(cache)] == [0o600]


@pytest.mark.parametrize("sharded", [True, False])
def test_eight_ranks_at_once_store_each_entry_once(shard, cache, sharded):
    used_in_run(shard, seek_points=False)  # so that the ranks need not compile
    parts = [slice(rank, None, 8) if sharded else slice(None) for rank in range(8)]
    children = [fork(lambda part=part: used_in_run(shard, part=part)) for part in parts]
    assert list(map(status_of, children)) == [0] * 8
    assert stored_rows(cache) == 16
    assert used_in_run(shard) == 16


def test_an_open_loader_takes_up_what_another_rank_learns_and_merges(shard, cache, monkeypatch):
    monkeypatch.setattr(learning, "_MOST_SMALL_PACKS", 3)
    with loader_of(gd.open(shard, seek_points=False)) as loader:
        for count in range(1, 17):
            used_in_run(shard, part=slice(count - 1, count))
            assert len(stored(cache)) <= 3
            if count % 4 == 0:
                assert used_in_epoch(loader) == count
    assert stored_rows(cache) == 16


def test_a_kill_while_saving_leaves_nothing_that_matters(shard, cache):
    def killed():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        used_in_run(shard)

    used_in_run(shard, seek_points=False)
    assert status_of(fork(killed)) == -signal.SIGKILL
    assert [len(list(cache.rglob("learnt/*/.*"))), stored(cache)] == [1, []]
    assert [used_in_run(shard), used_in_run(shard)] == [0, 16]
    assert not list(cache.rglob("learnt/*/.*"))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_notes_serve_from_memory_until_the_disk_takes_them(shard, cache, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    with loader_of(gd.open(shard)) as loader:
        with monkeypatch.context() as patch:
            patch.setattr(*((packs, "_encode") if code == errno.ENOSPC else (os, "mkdir")), refuse)
            assert [used_in_epoch(loader), used_in_epoch(loader)] == [0, 16]
        assert not list(cache.rglob("*.points")) + list(cache.rglob("learnt/*/.*"))
    assert used_in_run(shard) == 16


def test_memory_is_bounded_while_nothing_can_be_saved(shard, cache, monkeypatch):
    monkeypatch.setattr(learning, "_MOST_HELD_BYTES", 1)
    learning.save_notes()
    dataset = gd.open(shard)
    (cache / "seek").touch()
    with loader_of(dataset, threads=1, prefetch=1) as loader:
        assert [used_in_epoch(loader), used_in_epoch(loader), used_in_epoch(loader)] == [0, 4, 4]


def test_a_process_that_keeps_the_turn_stops_nobody(shard, cache):
    (cache / "seek" / "learnt").mkdir(parents=True)
    with loader_of(gd.open(shard)) as loader, open(cache / "seek" / "learnt" / "lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert used_in_epoch(loader) == 0
        assert not stored(cache)
        fcntl.flock(lock, fcntl.LOCK_UN)
    assert used_in_run(shard) == 16


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_changed_file_is_learnt_anew_and_its_old_points_go(folder, cache, keeps_time):
    pictures = [*PICTURES]
    pictures[0] = PICTURES[0].ljust(len(PICTURES[3]), b"\0")
    pictures[3] = PICTURES[3].ljust(len(PICTURES[0]), b"\0")
    (path := folder / "a" / "00.jpg").write_bytes(pictures[0])
    used_in_run(folder, pictures)
    before, pictures[0] = path.stat(), pictures[3]
    path.write_bytes(pictures[0])
    os.utime(path, ns=(0, before.st_mtime_ns if keeps_time else 0))
    assert [used_in_run(folder, pictures), used_in_run(folder, pictures)] == [15, 16]
    assert stored_rows(cache) == 16


@pytest.mark.parametrize(("at", "left"), [(30, 15), (-30, 0), (-14, 0)])
def test_a_damaged_pack_is_mended(shard, cache, at, left):
    used_in_run(shard)
    (path,) = stored(cache)
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    assert used_in_run(shard) == left
    used_in_run(shard)
    assert (used_in_run(shard), stored_rows(cache)) == (16, 16)


def test_a_picture_with_damage_below_the_crop_gives_the_same_in_every_epoch(tmp_path):
    damaged = PICTURES[0][:-900] + b"\xff\x00" * 40 + PICTURES[0][-820:]
    shard = write_shard(tmp_path / "a.tfrecord", [example({"image": data}) for data in (damaged, PICTURES[1])])
    assert [used_in_run(shard, PICTURES[:2], seek_points=choice) for choice in (False, None, None)] == [0, 0, 1]


def test_the_folder_may_be_deleted_under_a_loader(shard, cache):
    with loader_of(gd.open(shard)) as loader:
        used_in_epoch(loader)
        shutil.rmtree(cache / "seek")
        assert [used_in_epoch(loader), used_in_epoch(loader)] == [0, 16]
    assert stored_rows(cache) == 16


def test_the_oldest_go_first_and_found_points_stay(shard, folder, cache, monkeypatch):
    monkeypatch.setattr(learning, "_SHARES", (15,))
    gd.open(folder, seek_points=True)
    found = stored_bytes(cache)
    copies = [shutil.copy(shard, shard.with_name(f"{n}.tfrecord")) for n in range(3)]
    used_in_run(copies[0])
    monkeypatch.setenv("GPUDATA_MAX_SEEK_BYTES", str(limit := int(2.5 * (stored_bytes(cache) - found))))
    for path in (cache / "seek" / "learnt").rglob("*.points"):
        os.utime(path, (1, 1))
    for copy in copies[1:]:
        used_in_run(copy)
    assert found < stored_bytes(cache) <= found + limit
    assert [used_in_run(copy, seek_points=False) for copy in copies] == [0, 16, 16]


def test_a_source_beyond_the_limit_keeps_what_fits(shard, cache, monkeypatch):
    monkeypatch.setattr(learning, "_SHARES", (15,))
    monkeypatch.setenv("GPUDATA_MAX_SEEK_BYTES", "2kB")
    used_in_run(shard)
    first = stored(cache)
    assert 0 < used_in_run(shard) < 16
    assert stored(cache) == first
    assert stored_bytes(cache) <= 2000


def test_large_data_gets_a_share_that_fits():
    assert [learning.share_for(gigabytes * 10**9) for gigabytes in (1, 140, 5000)] == [15, 9, 6]


def test_the_flag_is_advised_only_where_pictures_learn_nothing(shard):
    assert advise(seek_points_of(gd.open(shard))) is None
    assert advise(seek_points_of(gd.open(shard, seek_points=False))).gain > 1.1


@pytest.fixture
def rice(tmp_path, monkeypatch):
    """Two cubes whose records differ in size, and whose bands cross their planes."""
    monkeypatch.setattr("indexers.formats.fits.seeking._BAND_BYTES", 2**15)
    (tmp_path / "rice").mkdir()
    images = [fits.noise((2, 26, 3000), "i4", spread=spread) for spread in (1e3, 1e6)]
    for n, image in enumerate(images):
        (tmp_path / "rice" / f"{n}.fits").write_bytes(fits.compressed(image))
    return tmp_path / "rice", images


def used_in_crops(source, images, *size, **options):
    dataset, ops = gd.open(source, **options), [gd.CenterCrop(size), gd.MapBatch(dict)]
    with gd.Loader(dataset, ops, batch_size=2, layout="NHWC", device="cpu") as loader:
        (batch,) = loader
    assert np.array_equal(batch["data"], [middle(np.moveaxis(image, 0, -1), *size) for image in images])
    return used_by(dataset)


def test_rice_learns_the_bands_that_crops_meet(rice, cache):
    used_in_crops(*rice, 2, 3000)
    assert not stored(cache)  # no point lies before this crop
    used_in_crops(*rice, 2, 90)
    rows = stored_rows(cache)
    assert [used_in_crops(*rice, height, 200, seek_points=False) for height in (2, 26)] == [2, 0]
    assert [used_in_crops(*rice, height, 50) for height in (8, 20, 26)] == [2, 2, 2]
    assert 0 < rows < stored_rows(cache)
    assert stored_bytes(cache) <= 0.015 * sum(path.stat().st_size for path in rice[0].iterdir())


def test_rice_learns_few_bands_at_a_time(rice, cache, monkeypatch):
    monkeypatch.setattr("indexers.formats.fits.seeking._BANDS_AT_FIRST", 3)
    assert [used_in_crops(*rice, 26, 90), stored_rows(cache)] == [0, 3]


def test_a_changed_rice_image_gives_its_new_pixels(rice):
    source, images = rice
    used_in_crops(source, images, 2, 90)
    before, images[0] = (source / "0.fits").stat(), images[0] + 1
    (source / "0.fits").write_bytes(fits.compressed(images[0]))
    os.utime(source / "0.fits", ns=(0, before.st_mtime_ns))
    assert used_in_crops(source, images, 2, 90) == 1


def test_damage_beside_a_rice_crop_is_not_met_by_learning(rice):
    source, images = rice
    data = bytearray((source / "0.fits").read_bytes())
    data[fits.tile_spans(data)[0][11][0] + 4] = 0xFF
    (source / "0.fits").write_bytes(data)
    assert used_in_crops(source, images, 2, 90) == 2
