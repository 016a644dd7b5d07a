"""Each file in checks/ runs in a process of its own, since a Keras back end and TensorFlow's devices are set once."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.makers.frameworks import CHECKS, run

TRAINERS = ["lightning", "transformers", "accelerate"]


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras_and_its_back_end(backend):
    files = [CHECKS / f"with_{backend}.py", CHECKS / "with_keras.py"]
    run(["-m", "pytest", "-q", "--tb=short", *files], ["keras", backend], KERAS_BACKEND=backend)


def test_two_ranks_train_one_model_on_disjoint_samples(tmp_path):
    def run_rank(rank):
        variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}  # as torchrun sets them
        run(["-m", "tests.frameworks.checks.ranks", tmp_path], ["torch"], **variables)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run_rank, range(2)))

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["weights"] == second["weights"]
    assert first["state"] == second["state"]
    assert (first["state"]["epoch"], first["state"]["global_batch_size"]) == (2, 32)
    assert sorted(first["ids"] + second["ids"]) == list(range(21))
    assert first["score"] == second["score"] == 10


def test_lightning_and_the_hugging_face_trainer():
    files = [CHECKS / "with_lightning.py", CHECKS / "with_transformers.py"]
    run(["-m", "pytest", "-q", "--tb=short", *files], TRAINERS)


def test_two_ranks_of_both_trainers(tmp_path):
    run(["-m", "tests.frameworks.checks.trainer_ranks", tmp_path], TRAINERS)
    assert sorted(path.name for path in tmp_path.glob("*.passed")) == ["0.passed", "1.passed"]
