"""Real frameworks on a real GPU. On the emulation, test_streams.py has stand-ins for them."""

from typing import Any

import numpy as np
import pytest

import gpudata as gd
from tests.cuda.conftest import REAL
from tests.makers.batches import dataset_of, noise

SLOW = (2**26,)


def with_cupy():
    cupy = pytest.importorskip("cupy")
    return cupy.zeros(SLOW, np.float32), cupy.asnumpy


def with_torch():
    torch = pytest.importorskip("torch")
    return torch.cuda.is_available() and (torch.zeros(SLOW, device="cuda"), lambda tensor: tensor.cpu().numpy())


def with_jax():
    jax = pytest.importorskip("jax")
    return jax.default_backend() == "gpu" and (jax.numpy.zeros(SLOW), np.asarray)


def with_tensorflow():
    tf = pytest.importorskip("tensorflow")
    return tf.config.list_physical_devices("GPU") and (tf.zeros(SLOW), np.asarray)


@pytest.mark.parametrize("cuda", [REAL], indirect=True)
@pytest.mark.parametrize(
    ("framework", "start"),
    [(None, with_cupy), ("torch", with_torch), ("jax", with_jax), ("tensorflow", with_tensorflow)],
)
def test_a_consumer_whose_stream_lags_far_behind(cuda, framework, start):
    """Each step queues slow work before it reads its batch, while the loader runs on and wants the memory back."""
    zeros, to_numpy = start() or pytest.skip(f"this {framework} has no GPU support")
    images, results = noise((60, 64, 64), np.float32), []
    with gd.Loader(dataset_of(images), batch_size=1, prefetch=1, device=cuda, framework=framework) as loader:
        for batch in loader:
            for _ in range(20):
                zeros = zeros + zeros
            results.append(batch["image"] + zeros[:1])
    np.testing.assert_array_equal(np.concatenate([to_numpy(result) for result in results]), images)


@pytest.mark.parametrize("cuda", [REAL], indirect=True)
@pytest.mark.parametrize("kind", [gd.Value(), gd.Image()], ids=["uploaded", "rendered"])
def test_jax_gets_integers_unchanged_or_not_at_all(cuda: str, kind: Any) -> None:
    if not with_jax():
        pytest.skip("this jax has no GPU support")

    def through_jax(values: np.ndarray) -> np.ndarray:
        with gd.Loader(gd.arrays({"x": values}, {"x": kind}), batch_size=2, device=cuda, framework="jax") as loader:
            return np.asarray(next(iter(loader))["x"])

    values = np.arange(2**31 - 32, 2**31).reshape(2, 4, 4)
    np.testing.assert_array_equal(through_jax(values), values)
    with pytest.raises(ValueError, match=f"JAX would turn {2**31} into another number"):
        through_jax(values + 1)
