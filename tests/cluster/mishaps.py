"""Ops and an executor that bring about what can happen to a task on a cluster."""

import os
import signal
import time
import traceback
from concurrent.futures import Executor, Future

from gpudata.runtime.cluster import client_of

SHARDS = {"to": "tfrecord", "shard_size": 2, "batch_size": 1}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def in_a_part():
    """Whether an op is being called to write a part, and not to plan the export."""
    return any(frame.name == "write" for frame in traceback.extract_stack())


def dying_once(flag, sample, rng):
    if sample["n"] == 5 and in_a_part() and os.path.exists(flag):
        os.unlink(flag)
        os.kill(os.getpid(), signal.SIGKILL)
    return sample


def meeting(folder, sample, rng):
    """Holds each sample until a second process has come to it too."""
    if in_a_part() and os.path.exists(folder):
        (folder / f"{sample['n']}-{os.getpid()}").touch()
        wait_for(lambda: len(list(folder.glob(f"{sample['n']}-*"))) == 2)
    return sample


class Twice(Executor):
    """Runs each task on two workers at the same time."""

    def __init__(self, executor):
        self._client = client_of(executor)

    def submit(self, task):
        twins = [self._client.submit(task, workers=[one], pure=False) for one in self._client.nthreads()]
        assert len(twins) == 2
        (done := Future()).set_result(self._client.gather(twins)[0])
        return done
