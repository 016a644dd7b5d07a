"""`make gpu-check`: the tests that need a GPU, then the GPU benchmarks, into one JSON file. It needs no network.

With --host-only it needs no GPU either, and measures what does not depend on one: the Python that holds the GIL.
"""

import argparse
import faulthandler
import importlib
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

import gpudata as gd
from benchmarks import data, gil
from benchmarks import workloads as w
from benchmarks.workloads import Batches, Folders
from gpudata.backends.cuda.availability import Unavailable, check_libraries, find_driver
from gpudata.inspecting.diagnosis import diagnose
from gpudata.loader import engine_of
from gpudata.runtime.cores import usable_cores

Record = dict[str, Any]
Cases = dict[str, Callable[[], Record]]

SCHEMA = 1
BATCH = 256
ARRAY_SETS = ("npy", *w.FITS_SETS)
_MEAN_CROP = (256, 340, 3)  # of ImageNet's training crops
# A case is stopped at its limit or at the run's, so that the whole takes under eight minutes.
_TEST_SECONDS, _CASE_SECONDS, _ALL_SECONDS, _GRACE_SECONDS = 240, 120.0, 460, 15
_TIMED_OUT = 124  # as `timeout` says it
_GPU_TESTS = ("cuda", "gpudata/benchmarking/test_device.py")
_PEERS = ("torchvision", "dali")
_DETAILS = ("report", "trace", "not_run")  # for the file alone


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--photos", type=Path, help="JPEG photographs; without them, pictures are generated")
    parser.add_argument("--data", type=Path, help="where the workloads' data is kept; by default it is thrown away")
    parser.add_argument("--seconds", type=float, default=2, help="the length of one measurement")
    parser.add_argument("--host-only", action="store_true")
    options, started = parser.parse_args(), time.monotonic()
    if not options.host_only and (problem := isolated(driver, _CASE_SECONDS).get("problem")):
        sys.exit(f"error: {problem}")
    results: dict[str, Record] = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GPUDATA_INDEX_DIR"] = scratch
        folders = Folders(options.data or Path(scratch, "data"), Path(scratch))
        cases: Cases = {"doctor": doctor}
        if not options.host_only:
            cases["tests"] = partial(run_tests, folders.scratch, options.photos)
        cases["data"] = partial(make_data, folders, options.photos, options.host_only)
        cases |= host_cases(folders) if options.host_only else gpu_cases(folders, options.seconds)
        for name, case in cases.items():
            limit = _TEST_SECONDS + 2 * _GRACE_SECONDS if name == "tests" else _CASE_SECONDS
            limit = min(limit, started + _ALL_SECONDS - time.monotonic())
            result = results[name] = isolated(case, limit) if limit > 1 else {"error": "there was no time left"}
            print(f"{name}:", json.dumps({key: result[key] for key in result if key not in _DETAILS}), flush=True)
            record = {"schema": SCHEMA, "on_a_gpu": not options.host_only, "seconds": time.monotonic() - started}
            options.out.write_text(json.dumps(record | {"problems": problems(results), "cases": results}, indent=2))
    print(*(problems(results) or ["No case failed or missed its target."]), f"See {options.out}", sep="\n")
    return bool(problems(results))


