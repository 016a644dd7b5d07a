"""The benchmarks of `make gpu-check` get few runs on a GPU, so their code is tried on the emulation."""

import json
import os
import resource
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks import gpu, gpu_rates, gpu_tests
from benchmarks import workloads as w
from gpudata.backends.cuda.opening import GpuDriver, check_libraries
from tests.cuda.emulation.installing import install_driver
from tests.cuda.emulation.machine import Machine
from tests.cuda.helpers import files_of, grainy_picture
from tests.makers.fits import compressed, noise, plain


def test_the_cases_run_and_a_failure_ends_none_of_the_others(
    libraries: None, machine: Machine, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    machine.runs_kernels = False
    for name in ("photos", "fits_i16", "fits_rice", "npy"):  # the last is left empty
        (tmp_path / name).mkdir()
    for number in range(64):
        (tmp_path / f"photos/{number}.jpg").write_bytes(grainy_picture(number % 5))
    files_of(tmp_path / "fits_i16", [plain(noise((20, 20), "i2"))] * 4)
    files_of(tmp_path / "fits_rice", [compressed(noise((8, 400), "i2"))] * 8)
    monkeypatch.setitem(w.FITS_SETS, "fits_rice", w.FitsSet(400, 4, 1, "int16", hdu=1))
    monkeypatch.setattr(w, "VOLUME_SIDE", 12)
    monkeypatch.setattr(w, "VOLUME_CROP", 8)
    monkeypatch.setattr(gpu_rates, "Inputs", partial(gpu_rates.Inputs, batch_size=8))
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    names = [
        "*gpu, 4 threads*",
        "*auto, 4 threads*",
        "host CPU*auto",
        "fused*",
        "npy",
        "fits_i16",
        "volumes",
        "dino-views",
        "fits_rice, *",
        "ladder*",
        "resnet*auto",
    ]
    arguments = f"--out {tmp_path}/out/it.json --data {tmp_path} --photos {tmp_path}/photos --seconds 0.02"
    monkeypatch.setattr("sys.argv", ["gpu", *names, *arguments.split()])
    assert gpu.main() == 1
    cases = json.loads((tmp_path / "out/it.json").read_text())["cases"]
    assert [name for name, case in cases.items() if "error" in case] == ["npy"]
    assert "in arrays" in cases["npy"]["trace"]
    assert "torch" in cases["resnet-50, decode=auto"]["skipped"]
    assert cases["fused kernel"]["ms"] == pytest.approx(0.25)
    assert cases["fits_i16"]["share_of_limit"] > 0
    assert cases["dino-views"]["samples_per_s"] > 0
    assert cases["volumes"]["share_of_limit"] > 0
    assert cases["fits_rice, seek points"]["samples_per_s"]["with"] > 0
    assert cases["ladder of pictures"]["samples_per_s"]["pipeline"] > 0
    assert list(cases["imagenet, decode=gpu, 4 threads, no points"]["jpeg_paths"]) == ["nvimgcodec"]
    assert list(cases["imagenet, decode=auto, 4 threads, learnt points"]["jpeg_paths"]) == ["kernels"]
    assert cases["host CPU, decode=auto"]["ms_a_picture"] > 0


def test_correctness_comes_first_and_results_are_written_as_they_come(tmp_path: Path) -> None:
    inputs = gpu_rates.Inputs(w.Folders(tmp_path, tmp_path), None, 1)
    assert list(gpu.gpu_cases(inputs))[:4] == ["doctor", "tests", "slow consumer, torch", "slow consumer, jax"]
    out = tmp_path / "out.json"
    cases = {"first": lambda: {"value": 1}, "second": lambda: json.loads(out.read_text())["cases"]["first"]}
    assert gpu.run(cases, time.monotonic(), out, on_a_gpu=False)["second"]["value"] == 1
    assert "no time left" in gpu.run(cases, time.monotonic() - 480, out, on_a_gpu=False)["first"]["skipped"]


def test_only_a_missing_package_of_another_project_skips_a_case(
    machine: Machine, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    assert "nvimgcodec" in gpu.isolated(partial(check_libraries, GpuDriver((13, 0), 1), "gpu"), 60)["skipped"]
    assert "gpudata.absent" in gpu.isolated(partial(__import__, "gpudata.absent"), 60)["error"]


def test_tests_that_lack_a_package_are_not_failures(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.chdir(tmp_path)
    head = "import pytest\npytestmark = pytest.mark.gpu\n"
    (tmp_path / "test_lacking.py").write_text("import absent_package")
    (tmp_path / "test_broken.py").write_text("import gpudata.absent")
    (tmp_path / "test_sound.py").write_text(f"{head}def test_it(): pass\ndef test_skip(): pytest.skip('why')")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setitem(sys.modules, "xdist", None)
    monkeypatch.setattr(gpu_tests, "GPU_TESTS", [tmp_path])
    result = gpu_tests.run(gpu_rates.Inputs(w.Folders(tmp_path, tmp_path), None, 1))
    assert (result["passed"], list(result["failed"])) == (1, ["test_broken"])
    assert result["not_run"] == {"test_lacking": "No module named 'absent_package'", "test_skip": "why"}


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


def test_a_case_that_the_end_of_the_run_cuts_short_is_no_failure(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    monkeypatch.setattr(gpu, "_ALL_SECONDS", 0.2)
    monkeypatch.setattr(gpu, "_SHORTEST_SECONDS", 0)
    results = gpu.run({"it": hang}, time.monotonic(), tmp_path / "out.json", on_a_gpu=False)
    assert "no time left" in results["it"]["skipped"]
    assert not gpu.problems(results)


def test_missed_targets_are_problems():
    rates = {"decode=auto, 16 threads, learnt points": 10, "decode=gpu, 16 threads, no points": 5}
    rates |= {"torchvision": 6, "dali": 9}
    results = {f"imagenet, {name}": {"samples_per_s": rate} for name, rate in rates.items()}
    results |= {"npy": {"met": True}, "fused kernel": {"met": False}, "GIL": {"skipped": "no py-spy"}}
    assert gpu.problems(results) == [
        "MISSED fused kernel: its target",
        "MISSED imagenet: decode=auto is under 2x 'imagenet, torchvision'",
    ]


def test_without_a_gpu_it_says_so_and_writes_nothing(monkeypatch, tmp_path):
    install_driver(monkeypatch, status=None)
    monkeypatch.setattr("sys.argv", ["gpu", "--out", str(tmp_path / "out.json")])
    with pytest.raises(SystemExit, match="no NVIDIA driver"):
        gpu.main()
    assert not list(tmp_path.iterdir())
