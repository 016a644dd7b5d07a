import dataclasses
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from indexers.base.arena import Arena
from indexers.base.errors import DataError, DataWarning
from indexers.contract import Options
from indexers.formats import tfrecord
from indexers.formats.tfrecord import scanning
from indexers.formats.tfrecord.signature import is_tfrecord
from indexers.index.opening import open_table
from indexers.storage.files import File, FileSet
from tests.makers.shards import catalog_of, table_of, values
from tests.makers.tfrecord import example, masked_crc, record, write_shard

PAYLOADS = [b"first", b"the second", b"", b"fourth"]
SECOND = len(record(PAYLOADS[0]))


def damaged(path, at, mask, payloads=PAYLOADS):
    data = bytearray(write_shard(path, payloads).read_bytes())
    data[at : at + len(mask)] = bytes(a ^ b for a, b in zip(data[at:], mask, strict=False))
    path.write_bytes(data)
    return path


def salvaged(path):
    catalog, damage = catalog_of(path, salvage=True)
    return tfrecord.FORMAT.table(catalog, Options()), damage


def test_sniffing_and_splits_need_no_compiler():
    program = "import sys; from indexers.formats.tfrecord import signature, tfds; assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_signature_is_a_length_with_its_checksum():
    assert is_tfrecord(bytes.fromhex("000000000000000029039807"))
    assert is_tfrecord(record(bytes(559903))[:64])  # starts like GZIP
    assert not any(map(is_tfrecord, [b"", record(b"")[:11], bytes(64), b"\x1f\x8b\x08" + bytes(20), b"<html>" * 4]))