def isolated(case: Callable[[], Record], seconds: float) -> Record:
    """Time on a GPU is dear, so a crash, a hang or a spoilt CUDA context must end one case alone.

    It runs in a fork, so this process must never call CUDA.
    """
    with tempfile.TemporaryFile("w+") as trace, tempfile.TemporaryFile("w+") as answer:

        def run() -> None:
            faulthandler.enable(trace)
            faulthandler.dump_traceback_later(seconds, exit=True, file=trace)
            try:
                text = json.dumps(case())
            except Exception as error:
                text = json.dumps({"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()})
            print(text, file=answer, flush=True)

        process, started = multiprocessing.get_context("fork").Process(target=run), time.monotonic()
        process.start()
        process.join()
        taken = time.monotonic() - started
        trace.seek(0)
        answer.seek(0)
        result: Record = json.loads(answer.read() or "{}") | {"seconds": round(taken, 1)}
        if not process.exitcode:
            return result
        cause = "it ran out of time" if taken >= seconds else f"its process died with status {process.exitcode}"
        return result | {"error": cause, "trace": trace.read()}


def problems(results: dict[str, Record]) -> list[str]:
    found = [f"FAILED {name}: {result['error']}" for name, result in results.items() if "error" in result]
    found += [f"MISSED {name}: its target" for name, result in results.items() if result.get("met") is False]
    rates = {name: result.get("samples_per_s", 0) for name, result in results.items() if name.startswith("imagenet")}
    ours = max((rate for name, rate in rates.items() if "decode=" in name), default=0)
    return found + [f"MISSED imagenet: {name} is ahead" for name in _PEERS if rates.get(f"imagenet, {name}", 0) > ours]


def driver() -> Record:
    try:
        check_libraries(find_driver(), "cpu")
    except Unavailable as error:
        return {"problem": str(error)}
    return {}


def doctor() -> Record:
    report = diagnose()
    found = [problem for one in report["cuda"]["devices"] for problem in one["self_check"].values() if problem]
    return {"report": report} | ({"error": found[0]} if found else {})


def gpu_cases(folders: Folders, seconds: float) -> Cases:
    cases: Cases = {"fused kernel": fused_kernel}
    cases |= {f"imagenet, decode={decode}": partial(imagenet, folders, decode, seconds) for decode in ("cpu", "gpu")}
    cases |= {f"imagenet, {name}": partial(peer, folders, name, seconds) for name in _PEERS}
    cases |= {name: partial(arrays, folders, name, seconds) for name in ARRAY_SETS}
    return cases | {f"GIL, decode={decode}": partial(gil_held, folders, decode) for decode in ("cpu", "gpu")}


def host_cases(folders: Folders) -> Cases:
    def emulating(decode: str) -> Record:
        with importlib.import_module("tests.cuda.emulation.installing").emulated(runs_kernels=False):
            return gil_held(folders, decode, threads=1)

    return {f"GIL, decode={decode}": partial(emulating, decode) for decode in ("cpu", "gpu")}


def make_data(folders: Folders, photos: Path | None, host_only: bool) -> Record:
    origin = "kept" if folders.files(w.PICTURES) else str(photos or "generated")
    if origin == "generated":
        photos, rng = folders.scratch / "photos", np.random.default_rng(0)
        photos.mkdir()
        for number in range(2 * BATCH):  # detail at every scale, for a photograph's size and bytes
            octaves = (Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)) for side in (4, 16, 64, 256))
            pixels = np.array([octave.resize((500, 400), Image.Resampling.BICUBIC) for octave in octaves]).mean(axis=0)
            Image.fromarray(pixels.astype(np.uint8)).save(photos / f"{number}.jpg", quality=93, subsampling=0)
    data.make(["imagenet", *(() if host_only else ARRAY_SETS)], folders.data, photos)
    return {"pictures": origin}


def run_tests(scratch: Path, photos: Path | None) -> Record:
    """In several workers: one that crashes is replaced, and its test is named."""
    report, tests = scratch / "tests.xml", [Path(__file__).parents[1] / "tests" / name for name in _GPU_TESTS]
    workers = min(math.ceil(usable_cores()), 4)
    options = f"-q --tb=short -m gpu -p no:cacheprovider -o faulthandler_timeout=90 --numprocesses {workers}"
    command = [sys.executable, "-m", "pytest", *options.split(), f"--junitxml={report}", *map(str, tests)]
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    variables |= {"GPUDATA_PHOTOS": str(photos)} if photos else {}
    # Interrupted, pytest still reports the tests that it has run.
    limit = ["timeout", "--signal=INT", f"--kill-after={_GRACE_SECONDS}", str(_TEST_SECONDS)]
    status = subprocess.run([*limit, *command], env=os.environ | variables).returncode
    if not report.exists():
        return {"error": f"pytest ended with status {status} and no report. Is the extra `dev` installed?"}
    cases = ElementTree.parse(report).findall(".//testcase[@name]")  # one that was interrupted has none
    notes = {
        tag: {case.get("name"): note.get("message") for case in cases for note in case.findall(tag)}
        for tag in ("failure", "error", "skipped")
    }
    passed = len(cases) - sum(map(len, notes.values()))
    result: Record = {"passed": passed, "failed": notes["failure"] | notes["error"], "not_run": notes["skipped"]}
    cause = "pytest ran out of time" if status == _TIMED_OUT else f"{len(result['failed'])} failed, {passed} passed"
    return result | ({"error": cause} if status or not passed else {})


