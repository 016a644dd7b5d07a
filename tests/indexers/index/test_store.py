import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from indexers.index import cache
from indexers.index.cache import Entry, IndexCache, Kind, cache_folder
from indexers.storage.files import Stamp


def entry(*numbers, layout=None):
    return Entry(
        Stamp(1, -2, 3),
        Kind("images", False, {"dtype": "uint8", "channels": 3, **(layout or {})}),
        np.array(numbers, np.int64),
    )


def plain(entries):
    return {name: (one.stamp, one.kind.to_json(), one.numbers.tolist()) for name, one in entries.items()}


def test_the_cache_folder_is_the_argument_then_the_variable_then_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDATA_INDEX_DIR", str(tmp_path / "variable"))
    assert (cache_folder(tmp_path), cache_folder()) == (tmp_path, tmp_path / "variable")
    monkeypatch.delenv("GPUDATA_INDEX_DIR")
    assert cache_folder().name == "gpudata"


def test_entries_are_added_to_those_of_files_that_still_exist(tmp_path):
    kept = {"\udcff é\n": entry(), "b": entry(1, 2**62, layout={"x": [1.5, None]})}
    for name in kept:
        (tmp_path / name).touch()
    indexes = IndexCache(tmp_path / "cache")
    indexes.add(str(tmp_path), kept | {"gone": entry(5)})
    indexes.add(str(tmp_path), {"c": entry(7)})
    assert plain(indexes.load(str(tmp_path))) == plain(kept | {"c": entry(7)})
    assert list((tmp_path / "cache" / "indexes").iterdir()) == [Path(indexes.path_of(str(tmp_path)))]


def test_any_flipped_bit_or_cut_is_noticed():
    data = np.frombuffer(b"".join(cache.encode({"a": entry(1, 2), "b": entry(3)})), np.uint8)
    assert len(cache.decode(data)) == 2
    for at in range(len(data)):
        flipped = data.copy()
        flipped[at] ^= 1 << at % 8
        for damaged in (flipped, data[:at]):
            with pytest.raises(ValueError, match="damaged"):
                cache.decode(damaged)


def test_an_index_of_a_later_version_is_not_used(tmp_path, monkeypatch):
    indexes = IndexCache(tmp_path)
    indexes.add("/data", {"a": entry()})
    assert list(indexes.load("/data")) == ["a"]
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    indexes.add("/data", {"a": entry()})
    assert indexes.load("/data") == {}


def test_version_1_is_read_but_for_the_entries_that_a_scan_no_longer_gives():
    header, text, rows, numbers = cache.encode({"a.JPG": entry(1, 2), "b.tif": entry(3, 4)})
    body = b"".join([text, np.asarray(rows)[:, :5].tobytes(), numbers])
    block = header[:8] + struct.pack("<II", 1, zlib.crc32(body)) + header[16:] + body
    assert plain(cache.decode(np.frombuffer(block, np.uint8))) == plain({"a.JPG": entry(1, 2)})
