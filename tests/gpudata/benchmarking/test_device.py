import numpy as np

import gpudata as gd
from tests.cuda.conftest import compiler, cuda, machine  # noqa: F401


def test_a_gpu_has_stages_and_memory_of_its_own(cuda):  # noqa: F811
    dataset = gd.arrays(
        {"image": np.zeros((16, 8, 8, 3), np.uint8), "y": np.arange(16)}, {"image": gd.Image(), "y": "y"}
    )
    with gd.Loader(dataset, [gd.Normalize(1, 2)], batch_size=4, device=cuda) as loader:
        assert type(next(iter(gd.synthetic(loader)))["y"]) is type(next(iter(loader))["y"]) is not np.ndarray
        report = gd.bench(loader, seconds=0.02, step_ms=1)
    assert {stage["name"] for stage in report["stages"] if stage["on"] == "device"} == {"copy", "augment"}
    assert report["usage"]["peak_device_bytes"] > 0
    assert "augment (device)" in report.details()