def fused_kernel() -> Record:
    """Its time by CUDA events, beside that of moving its input and output once at the device's own copying speed."""
    ops = [gd.Resize((w.SIDE, w.SIDE)), gd.RandomHorizontalFlip(), gd.Normalize(w.MEAN, w.STD), gd.Cast("float16")]
    dataset = gd.synthetic(_MEAN_CROP).select(["image"])
    with gd.Loader(dataset, ops, batch_size=BATCH, layout="NCHW", last_batch="drop", device="cuda") as loader:
        times = []
        for _ in range(15):  # one batch at a time, so that no other's copy or launch falls between its events
            before = engine_of(loader).meter.seconds["gpu_augment"]
            engine_of(loader).pipeline.make(engine_of(loader).parts.order.picks(0, 0))
            engine_of(loader).pipeline.device.synchronize()
            times.append(engine_of(loader).meter.seconds["gpu_augment"] - before)
    nbytes = BATCH * (math.prod(_MEAN_CROP) + 2 * 3 * w.SIDE**2)
    taken, floor = float(np.median(times)), nbytes / device_bandwidth()
    return {"ms": 1000 * taken, "floor_ms": 1000 * floor, "times_the_floor": taken / floor, "met": taken <= 3 * floor}


def device_bandwidth(nbytes: int = 1 << 28, repeats: int = 10) -> float:
    """Bytes read and written in a second."""
    cuda = importlib.import_module("cupy").cuda
    stream, (source, target) = cuda.Stream(non_blocking=True), (cuda.Memory(nbytes) for _ in range(2))
    events = []
    for _ in range(repeats + 1):
        cuda.runtime.memcpyAsync(target.ptr, source.ptr, nbytes, cuda.runtime.memcpyDeviceToDevice, stream.ptr)
        events.append(stream.record(cuda.Event(block=True)))
    events[-1].synchronize()
    return float(2 * nbytes * repeats / (cuda.get_elapsed_time(events[0], events[-1]) / 1000))


def arrays(folders: Folders, name: str, seconds: float) -> Record:
    dataset: gd.Dataset
    if name == "npy":
        dataset, batch_size = gd.join({part: folders.data / name / part for part in w.PARTS}), 4 * w.PART_BATCH
    else:
        dataset, batch_size = gd.open(folders.data / name), 4 * w.FITS_SETS[name].batch_size
    with gd.Loader(dataset, [gd.RandomHorizontalFlip()], batch_size=batch_size, shuffle=True, device="cuda") as loader:
        report = gd.bench(loader, seconds=seconds)
    rates = {rung["name"]: rung["samples_per_s"] for rung in report["rungs"]}
    share = rates["pipeline"] / min(rates["synthetic_copy"], rates["read"])
    return {"samples_per_s": rates, "share_of_limit": share, "met": share >= 0.8, "report": report}


def picture_loader(folders: Folders, decode: str, threads: int | None = None) -> gd.Loader:
    dataset, ops = gd.preset("imagenet-train", gd.open(folders.data / w.PICTURES))
    options: Record = {"shuffle": True, "last_batch": "drop", "layout": "NCHW", "threads": threads}
    return gd.Loader(dataset, ops, batch_size=BATCH, device="cuda", decode=decode, **options)


def imagenet(folders: Folders, decode: str, seconds: float) -> Record:
    with picture_loader(folders, decode) as loader:
        found = rate(endless(loader), 2 * seconds, engine_of(loader).pipeline.device.synchronize)
        return {"samples_per_s": found, "fallbacks": loader.stats()["fallbacks"], "report": loader.stats()}


def peer(folders: Folders, name: str, seconds: float) -> Record:
    try:
        importlib.import_module({"dali": "nvidia.dali"}.get(name, name))
    except ModuleNotFoundError as error:
        return {"skipped": str(error)}
    make = getattr(importlib.import_module("benchmarks.peers.on_gpu"), name)
    batches = make(folders, BATCH, math.ceil(usable_cores()))
    return {"samples_per_s": rate(batches, 2 * seconds, importlib.import_module("cupy").cuda.runtime.deviceSynchronize)}


def gil_held(folders: Folders, decode: str, threads: int | None = None) -> Record:
    if not Path(sys.executable).with_name("py-spy").exists():
        return {"skipped": "py-spy is not installed"}
    with picture_loader(folders, decode, threads) as loader:
        rate(batches := endless(loader), 1, engine_of(loader).pipeline.device.synchronize)
        held = gil.held(batches)["microseconds"] * BATCH / 1000
    return {"ms_a_batch": held, "met": held <= 5}


def endless(loader: gd.Loader) -> Iterator[tuple[Any]]:
    while True:
        yield from ((batch["image"],) for batch in loader)


def rate(batches: Batches, seconds: float, synchronize: Callable[[], object]) -> float:
    """Samples a second, after as long again to warm up. The device is idle whenever the clock is read."""
    next(batches)
    for _ in range(2):
        synchronize()
        start, samples = time.perf_counter(), 0
        while not samples or time.perf_counter() - start < seconds:
            samples += len(next(batches)[0])
    synchronize()
    return samples / (time.perf_counter() - start)


if __name__ == "__main__":
    sys.exit(main())
