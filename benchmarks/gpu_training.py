# mypy: disable-error-code="import-not-found"
"""The GPU check's cases in which a real framework works beside the loader."""

import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np

import gpudata as gd
from benchmarks.gpu_rates import Inputs, Record, learn, rate, usual_points
from benchmarks.workloads import Batches

TARGET_SHARE, THREADS = 0.98, 4  # of the rate on synthetic input, with so many threads
STEPS = 40  # of a slow consumer: several times the batches that a loader has memory for
MATRIX_SIDE, PRODUCTS = 4096, 24  # its work before it reads a batch, which takes a GPU longer than loading one does

_CLASSES = 1000
_EVERY = 7  # rows and columns of a batch that a slow consumer keeps

Step = Callable[[dict[str, Any], int], Any]  # queues this many products, and then a copy of a sample of the batch


def resnet(inputs: Inputs, decode: str) -> Record:
    """The rate of training ResNet-50 on the loader's batches, as a share of that on one ready batch."""
    import torch
    from torchvision.models import resnet50

    if inputs.device == "cuda" and not torch.cuda.is_available():
        return {"skipped": "this torch has no GPU support"}
    model = resnet50().to(inputs.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def trained_on(batches: Iterable[dict[str, Any]]) -> Batches:
        for batch in batches:
            images = batch["image"].contiguous(memory_format=torch.channels_last)
            with torch.autocast(inputs.device, torch.float16, enabled=inputs.device == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(images), batch["label"] % _CLASSES)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield (batch["label"],)

    synchronize = getattr(torch, inputs.device).synchronize
    with inputs.picture_loader(usual_points(decode), decode=decode, threads=THREADS, framework="torch") as loader:
        learn(loader)
        synthetic, real = trained_on(gd.synthetic(loader)), trained_on(loader)
        # The ceiling is measured on both sides, since a GPU's clock falls as it warms.
        before = rate(synthetic, inputs.seconds, synchronize)
        found, stats = rate(real, 2 * inputs.seconds, synchronize), loader.stats()
        ceiling = (before + rate(synthetic, inputs.seconds, synchronize)) / 2
    share = found / ceiling
    target = {"met": share >= TARGET_SHARE} if decode == "auto" else {}
    return {"samples_per_s": found, "synthetic": ceiling, "share": share, "report": stats} | target


def slow_consumer(inputs: Inputs, framework: str) -> Record:
    """Whether batches are intact when the framework's stream comes to them long after they were let go of.

    They are compared with those of a second loader, each of which is read to the end before the next is taken.
    """
    consumer = {"torch": _torch, "jax": _jax}[framework](inputs.device)
    if consumer is None:
        return {"skipped": f"this {framework} has no GPU support"}
    step, to_numpy = consumer
    with inputs.picture_loader(framework=framework) as loader:
        expected = [to_numpy(step(batch, 0)) for batch in islice(loader, STEPS)]
    with inputs.picture_loader(framework=framework) as loader:
        start = time.perf_counter()
        queued = [step(batch, PRODUCTS) for batch in islice(loader, STEPS)]
        queueing, stats = time.perf_counter() - start, loader.stats()
        found = [to_numpy(result) for result in queued]
        lag = time.perf_counter() - start - queueing
    wrong = [number for number in range(STEPS) if not np.array_equal(found[number], expected[number])]
    result = {"steps": STEPS, "lag_ms": 1000 * lag, "device_bytes": stats["peak_device_bytes"], "report": stats}
    return result | ({"error": f"batches changed before they were read, at steps {wrong}"} if wrong else {})


def _torch(device: str) -> tuple[Step, Callable[[Any], Any]] | None:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return None
    zeros = torch.zeros(MATRIX_SIDE, MATRIX_SIDE, device=device)

    def step(batch: dict[str, Any], products: int) -> Any:
        slow = zeros
        for _ in range(products):
            slow = slow @ slow
        return batch["image"][..., ::_EVERY, ::_EVERY] + (batch["label"].view(-1, 1, 1, 1) + slow[0, 0])

    return step, lambda tensor: tensor.cpu().numpy()


def _jax(device: str) -> tuple[Step, Callable[[Any], Any]] | None:
    import jax

    if device == "cuda" and jax.default_backend() != "gpu":
        return None
    zeros = jax.numpy.zeros((MATRIX_SIDE, MATRIX_SIDE))
    product = jax.jit(lambda matrix: jax.numpy.matmul(matrix, matrix, precision="highest"))

    def sample(images: Any, labels: Any, slow: Any) -> Any:
        return images[..., ::_EVERY, ::_EVERY] + (labels.reshape(-1, 1, 1, 1) + slow[0, 0])

    sampled = jax.jit(sample)

    def step(batch: dict[str, Any], products: int) -> Any:
        slow = zeros
        for _ in range(products):
            slow = product(slow)
        return sampled(batch["image"], batch["label"], slow)

    return step, np.asarray
