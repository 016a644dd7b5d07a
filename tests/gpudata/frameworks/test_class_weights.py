import numpy as np
import pytest

import gpudata as gd
from gpudata.frameworks.weights import weighers
from gpudata.loader import engine_of
from tests.makers.numbered import numbered_stream

LABELS, MASKS = np.array([0, 2, 2, 2]), np.array([[[0, 0], [0, 1]]] * 4, "uint8")
DATA = gd.arrays(
    {"label": LABELS, "column": LABELS[:, None], "mask": MASKS, "trust": np.array([1, 2, 3, 0.5])},
    {"label": "label", "column": "column", "mask": gd.Mask(), "trust": "trust"},
)


def weights_of(targets, class_weight, sample_weights=None, ops=(), data=DATA, **options):
    loader = gd.Loader(data, ops, batch_size=4, **options)
    batch = next(iter(loader))
    return [
        weigh(batch).tolist() for weigh in weighers(engine_of(loader), targets, sample_weights, class_weight).values()
    ]


@pytest.mark.parametrize(
    ("target", "ops"),
    [
        ("label", []),
        ("column", []),
        ("label", [gd.OneHot(3)]),
        ("label", [gd.LabelOffset(1), gd.OneHot(4)]),
        ("new", [gd.Map(lambda sample, rng: sample | {"new": sample["label"] > 0})]),
    ],
)
def test_balanced_counts_the_labels_as_they_are_delivered(target, ops):
    assert weights_of(target, "balanced", ops=ops) == [pytest.approx([2, 2 / 3, 2 / 3, 2 / 3])]


def test_every_rank_counts_all_labels():
    assert weights_of("label", "balanced", shard=(1, 2)) == [pytest.approx([2 / 3, 2 / 3])]


def test_soft_labels_mix_the_weights_of_their_classes():
    assert weights_of("label", {0: 4}, ops=[gd.OneHot(3, smoothing=0.75)]) == [[2.5, 1.75, 1.75, 1.75]]


@pytest.mark.parametrize("layout", [None, "NCHW", "NHWC"])
def test_masks_are_weighed_per_pixel(layout):
    (weights,) = weights_of("mask", "balanced", "trust", layout=layout)
    np.testing.assert_allclose(weights, np.array([2 / 3, 2])[MASKS] * [[[1]], [[2]], [[3]], [[0.5]]], rtol=1e-6)


def test_every_target_gets_weights():
    found = weights_of({"a": "label", "b": "column", "c": "mask"}, {"a": {2: 2}}, {"a": "trust"})
    assert found == [[1, 4, 6, 1], [1] * 4, [[[1]]] * 4]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((("label", "mask"), {0: 2}), {}, "say which"),
        (("label", {"lable": "balanced"}), {}, "Did you mean 'label'"),
        (("label", "even"), {}, 'must be "balanced"'),
        (("trust", {0: 2}), {}, "fractions"),
        (("label", None, {"mask": "trust"}), {}, "no target"),
        (("id", "balanced"), {"data": numbered_stream(4)}, "stream"),
    ],
)
def test_a_wrong_call_names_its_cure(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        weights_of(*arguments, **options)


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 2, 2)], ids=["sequences", "volumes"])
def test_weights_follow_the_batch_axis_of_class_numbers_in_any_shape(shape):
    labels, trust = np.arange(np.prod(shape)).reshape(shape) % 3, np.array([1, 2, 3, 0.5])
    data = gd.arrays({"label": labels, "trust": trust})
    (plain,), (by_class,) = (weights_of("label", weights, "trust", data=data) for weights in (None, {2: 5}))
    expected = (np.ones(shape).T * trust).T
    np.testing.assert_array_equal(np.ones(shape) * plain, expected)
    np.testing.assert_array_equal(by_class, np.where(labels == 2, 5, 1) * expected)


def test_windows_of_masks_are_weighed_per_pixel():
    data = gd.windows(gd.arrays({"mask": np.tile(MASKS, (2, 1, 1))}, {"mask": gd.Mask()}), 2)
    assert weights_of("mask", {1: 5}, data=data) == [[[[[1, 1], [1, 5]]] * 2] * 4]
