import os
import sys
import time
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import psutil
import pytest

from gpudata.runtime.cluster import ClusterError, client_of, connect
from tests.cluster.mishaps import wait_for
from tests.cluster.nodes import LOOPBACK, Nodes
from tests.stores.servers import free_ports


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("GPUDATA_CLUSTER_TIMEOUT", "1")


def slow_pid():
    time.sleep(0.05)
    return os.getpid()


def test_tasks_run_on_both_workers_and_all_is_on_loopback(nodes, executor):
    futures = [executor.submit(slow_pid) for _ in range(8)]
    assert {future.result() for future in futures} == {worker.pid for worker in nodes.workers}
    with pytest.raises(ZeroDivisionError):
        executor.submit(divmod, 1, 0).result()
    for process in (nodes.scheduler, *nodes.workers):
        connections = psutil.Process(process.pid).net_connections("inet")
        assert {end.ip for each in connections for end in (each.laddr, each.raddr) if end} == {LOOPBACK}


def test_a_cancelled_task_is_not_waited_for(executor):
    futures = [executor.submit(slow_pid) for _ in range(50)]
    assert futures[-1].cancel()
    assert wait(futures[-1:], timeout=10).done


def test_a_scheduler_that_cannot_be_had(impatient, monkeypatch):
    nobody = f"tcp://{LOOPBACK}:{free_ports(1)[0]}"
    for address, error, message in [
        (nobody, ClusterError, f"no Dask scheduler answered at {nobody} in 1 s"),
        ("absent.json", ClusterError, "no scheduler file absent.json"),
        (f"nonsense://{LOOPBACK}:1", ValueError, "is like tcp://HOST:8786"),
    ]:
        with pytest.raises(error, match=message), connect(address):
            pass
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match=r"gpudata\[dask\]: .* pip install 'distributed"), connect(nobody):
        pass


def test_a_cluster_that_falls_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDATA_CLUSTER_TIMEOUT", "8")  # a busy machine may take over a second to connect
    (tmp_path / "gpudata").mkdir()
    (tmp_path / "gpudata/__init__.py").touch()
    (tmp_path / "gpudata/version.py").write_text('VERSION = "0.0.1"')
    with Nodes(workers=1) as nodes, connect(nodes.address) as executor:
        nodes.add_worker(PYTHONPATH=str(tmp_path))
        with pytest.raises(ClusterError, match=r"the worker tcp://\S+ has gpudata 0\.0\.1"), connect(nodes.address):
            pass
        client_of(executor).run(lambda: sys.modules.update({"gpudata.version": None}))
        with pytest.raises(ClusterError, match=r"\(and 1 more\) has no gpudata"), connect(nodes.address):
            pass
        task = executor.submit(time.sleep, 60)
        for worker in nodes.workers:
            worker.kill()
        wait_for(lambda: not client_of(executor).nthreads())
        monkeypatch.setenv("GPUDATA_CLUSTER_TIMEOUT", "1")
        with pytest.raises(ClusterError, match="no workers for 1 s"), connect(nodes.address):
            pass
        assert "no workers" in str(task.exception(30))
        task = executor.submit(time.sleep, 60)
        nodes.scheduler.kill()
        assert "has gone" in str(task.exception(30))


def test_workers_that_are_all_paused(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    def pause(dask_worker: Any) -> None:
        dask_worker.status = type(dask_worker.status).paused

    def slow(began: Path) -> str:
        began.touch()
        time.sleep(2.5)
        return "done"

    monkeypatch.setenv("GPUDATA_CLUSTER_TIMEOUT", "8")
    with Nodes(workers=1) as nodes, connect(nodes.address) as executor:
        monkeypatch.setenv("GPUDATA_CLUSTER_TIMEOUT", "1")
        begun = executor.submit(slow, tmp_path / "began")
        wait_for((tmp_path / "began").exists)
        client_of(executor).run(pause)
        assert begun.result(30) == "done"
        assert "has been paused for 1 s" in str(executor.submit(int).exception(30))
