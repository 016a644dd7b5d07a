"""The public sample files against what TensorFlow makes of them."""

import hashlib
import json

import numpy as np
import pytest

from indexers.errors import DataError
from indexers.indexing import open_table
from indexers.table import Options
from tests.indexers.tfrecord.shards import column, values

DTYPE_KINDS = {"bytes_list": "O", "float_list": "f", "int64_list": "biu"}


def test_every_shard_matches(samples):
    answers = json.loads((samples / "expected.json").read_text())
    shards = {name: answer for name, answer in answers.items() if "payload_sha256" in answer}
    assert shards
    for name, answer in shards.items():
        table = open_table(samples / name, Options()).table
        assert len(table) == answer["record_count"], name
        assert hashlib.sha256(b"".join(values(table, "record"))).hexdigest() == answer["payload_sha256"], name
        stored = dict(answer.get("features", {}))
        for key, kinds in answer.get("feature_lists", {}).items():
            stored[f"feature_lists/{key}" if key in stored else key] = kinds
        assert table.features.keys() == (stored.keys() or {"record"}), name
        for key, kinds in stored.items():
            found, read = table.features[key], values(table, key)
            kind = "O" if found.kind == "picture" else found.dtype.kind
            assert kind in DTYPE_KINDS.get(kinds[0], "O"), (name, key)
            assert "none" not in kinds or None in read, (name, key)


def test_a_git_lfs_pointer_is_named(samples):
    with pytest.raises(DataError, match="Git LFS pointer"):
        open_table(samples / "tfrecord/dali/small_coco.tfrecord", Options())


def test_a_tfds_folder_gives_declared_shapes(samples):
    table = open_table(samples / "tfrecord/tfds/bridge_dataset/1.0.0", Options(split="val")).table
    [actions], [frames], [last] = (
        column(table, f"steps/{key}", [3]) for key in ("action", "observation/image_0", "is_last")
    )
    assert (len(table), actions.shape, last.shape, last.dtype) == (25, (len(frames), 7), (len(frames),), np.bool_)
