import itertools
import threading

import keras
import numpy as np
import pytest

import gpudata as gd
from gpudata.frameworks import keras_calls
from tests.frameworks.checks.recording import recorder, seen_in_fit
from tests.makers.guides import run_page
from tests.makers.numbered import numbered, numbered_stream


def loader_of(data=None, **options):
    return gd.Loader(data or numbered(9), **{"batch_size": 4, "shuffle": True, "output": ("id", "id")} | options)


def epochs_of(loader, count):
    return [[number for ids, _ in loader for number in ids.tolist()] for _ in range(count)]


@pytest.fixture(scope="module")
def model():
    return recorder()


def test_the_page():
    names = run_page("keras.md")
    assert (names["kinds"].shape, len(names["history"].history["loss"])) == ((50, 3), 2)


def test_fit_sees_the_loaders_epochs_despite_probing():
    ended, model = [], recorder()
    data = loader_of(on_epoch_end=ended.append).keras()
    seen = seen_in_fit(model, data, epochs=2, validation_data=loader_of().keras()) + seen_in_fit(model, data)
    assert seen == epochs_of(loader_of(), 3)
    assert sorted(seen[0]) == list(range(9)) != seen[0] != seen[1]
    assert ended == [0, 1, 2]


def test_a_checkpoint_from_a_callback_resumes_at_the_next_epoch(model):
    loader, places = loader_of(), []
    save = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: places.append((loader.epoch, loader.step)))
    seen_in_fit(model, loader.keras(), [save], epochs=2)
    assert places == [(1, 0), (2, 0)]


def test_steps_per_execution():
    seen = seen_in_fit(recorder(steps_per_execution=2), loader_of().keras(), epochs=2)
    assert seen == epochs_of(loader_of(), 2)


def test_initial_epoch(model):
    assert seen_in_fit(model, loader_of().keras(), initial_epoch=2, epochs=4) == epochs_of(loader_of(), 4)[2:]


def test_backup_and_restore(tmp_path):
    model = recorder()  # of its own, since Keras leaves the restored epoch on it
    model(np.arange(2))
    for epochs in (1, 2):
        backup = keras.callbacks.BackupAndRestore(str(tmp_path), delete_checkpoint=False)
        seen = seen_in_fit(model, loader_of().keras(), [backup], epochs=epochs)
    assert seen == epochs_of(loader_of(), 2)[1:]


@pytest.mark.parametrize("steps", [1, 3])
def test_fit_resumes_within_an_epoch(model, steps):
    saved, resumed, expected = loader_of(), loader_of(), epochs_of(loader_of(), 4)
    saved.set_epoch(1)
    list(itertools.islice(saved, steps))
    resumed.load_state_dict(saved.state_dict())
    seen = seen_in_fit(model, resumed.keras(), initial_epoch=1, epochs=3)
    assert seen == ([expected[1][4:], expected[2]] if steps == 1 else expected[2:])


@pytest.mark.filterwarnings("ignore:the data ran out")
@pytest.mark.parametrize("repeat", [False, True])
def test_the_loaders_steps_per_epoch(model, repeat):
    loader, twin = (loader_of(steps_per_epoch=2, repeat=repeat) for _ in range(2))
    assert seen_in_fit(model, loader.keras(), epochs=4) == epochs_of(twin, 4)


def test_fits_steps_per_epoch(model):
    seen = seen_in_fit(model, loader_of(numbered(8), repeat=True).keras(), epochs=2, steps_per_epoch=3)
    assert seen[0] + seen[1] == list(itertools.chain(*epochs_of(loader_of(numbered(8)), 3)))


def test_a_stream_needs_no_length_and_loses_nothing_to_probing():
    starts = iter([0, 10, 20])
    stream = gd.stream(lambda: range(start := next(starts), start + 9), {"id": "data"})
    seen = seen_in_fit(recorder(), loader_of(stream, shuffle=False).keras(), epochs=3)
    assert seen == [list(range(start, start + 9)) for start in (0, 10, 20)]


@pytest.mark.parametrize(
    ("data", "options"),
    [(numbered, {}), (numbered, {"output": "id", "last_batch": "drop", "weights": "id"}), (numbered_stream, {})],
)
def test_predict_is_in_record_order(data, options):
    assert recorder().predict(loader_of(data(9), **options).keras(), verbose=0).tolist() == list(range(9))


