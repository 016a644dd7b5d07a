"""Each file in checks/ runs in a process of its own, since a Keras back end and TensorFlow's devices are set once."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = Path(__file__).with_name("checks")


def run(arguments, needs, **variables):
    for module in needs:
        if importlib.util.find_spec(module) is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{module} is not installed")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "2"} | variables
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=CHECKS.parents[2],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras_and_its_back_end(backend):
    files = [CHECKS / f"with_{backend}.py", CHECKS / "with_keras.py"]
    run(["-m", "pytest", "-q", "--tb=short", *files], ["keras", backend], KERAS_BACKEND=backend)


def test_two_ranks_under_torchrun_train_one_model_on_disjoint_samples(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run([*launch, "-m", "tests.frameworks.checks.ranks", tmp_path], ["torch"], GLOO_SOCKET_IFNAME=loopback)

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["weights"] == second["weights"]
    assert first["state"] == second["state"]
    assert (first["state"]["epoch"], first["state"]["global_batch_size"]) == (2, 32)
    assert sorted(first["ids"] + second["ids"]) == list(range(21))
    assert first["score"] == second["score"] == 10
