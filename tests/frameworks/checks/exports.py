"""TensorFlow reads what `gd.export` writes."""

import numpy as np
import pytest
import tensorflow as tf

import gpudata as gd
from indexers.formats.tfrecord.writing import TENSOR_CODES, encode_tensor
from tests.makers.batches import noise


@pytest.mark.parametrize("dtype", TENSOR_CODES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 300)])
def test_tensors_are_serialised_as_tensorflow_does(dtype, shape):
    array = np.asarray(noise(shape)).astype(dtype)
    assert encode_tensor(array) == tf.io.serialize_tensor(tf.constant(array)).numpy()


@pytest.mark.parametrize("compress", [None, "gzip"])
def test_shards_parse_to_the_samples(tmp_path, compress):
    columns = {
        "image": noise((5, 8, 9, 3)),
        "depth": noise((5, 4, 4), np.float64),
        "label": np.arange(5) - 2,
        "weights": [np.float32([0.5] * n) for n in range(5)],
        "name": [f"é{n}" for n in range(5)],
    }
    source = gd.arrays(columns, {name: name for name in columns} | {"image": gd.Image()})
    gd.export(source, tmp_path / "pictures", to="tfrecord", quality=90, shard_size=2, compress=compress)
    strings = dict.fromkeys(["image", "depth", "name"], tf.io.FixedLenFeature((), tf.string))
    features = strings | {"label": tf.io.FixedLenFeature((), tf.int64), "weights": tf.io.VarLenFeature(tf.float32)}
    shards = sorted(map(str, (tmp_path / "pictures").glob("data-*-of-00003.tfrecord*")))
    records = tf.data.TFRecordDataset(shards, compression_type=(compress or "").upper())
    for record, sample, ours in zip(records, source, gd.open(tmp_path / "pictures"), strict=True):
        parsed = tf.io.parse_single_example(record, features)
        assert np.array_equal(tf.io.decode_jpeg(parsed["image"], dct_method="INTEGER_ACCURATE"), ours["image"])
        assert np.array_equal(tf.io.parse_tensor(parsed["depth"], tf.float64), sample["depth"])
        assert np.array_equal(parsed["weights"].values, sample["weights"])
        assert (parsed["label"], parsed["name"].numpy().decode()) == (sample["label"], sample["name"])
