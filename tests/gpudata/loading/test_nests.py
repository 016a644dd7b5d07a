from collections import namedtuple

import numpy as np
import pytest

import gpudata as gd
from gpudata.loading.nests import Spec
from tests.makers.batches import dataset_of, noise

DATA = gd.arrays(
    {"image": noise((5, 8, 6, 3)), "label": np.arange(5), "name": [b"a"] * 5},
    {"image": gd.Image(), "label": "label", "name": "name"},
)


def test_batches_mirror_any_nest():
    pair = namedtuple("Pair", "x y")
    output = ({"a": "label", "b": ["label", pair("name", "valid")]}, "image")
    inputs, image = next(iter(gd.Loader(DATA, batch_size=2, output=output, last_batch="pad")))
    assert (inputs["a"].tolist(), inputs["b"][0].tolist(), image.shape) == ([0, 1], [0, 1], (2, 8, 6, 3))
    assert (inputs["b"][1].x.tolist(), inputs["b"][1].y.tolist()) == ([b"a", b"a"], [True, True])
    assert next(iter(gd.Loader(DATA, batch_size=2, output="label"))).tolist() == [0, 1]


def test_spec_shows_the_result_of_the_ops_and_begins_no_epoch():
    ops = [gd.CenterCrop(4), gd.Cast("float16"), gd.OneHot(5)]
    loader = gd.Loader(DATA, ops, batch_size=2, layout="NCHW", output=({"x": "image"}, "label"))
    assert loader.spec == ({"x": Spec((None, 3, 4, 4), np.dtype("f2"))}, Spec((None, 5), np.dtype("f4")))
    assert (loader.epoch, loader.step) == (0, 0)


def test_spec_shows_what_varies():
    data = dataset_of([noise((height, 6, 3)) for height in (5, 6, 7)])
    assert gd.Loader(data, batch_size=1).spec["image"].shape == (None, None, 6, 3)
    assert gd.Loader(data, batch_size=2, ragged=True).spec["image"] == Spec((None,) * 4, np.dtype("u1"), ragged=True)


@pytest.mark.parametrize("option", ["output", "ragged"])
def test_a_mistyped_name_gets_a_suggestion(option):
    message = f"{option} names the field 'lable'.*Did you mean 'label'"
    with pytest.raises(ValueError, match=message):
        gd.Loader(DATA, batch_size=2, **{option: ["lable"]})
    late = gd.Loader(DATA, [gd.Map(lambda sample, rng: sample)], batch_size=2, **{option: ["lable"]})
    with pytest.raises(ValueError, match=message):
        next(iter(late))


def test_output_may_name_what_ops_add():
    loader = gd.Loader(DATA, [gd.Map(lambda sample, rng: {"twice": 2 * sample["label"]})], batch_size=5, output="twice")
    assert next(iter(loader)).tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("output", [(), ("image", 3), {"image", "label"}])
def test_output_must_hold_names(output):
    with pytest.raises(ValueError, match="output must be field names"):
        gd.Loader(DATA, batch_size=2, output=output)
