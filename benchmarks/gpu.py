"""`make gpu-check`: the tests that need a GPU, then the GPU benchmarks, into one JSON file. It needs no network.

It needs the extras `dev` and `cuda12` or `cuda13`, and 2.5 GB of temporary files. Each case has a process of its own,
and the whole stops before eight minutes. A case is skipped if it lacks a package or no time is left. The exit status is
1 if a case fails or misses its target.

    Case                 What it shows, and its target
    doctor, tests        The self-checks and the tests marked `gpu` all pass.
    slow consumer        No batch changes when torch or JAX reads it long after letting go of it.
    imagenet             With decode="auto" and 16 threads on an H100: 40,000 pictures a second, twice the rate of
                         nvImageCodec and of torchvision's GPU decoding, and ahead of DALI.
    resnet-50            Training beside a loader of 4 threads reaches 98% of its rate on synthetic input.
    fused kernel         Resizing, flipping and normalising take at most 3 times as long as moving their bytes.
    fits*, npy, volumes  The pipeline reaches 80% of `synthetic_copy` or of `read`, whichever is lower.
    trivial-augment      3.5 times the rate of torchvision's DataLoader on all cores.
    dino-views           6 times the rate of that DataLoader.
    ladder of pictures   The stage that limits pictures. It has no target, nor has "fits_rice, seek points".
    GIL                  A batch of 256 holds the GIL for at most 2 ms with decode="auto", and 5 ms otherwise.
    host CPU             A picture costs at most 0.12 ms with decode="auto".
    compute-sanitizer    The kernels' tests pass under NVIDIA's memory checker.

With --host-only it needs no GPU, and measures `GIL` and `host CPU` on a stand-in that drops all work. There "auto"
misses its target for the GIL, since a batch takes about 2,000 short calls. So does "gpu", since nvImageCodec makes
several Python objects for each picture.
"""

import argparse
import faulthandler
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from benchmarks import gpu_rates as rates
from benchmarks import gpu_tests, gpu_training
from benchmarks import workloads as w
from benchmarks.gpu_rates import Record
from benchmarks.workloads import Folders
from gpudata.backends.cuda.opening import UnusableGpu, check_libraries, find_driver
from gpudata.inspecting.diagnosis import diagnose

Cases = dict[str, Callable[[], Record]]

SCHEMA = 1
# A case is stopped at its limit or at the run's, so that the whole takes under eight minutes.
_CASE_SECONDS, _ALL_SECONDS = 90.0, 460.0
_LIMITS = {"tests": gpu_tests.MOST_SECONDS}
_SHORTEST_SECONDS = 20  # with less left, a case is not begun
_TOO_SLOW = "it ran out of time"
_PEERS = ("torchvision", "dali")
_RACE = [(decode, rates.usual_points(decode)) for decode in ("auto", "cpu", "gpu")]
_MARGINS = {"imagenet, torchvision": 2, "imagenet, decode=gpu, 16 threads, no points": 2, "imagenet, dali": 1}
_DETAILS = ("report", "trace", "not_run")  # for the file alone
_SHARING_THE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="cases to run, such as tests or 'imagenet*'")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--photos", type=Path, help="JPEG photographs; without them, pictures are generated")
    parser.add_argument("--data", type=Path, help="where the workloads' data is kept; by default it is thrown away")
    parser.add_argument("--seconds", type=float, default=2, help="the length of one measurement")
    parser.add_argument("--host-only", action="store_true")
    options, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(_SHARING_THE_GPU, GPUDATA_INDEX_DIR=scratch)
        folders, photos = Folders(options.data or Path(scratch, "data"), Path(scratch)), options.photos
        inputs = rates.Inputs(folders, photos and photos.resolve(), options.seconds)
        every_case = host_cases(inputs) if options.host_only else gpu_cases(inputs)
        cases = {name: case for name, case in every_case.items() if any(fnmatch(name, one) for one in options.names)}
        if not cases:
            parser.error(f"no case has such a name. They are: {'; '.join(every_case)}")
        if not options.host_only and (problem := isolated(driver, _CASE_SECONDS).get("problem")):
            sys.exit(f"error: {problem}")
        results = run(cases, started, options.out, on_a_gpu=not options.host_only)
    skipped = [f"SKIPPED {name}: {result['skipped']}" for name, result in results.items() if "skipped" in result]
    print(*skipped, *(problems(results) or ["No case failed or missed its target."]), f"See {options.out}", sep="\n")
    return bool(problems(results))


def gpu_cases(inputs: rates.Inputs) -> Cases:
    """In order of worth, since the time may run out: correctness, the figures that have targets, and the rest."""
    cases: Cases = {"doctor": doctor, "tests": partial(gpu_tests.run, inputs)}
    cases |= {f"slow consumer, {name}": partial(gpu_training.slow_consumer, inputs, name) for name in ("torch", "jax")}
    cases |= _imagenet(inputs, 16, _RACE)
    cases["resnet-50, decode=auto"] = partial(gpu_training.resnet, inputs, "auto")
    cases |= {f"imagenet, {name}": partial(rates.peer, inputs, name) for name in _PEERS}
    cases["fused kernel"] = partial(rates.fused_kernel, inputs.batch_size)
    cases |= {name: partial(rates.arrays, inputs, name) for name in ("fits_rice", "npy")}
    cases["volumes"] = partial(rates.volumes, inputs)
    cases |= _imagenet(inputs, 4, _RACE) | _imagenet(inputs, 16, [("auto", True), ("auto", False)])
    cases |= {f"resnet-50, decode={decode}": partial(gpu_training.resnet, inputs, decode) for decode in ("cpu", "gpu")}
    cases["trivial-augment"] = partial(rates.augmented, inputs)
    cases["dino-views"] = partial(rates.views, inputs)
    cases["ladder of pictures"] = partial(rates.ladder, inputs)
    cases["fits_rice, seek points"] = partial(rates.rice_crops, inputs)
    cases |= {name: partial(rates.arrays, inputs, name) for name in w.FITS_SETS if name not in cases}
    cases |= _on_the_host(inputs, threads=None)
    return cases | {"compute-sanitizer": partial(gpu_tests.sanitise, inputs)}


