"""Every op and dtype beside the CPU back end, and chains beside the NumPy reference too. ASan also runs this file."""

import importlib.util
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpudata as gd
from tests import reference
from tests.cuda.conftest import require
from tests.cuda.emulation.shim import SANITISED
from tests.cuda.helpers import assert_alike, assert_as_on_cpu, load
from tests.gpudata.ops import test_chains as chains
from tests.makers.batches import dataset_of, magnetogram, noise

ROUNDING = 2e-5
EXAMPLES = 25 if SANITISED in os.environ else 80
SHAPES = ((1, 1), (37, 2), (9, 70), (18, 23))
INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", "")]
DTYPES = [*INTEGERS, "float16", "bfloat16", "float32", "float64"]


def named(dtype):
    if dtype != "bfloat16":
        return np.dtype(dtype)
    require(importlib.util.find_spec("ml_dtypes"), "ml_dtypes")
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16)


def pictures(dtype=np.uint8, channels=(3,)):
    return dataset_of([noise(shape + channels, dtype, seed) for seed, shape in enumerate(SHAPES)])


def stack(count=4, size=(10, 12), dtype=np.uint8):
    arrays = {
        "image": noise((count, *size, 3), dtype),
        "mask": noise((count, *size), np.int16),
        "label": np.arange(count),
    }
    return gd.arrays(arrays, {"image": gd.Image(), "mask": gd.Mask(), "label": "label"})


def against_both(cuda, images, ops, seed):
    (batch,) = assert_as_on_cpu(dataset_of(images), ops, device=cuda, tolerance=ROUNDING, ragged=True, seed=seed)
    return [(batch["image"][k], reference.run(image, ops, position=k, seed=seed)) for k, image in enumerate(images)]


@settings(max_examples=EXAMPLES)
@given(
    st.lists(chains.sizes, min_size=1, max_size=3),
    chains.with_one_resampling(chains.exact | chains.resampling("nearest") | chains.colours),
    chains.seeds,
)
def test_chains_on_pictures(cuda, shapes, ops, seed):
    for found, expected in against_both(cuda, [noise((*shape, 3), seed=seed) for shape in shapes], ops, seed):
        assert np.abs(found - expected).max() <= 0.52


@settings(max_examples=EXAMPLES)
@given(
    chains.sizes,
    st.sampled_from([(), (2,), (5,)]),
    st.sampled_from([np.float32, np.float64]),
    chains.with_one_resampling(chains.exact | chains.resampling("nearest") | chains.values),
    chains.seeds,
)
def test_chains_on_floats_with_nan(cuda, size, channels, dtype, ops, seed):
    image = noise(size + channels, dtype, seed)
    image[image > 200] = np.nan
    ((found, expected),) = against_both(cuda, [image], ops, seed)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * max(np.ptp(np.nan_to_num(expected)), 100))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    "ops",
    [
        [
            gd.Resize(8),
            gd.RandomRotation(30, "bicubic", expand=True, fill=(1, 2, 3)),
            gd.Pad(2, padding_mode="reflect"),
        ],
        [gd.Resize((8, 12)), gd.Resize((12, 16), "bicubic"), gd.BlockMean((3, 2))],
        [gd.Normalize((1, 2, 3), (4, 5, 6)), gd.RandomErasing(1, value="random"), gd.RandomRot90()],
        [gd.RandomErasing(1, value="random"), gd.RandomCrop(9, pad_if_needed=True), gd.Resize(5), gd.Cast("float32")],
        [gd.ColorJitter(contrast=(0.2, 0.6)), gd.CenterCrop((1, 2)), gd.Grayscale()],
    ],
    ids=["resamplings", "passes", "noise", "noise before a filter", "contrast of the whole"],
)
def test_what_the_reference_lacks(cuda, ops, layout):
    assert_as_on_cpu(pictures(), ops, device=cuda, tolerance=ROUNDING, layout=layout, ragged=True)


