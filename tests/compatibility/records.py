"""JSON from real runs, chosen so that every optional part appears in one of them."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gpudata as gd
from gpudata.benchmarking import remedies
from gpudata.inspecting import diagnosis
from indexers.index.seek_points import Advice
from tests.compatibility.fixtures import run

# Objects whose keys come from the data, the machine or the call.
_OPEN_ENDED = re.compile(
    r"(^|\.)(fields|values|after_ops|versions|differences|fallbacks|jpeg_paths|odd|formats|counts|notes)$"
    r"|^shapes$|\]\.options$"
)


def key_paths(value, path=""):
    """Such as "rungs[].name" and "fields.*.dtype"."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            named = not _OPEN_ENDED.search(path)
            inner = f"{path}.{key if named else '*'}".removeprefix(".")
            yield from [inner] * named
            yield from key_paths(item, inner)


def _doctor_with_a_gpu():
    gpu = {"name": b"a GPU", "major": 9, "minor": 0, "totalGlobalMem": 2**30}
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceProperties=lambda _: gpu)))
    driver = SimpleNamespace(cuda=(13, 0), device_count=1)
    stubs = {"importlib": SimpleNamespace(import_module=lambda _: cupy), "find_driver": lambda: driver}
    stubs["engine_problem"] = stubs["decoder_problem"] = stubs["op_problem"] = lambda _: None
    with mock.patch.multiple(diagnosis, **stubs, check_libraries=mock.DEFAULT, open_gpu=mock.DEFAULT):
        return run("doctor")


def records():
    """Pairs of a name and a record. The working folder must be a copy of the fixtures."""
    Path("data/pictures/dog/cut.jpg").write_bytes(Path("data/pictures/cat/a.jpg").read_bytes()[:1000])
    yield "index", run("index", "data/pictures", "--verify", code=1)
    with mock.patch("gpudata_cli.index.advise", return_value=Advice(1, 1, 2, "crops")):  # tiny files gain nothing
        yield "index", run("index", "data/rice", "--index-dir", "empty")
    yield "inspect", run("inspect", "data/fits", "--stats", "--op", "CenterCrop(2)")
    yield "doctor", _doctor_with_a_gpu()
    yield "error", run("index", "data/absent", code=1)

    yield "export", run("export", "data/tfrecord", "--to", "tfrecord", "--out", "out")
    yield "manifest", json.loads(Path("out/gpudata-export.json").read_text())
    yield "parts", json.loads(Path("out/gpudata-parts.jsonl").read_text())

    flags = "--device cpu --seconds 0.02 --step-ms 1 --cold --compare report.json --sweep threads=1 --sweep decode=gpu"
    with mock.patch.object(remedies, "ideas", return_value=[remedies.Idea("a change", "whatever the timings", 2)]):
        yield "bench", run("bench", "data/npy", *flags.split())
        yield "bench", {"ops": run("bench", "data/fits", "--op", "CenterCrop(2)", *flags.split()[:4])["ops"]}

    with gd.Loader(gd.open("data/npz"), batch_size=1, prefetch=1, repeat=True, steps_per_epoch=10) as loader:
        list(loader)
        yield "stats()", loader.stats()
        yield "state_dict()", loader.state_dict()
        yield "gd.bench", dict.fromkeys(gd.bench(loader, seconds=0.02))  # the command prints what lies below
