import os
import pickle
import shutil

import pytest

import gpudata as gd
from indexers.base.errors import DataError
from indexers.codecs.pictures.seeking import PictureSubject
from indexers.contract import Tally
from indexers.index import packs, seek_points
from indexers.index.seek_points import advise, coverage, find_seek_points
from indexers.storage.cache import draft
from tests.makers.decoding import encode, noise
from tests.makers.seek_points import PICTURES, points_of, tally_of_crops
from tests.makers.tfrecord import example, write_shard


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDATA_INDEX_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    for n, data in enumerate(PICTURES):
        (tmp_path / "data" / "ab"[n // 3]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / "ab"[n // 3] / f"{n}.jpg").write_bytes(data)
    return tmp_path / "data"


@pytest.fixture
def shard(tmp_path):
    return write_shard(tmp_path / "train.tfrecord", [example({"image": data}) for data in PICTURES])


@pytest.mark.parametrize("source", ["folder", "shard"])
def test_stored_points_are_used_without_being_asked_for(source, request, cache):
    source = request.getfixturevalue(source)
    assert tally_of_crops(gd.open(source)) == Tally(0, 0)
    assert tally_of_crops(gd.open(source, seek_points=True)) == Tally(5, 1)
    assert tally_of_crops(pickle.loads(pickle.dumps(gd.open(source)))) == Tally(5, 1)
    assert 0 < sum(path.stat().st_size for path in cache.rglob("*.points")) <= 0.06 * sum(map(len, PICTURES))


def test_a_cache_of_stored_bytes_keeps_their_points(folder):
    dataset, plain = gd.open(folder, seek_points=True).cache(), gd.open(folder, index_dir=folder.parent / "no").cache()
    assert tally_of_crops(dataset) == Tally(5, 1)
    assert tally_of_crops(dataset) == Tally(10, 2)
    assert tally_of_crops(plain) == Tally(0, 0)
    assert plain.nbytes < dataset.nbytes <= 1.06 * plain.nbytes


def test_a_part_of_a_source_shares_its_points(folder):
    gd.open(folder / "a" / "[12].jpg", seek_points=True)
    points = points_of(gd.open(folder))
    assert [find_seek_points(points), find_seek_points(points)] == [4, 0]
    assert tally_of_crops(gd.open(folder / "a"), PICTURES[:3]) == Tally(3, 0)


def test_advice_gives_cost_and_gain_until_there_is_nothing_to_gain(folder):
    points = points_of(gd.open(folder, seek_points=False))
    advice = advise([points])
    find_seek_points(points)
    ((noun, cut, ordinary, nbytes),) = (vars(one).values() for one in coverage(points))
    assert (noun, cut, ordinary) == ("picture", 5, 1)
    assert nbytes <= advice.nbytes <= 0.06 * sum(map(len, PICTURES))
    assert advice.gain > 1.1
    assert advise([points]) is None
    progressive = gd.open(folder / "b" / "5.jpg", index_dir=folder.parent / "other", seek_points=False)
    assert advise([points_of(progressive)]) is None


@pytest.mark.parametrize("others", ["small pictures", "other features"])
def test_advice_gives_the_size_of_the_points_whatever_else_there_is(tmp_path, others):
    records = [{"image": data} for data in [PICTURES[0], *[encode(noise(48, 120, 3), "JPEG", quality=95)] * 2]]
    if others == "other features":
        records = [{"left": data, "right": data, "depth": bytes(99_000)} for data in PICTURES[:5]]
    points = points_of(gd.open(write_shard(tmp_path / "a.tfrecord", list(map(example, records))), seek_points=False))
    advice = advise([points])
    find_seek_points(points)
    pictures = sum(len(data) for record in records for name, data in record.items() if name != "depth")
    assert sum(one.nbytes for one in coverage(points)) <= advice.nbytes <= 0.06 * pictures


def test_finding_resumes_after_an_interruption(shard, monkeypatch):
    monkeypatch.setattr(seek_points, "_STEP_BYTES", 1)
    points, find = points_of(gd.open(shard)), PictureSubject.find

    def interrupted(subject, items, arena):
        if items[0] == 4:
            raise DataError("the network is away")
        return find(subject, items, arena)

    with monkeypatch.context() as patch:
        patch.setattr(PictureSubject, "find", interrupted)
        with pytest.raises(DataError, match="network"):
            find_seek_points(points)
    assert find_seek_points(points_of(gd.open(shard))) == 2
    assert tally_of_crops(gd.open(shard)) == Tally(5, 1)


def test_the_drafts_of_a_killed_process_are_removed_once_they_are_old(shard, cache):
    with (
        draft(cache / packs.ROOT / packs.name_for(str(shard.parent)) / "pack") as (_, old),
        draft(old.with_name("pack")) as (_, new),
    ):
        os.utime(old, (1, 1))
        gd.open(shard, seek_points=True)
        assert (old.exists(), new.exists()) == (False, True)


def test_a_damaged_record_stops_finding_unless_it_is_skipped(shard):
    data = bytearray(shard.read_bytes())
    data[len(data) // 4] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DataError, match=r"record 1.*checksum"):
        gd.open(shard, seek_points=True)
    (found,) = coverage(points_of(gd.open(shard, seek_points=True, on_error="skip")))
    assert (found.cut, found.ordinary) == (4, 2)


def test_changed_files_lose_their_points_and_their_packs(shard, cache):
    gd.open(shard, seek_points=True)
    old = set(cache.rglob("*.points"))
    write_shard(shard, [example({"image": data}) for data in PICTURES[::-1]])
    assert tally_of_crops(gd.open(shard), PICTURES[::-1]) == Tally(0, 0)
    assert tally_of_crops(gd.open(shard, seek_points=True), PICTURES[::-1]) == Tally(5, 1)
    assert not old & set(cache.rglob("*.points"))


def test_the_points_of_some_changed_files_do_not_pile_up(folder, cache):
    gd.open(folder, seek_points=True)
    nbytes = sum(path.stat().st_size for path in cache.rglob("*.points"))
    for path in folder.rglob("[0234].jpg"):
        os.utime(path, (1, 1))
    assert find_seek_points(points_of(gd.open(folder))) == 4
    assert tally_of_crops(gd.open(folder)) == Tally(5, 1)
    assert sum(path.stat().st_size for path in cache.rglob("*.points")) == nbytes + 2 * 24  # two more footers


@pytest.mark.parametrize(("at", "tally"), [(100, Tally(4, 2)), (-30, Tally(0, 0)), (-14, Tally(0, 0))])
def test_a_damaged_pack_does_no_harm_and_is_replaced(shard, cache, at, tally):
    gd.open(shard, seek_points=True)
    (path,) = cache.rglob("*.points")
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    assert tally_of_crops(gd.open(shard)) == tally
    assert find_seek_points(points_of(gd.open(shard)), recheck=True) == 6
    assert tally_of_crops(gd.open(shard)) == Tally(5, 1)


def test_packs_may_vanish_under_an_open_dataset(folder, cache):
    dataset = gd.open(folder, seek_points=True)
    shutil.rmtree(cache / "seek")
    assert tally_of_crops(dataset) == Tally(0, 6)


def test_a_cache_without_room_for_them_is_named(folder, cache):
    gd.open(folder)
    (cache / "seek").touch()
    with pytest.raises(DataError, match="cache: cannot save seek points"):
        gd.open(folder, seek_points=True)
