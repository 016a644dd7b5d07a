import bz2
import gzip
import io
import itertools
import os
import zlib

import numpy as np
import pytest

from indexers.base.errors import DataError, DataWarning
from indexers.contract import Options
from indexers.index import expansion
from indexers.index.opening import open_table
from tests.makers.indexing import SKIP, records_of
from tests.makers.tfrecord import record

PAYLOADS = [b"\0" + np.random.default_rng(number).bytes(2000) + bytes(20000) for number in range(100)]
SHARD = b"".join(map(record, PAYLOADS))
GZIP = gzip.compress(SHARD)
PACKED = {
    "gzip": GZIP,
    "gzip members": gzip.compress(SHARD[:5]) + gzip.compress(b"") + gzip.compress(SHARD[5:]),
    "gzip without a trailer": GZIP[:-8],
    "gzip with half a trailer": GZIP[:-3],
    "gzip padded": GZIP + bytes(100_000),
    "zlib": zlib.compress(SHARD),
    "zlib streams": zlib.compress(SHARD[:999], 1) + zlib.compress(SHARD[999:], 9),
    "bzip2": bz2.compress(SHARD[:999]) + bz2.compress(SHARD[999:]),
}


@pytest.fixture
def opened(tmp_path):
    def open_file(content=None, options=Options(), name="shard"):  # noqa: B008
        if content is not None:
            (tmp_path / name).write_bytes(content)
        return open_table(tmp_path / name, options, index_dir=tmp_path / "cache")

    return open_file


def copies(tmp_path):
    return set(map(str, (tmp_path / "cache" / "expanded").iterdir()))


@pytest.mark.parametrize("name", PACKED)
def test_a_compressed_file_is_expanded_once(opened, tmp_path, name):
    assert records_of(opened(PACKED[name])) == PAYLOADS
    again = opened()
    assert (again.scanned, again.nbytes, again.table.files.paths) == (0, len(PACKED[name]), [str(tmp_path / "shard")])
    assert records_of(again) == PAYLOADS


def test_a_plain_shard_may_begin_like_gzip(opened):
    payload = bytes(0x088B1F)
    assert records_of(opened(record(payload))) == [payload]


@pytest.mark.parametrize("name", ["gzip", "zlib"])
def test_a_cut_stream_is_named_and_keeps_its_sound_part(opened, name):
    with pytest.raises(DataError, match=f"shard: the {name.upper()} stream is cut"):
        opened(PACKED[name][: len(PACKED[name]) // 2])
    for _ in range(2):
        indexed = opened(options=SKIP)
        assert "stream is cut" in indexed.damage[0].cause
        assert records_of(indexed) in (PAYLOADS[:49], PAYLOADS[:50])
    with pytest.raises(DataError, match="stream is cut"):
        opened()


@pytest.mark.parametrize("content", [GZIP[:-8] + bytes(4) + GZIP[-4:], GZIP + b"junk"], ids=["checksum", "junk"])
def test_a_damaged_stream_is_named_and_keeps_its_records(opened, content):
    with pytest.raises(DataError, match="GZIP stream is damaged"):
        opened(content)
    assert records_of(opened(options=SKIP)) == PAYLOADS


def test_a_format_without_checksums_keeps_nothing_of_a_damaged_stream(opened):
    np.save(out := io.BytesIO(), np.zeros(1000))
    content = bytearray(gzip.compress(out.getvalue(), 0))
    content[-100] ^= 1
    with pytest.raises(DataError, match="GZIP stream is damaged"):
        opened(content, SKIP)


def test_compressed_strangers_are_not_expanded(opened, tmp_path):
    with pytest.raises(DataError, match="HTML page"):
        opened(gzip.compress(b"<html>"))
    assert not (tmp_path / "cache" / "expanded").exists()


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 10)])
def test_a_harmed_copy_is_made_again(opened, harm):
    harm(opened(GZIP).table.files.locations[0])
    assert records_of(opened()) == PAYLOADS


def test_a_source_over_the_limit_is_refused_and_leaves_nothing(opened, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDATA_MAX_EXPANDED_BYTES", str(len(SHARD) - 1))
    with pytest.raises(DataError, match=r"shard: .*over the limit.*GPUDATA_MAX_EXPANDED_BYTES"):
        opened(GZIP, SKIP)
    assert not copies(tmp_path)


def test_the_least_recently_opened_copy_makes_way(opened, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDATA_MAX_EXPANDED_BYTES", str(2 * len(SHARD)))
    first, _ = (opened(GZIP, name=name).table.files.locations[0] for name in "ab")
    opened(name="a")
    assert {first, opened(GZIP, name="c").table.files.locations[0]} == copies(tmp_path)


def test_ctrl_c_ends_an_expansion_and_leaves_nothing(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(SHARD)
    (tmp_path / "b").write_bytes(GZIP)
    monkeypatch.setattr(expansion, "expand", lambda *_: itertools.repeat(b""))

    def interrupt(done, _total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_table(tmp_path, Options(), index_dir=tmp_path / "cache", progress=interrupt)
    assert not list((tmp_path / "cache").glob("expanded/*"))
    assert open_table(tmp_path / "a", Options(), index_dir=tmp_path / "cache").scanned == 0


def test_without_a_cache_the_copy_is_temporary(opened, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(DataWarning, match="cannot save the index"):
        assert records_of(opened(GZIP)) == PAYLOADS
