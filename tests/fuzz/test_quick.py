import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz import driver


@pytest.mark.slow
@pytest.mark.parametrize("module", driver.modules())
def test_only_data_errors_come_out_of_mutated_files(module):
    # A process of its own, since numba reads NUMBA_BOUNDSCHECK once.
    command = [sys.executable, "-m", "tests.fuzz.driver", module, "--runs", "300", "--seconds", "60"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_driver_reports_another_error_and_keeps_its_input(tmp_path, monkeypatch):
    monkeypatch.setattr(driver.tempfile, "tempdir", str(tmp_path))
    target = driver.Target(lambda: [b"abcdef"], lambda data, _folder: data[5])
    assert not driver.fuzz("short", target, seed=0, seconds=60, runs=300)
    assert len(next(tmp_path.glob("short-*")).read_bytes()) < 6
