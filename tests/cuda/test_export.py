import numpy as np
import pytest

import gpudata as gd
from tests.makers.exports import frames, pets


@pytest.mark.parametrize(
    ("make", "ops", "options"),
    [
        (pets, [gd.RandomHorizontalFlip()], {"to": "npy", "stack": True}),
        (pets, [], {"to": "images", "max_side": 26}),
        (frames, [gd.RandomCrop(8)], {"to": "fits"}),
    ],
)
def test_an_export_on_the_gpu_has_the_samples_of_one_on_the_cpu(cuda, tmp_path, make, ops, options):
    source = make(tmp_path / "in")
    for device in ("cpu", cuda):
        gd.export(source, tmp_path / device, ops, device=device, verify=True, **options)
    for expected, found in zip(gd.open(tmp_path / "cpu"), gd.open(tmp_path / cuda), strict=True):
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, rtol=0, atol=1 if "max_side" in options else 0, strict=True)
