"""The GPU check's cases with real frameworks get few runs on a GPU, so their code is tried on the CPU."""

from pathlib import Path
from typing import Any

import pytest

from benchmarks import gpu_training
from benchmarks.gpu_rates import Inputs
from benchmarks.workloads import Folders


@pytest.fixture
def inputs(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Inputs:
    monkeypatch.setattr(gpu_training, "MATRIX_SIDE", 8)
    monkeypatch.setattr(gpu_training, "STEPS", 4)
    return Inputs(Folders(tmp_path / "data", tmp_path), None, seconds=0.01, batch_size=2, device="cpu")


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_slow_consumer_notices_batches_that_change(
    inputs: Inputs, monkeypatch: pytest.MonkeyPatch, framework: str
) -> None:
    pytest.importorskip(framework)
    assert "error" not in gpu_training.slow_consumer(inputs, framework)
    seeds, loader = iter([1, 2]), Inputs.picture_loader

    def another(self: Inputs, **options: Any) -> Any:
        return loader(self, seed=next(seeds), **options)

    monkeypatch.setattr(Inputs, "picture_loader", another)
    assert "at steps [0, 1, 2, 3]" in gpu_training.slow_consumer(inputs, framework)["error"]


def test_resnet_trains_on_real_and_on_synthetic_batches(inputs: Inputs) -> None:
    pytest.importorskip("torchvision")
    result = gpu_training.resnet(inputs, "cpu")
    assert result["report"]["samples"] >= 3 * inputs.batch_size
    assert result["share"] == result["samples_per_s"] / result["synthetic"]
