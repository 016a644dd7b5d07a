"""The benchmarks of `make gpu-check` get few runs on a GPU, so their code is tried on the emulation."""

import json
import os
import resource
import threading

import pytest

from benchmarks import gpu
from tests.cuda.emulation.installing import install_driver
from tests.cuda.helpers import files_of, picture
from tests.indexers.fits.writing import noise, plain


def test_the_cases_run_and_a_failure_ends_none_of_the_others(libraries, machine, monkeypatch, tmp_path):
    machine.runs_kernels = False
    (photos := tmp_path / "photos").mkdir()
    for number in range(64):
        (photos / f"{number}.jpg").write_bytes(picture(number % 5))
    (tmp_path / "fits_i16").mkdir()
    (tmp_path / "npy").mkdir()  # and left empty
    files_of(tmp_path / "fits_i16", [plain(noise((20, 20), "i2"))] * 4)
    monkeypatch.setattr(gpu, "BATCH", 8)
    monkeypatch.setattr(gpu, "ARRAY_SETS", ("npy", "fits_i16"))
    monkeypatch.setattr(gpu, "diagnose", lambda: {"cuda": {"devices": []}})
    for name in ("run_tests", "gil_held", "peer"):
        monkeypatch.setattr(gpu, name, lambda *_: {"skipped": "here"})
    monkeypatch.setenv("GPUDATA_INDEX_DIR", str(tmp_path))
    arguments = f"--out {tmp_path}/out.json --data {tmp_path} --photos {photos} --seconds 0.02"
    monkeypatch.setattr("sys.argv", ["gpu", *arguments.split()])
    assert gpu.main() == 1
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert [name for name, case in cases.items() if "error" in case] == ["npy"]
    assert "in arrays" in cases["npy"]["trace"]
    assert cases["fused kernel"]["ms"] == pytest.approx(0.25)
    assert cases["fits_i16"]["share_of_limit"] > 0
    assert cases["imagenet, decode=gpu"]["fallbacks"] == {}


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def hang():
    threading.Event().wait()


@pytest.mark.parametrize(("case", "seconds", "cause"), [(crash, 60, "died with status -6"), (hang, 0.2, "out of time")])
def test_a_crash_or_a_hang_says_where_it_was(case, seconds, cause):
    result = gpu.isolated(case, seconds)
    assert cause in result["error"]
    assert f"in {case.__name__}" in result["trace"]


def test_missed_targets_are_problems():
    rates = {"decode=cpu": 5, "decode=gpu": 8, "torchvision": 7, "dali": 9}
    results = {f"imagenet, {name}": {"samples_per_s": rate} for name, rate in rates.items()}
    results |= {"npy": {"met": True}, "fused kernel": {"met": False}, "GIL": {"skipped": "no py-spy"}}
    assert gpu.problems(results) == ["MISSED fused kernel: its target", "MISSED imagenet: dali is ahead"]


def test_without_a_gpu_it_says_so_and_writes_nothing(monkeypatch, tmp_path):
    install_driver(monkeypatch, status=None)
    monkeypatch.setattr("sys.argv", ["gpu", "--out", str(tmp_path / "out.json")])
    with pytest.raises(SystemExit, match="no NVIDIA driver"):
        gpu.main()
    assert not list(tmp_path.iterdir())
