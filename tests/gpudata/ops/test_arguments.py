import enum

import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import dataset_of, noise, one_batch


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gd.Resize(0), "Resize: size must be a whole number of at least 1"),
        (lambda: gd.RandomCrop((1, 2, 3, 4)), r"or \(depth, height, width\)"),
        (lambda: gd.Resize(8, "bilnear"), "Did you mean 'bilinear'"),
        (lambda: gd.Resize((8, 8), max_size=9), "max_size goes with one number"),
        (lambda: gd.RandomResizedCrop(8, scale=(1, 0.5)), r"scale must be \(lowest, highest\)"),
        (lambda: gd.RandomHorizontalFlip(50), "p must be a number from 0 to 1"),
        (lambda: gd.Pad((1, 2, 3)), "left, top, right, bottom"),
        (lambda: gd.Normalize(0, 0), "std must be above zero"),
        (lambda: gd.Normalize((1, 2), (1, 2, 3)), "mean has 2 numbers, but std has 3"),
        (lambda: gd.Cast("flaot16"), "Did you mean 'float16'"),
        (lambda: gd.ColorJitter(hue=0.6), "hue must be a number from 0 to 0.5"),
        (lambda: gd.RandomAffine(0, translate=(10, 10)), "translate must be a number from 0 to 1"),
        (lambda: gd.Clip(), "give min, max or both"),
        (lambda: gd.Map("f"), "must be a function"),
        (lambda: gd.Map(lambda sample: sample), r"called as fn\(sample, rng\)"),
        (lambda: gd.MapBatch(lambda batch, rng: batch), r"called as fn\(batch\)"),
        (lambda: gd.RandomRotation(9, expand="false"), "expand must be True or False"),
        (lambda: gd.RandomCrop(8, pad_if_needed="no"), "pad_if_needed must be True or False"),
        (lambda: gd.Resize(8, antialias="false"), "antialias must be True or False"),
        (lambda: gd.RandomAffine(0, scale=(1, np.inf)), "scale must be finite"),
        (lambda: gd.ColorJitter(np.inf), "brightness must be finite"),
        (lambda: gd.Normalize(np.inf, 1), "mean must be finite"),
        (lambda: gd.Clip(2, 1), r"must be \(lowest, highest\)"),
        (lambda: gd.Clip(np.nan), r"must be \(lowest, highest\)"),
        (lambda: gd.DivideBy(255), "divisor must be the name of a field"),
        (lambda: gd.RandomCrop(8, of=0), "RandomCrop: of must be the name of a field"),
        (lambda: gd.MixUp(labels=10), "labels must be the name of a field"),
        (lambda: gd.Grayscale(3.0), "must be 1 or 3"),
        (lambda: gd.RandomRot90(()), r"turns must be a whole number of at least -3, not \(\)"),
    ],
)
def test_wrong_arguments_are_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (gd.CenterCrop(2, fields="imgae"), "Did you mean 'image'"),
        (gd.Normalize((1, 2), 1), "2 numbers, but 'image' has 3 channels"),
        (gd.OneHot(3), "names the field 'label'"),
        (gd.DivideBy("exptime"), "header/EXPTIME"),
    ],
)
def test_ops_that_do_not_fit_the_dataset_are_refused_by_the_loader(op, message):
    with pytest.raises(ValueError, match=message):
        gd.Loader(dataset_of([noise((8, 8, 3))]), [op], batch_size=1)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (gd.RandomCrop(8), "give of='high'"),
        (gd.RandomCrop(32), "pad_if_needed"),
        (gd.RandomCrop(8, of="hi"), "Did you mean 'high'"),
    ],
)
def test_a_crop_in_the_wrong_pixels(op, message):
    sides = {"low": 4, "high": 16, "hmi": 16}
    arrays = {name: noise((1, side, side)) for name, side in sides.items()}
    with pytest.raises((ValueError, gd.DataError), match=message):
        one_batch(gd.arrays(arrays, dict.fromkeys(sides, gd.Image())), [op])


def test_an_op_that_finds_no_image_says_how_to_declare_one():
    with pytest.raises(ValueError, match=r"fields=\{'x': gd.Image\(\)\}"):
        gd.Loader(gd.arrays({"y": np.arange(2), "x": np.zeros((2, 4, 4))}), [gd.CenterCrop(2)], batch_size=1)


@pytest.mark.parametrize(
    ("op", "text"),
    [
        (gd.RandomResizedCrop(224, scale=[0.2, 1]), "RandomResizedCrop(224, scale=(0.2, 1))"),
        (gd.RandomHorizontalFlip(fields=["a"]), "RandomHorizontalFlip(fields=('a',))"),
        (gd.Normalize(np.array([1.5, 2]), 3), "Normalize((1.5, 2.0), 3)"),
        (gd.Cast(np.float16), "Cast('float16')"),
    ],
)
def test_an_op_prints_as_it_is_spelled(op, text):
    assert repr(op) == text
    assert eval(text, vars(gd)) == op


@pytest.mark.parametrize("arguments", [{"degrees": float("inf")}, {"degrees": 5, "center": (float("nan"), 0)}])
def test_a_rotation_must_be_finite(arguments):
    with pytest.raises(ValueError, match="finite"):
        gd.RandomRotation(**arguments)


def test_an_enum_is_spelled_as_its_value():
    mode = enum.Enum("InterpolationMode", {"BICUBIC": "bicubic"})
    assert repr(gd.Resize(256, mode.BICUBIC)) == "Resize(256, interpolation='bicubic')"