def _imagenet(inputs: rates.Inputs, threads: int, settings: Iterable[tuple[str, bool | None]]) -> Cases:
    """A case for each pair of `decode` and `seek_points`."""
    return {
        _name_of(decode, threads, points): partial(rates.imagenet, inputs, decode, threads, points)
        for decode, points in settings
    }


def _name_of(decode: str, threads: int, seek_points: bool | None) -> str:
    return f"imagenet, decode={decode}, {threads} threads, {rates.POINTS[seek_points]}"


def _on_the_host(inputs: rates.Inputs, threads: int | None) -> Cases:
    return {
        f"{name}, decode={decode}": partial(measure, inputs, decode, threads)
        for name, measure in {"GIL": rates.gil_held, "host CPU": rates.host_cpu}.items()
        for decode, _ in _RACE
    }


def host_cases(inputs: rates.Inputs) -> Cases:
    def emulating(case: Callable[[], Record]) -> Record:
        with importlib.import_module("tests.cuda.emulation.installing").emulated(idle=True):
            return case()

    return {"doctor": doctor} | {name: partial(emulating, case) for name, case in _on_the_host(inputs, 1).items()}


def run(cases: Cases, started: float, out: Path, on_a_gpu: bool) -> dict[str, Record]:
    """Each case's result. It is printed and written as it comes, since the machine may go at any moment."""
    results: dict[str, Record] = {}
    out.parent.mkdir(parents=True, exist_ok=True)
    for name, case in cases.items():
        result = results[name] = _in_time(case, _LIMITS.get(name, _CASE_SECONDS), started + _ALL_SECONDS)
        print(f"{name}:", json.dumps({key: result[key] for key in result if key not in _DETAILS}), flush=True)
        record = {"schema": SCHEMA, "on_a_gpu": on_a_gpu, "seconds": time.monotonic() - started}
        out.write_text(json.dumps(record | {"problems": problems(results), "cases": results}, indent=2))
    return results


def _in_time(case: Callable[[], Record], limit: float, deadline: float) -> Record:
    """A case's result. Passing its own limit is a failure, and meeting the run's deadline is not."""
    left, skipped = deadline - time.monotonic(), {"skipped": "there was no time left. Name it to run it alone"}
    if left < _SHORTEST_SECONDS:
        return skipped
    result = isolated(case, min(limit, left))
    return skipped | {"trace": result["trace"]} if left < limit and result.get("error") == _TOO_SLOW else result


def isolated(case: Callable[[], Record], seconds: float) -> Record:
    """Time on a GPU is dear, so a crash, a hang or a spoilt CUDA context must end one case alone.

    It runs in a fork, so this process must never call CUDA.
    """
    with tempfile.TemporaryFile("w+") as trace, tempfile.TemporaryFile("w+") as answer:

        def in_the_fork() -> None:
            os.setpgid(0, 0)  # so that what it starts can be ended with it
            faulthandler.enable(trace)
            faulthandler.dump_traceback_later(seconds, exit=True, file=trace)
            print(_outcome_of(case), file=answer, flush=True)

        process, started = multiprocessing.get_context("fork").Process(target=in_the_fork), time.monotonic()
        process.start()
        assert process.pid is not None
        try:
            process.join()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        taken = time.monotonic() - started
        trace.seek(0)
        answer.seek(0)
        result: Record = json.loads(answer.read() or "{}") | {"seconds": round(taken, 1)}
        if not process.exitcode:
            return result
        cause = _TOO_SLOW if taken >= seconds else f"its process died with status {process.exitcode}"
        return result | {"error": cause, "trace": trace.read()}


def _outcome_of(case: Callable[[], Record]) -> str:
    """A case's result as JSON. One that needs a package which is not there is skipped."""
    try:
        return json.dumps(case())
    except Exception as error:
        cause = error.__cause__ if isinstance(error, UnusableGpu) else error
        if isinstance(cause, ModuleNotFoundError) and gpu_tests.is_foreign(cause.name or ""):
            return json.dumps({"skipped": str(cause)})
        return json.dumps({"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()})


def problems(results: dict[str, Record]) -> list[str]:
    found = [f"FAILED {name}: {result['error']}" for name, result in results.items() if "error" in result]
    found += [f"MISSED {name}: its target" for name, result in results.items() if result.get("met") is False]
    speeds = {name: result["samples_per_s"] for name, result in results.items() if "samples_per_s" in result}
    if ours := speeds.get(_name_of("auto", 16, None)):
        slower = {name: margin for name, margin in _MARGINS.items() if ours < margin * speeds.get(name, 0)}
        found += [f"MISSED imagenet: decode=auto is under {margin}x '{name}'" for name, margin in slower.items()]
    return found


def driver() -> Record:
    try:
        check_libraries(find_driver(), "cpu")
    except UnusableGpu as error:
        return {"problem": str(error)}
    return {}


def doctor() -> Record:
    report = diagnose()
    devices = report["cuda"]["devices"]
    found = [problem for one in devices for problem in (*one["self_check"].values(), one["op_check"]) if problem]
    failures = [problem for problem in found if "is not installed" not in problem]
    summary = {one["name"]: {"jpeg_engines": one["jpeg_engines"] or "they decode"} for one in devices}
    return {"devices": summary, "report": report} | ({"error": failures[0]} if failures else {})


if __name__ == "__main__":
    sys.exit(main())
