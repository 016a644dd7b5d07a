import keras
import numpy as np
import pytest
import tensorflow as tf

import gpudata as gd
from tests.frameworks.checks.recording import recorder, seen_in_fit
from tests.frameworks.checks.tensors import check_tensors
from tests.makers.guides import blocks_of, run_page
from tests.makers.numbered import ids_of, numbered, numbered_stream

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def ids_in(dataset):
    return ids_of(dataset.as_numpy_iterator())


def test_tensors():
    check_tensors("tensorflow", tf.Tensor, lambda tensor: tf.cast(tensor, tf.float32).numpy())


def test_the_page():
    assert 0 < run_page("tfdata.md")["loss"] < np.log(10) * 4 / 16


def test_the_converting_guide_reads_its_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = np.arange(2 * 4 * 4 * 3, dtype="uint8").reshape(2, 4, 4, 3)
    gd.export(gd.arrays({"image": images, "label": [5, 6]}), "records", to="tfrecord")
    exec(blocks_of("converting.md", "python")[-1], names := {})
    assert (names["image"].numpy().tolist(), int(names["example"]["label"])) == (images[1].tolist(), 6)


def test_the_dataset_mirrors_the_output():
    data = gd.arrays({"x": np.ones((5, 2), "f2"), "name": list("abcde"), "id": np.arange(5)})
    dataset = gd.Loader(data, batch_size=2, output=({"a": "x", "b": ["name"]}, "id")).tf_dataset()
    inputs = {"a": tf.TensorSpec((None, 2), tf.float16), "b": (tf.TensorSpec((None,), tf.string),)}
    assert dataset.element_spec == (inputs, tf.TensorSpec((None,), tf.int64))
    assert [x["b"][0].numpy().tolist() for x, _ in dataset] == [[b"a", b"b"], [b"c", b"d"], [b"e"]]
    with pytest.raises(ValueError, match="ragged field 'x'"):
        gd.Loader(data, batch_size=2, ragged="x").tf_dataset()


def test_views_have_their_count_in_the_signature():
    ops = [gd.Views({"big": (2, [gd.RandomCrop(4)])}), gd.Normalize(0, 255)]
    dataset = gd.Loader(gd.synthetic((8, 8, 3), count=3), ops, batch_size=2, output="big").tf_dataset()
    assert dataset.element_spec == tf.TensorSpec((None, 2, 4, 4, 3), tf.float32)
    assert [len(batch) for batch in dataset] == [2, 1]


def test_each_pass_is_the_next_epoch():
    loader, twin = (gd.Loader(numbered(9), batch_size=4, shuffle=True) for _ in range(2))
    dataset = loader.tf_dataset()
    assert [ids_in(dataset) for _ in range(3)] == [ids_of(twin) for _ in range(3)]
    next(iter(twin))
    loader.load_state_dict(twin.state_dict())
    assert len(ids_in(loader.tf_dataset())) == 5


@pytest.mark.parametrize(
    ("data", "options", "cardinality"),
    [
        (numbered, {}, 6),
        (numbered, {"steps_per_epoch": 3}, 3),
        (numbered, {"steps_per_epoch": 4}, tf.data.UNKNOWN_CARDINALITY),
        (numbered, {"repeat": True}, tf.data.INFINITE_CARDINALITY),
        (numbered_stream, {}, tf.data.UNKNOWN_CARDINALITY),
        (numbered_stream, {"steps_per_epoch": 4, "repeat": True}, 4),
    ],
)
def test_cardinality(data, options, cardinality):
    assert gd.Loader(data(11), batch_size=2, **options).tf_dataset().cardinality() == cardinality


def test_a_mirrored_strategy_splits_each_batch():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    loader, twin = (gd.Loader(numbered(10), batch_size=4, shuffle=True) for _ in range(2))
    dataset = strategy.experimental_distribute_dataset(loader.tf_dataset())
    for _ in range(2):
        shares = [share.numpy() for batch in dataset for share in strategy.experimental_local_results(batch["id"])]
        assert ([len(share) for share in shares], np.concatenate(shares).tolist()) == ([2, 2, 2, 2, 1, 1], ids_of(twin))


@pytest.mark.parametrize("way", ["keras", "tf_dataset"])
def test_fit_under_a_mirrored_strategy(way):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(0.0), loss="mae")
    ended = []
    data = gd.arrays({"x": np.arange(12, dtype="f4")[:, None]})
    loader = gd.Loader(data, batch_size=4, shuffle=True, output=("x", "x"), on_epoch_end=ended.append)
    history = model.fit(getattr(loader, way)(), epochs=3, shuffle=False, verbose=0)
    assert history.history["loss"] == pytest.approx([5.5] * 3)
    assert way != "keras" or ended == [0, 1, 2]


def test_fit_takes_the_dataset():
    loader = gd.Loader(numbered(9), batch_size=4, shuffle=True, output=("id", "id"))
    first, second = seen_in_fit(recorder(), loader.tf_dataset(), epochs=2, shuffle=False)
    assert sorted(first) == sorted(second) == list(range(9)) != first != second


def test_a_tf_dataset_is_a_stream():
    given = tf.data.Dataset.from_tensor_slices(({"name": ["a", "b", "c"]}, [0, 1, 2]))
    (batch,) = gd.Loader(gd.stream(given, {"name": "0/name", "id": "1"}), batch_size=3)
    assert (batch["name"].tolist(), batch["id"].tolist()) == ([b"a", b"b", b"c"], [0, 1, 2])
