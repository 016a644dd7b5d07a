import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from indexers.contract import Options
from indexers.formats.tfrecord.writing import encode_example, frame
from indexers.index.idx import write_idx
from indexers.index.opening import open_table
from tests.makers.tfrecord import example, record, write_shard

VALUES = st.one_of(
    st.binary(max_size=200),
    st.lists(st.binary(), max_size=3),
    st.lists(st.integers(-(2**63), 2**63 - 1)).map(lambda numbers: np.array(numbers, np.int64)),
    st.lists(st.floats(width=32, allow_nan=False)).map(lambda numbers: np.array(numbers, np.float32)),
)

# The package registers TensorFlow's messages, so it gets a process of its own.
PEER = """
import json, sys
from tfrecord.reader import tfrecord_loader
halves = [tfrecord_loader(*sys.argv[1:], {"n": "int"}, shard=(half, 2)) for half in range(2)]
print(json.dumps([[int(record["n"][0]) for record in half] for half in halves]))
"""


@given(st.dictionaries(st.text(), VALUES, max_size=4))
def test_records_are_those_of_the_plain_writer(features):
    assert frame(encode_example(features)) == record(example(dict(sorted(features.items()))))


@pytest.mark.parametrize("value", [np.ones(1), np.uint64([2**63]), np.array(["text"])])
def test_values_that_an_example_would_change_are_refused(value):
    with pytest.raises(TypeError, match="cast 'x'"):
        encode_example({"x": value})


def test_idx_has_the_offset_and_size_of_each_record(tmp_path):
    shards = [write_shard(tmp_path / "a.tfrecord", [b"", b"12345"]), write_shard(tmp_path / "b", [b"1"])]
    written = list(map(Path, write_idx(open_table(shards, Options()), tmp_path / "new" / "folder")))
    assert [path.name for path in written] == ["a.tfrecord.idx", "b.idx"]
    assert [path.read_bytes() for path in written] == [b"0 16\n16 21\n", b"0 17\n"]
    assert sorted(written[0].parent.iterdir()) == written


def test_the_tfrecord_package_reads_our_shard_by_our_idx(tmp_path):
    shard = tmp_path / "shard"
    shard.write_bytes(b"".join(frame(encode_example({"n": np.array(-(n**9))})) for n in range(4)))
    [idx] = write_idx(open_table(shard, Options()), tmp_path / "idx")
    output = subprocess.run([sys.executable, "-c", PEER, shard, idx], capture_output=True, check=True).stdout
    assert json.loads(output) == [[0, -1], [-512, -19683]]


def test_idx_is_refused_where_it_would_mislead(tmp_path):
    shards = [write_shard(tmp_path / folder / "shard", [b"x"]) for folder in "ab"]
    (tmp_path / "shard.gz").write_bytes(gzip.compress(record(b"x")))
    np.save(tmp_path / "array.npy", np.ones(2))
    for source, cause in [
        (shards, "would share"),
        (tmp_path / "shard.gz", "compressed"),
        (tmp_path / "array.npy", "only"),
    ]:
        with pytest.raises(ValueError, match=cause):
            write_idx(open_table(source, Options()), tmp_path / "idx")
    assert not (tmp_path / "idx").exists()
