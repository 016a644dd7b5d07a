"""Volumes and bands on the device."""

import numpy as np
import pytest

import gpudata as gd
from tests.cuda.helpers import assert_as_on_cpu
from tests.makers.batches import noise
from tests.makers.volumes import numbered_volume


@pytest.mark.parametrize(
    ("axes", "ops", "options"),
    [
        ("CDHW", [gd.RandomCrop((3, 5, 6), around="mask"), gd.RandomDepthFlip(), gd.RandomRot90(1)], {}),
        ("DHWC", [gd.CenterCrop((6, 8, 8)), gd.Asinh((1, 9))], {"layout": "NCHW"}),
        ("CDHW", [gd.RandomCrop(5)], {"layout": "NHWC", "ragged": True}),
        ("CDHW", [gd.Resize((5, 6, 7)), gd.RandomCrop((3, 4, 4)), gd.RandomDepthFlip(), gd.Cast("float16")], {}),
        ("TCDHW", [gd.Resize((9, 6, 7), "bicubic"), gd.CutMix(labels=())], {}),
    ],
)
def test_as_on_the_cpu(cuda, tmp_path, axes, ops, options):
    for part in ("image", "mask"):
        (tmp_path / part).mkdir()
    for depth in (4, 7, 11):
        np.save(tmp_path / f"image/{depth}.npy", numbered_volume(axes, depth))
        np.save(tmp_path / f"mask/{depth}.npy", noise((depth, 10, 12)) > 250)
    kinds = {"image": gd.Image(axes=axes), "mask": gd.Mask(axes="DHW")}
    dataset = gd.join({part: gd.open(tmp_path / part, {"data": kind}) for part, kind in kinds.items()})
    assert_as_on_cpu(dataset, ops, device=cuda, tolerance=1e-3, **options)
