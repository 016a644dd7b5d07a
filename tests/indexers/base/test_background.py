import importlib
import os
import time

import pytest

from indexers.base import background

SOURCE = """
from indexers.base.jit import routine

@routine
def twice(number):
    return 2 * number
"""


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    (tmp_path / f"{tmp_path.name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(background, "_allowed", True)
    return importlib.import_module(tmp_path.name).twice


def wait_for(compilation):
    assert compilation.is_under_way()
    while compilation.is_under_way():
        time.sleep(0.02)


def test_another_process_fills_the_cache(kernel):
    wait_for(background.Compilation(kernel, f"import {kernel.__module__} as module; module.twice(1)"))
    assert not background.Compilation(kernel, "").is_under_way()
    assert kernel(4) == 8
    assert (sum(kernel.stats.cache_hits.values()), sum(kernel.stats.cache_misses.values())) == (1, 0)


def test_ranks_start_one_process_between_them_which_is_nobodys_child(kernel, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    os.mkfifo(gate)
    code = f"print(os.getpid(), file=open({str(log)!r}, 'a'), flush=True); open({str(gate)!r}).close()"
    ranks = [background.Compilation(kernel, code) for _ in range(8)]
    assert all(rank.is_under_way() for rank in ranks)
    with gate.open("w"):
        (process,) = log.read_text().split()
        with pytest.raises(ChildProcessError):
            os.waitpid(int(process), os.WNOHANG)


def test_a_process_that_fails_or_cannot_start_leaves_the_work_to_this_one(kernel, monkeypatch):
    wait_for(background.Compilation(kernel, "import time; time.sleep(0.2); raise SystemExit(1)"))
    monkeypatch.setattr(background.sys, "executable", "/no/such/python")
    assert not background.Compilation(kernel, "").is_under_way()


def test_nothing_starts_once_the_foreground_is_asked_for(kernel):
    background.compile_in_foreground()
    assert not background.Compilation(kernel, "").is_under_way()
