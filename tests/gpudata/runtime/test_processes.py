import importlib
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gpudata as gd
from gpudata.loader import engine_of
from tests.makers.numbered import ids_of, numbered


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_processes_give_what_threads_give_with_one_call_a_sample(tmp_path):
    class Squares:
        def __len__(self):
            return 21

        def __getitem__(self, index):
            with open(tmp_path / str(os.getpid()), "a") as log:
                print(index, file=log)
            return {"id": index, "image": np.full((40, 40 + index), index, np.float32)}

    def noisy(sample, rng):
        return sample | {"image": sample["image"] + rng.random(dtype=np.float32), "pid": os.getpid()}

    data = gd.concat([gd.source(Squares(), {"id": "id", "image": gd.Image()})])[::-1]
    ops, options = [gd.RandomCrop(36), gd.Map(noisy)], {"batch_size": 4, "shuffle": True}
    with gd.Loader(data, ops, processes=2, **options) as loader:
        batches = list(loader)
    for batch, expected in zip(batches, gd.Loader(data, ops, **options), strict=True):
        np.testing.assert_array_equal(batch["image"], expected["image"])
    mapping = {pid for batch in batches for pid in batch["pid"].tolist()}
    pids = mapping | {int(log.name) for log in tmp_path.iterdir()} - {os.getpid()}  # a late starter may only read
    assert (len(pids), os.getpid() in pids, any(map(is_running, pids))) == (2, False, False)
    calls = [int(line) for log in tmp_path.iterdir() if int(log.name) in pids for line in log.read_text().split()]
    assert sorted(calls) == list(range(21))


def test_errors_come_back_with_their_sample_and_traceback():
    class Awkward(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def failing(sample, rng):
        if sample["id"] == 1:
            raise gd.DataError("too dark")
        if sample["id"] == 3:
            raise KeyError("lost")
        if sample["id"] == 5:
            raise Awkward(1, 2)
        return sample | {"lock": threading.Lock()} if sample["id"] == 7 else sample

    options = {"batch_size": 2, "steps_per_epoch": 1, "processes": 1, "on_error": "skip"}
    with gd.Loader(numbered(10), [gd.Map(failing)], **options) as loader:
        with pytest.warns(gd.DataWarning, match="sample 1 of the arrays: too dark"):
            assert ids_of(loader) == [0]
        with pytest.raises(KeyError, match=r"(?s)in failing.*Map worked on sample 3"):
            list(loader)
        with pytest.raises(RuntimeError, match="Awkward: 1 and 2"):
            list(loader)
        with pytest.raises(TypeError, match="cannot pickle"):
            list(loader)
        assert ids_of(loader) == [8, 9]


def test_a_killed_worker_is_an_error():
    def dying(sample, rng):
        return os.kill(os.getpid(), signal.SIGKILL) if sample["id"] == 2 else sample

    with gd.Loader(numbered(8), [gd.Map(dying)], batch_size=2, processes=1) as loader:
        for _ in range(2):
            with pytest.raises(RuntimeError, match="killed by SIGKILL"):
                list(loader)


def test_a_script_needs_no_main_guard_and_leaves_no_worker_behind():
    script = """
import os, gpudata as gd
print("begun", flush=True)
loader = gd.Loader(gd.arrays({"x": [1]}), [gd.Map(lambda *_: {"pid": os.getpid()})], batch_size=1, processes=1)
print(next(iter(loader))["pid"][0], flush=True)
os._exit(0)
"""
    begun, pid = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=100).stdout.split()
    deadline = time.monotonic() + 20
    while is_running(int(pid)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (begun, is_running(int(pid))) == (b"begun", False)


def test_a_wrong_call_names_its_cure():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="on first use"):
        gd.Loader(numbered(2), [gd.Map(lambda sample, rng: lock and sample)], batch_size=1, processes=1)
    with pytest.raises(ValueError, match="threads="):
        gd.Loader(numbered(2), batch_size=1, processes=1)


def test_each_worker_opens_for_itself_what_the_source_opens_on_first_use():
    class Lazy:
        def __init__(self):
            self.opener = None

        def __len__(self):
            return 4

        def __getitem__(self, index):
            if self.opener is None:
                self.opener, self.lock = os.getpid(), threading.Lock()
            with self.lock:
                return {"id": index + self.offset if self.opener == os.getpid() else -1}

    lazy = Lazy()
    lazy.offset = 0
    data = gd.source(lazy)
    lazy.offset = 10
    with gd.Loader(data, batch_size=2, processes=1) as loader:
        assert ids_of(loader) == [10, 11, 12, 13]


def test_closing_frees_the_shared_memory():
    with gd.Loader(gd.source([np.zeros((100, 100))] * 4), batch_size=4, processes=1) as loader:
        list(loader)
        (process,) = engine_of(loader).pipeline.workers.processes._all
        assert os.fstat(process._channel.memory).st_size >= 4 * 80_000
    assert os.fstat(process._channel.memory).st_size == 0


def test_processes_repeat_no_random_draw(tmp_path, monkeypatch):
    (tmp_path / "seeded.py").write_text(
        "import random, numpy\nrandom.seed(0)\nnumpy.random.seed(0)\nrng = numpy.random.default_rng(0)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    seeded, enclosed = importlib.import_module("seeded"), random.Random(0)

    class Noise:
        def __init__(self):
            self.rng, self.legacy, self.lazy = np.random.default_rng(0), np.random.RandomState(0), None

        def __len__(self):
            return 16

        def __getitem__(self, index):
            self.lazy = self.lazy or np.random.default_rng(0)
            held = [self.rng.random(), self.legacy.normal(), self.lazy.random(), seeded.rng.random()]
            return {"source": np.array([*held, random.random(), np.random.random()]), "pid": os.getpid()}

    draw = gd.Map(lambda sample, rng: sample | {"map": enclosed.random()})
    with gd.Loader(gd.source(Noise()), [draw], batch_size=16, processes=2) as loader:
        batches = [batch for _ in range(2) for batch in loader]
    draws = np.concatenate([np.column_stack([batch["source"], batch["map"]]) for batch in batches])
    assert len({pid for batch in batches for pid in batch["pid"].tolist()}) == 2
    assert [len(set(column)) for column in draws.T] == [32] * 7