def two_headed(as_dict):
    """It predicts (0.2, 0.8) for the sample and for each of 2 x 2 pixels, and 0 for a size."""
    image, extra = keras.Input((2, 2, 1), name="picture"), keras.Input((1,), name="extra")
    bias = keras.initializers.Constant(np.log([0.2, 0.8]))
    fixed = {"activation": "softmax", "kernel_initializer": "zeros", "bias_initializer": bias}
    outputs = {
        "pixels": keras.layers.Dense(2, name="pixels", trainable=False, **fixed)(image),
        "kind": keras.layers.Dense(2, name="kind", **fixed)(extra),
        "size": keras.layers.Dense(1, name="size", kernel_initializer="zeros")(extra),
    }
    losses = {"pixels": "sparse_categorical_crossentropy", "kind": "sparse_categorical_crossentropy", "size": "mse"}
    model = keras.Model([image, extra], outputs if as_dict else list(outputs.values()))
    model.compile(keras.optimizers.SGD(0.0), loss=losses if as_dict else list(losses.values()))
    return model


MASK = np.array([[[0, 0], [0, 1]], [[1, 1], [0, 0]], [[0, 0], [0, 0]], [[0, 1], [1, 1]]], "uint8")
LABEL, SIZE, TRUST = np.array([0, 1, 1, 1]), np.array([[1], [2], [3], [4]], "f4"), np.array([1, 0.5, 2, 3])
INPUTS, TARGETS = {"extra": "size", "picture": "image"}, {"size": "size", "kind": "label", "pixels": "mask"}


def labelled(output, **options):
    arrays = {"image": np.ones((4, 2, 2, 1), "f4"), "mask": MASK, "label": LABEL + 1, "size": SIZE, "trust": TRUST}
    data = gd.arrays(arrays, {name: name for name in arrays} | {"mask": gd.Mask()})
    return gd.Loader(data, [gd.LabelOffset(-1)], batch_size=2, output=output, **options)


@pytest.mark.parametrize(("as_dict", "given"), [(False, False), (False, True), (True, True)])
def test_the_weighted_loss_is_that_of_a_hand_calculation(as_dict, given):
    model, surprise = two_headed(as_dict), -np.log([0.2, 0.8])
    weights = {"kind": "balanced", "mask": {1: 5.0}}
    data = labelled((INPUTS, TARGETS, "trust")).keras(model if given else None, class_weight=weights)
    kind = (np.array([4 / 2, 4 / 6])[LABEL] * TRUST * surprise[LABEL]).mean()
    pixels = (np.array([1, 5])[MASK] * TRUST[:, None, None] * surprise[MASK]).mean()
    expected = pytest.approx(kind + pixels + (TRUST * SIZE[:, 0] ** 2).mean(), rel=1e-5)
    assert model.evaluate(data, verbose=0, return_dict=True)["loss"] == expected
    assert model.fit(data, verbose=0).history["loss"][0] == expected


def test_a_single_output_may_be_given_as_a_dict_without_the_model():
    inputs = {name: keras.Input((1,), name=name) for name in ("a", "b")}
    model = keras.Model(inputs, keras.layers.Add(name="sum")(list(inputs.values())))
    model.compile(loss="mae")
    assert model.evaluate(labelled(({"a": "size", "b": "size"}, {"total": "size"})).keras(), verbose=0) == 2.5


def test_a_sequential_model_may_be_given():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(loss="mae")
    assert model.evaluate(labelled(("size", "size")).keras(model), verbose=0) == 2.5


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        (None, {}, "inputs from targets"),
        (({"pictur": "image", "extra": "size"}, TARGETS), {}, "no input 'pictur'. Did you mean 'picture'"),
        (({"picture": "image"}, TARGETS), {}, "nothing for the model's input 'extra'"),
        ((INPUTS, {"kinds": "label"}), {}, "no output 'kinds'. Did you mean 'kind'"),
        ((INPUTS, "label"), {}, "outputs are"),
        ((INPUTS, TARGETS), {"last_batch": "pad"}, "count the padding"),
    ],
)
def test_a_wrong_call_names_its_cure(output, options, message):
    with pytest.raises(ValueError, match=message):
        labelled(output, **options).keras(two_headed(False))


@pytest.mark.parametrize("option", [{"class_weight": {0: 2.0}}, {"y": np.ones(9)}, {"sample_weight": np.ones(9)}])
def test_fits_own_targets_and_weights_are_not_ignored(model, option):
    with pytest.raises(ValueError, match=f"fit would ignore its {min(option)}"):
        model.fit(loader_of().keras(), **option)


def test_a_loader_may_validate_a_fit_on_weighted_arrays():
    ids, validation = np.arange(4), loader_of().keras()
    history = recorder().fit(ids, ids, class_weight={0: 2.0}, validation_data=validation, verbose=0)
    assert history.history["val_loss"] == [0]


def test_a_state_outranks_the_epochs_that_fit_counts_by_its_own_steps(model):
    whole, first, resumed = (loader_of(repeat=True) for _ in range(3))
    expected = seen_in_fit(model, whole.keras(), epochs=3, steps_per_epoch=2)
    list(itertools.islice(first, 2))
    resumed.load_state_dict(first.state_dict())
    assert seen_in_fit(model, resumed.keras(), initial_epoch=1, epochs=3, steps_per_epoch=2) == expected[1:]


