"""The cache folder keeps secrets, looks after itself, and costs in proportion to the job."""

import gzip
import io
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpudata as gd
from indexers.contract import Options
from indexers.index import cache as store
from indexers.index import indexing
from indexers.index.cache import IndexCache
from indexers.index.opening import open_table
from indexers.storage.cache import draft, remove_abandoned_drafts
from tests.makers.decoding import encode, noise


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDATA_INDEX_DIR", str(tmp_path / "cache"))
    umask = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(umask)


@pytest.fixture
def data(tmp_path, cache):
    (tmp_path / "above" / "data").mkdir(parents=True)
    return tmp_path / "above" / "data"


def save_gzip(path, value):
    np.save(out := io.BytesIO(), np.full(4, value))
    path.write_bytes(gzip.compress(out.getvalue(), 0, mtime=0))
    os.utime(path, (1e9, 1e9))


def save_many(folder, count):
    for number in range(count):
        np.save(folder / f"{number:03}.npy", np.full(2, number))
    return sorted(folder.iterdir())


def modes_in(cache):
    kinds = (".index", ".points", ".expanded")
    return {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in cache.rglob("*") if path.suffix in kinds}


@pytest.mark.parametrize("opened_before", [False, True])
@pytest.mark.parametrize(("mode", "expected"), [(0o644, 0o644), (0o640, 0o640), (0o600, 0o600), (0o604, 0o600)])
def test_the_cache_is_no_more_readable_than_a_file(data, cache, mode, expected, opened_before):
    (data / "a.jpg.gz").write_bytes(gzip.compress(encode(noise(8, 8, 3), "JPEG")))
    if opened_before:
        gd.open(data, seek_points=True)
    (data / "a.jpg.gz").chmod(mode)
    gd.open(data, seek_points=True)
    assert modes_in(cache) == dict.fromkeys([".index", ".points", ".expanded"], expected)


@pytest.mark.parametrize("through_link", [False, True])
def test_the_cache_is_no_more_readable_than_the_folders_above(data, cache, tmp_path, through_link):
    save_gzip(data / "a.gz", 1)
    data.parent.chmod(0o700)
    (tmp_path / "link.gz").symlink_to(data / "a.gz")
    gd.open(tmp_path / "link.gz" if through_link else data)
    assert modes_in(cache) == {".index": 0o600, ".expanded": 0o600}


def test_a_private_file_makes_a_public_index_private(data, cache):
    *public, private = save_many(data, 40)
    private.chmod(0o600)
    gd.open(public)
    assert modes_in(cache) == {".index": 0o644}
    gd.open(private)
    assert modes_in(cache) == {".index": 0o600}


def test_a_file_has_one_copy_which_outlasts_chmod_but_no_rewrite(data, cache):
    save_gzip(data / "a.gz", 1)
    running = gd.open(data)
    (data / "a.gz").chmod(0o600)
    assert [open_table(data, Options()).scanned for _ in range(2)] == [1, 0]
    assert running[0]["data"][0] == 1
    save_gzip(data / "a.gz", 2)
    assert gd.open(data)[0]["data"][0] == 2
    assert len(list((cache / "expanded").iterdir())) == 1


def test_the_copy_of_a_file_that_is_long_gone_is_removed(data, cache):
    copies = {}
    for name in ("long gone", "just gone", "unused", "new"):
        save_gzip(data / name, 1)
        copies[name] = copy = Path(open_table(data / name, Options()).table.files.locations[0])
        if name != "just gone":
            os.utime(copy, ns=(0, copy.stat().st_mtime_ns))
        if "gone" in name:
            (data / name).unlink()
    assert [name for name, copy in copies.items() if not copy.exists()] == ["long gone"]
    assert len(list((cache / "expanded-from").iterdir())) == 3


@pytest.mark.parametrize("folder", ["expanded", "indexes"])
def test_a_killed_writers_draft_is_removed_and_a_live_ones_is_not(data, cache, folder):
    with draft(cache / folder / "killed") as (_, killed):
        pass
    killed.touch()
    (elsewhere := cache / folder / ".name.of-another-machine").touch()
    save_gzip(data / "a.gz", 1)
    with draft(cache / folder / "live") as (_, live):
        gd.open(data)
        assert (killed.exists(), live.exists(), elsewhere.exists()) == (False, True, True)
    os.utime(elsewhere, (1, 1))
    remove_abandoned_drafts(cache / folder)
    assert not elsewhere.exists()


TERMINATED_MIDWAY = """
import os, signal, sys
from indexers.index.opening import open_table
from indexers.contract import Options
open_table(sys.argv[1], Options(), progress=lambda done, total: done and os.kill(os.getpid(), signal.SIGTERM))
"""


def test_sigterm_keeps_what_is_finished_and_still_ends_the_process(data):
    save_many(data, 20)
    assert subprocess.run([sys.executable, "-c", TERMINATED_MIDWAY, data]).returncode == -signal.SIGTERM
    assert open_table(data, Options()).scanned < 20
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_long_scan_is_saved_as_it_goes(data, cache, monkeypatch):
    save_many(data, 20)
    monkeypatch.setattr(indexing, "_SAVE_SECONDS", -1)
    saved = []
    open_table(data, Options(), progress=lambda *_: saved.append(len(IndexCache(cache).load(str(data)))))
    assert saved[-1] > 0


def test_opening_files_one_by_one_handles_each_entry_a_few_times(data, monkeypatch):
    paths, handled = save_many(data, 300), []
    encode_block, decode_block = store.encode, store.decode

    def counted(entries):
        handled.append(len(entries))
        return entries

    monkeypatch.setattr(store, "encode", lambda entries: encode_block(counted(entries)))
    monkeypatch.setattr(store, "decode", lambda block: counted(decode_block(block)))
    assert [open_table(path, Options()).scanned for path in paths * 2] == [1] * 300 + [0] * 300
    assert sum(handled) < 25 * 300  # where the square would be 450 times
    assert open_table(data, Options()).scanned == 0


def test_a_torn_append_costs_only_its_own_entries(data, cache):
    *most, last = save_many(data, 40)
    for source in (most, last):
        gd.open(source)
    path = Path(IndexCache(cache).path_of(str(data)))
    os.truncate(path, path.stat().st_size - 9)
    assert [open_table(data, Options()).scanned for _ in range(2)] == [1, 0]
