"""Tones, blur and the policies against torchvision: their pixels, and the distribution of their choices."""

from collections import Counter

import numpy as np
import pytest

import gpudata as gd
from gpudata.ops.sub_policies import CHANGES, SUB_POLICIES
from tests.frameworks.test_torchvision import both, theirs, v2  # noqa: F401
from tests.gpudata.ops.test_policies import turns_of
from tests.gpudata.ops.test_tones import PICTURE
from tests.makers.batches import dataset_of, noise, one_batch, through

# ruff: noqa: F811

LOOKED_UP = ("Identity", "Brightness", "Posterize", "Solarize", "AutoContrast", "Equalize", "Invert")
PICTURES = [PICTURE, noise((37, 71, 3)), PICTURE[..., :1], PICTURE // 40 + 90]
POLICIES = [
    ("TrivialAugmentWide", {}),
    ("RandAugment", {"num_ops": 1}),
    ("RandAugment", {"num_ops": 1, "magnitude": 7, "num_magnitude_bins": 11}),
]


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments", "levels"),
    [
        ("RandomInvert", [1], 0),
        ("RandomSolarize", [0.4, 1], 0),
        *(("RandomPosterize", [bits, 1], 0) for bits in (0, 1, 5, 8)),
        ("RandomAutocontrast", [1], 0),
        ("RandomEqualize", [1], 0),
        *(("RandomAdjustSharpness", [factor, 1], 1) for factor in (0, 0.3, 2, 8)),
        ("RandomGrayscale", [1], 1),
        ("GaussianBlur", [9, 2], 1),
        ("GaussianBlur", [(3, 23), 0.7], 1),
        ("GaussianNoise", [0.2, 0], 1),
    ],
)
def test_same_pixels(v2, name, arguments, levels, floats):
    arguments = [102, 1] if name == "RandomSolarize" and not floats else arguments
    op, transform = both(v2, name, *arguments)
    for picture in PICTURES:
        picture = picture / np.float32(255) if floats else picture
        expected = theirs(transform, picture).astype(float)
        np.testing.assert_allclose(through([picture], [op])[0], expected, rtol=0, atol=1e-5 if floats else levels)


@pytest.mark.parametrize("gamma", [0.3, 0.8, 1, 2.2])
def test_same_gamma(v2, gamma):
    expected = theirs(lambda image: v2.functional.adjust_gamma(image, gamma), PICTURES[1])
    np.testing.assert_array_equal(through(PICTURES[1:2], [gd.RandomGamma(gamma, 1)])[0], expected)


def as_theirs(transform, turn, row, size):
    """A sample's change, and its magnitude as torchvision has it."""
    name = CHANGES[turn.changes[row]]
    space, signed = transform._AUGMENTATION_SPACE.get(name, (lambda *_: None, False))
    magnitudes = space(getattr(transform, "num_magnitude_bins", 10), *size)
    magnitude = 0.0 if magnitudes is None else float(magnitudes[int(turn.magnitudes[row])])
    return name, -magnitude if signed and turn.sides[row] < 0.5 else magnitude


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize(("name", "options"), POLICIES)
def test_every_change_of_a_policy_gives_the_same_pixels(v2, name, options, interpolation):
    """At the rim, torchvision blends with the fill, where Pillow and gpudata do not."""
    op, transform = both(v2, name, **options, interpolation=interpolation)
    picture, count = PICTURES[interpolation == "nearest"], 1500 if name == "TrivialAugmentWide" else 150
    (turn,), images = turns_of(op, count), one_batch(dataset_of([picture] * count), [op])["image"]
    for row, image in enumerate(images):
        change, magnitude = as_theirs(transform, turn, row, picture.shape[:2])

        def apply(image, change=change, magnitude=magnitude):
            return transform._apply_image_or_video_transform(image, change, magnitude, interpolation, transform._fill)

        differences = np.abs(image.astype(int) - theirs(apply, picture))
        if change not in CHANGES[1:6]:
            assert differences.max() <= (change not in LOOKED_UP), (change, magnitude)
            continue
        shown = theirs(apply, np.ones(picture.shape, np.float32))
        wrong = (differences > 1) & ((shown > 0.9999) | (shown == 0))
        ties = 0.1 if interpolation == "nearest" and "Translate" not in change else 0  # which float32 breaks either way
        assert wrong.mean() <= ties, (change, magnitude)


@pytest.mark.parametrize(
    ("name", "options"),
    [*POLICIES[::2], ("RandAugment", {}), *(("AutoAugment", {"policy": one}) for one in SUB_POLICIES)],
)
def test_same_distribution_of_changes_and_magnitudes(v2, name, options):
    import torch
    from scipy.stats import chi2_contingency

    torch.manual_seed(0)
    options = {key: v2.AutoAugmentPolicy(value) if key == "policy" else value for key, value in options.items()}
    (op, transform), count, made = both(v2, name, **options), 12000, []
    transform._apply_image_or_video_transform = lambda image, *change, **_: (made[-1].append(change[:2]), image)[1]
    for _ in range(count):
        made.append([])
        transform(torch.zeros((1, 40, 60), dtype=torch.uint8))
    turns = turns_of(op, count)
    ours = [[as_theirs(transform, turn, row, (40, 60)) for turn in turns] for row in range(count)]
    counts = [Counter(tuple(one for one in own if one[0] != "Identity") for own in side) for side in (ours, made)]
    table = [[side[key] for key in counts[0] | counts[1]] for side in counts]
    assert chi2_contingency(table).pvalue > 0.001


def test_same_distribution_of_blurs_within_choices(v2):
    import torch
    from scipy.stats import ks_2samp

    torch.manual_seed(0)
    point = np.pad(np.ones((1, 1, 1), np.float32), ((6, 6), (6, 6), (0, 0)))
    op, transform = (
        own.RandomChoice([own.RandomApply([own.GaussianBlur(9)], 0.7), own.RandomInvert(0.4)], [3, 1])
        for own in (gd, v2)
    )
    ours = one_batch(dataset_of([point] * 3000), [op])["image"][:, 6, 6, 0]
    assert ks_2samp(ours.round(3), np.round([theirs(transform, point)[6, 6, 0] for _ in range(3000)], 3)).pvalue > 0.001
