"""Ops that carry torchvision's names, against torchvision."""

import os

import numpy as np
import pytest

import gpudata as gd
from tests.makers.batches import coordinates, dataset_of, noise, one_batch, through

PICTURE = noise((37, 52, 3)).astype(np.float32) / 255


@pytest.fixture(scope="module")
def v2():
    if not os.environ.get("CI"):
        pytest.importorskip("torchvision")
    from torchvision.transforms import v2

    return v2


def theirs(transform, image):
    import torch

    return transform(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0).numpy()


def both(v2, name, *arguments, **options):
    modes = {key: v2.InterpolationMode(value) for key, value in options.items() if key == "interpolation"}
    return getattr(gd, name)(*arguments, **options | modes), getattr(v2, name)(*arguments, **options | modes)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Resize", [20], {}),
        ("Resize", [30], {"max_size": 35}),
        ("Resize", [(70, 19)], {"interpolation": "bicubic"}),
        ("Resize", [(15, 80)], {"interpolation": "nearest-exact"}),
        ("Resize", [(15, 20)], {"antialias": False}),
        ("CenterCrop", [(20, 31)], {}),
        ("CenterCrop", [(40, 31)], {}),
        ("Pad", [(1, 2, 3, 4)], {"fill": (0.1, 0.2, 0.3)}),
        ("Pad", [(5, 6)], {"padding_mode": "reflect"}),
        ("Pad", [5], {"padding_mode": "symmetric"}),
        ("Pad", [5], {"padding_mode": "edge"}),
        ("RandomHorizontalFlip", [1], {}),
        ("RandomVerticalFlip", [1], {}),
        ("RandomResizedCrop", [16], {"scale": (3, 4)}),
        ("Grayscale", [3], {}),
        ("Normalize", [(0.4, 0.5, 0.6), (0.2, 0.3, 0.4)], {}),
        ("ColorJitter", [], {"brightness": (1.3, 1.3)}),
        ("ColorJitter", [], {"contrast": (1.7, 1.7)}),
        ("ColorJitter", [], {"saturation": (0.3, 0.3)}),
        ("ColorJitter", [], {"hue": (-0.3, -0.3)}),
    ],
)
def test_same_pixels(v2, name, arguments, options):
    op, transform = both(v2, name, *arguments, **options)
    np.testing.assert_allclose(through([PICTURE], [op])[0], theirs(transform, PICTURE), atol=2e-5)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandomRotation", {}),
        ("RandomRotation", {"expand": True}),
        ("RandomRotation", {"center": (10, 20)}),
        ("RandomAffine", {"scale": (1.2, 1.2), "shear": (10, 10, -15, -15)}),
        ("RandomAffine", {"center": (10, 20)}),
    ],
)
def test_same_affine_maps(v2, name, options, interpolation):
    """At the rim, torchvision blends with the fill, where Pillow and gpudata do not."""
    op, transform = both(v2, name, (33, 33), interpolation=interpolation, **options)
    inside = theirs(transform, np.ones_like(PICTURE)) > 0.99999
    wrong = np.abs(through([PICTURE], [op])[0] - theirs(transform, PICTURE)) > 1e-4
    assert inside.mean() > 0.3
    assert wrong[inside].mean() < 0.002  # its float32 positions round differently


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("RandomResizedCrop", [32], {"interpolation": "nearest-exact"}),
        ("RandomCrop", [30], {"padding": 4}),
        ("RandomErasing", [], {}),
        ("RandomAffine", [20], {"translate": (0.1, 0.4), "scale": (0.7, 1.2), "shear": 15}),
    ],
)
def test_same_distribution_of_draws(v2, name, arguments, options):
    import torch
    from scipy.stats import ks_2samp

    torch.manual_seed(0)
    picture, (op, transform) = coordinates(40, 60) + 1, both(v2, name, *arguments, **options)
    batches = (
        one_batch(dataset_of([picture] * 1500), [op])["image"],
        np.array([theirs(transform, picture) for _ in range(1500)]),
    )
    for statistic in (np.mean, np.std):
        for channel in (0, 1):
            assert ks_2samp(*(statistic(batch[..., channel], axis=(1, 2)).round(3) for batch in batches)).pvalue > 0.001


def test_inverse_keeps_tensors():
    torch = pytest.importorskip("torch")
    values = torch.linspace(-2, 2, 24).reshape(3, 2, 4)
    for op in (gd.Normalize((1, 2, 3), 4), gd.SignedLog(5), gd.Asinh(5)):
        np.testing.assert_allclose(op.inverse(values).numpy(), op.inverse(values.numpy()), rtol=1e-6)


@pytest.mark.parametrize("size", [(4, 9, 30), (23, 40, 7), (11, 11, 11)])
def test_volumes_are_resized_as_by_interpolate(v2, size):
    import torch

    volumes = noise((2, 3, 11, 14, 17), np.float32)
    dataset = gd.arrays(
        {"image": volumes, "mask": volumes}, {"image": gd.Image(axes="CDHW"), "mask": gd.Mask(axes="CDHW")}
    )
    batch = one_batch(dataset, [gd.Resize(size, antialias=False)])
    for name, mode in {"image": "trilinear", "mask": "nearest-exact"}.items():
        np.testing.assert_allclose(
            batch[name], torch.nn.functional.interpolate(torch.tensor(volumes), size, mode=mode), atol=1e-3
        )