@pytest.mark.parametrize("dtype", ["bool", *DTYPES])
def test_copies_keep_every_bit(cuda, dtype):
    dtype = named(dtype)
    words = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, (3, 9, 11, 4 * dtype.itemsize), "u1")
    dataset, ops = dataset_of(words.view(dtype)), [gd.RandomCrop(7), gd.RandomRot90(), gd.RandomHorizontalFlip()]
    for layout in ("NHWC", "NCHW"):
        found, expected = (load(dataset, ops, device=one, layout=layout)[0]["image"] for one in (cuda, "cpu"))
        assert_alike(found.view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_read_and_written(cuda, dtype):
    dtype = named(dtype)
    edges = [0.5, 1.5, 2.5, 127.5, 255.5, 2049, 65519, 65520, 2**31, 2**32, 2**63, 2**64, 1e-5, 3e-8, np.inf]
    values = np.array([edges, np.negative(edges), noise(len(edges), np.float64)])
    for source in (np.float32, np.float64):
        ops = [gd.FillNaN(), gd.Cast(dtype)]
        (batch,) = assert_as_on_cpu(dataset_of([values.astype(source)]), ops, device=cuda)
    written = dataset_of(batch["image"])
    assert_as_on_cpu(written, [gd.Pad(1), gd.Cast("float64")], device=cuda)
    assert_as_on_cpu(
        dataset_of([noise((9, 9), np.uint8).astype(dtype)]),
        [gd.Resize(4), gd.Cast("float32")],
        device=cuda,
        tolerance=ROUNDING,
    )


def test_many_channels_each_have_their_own_figures(cuda):
    ops = [gd.Pad(1, tuple(range(50))), gd.Resize((5, 6)), gd.Normalize(tuple(range(50)), tuple(range(1, 51)))]
    assert_as_on_cpu(pictures(np.int16, (50,)), ops, device=cuda, tolerance=ROUNDING)


def test_more_images_than_a_grid_has_rows(cuda, monkeypatch):
    monkeypatch.setattr(importlib.import_module("gpudata.backends.cuda.device"), "_MOST_ROWS", 3)
    assert_as_on_cpu(stack(7), [gd.ColorJitter(0, 0.5), gd.CutMix(labels=())], device=cuda, tolerance=ROUNDING)
    assert_as_on_cpu(stack(7), [gd.MixUp(labels=(), fields="image")], device=cuda)


def test_a_wide_and_a_tall_image_share_a_launch(cuda):
    images = [noise((2, 700)), noise((300, 2))]
    (batch,) = load(dataset_of(images), [gd.RandomHorizontalFlip(1)], device=cuda, ragged=True)
    assert_alike(batch["image"], [image[:, ::-1] for image in images])


def test_valid_masks_and_divisors(cuda):
    arrays = {"image": [magnetogram(20, seed) for seed in range(3)], "exposure": [1.0, 2.0, 0.5]}
    ops = [gd.BlockMean(2), gd.DivideBy("exposure"), gd.FillNaN(mask=True), gd.RandomCrop(8, 2)]
    dataset = gd.arrays(arrays, {"image": gd.Image(), "exposure": "exposure"})
    (batch,) = assert_as_on_cpu(dataset, ops, device=cuda, tolerance=ROUNDING)
    assert 0 < batch["image_valid"].mean() < 1


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize("op", [gd.MixUp(num_classes=4, fields="image"), gd.CutMix(num_classes=4)], ids=repr)
def test_mixing(cuda, op, dtype, layout):
    dataset, ops = stack(dtype=dtype), [gd.RandomHorizontalFlip(), op, gd.RandomCrop(9)]
    for seed in range(3):
        assert_as_on_cpu(dataset, ops, device=cuda, layout=layout, seed=seed)


def test_work_that_the_host_began(cuda):
    on_host = gd.Map(lambda sample, _: sample, fields="label")
    for ops in ([gd.ColorJitter(contrast=0.5), on_host, gd.RandomCrop(3)], [gd.CutMix(labels=()), on_host] * 2):
        assert_as_on_cpu(stack(), [*ops, gd.CutMix(labels=())], device=cuda, tolerance=ROUNDING)


def test_min_valid_reads_an_earlier_pass_back(cuda):
    dataset = dataset_of([magnetogram(24, seed) for seed in range(3)])
    ops = [gd.MixUp(labels=()), gd.RandomCrop(8, min_valid=1)]
    (batch,) = assert_as_on_cpu(dataset, ops, device=cuda, fallbacks=["images_read_back"])
    assert not np.isnan(batch["image"]).any()


@pytest.mark.parametrize("ops", [[gd.RandomRot90()], [gd.CenterCrop(5), gd.MixUp(labels=())], [gd.ColorJitter(0, 0.5)]])
def test_frames(cuda, ops):
    frames = gd.windows(dataset_of([noise((5, 7, 3), seed=seed) for seed in range(7)]), 3)
    assert_as_on_cpu(frames, ops, device=cuda, tolerance=ROUNDING, ragged=True)
