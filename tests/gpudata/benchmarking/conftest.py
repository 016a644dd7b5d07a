import threading

import pytest

from gpudata.benchmarking import ladder, machine, timing
from gpudata.runtime import meter
from gpudata.runtime.workers import Pending, Workers


class Time:
    """Stands in for the `time` module. It moves only when someone sleeps or works, and by a tick at each reading."""

    def __init__(self):
        self.now = self.cpu = 0.0
        self._local, self._lock = threading.local(), threading.Lock()

    def perf_counter(self):
        self.sleep(1e-5)
        return self.now

    def thread_time(self):
        return getattr(self._local, "cpu", 0.0)

    def sleep(self, seconds):
        with self._lock:
            self.now += seconds

    def work(self, seconds):
        self.sleep(seconds)
        self.cpu += seconds
        self._local.cpu = self.thread_time() + seconds


def submit_when_awaited(workers, work, submit=Workers.submit):
    """All threads share one clock. A batch that was made ahead, whenever its thread ran, would seem to cost nothing."""
    task = Pending(work)
    task.result = lambda: submit(workers, work).result()
    return task


@pytest.fixture
def clock(monkeypatch):
    """A machine with 8 idle cores, on which nothing takes time but what a test plants."""
    time = Time()
    monkeypatch.setattr(Workers, "submit", submit_when_awaited)
    for module in (meter, timing, ladder):
        monkeypatch.setattr(module, "time", time)
    monkeypatch.setattr(machine, "family_cpu_seconds", lambda: time.cpu)
    monkeypatch.setattr(machine, "queued_seconds", lambda: 0)
    monkeypatch.setattr(machine, "storage_bytes", lambda: 0)
    for module in ("loading.stats", "benchmarking.findings"):
        monkeypatch.setattr(f"gpudata.{module}.usable_cores", lambda: 8)
    return time
