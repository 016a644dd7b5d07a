"""The GPU check's cases that run pytest on the tests marked `gpu`."""

import importlib.util
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu_rates import Inputs, Record
from indexers.base.tasks import usable_cores

TESTS = Path(__file__).parents[1] / "tests"
GPU_TESTS = ("cuda", "gpudata/benchmarking/test_device.py")

_SECONDS, _SANITISED_SECONDS, _GRACE_SECONDS = 180, 70, 15
MOST_SECONDS = _SECONDS + 2 * _GRACE_SECONDS
_MOST_WORKERS = 8  # each has a CUDA context
_SANITISED_TESTS = ("cuda/test_kernels.py", "cuda/test_stored.py", "cuda/test_jpeg_kernels.py")
_OPTIONS = "-q --tb=short -m gpu -p no:cacheprovider -o faulthandler_timeout=90 --continue-on-collection-errors"
_MISSING = re.compile(r"^E +ModuleNotFoundError: (No module named '(\w+).*)", re.MULTILINE)
_OURS = ("benchmarks", "gpudata", "gpudata_cli", "indexers", "tests")


def run(inputs: Inputs) -> Record:
    """With xdist they run in several workers: one that crashes is replaced, and its test is named."""
    workers = min(math.ceil(usable_cores()), _MOST_WORKERS)
    parallel = ["--numprocesses", str(workers)] if importlib.util.find_spec("xdist") else []
    return _pytest(inputs, [], [*parallel, *(str(TESTS / name) for name in GPU_TESTS)], _SECONDS)


def sanitise(inputs: Inputs) -> Record:
    """The kernels' tests under NVIDIA's checker of memory accesses."""
    if (sanitiser := shutil.which("compute-sanitizer")) is None:
        return {"skipped": "compute-sanitizer is not on PATH"}
    log = inputs.folders.scratch / "sanitiser.log"
    before = [sanitiser, "--error-exitcode=1", "--report-api-errors=no", f"--log-file={log}"]
    result = _pytest(inputs, before, [str(TESTS / name) for name in _SANITISED_TESTS], _SANITISED_SECONDS)
    return result | {"report": log.read_text()[:20_000] if log.exists() else ""}


def is_foreign(module: str) -> bool:
    """Whether a module is another project's. Such a one may be missing, but one of ours that is missing is a fault."""
    return module.partition(".")[0] not in _OURS


def _pytest(inputs: Inputs, before: list[str], arguments: list[str], seconds: float) -> Record:
    importlib.import_module("pytest")  # without it, the case is skipped
    report = inputs.folders.scratch / "tests.xml"
    report.unlink(missing_ok=True)
    command = [*before, sys.executable, "-m", "pytest", *_OPTIONS.split(), f"--junitxml={report}", *arguments]
    variables = {name: value for name, value in os.environ.items() if name != "CI"}  # which turns skips into failures
    if inputs.photos:
        variables["GPUDATA_PHOTOS"] = str(inputs.photos)
    status = _status_of(subprocess.Popen(command, env=variables), seconds)
    if not report.exists():
        return {"error": "pytest ran out of time" if status is None else f"pytest ended with {status} and no report"}
    return summary(report, status)


def _status_of(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """None if it had to be interrupted, after which pytest still reports the tests that it has run."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
    try:
        process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
    return None


def summary(report: Path, status: int | None) -> Record:
    """The outcome in a JUnit file. A test or a file of tests that lacks a package counts as not run."""
    passed, lacking, failed, not_run = 0, 0, {}, {}
    for case in ElementTree.parse(report).findall(".//testcase[@name]"):  # one that was interrupted has none
        name, trouble = case.get("name"), case.findall("failure") + case.findall("error")
        missing = _MISSING.search(trouble[0].text or "") if trouble else None
        if missing and is_foreign(missing[2]):
            not_run[name], lacking = missing[1], lacking + 1
        elif trouble:
            failed[name] = trouble[0].get("message")
        elif (skipped := case.find("skipped")) is not None:
            not_run[name] = skipped.get("message")
        else:
            passed += 1
    result: Record = {"passed": passed, "failed": failed, "not_run": not_run}
    if status is None:
        return result | {"error": f"pytest ran out of time, with {len(failed)} failed and {passed} passed"}
    if failed or not passed or (status and not lacking):
        return result | {"error": f"{len(failed)} failed and {passed} passed, and the status was {status}"}
    return result
