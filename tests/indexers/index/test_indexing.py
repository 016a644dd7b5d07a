import os
import pickle
import subprocess
import sys

import pytest

from indexers.base.errors import DataError, DataWarning
from indexers.contract import Options
from indexers.index.cache import IndexCache, cache_folder
from indexers.index.opening import open_table
from tests.makers.decoding import encode, noise
from tests.makers.indexing import SKIP, records_of
from tests.makers.tfrecord import write_shard


def payloads(name, count=3):
    return [f"\0{name} {number}".encode() for number in range(count)]


@pytest.fixture
def data(tmp_path):
    for name in ("train-0-of-2", "train-1-of-2", "val-0-of-1"):
        write_shard(tmp_path / "data" / name, payloads(name))
    return tmp_path / "data"


def test_every_spelling_of_a_source_shares_one_index(data, tmp_path, monkeypatch):
    before = sorted(data.iterdir())
    assert open_table(sorted(data.glob("train-*")), Options()).scanned == 2
    assert open_table(f"{data}/train-*", Options()).scanned == 0
    assert open_table(data, Options()).scanned == 1
    (tmp_path / "link").symlink_to(data)
    monkeypatch.chdir(tmp_path)
    indexed = open_table(["link/val-0-of-1", "data/train-0-of-2"], Options())
    monkeypatch.chdir("/")
    assert (indexed.scanned, indexed.format.name, indexed.damage) == (0, "tfrecord", ())
    assert indexed.nbytes == before[0].stat().st_size + before[2].stat().st_size
    assert records_of(indexed) == payloads("val-0-of-1") + payloads("train-0-of-2")
    assert sorted(data.iterdir()) == before


def test_a_changed_file_is_scanned_again_even_with_its_old_size_and_time(data):
    shard = write_shard(data / "val-0-of-1", [b"\0a", b"\0bcd"])
    open_table(data, Options())
    old = shard.stat()
    while shard.stat().st_ctime_ns == old.st_ctime_ns:
        write_shard(shard, [b"\0abc", b"\0d"])
        os.utime(shard, ns=(old.st_atime_ns, old.st_mtime_ns))
    indexed = open_table(data, Options())
    assert indexed.scanned == 1
    assert records_of(indexed)[-2:] == [b"\0abc", b"\0d"]


@pytest.mark.parametrize("harm", ["bytes", "layout"])
def test_a_damaged_index_is_rebuilt(data, harm):
    expected, store = records_of(open_table(data, Options())), IndexCache(cache_folder())
    if harm == "bytes":
        os.truncate(store.path_of(str(data)), 100)
    else:
        entries = store.load(str(data))
        entries["val-0-of-1"].kind.layout.clear()
        store.add(str(data), entries)
    assert [open_table(data, Options()).scanned for _ in range(2)] == [3, 0]
    assert records_of(open_table(data, Options())) == expected


def test_progress_runs_from_nothing_to_all_and_only_when_there_is_work(data):
    calls = []
    nbytes = open_table(data, Options(), progress=lambda *call: calls.append(call)).nbytes
    assert (calls[0], calls[-1]) == ((0, nbytes), (nbytes, nbytes))
    assert calls == sorted(calls)
    open_table(data, Options(), progress=lambda *_: pytest.fail("nothing is to be scanned"))


def test_an_error_loses_no_finished_file(data):
    shard = data / "val-0-of-1"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-3])
    with pytest.raises(DataError, match=r"val-0-of-1.*cut"):
        open_table(data, Options())
    shard.write_bytes(whole)
    assert open_table(data, Options()).scanned == 1


def test_skipped_damage_is_seen_on_every_run(data):
    os.truncate(data / "val-0-of-1", 50)
    for _ in range(2):
        indexed = open_table(data, SKIP)
        assert (len(indexed.table), [error.path for error in indexed.damage]) == (7, [str(data / "val-0-of-1")])
    with pytest.raises(DataError):
        open_table(data, Options())


