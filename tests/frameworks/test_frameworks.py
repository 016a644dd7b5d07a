"""Each file in checks/ runs in a process of its own, since a Keras back end and TensorFlow's devices are set once."""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

CHECKS = Path(__file__).with_name("checks")
TRAINERS = ["lightning", "transformers", "accelerate"]


def run(arguments, needs, **variables):
    for module in needs:
        if importlib.util.find_spec(module) is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{module} is not installed")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "2", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=CHECKS.parents[2],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr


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