@given(sizes=st.lists(st.sampled_from([0, 1, 7, 100, 239, 240, 241, 3000]), min_size=1, max_size=30), data=st.data())
def test_any_mix_of_sizes_reads_back_in_any_order(tmp_path_factory, sizes, data):
    payloads = [bytes([200 + number]) * size for number, size in enumerate(sizes)]
    folder, cut = tmp_path_factory.getbasetemp(), data.draw(st.integers(0, len(sizes)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "WINDOW", 256)
        patch.setattr(scanning, "SMALL_RECORD", 200)
        table = table_of(write_shard(folder / "a", payloads[:cut]), write_shard(folder / "b", payloads[cut:]))
    indices = data.draw(st.lists(st.integers(0, len(sizes) - 1)))
    assert values(table, "record") == payloads
    assert values(pickle.loads(pickle.dumps(table)), "record", indices) == [payloads[index] for index in indices]


def test_neighbours_are_read_in_one_call(tmp_path, monkeypatch):
    table, asked = table_of(write_shard(tmp_path / "a", [bytes(4)] * 9), write_shard(tmp_path / "b", [bytes(4)])), []
    read_ranges = FileSet.read_ranges
    monkeypatch.setattr(FileSet, "read_ranges", lambda *args: asked.append(args[3].tolist()) or read_ranges(*args))
    assert table.read(np.array([0, 1, 2, 7, 8, 9]), ["record"], Arena())[1] == 120
    assert asked == [[60, 40, 20]]


def test_indexing_reads_few_large_payloads(tmp_path, monkeypatch):
    path, sizes = write_shard(tmp_path / "shard", [example({"x": bytes(50_000)})] * 40), []
    read_into = File.read_into
    monkeypatch.setattr(scanning, "SAMPLE_BYTES", 200_000)
    monkeypatch.setattr(File, "read_into", lambda *args: sizes.append(len(args[2])) or read_into(*args))
    assert list(table_of(path).features) == ["x"]
    assert sum(sizes) < 200_000


@pytest.mark.parametrize(("kept", "expected"), [(1, 16), (11, 16), (12, 26), (25, 26)])
def test_a_cut_file_gives_the_bytes_expected_and_found(tmp_path, kept, expected):
    path = write_shard(tmp_path / "shard", PAYLOADS)
    os.truncate(path, SECOND + kept)
    with pytest.raises(
        DataError, match=f"shard, record 1: .*cut short.* {SECOND + expected} bytes, found {SECOND + kept}"
    ):
        table_of(path)
    table, damage = salvaged(path)
    assert (values(table, "record"), len(damage)) == (PAYLOADS[:1], 1)


@pytest.mark.parametrize("bit", range(0, 96, 5))
@pytest.mark.parametrize("number", [0, 1])
def test_a_flipped_bit_in_a_length_loses_that_record_alone(tmp_path, bit, number):
    payloads = [record(b"a record inside a payload")] * 2 + PAYLOADS
    path = damaged(tmp_path / "shard", number * len(record(payloads[0])), (1 << bit).to_bytes(12, "little"), payloads)
    with pytest.raises(DataError, match=f"shard, record {number}: the length .* checksum"):
        open_table(path, Options())
    opened = open_table(path, Options(skip_bad=True))
    assert values(opened.table, "record") == payloads[1:]
    assert [error.place for error in opened.damage] == [f"record {number}"]
    assert opened.table.place(1) == "record 2"


@pytest.mark.parametrize("size", [0, *range(40, 58), 500])
def test_the_next_record_is_found_after_a_ruined_length(tmp_path, monkeypatch, size):
    monkeypatch.setattr(scanning, "WINDOW", 64)
    table, damage = salvaged(damaged(tmp_path / "shard", SECOND, b"ruined", [b"first", bytes(size), b"third"]))
    assert (values(table, "record"), len(damage)) == ([b"first", b"third"], 1)


def test_junk_after_the_last_record_is_damage(tmp_path):
    (tmp_path / "shard").write_bytes(record(b"only") + bytes(100))
    table, damage = salvaged(tmp_path / "shard")
    assert (values(table, "record"), len(damage)) == ([b"only"], 1)


@pytest.mark.parametrize("at", [12, 21, 22, 25])
def test_a_flipped_bit_in_a_payload_is_named_when_it_is_read(tmp_path, at):
    table = table_of(damaged(tmp_path / "shard", SECOND + at, b"\x10"))
    assert values(table, "record", [0, 2, 3]) == [b"first", b"", b"fourth"]
    with pytest.raises(DataError, match="shard, record 1: the payload fails its checksum"):
        values(table, "record", [3, 1])


def test_a_length_that_rots_after_indexing_is_named(tmp_path):
    path = write_shard(tmp_path / "shard", PAYLOADS)
    table, stat = table_of(path), path.stat()
    os.utime(damaged(path, SECOND + 9, b"\x01"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(DataError, match="record 1: the length fails its checksum"):
        values(table, "record")


@pytest.mark.parametrize("offsets", [[-1, 21], [0, 15], [21, 0], [0, 47], [0, 2**62], [2**63 - 1, -(2**63) + 20]])
def test_wrong_offsets_in_an_index_are_refused(tmp_path, offsets):
    catalog, _ = catalog_of(write_shard(tmp_path / "shard", PAYLOADS))
    catalog = dataclasses.replace(catalog, numbers=np.array(offsets), number_starts=np.array([0, 2]))
    with pytest.raises(DataError, match="not where the index has it"):
        values(tfrecord.FORMAT.table(catalog, Options()), "record")


def test_an_absurd_length_with_a_sound_checksum_allocates_nothing(tmp_path):
    (tmp_path / "shard").write_bytes(b"\xff" * 8 + masked_crc(b"\xff" * 8) + bytes(9))
    with pytest.raises(DataError, match="cut short"):
        table_of(tmp_path / "shard")


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    path = write_shard(tmp_path / "shard", PAYLOADS)
    table = table_of(path)
    monkeypatch.setenv("GPUDATA_MAX_RECORD_BYTES", "9")
    for attempt in (lambda: table_of(path), lambda: values(table, "record")):
        with pytest.raises(DataError, match=r"record 1: 10 bytes .* GPUDATA_MAX_RECORD_BYTES"):
            attempt()


def test_an_empty_shard_is_a_warning(tmp_path):
    write_shard(tmp_path / "a.tfrecord", [])
    write_shard(tmp_path / "b.tfrecord", PAYLOADS)
    with pytest.warns(DataWarning, match=r"a\.tfrecord.*empty"):
        assert len(open_table(tmp_path, Options()).table) == 4