def test_a_damaged_first_length_loses_one_record(data):
    shard = data / "val-0-of-1"
    shard.write_bytes(b"\xff" + shard.read_bytes()[1:])
    with pytest.raises(DataError, match="its start is damaged"):
        open_table(data, Options())
    assert records_of(open_table(shard, SKIP)) == payloads("val-0-of-1")[1:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><html>500</html>", "HTML page"),
        (b'<?xml version="1.0"?><Error>AccessDenied</Error>', "XML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (bytes(1000), "zeros"),
        (b"x^ begins like ZLIB", "in no format that gpudata reads"),
    ],
)
def test_a_stranger_in_a_shards_place_is_named(data, content, cause):
    (data / "train-1-of-2").write_bytes(content)
    for source in (data, data / "train-1-of-2"):
        with pytest.raises(DataError, match=f"train-1-of-2: .*{cause}"):
            open_table(source, Options())
    indexed = open_table(data, SKIP)
    assert (len(indexed.table), len(indexed.damage)) == (6, 1)


def test_an_empty_shard_among_shards_is_a_warning(data):
    (data / "train-1-of-2").write_bytes(b"")
    with pytest.warns(DataWarning, match="train-1-of-2: an empty shard"):
        assert len(open_table(data, Options()).table) == 6
    with pytest.raises(DataError, match="empty"):
        open_table(data / "train-1-of-2", Options())


def test_other_files_are_passed_over(data):
    (data / "README.md").write_text("Hello")
    assert len(open_table(sorted(data.iterdir()), Options()).table) == 9
    (data / "meta.mat").write_text("MATLAB")
    with pytest.warns(DataWarning, match="meta.mat: passed over"):
        assert len(open_table(data, Options()).table) == 9


def test_mixed_formats_are_refused(data):
    (data / "cover.png").write_bytes(encode(noise(2, 2), "PNG"))
    with pytest.raises(DataError, match=r"3 tfrecord \(such as .*train-0-of-2\), 1 images \(such as .*cover.png\)"):
        open_table(data, Options())


def test_broken_links_and_pipes_are_named(data):
    os.mkfifo(data / "pipe")
    with pytest.raises(DataError, match="pipe or a device"):
        open_table(data / "pipe", Options())
    (data / "train-2").symlink_to("gone")
    with pytest.raises(DataError, match="train-2: this link to gone leads nowhere"):
        open_table(data, Options())
    assert len(open_table(data, SKIP).damage) == 1


def test_a_cache_that_cannot_be_written_is_a_warning(data, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(DataWarning, match="cannot save the index"):
        indexed = open_table(data, Options(), index_dir=tmp_path / "file" / "cache")
    assert (indexed.index_dir, len(records_of(indexed))) == (None, 9)


def test_a_cache_inside_the_source_is_not_taken_for_data(data):
    for scanned in (3, 0):
        indexed = open_table(data, Options(), index_dir=data / "cache")
        assert (indexed.index_dir, indexed.scanned) == (str(data / "cache"), scanned)
    assert len(pickle.loads(pickle.dumps(indexed)).table) == 9


def test_ranks_that_start_at_once_scan_once_between_them_with_few_descriptors(tmp_path):
    picture = encode(noise(2, 2), "PNG")
    for number in range(200):
        (tmp_path / f"{number}.png").write_bytes(picture)
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
        "from indexers.index.opening import Options, open_table\n"
        "indexed = open_table(sys.argv[1], Options()); print(len(indexed.table), indexed.scanned)\n"
        "assert not {'numba', 'PIL', 'astropy'} & set(sys.modules)"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) for _ in range(4)]
    assert sorted(rank.communicate()[0] for rank in ranks) == [b"200 0\n"] * 3 + [b"200 200\n"]
    assert [rank.returncode for rank in ranks] == [0] * 4
