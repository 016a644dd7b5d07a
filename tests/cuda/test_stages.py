"""Choices, policies, margins and statistics beside the CPU back end."""

import numpy as np
import pytest

import gpudata as gd
from tests.cuda.helpers import assert_as_on_cpu, load
from tests.cuda.test_kernels import ROUNDING, pictures
from tests.gpudata.ops.test_choices import BRANCHES, PICTURES
from tests.gpudata.ops.test_tones import TONES
from tests.makers.batches import dataset_of, magnetogram, noise


@pytest.mark.parametrize("op", [*TONES, gd.GaussianNoise(0.1)], ids=lambda op: op.name)
def test_each_op_on_8_bits(cuda, op):
    tolerance = ROUNDING if op.name.startswith("Gaussian") else 0
    assert_as_on_cpu(pictures(), [op, gd.RandomHorizontalFlip()], device=cuda, tolerance=tolerance, ragged=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "ops",
    [
        [gd.GaussianNoise(), gd.RandomGamma((0.5, 2), 0.7), gd.GaussianBlur((3, 11)), gd.CenterCrop(9)],
        [gd.RandomAutocontrast(1), gd.RandomAdjustSharpness(3), gd.ColorJitter(contrast=0.5)],
        [gd.RandomEqualize(1), gd.RandomPosterize(4)],
    ],
    ids=["signals", "stretch", "levels"],
)
def test_floats_with_nan_in_many_channels(cuda, ops, dtype):
    channels = 1 if ops[-1].name == "ColorJitter" else 5
    discs = np.dstack([magnetogram(24, seed) for seed in range(channels)]).astype(dtype)
    images = dataset_of([discs, discs / 1000 + 0.5, discs[3:, 5:] / 200])
    assert_as_on_cpu(images, ops, device=cuda, tolerance=ROUNDING, ragged=True, layout="NCHW")


@pytest.mark.parametrize(
    "ops",
    [
        [gd.RandomChoice(BRANCHES), gd.RandomApply([gd.RandomResizedCrop(8)])],
        [gd.RandomHorizontalFlip(), gd.TrivialAugmentWide(interpolation="bilinear", fill=9), gd.Normalize(3, 2)],
        [gd.Resize(24, "nearest"), gd.RandAugment(3, 20), gd.RandomErasing(value="random")],
        [gd.AutoAugment(), gd.Grayscale()],
    ],
    ids=lambda ops: ops[-2].name,
)
def test_samples_with_stages_of_their_own(cuda, ops):
    assert_as_on_cpu(dataset_of(PICTURES * 2), ops, device=cuda, tolerance=ROUNDING, ragged=True)


def test_after_a_filter_few_pixels_round_the_other_way(cuda):
    ops = [gd.RandomResizedCrop(16), gd.TrivialAugmentWide()]
    found, expected = (load(dataset_of(PICTURES * 2), ops, device=device)[0]["image"] for device in (cuda, "cpu"))
    assert (found != expected).mean() < 1e-3


@pytest.mark.parametrize("tone", [gd.RandomEqualize(1), gd.RandomSolarize(128, 1), gd.RandAugment(2, 20)], ids=repr)
def test_tones_after_a_filter_differ_only_through_values_that_lie_between_two_levels(cuda, tone):
    def made(images, ops, device):
        return load(dataset_of(images), ops, device=device)[0]["image"]

    images, resize = noise((6, 48, 48, 3)), gd.Resize(24)  # halving makes many ties
    rounded, exact = made(images, [resize], cuda), made(images, [resize, gd.Cast("float32")], "cpu")
    assert np.abs(rounded - exact).max() < 0.5 + 1e-3
    no_change = gd.Clip(0, 255)  # in the place of the resize, so that the tone has the same draws
    np.testing.assert_array_equal(made(images, [resize, tone], cuda), made(rounded, [no_change, tone], "cpu"))


def test_volumes_keep_their_layout(cuda):
    volumes = gd.arrays({"image": noise((4, 2, 3, 6, 7), np.float32)}, {"image": gd.Image(axes="CDHW")})
    ops = [gd.RandomApply([gd.GaussianBlur(3, 1), gd.RandomDepthFlip(1)], 0.6), gd.GaussianNoise()]
    assert_as_on_cpu(volumes, ops, device=cuda, tolerance=ROUNDING)