def without_four_to_seven(sample, rng):
    if 4 <= sample["id"] < 8:
        raise gd.DataError("bad")
    return sample


@pytest.mark.filterwarnings("ignore:left out")
def test_a_batch_that_lost_every_sample_does_not_reach_the_model():
    model = keras.Sequential([keras.Input(()), keras.layers.Reshape((1,)), keras.layers.BatchNormalization()])
    model.compile(loss="mse")
    loader = loader_of(ops=[gd.Map(without_four_to_seven)], shuffle=False, on_error="skip")
    model.fit(loader.keras(), epochs=2, verbose=0)
    assert np.isfinite(model.get_weights()).all()
    assert loader.epoch == 2


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_predict_neither_skips_nor_replaces_a_record(on_error):
    with pytest.raises(Exception, match=r"sample 4.*bad"):  # TensorFlow wraps it in an error of its own
        recorder().predict(loader_of(ops=[gd.Map(without_four_to_seven)], on_error=on_error).keras(), verbose=0)


def test_predict_takes_one_unmixed_patch_of_each_record_and_ends_with_the_loader():
    images = np.arange(6, dtype="f4").repeat(9).reshape(6, 3, 3, 1)
    data = gd.arrays({"image": images, "label": np.arange(6)}, {"image": gd.Image(axes="HWC"), "label": "label"})
    ops, before = [gd.RandomCrop(1, patches=2), gd.OneHot(6), gd.MixUp()], set(threading.enumerate())
    model = keras.Sequential([keras.Input((1, 1, 1)), keras.layers.Flatten()])
    with loader_of(data, ops=ops, output=("image", "label")) as loader:
        assert model.predict(kept := loader.keras(), verbose=0)[:, 0].tolist() == list(range(6))
    assert kept
    assert "gpudata" not in {thread.name for thread in set(threading.enumerate()) - before}


def test_a_stream_that_outgrows_its_first_epoch_warns(model):
    lengths = iter([4, 40])
    stream = gd.stream(lambda: range(next(lengths)), {"id": "data"})
    with pytest.warns(UserWarning, match="Keras ended epoch 1 after"):
        model.fit(loader_of(stream).keras(), epochs=2, verbose=0)


def test_a_keras_that_is_not_as_expected_is_refused(model, monkeypatch):
    with pytest.raises(RuntimeError, match="none of its calls"):
        next(loader_of().keras().get_numpy_iterator())
    monkeypatch.setitem(keras_calls._VARIABLES, "fit", {"renamed"})
    with pytest.raises(RuntimeError, match="its fit has no renamed"):
        model.fit(loader_of().keras())
    monkeypatch.setattr(keras, "__version__", "3.9.2")
    with pytest.raises(RuntimeError, match=r"3\.9\.2 here: it is too old.* 3\.10 to"):
        keras_calls.adapter_class()


def test_sample_weights_go_with_the_samples_of_a_square_batch_of_sequences():
    tokens, surprise = np.array([[0, 0], [1, 1]]), -np.log([0.2, 0.8])
    constant = keras.layers.Dense(2, "softmax", True, "zeros", keras.initializers.Constant(-surprise))
    model = keras.Sequential([keras.Input((2, 1)), constant])
    model.compile(loss="sparse_categorical_crossentropy")
    data = gd.arrays({"x": np.ones((2, 2, 1), "f4"), "y": tokens, "trust": TRUST[:2]})
    loss = model.evaluate(loader_of(data, output=("x", "y", "trust")).keras(), verbose=0)
    assert loss == pytest.approx((surprise * TRUST[:2]).mean(), rel=1e-5)


def test_views_feed_a_model_and_predict_gives_each_record_once_despite_repeats():
    shades = np.arange(6, dtype="f4")
    data = gd.arrays({"x": np.ones((6, 8, 8), "f4") * shades[:, None, None], "y": shades}, {"x": gd.Image(), "y": "y"})
    views = gd.Views({"big": (2, [gd.RandomCrop(4)]), "small": (3, [gd.RandomCrop(2)])})
    inputs = {"big": keras.Input((2, 4, 4), name="big"), "small": keras.Input((3, 2, 2), name="small")}
    model = keras.Model(inputs, sum(keras.ops.mean(one, axis=(1, 2, 3)) for one in inputs.values()) / 2)
    model.compile(loss="mae")
    output = ({"big": "big", "small": "small"}, "y")
    batches = gd.Loader(data, [views], batch_size=4, shuffle=True, repeats=2, output=output).keras(model)
    assert model.evaluate(batches, verbose=0) == pytest.approx(0, abs=1e-6)
    np.testing.assert_allclose(model.predict(batches, verbose=0), shades, atol=1e-6)
