"""Which device a loader takes, and what it says when it cannot."""

import ast
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import gpudata as gd
import gpudata.backends.cuda
from gpudata_cli.main import main
from tests.cuda.emulation import stand_in
from tests.cuda.emulation.installing import PACKAGE, emulated, install_driver
from tests.cuda.emulation.machine import Machine
from tests.cuda.helpers import decoded, grainy_picture, shard_of
from tests.makers.batches import dataset_of, noise

DATASET = dataset_of(noise((2, 4, 4, 3)))


def device_for(device, **options):
    with gd.Loader(DATASET, batch_size=2, device=device, **options) as loader:
        next(iter(loader))
        return loader.device


def fail(*_):
    raise RuntimeError("it is\nbroken")


def no_driver(patch):
    install_driver(patch, status=None)


TROUBLES = {
    "no NVIDIA driver.*--gpus all": no_driver,
    "sees no device.*CUDA_VISIBLE_DEVICES": lambda patch: install_driver(patch, status=100, count=0),
    "did not start .CUDA error 803": lambda patch: install_driver(patch, status=803),
    "in a fork.*spawn": lambda patch: install_driver(patch, status=3),
    "for CUDA 11, not 12": lambda patch: install_driver(patch, version=11080),
    r"CuPy is not installed.*gpudata\[cuda13\]": lambda patch: patch.setitem(sys.modules, "cupy", None),
    r"CuPy does not suit.*gpudata\[cuda12\]": lambda patch: (
        install_driver(patch, version=12040),
        patch.setattr(stand_in.runtime, "getDeviceCount", fail),
    ),
    r"NVRTC.*not found.*gpudata\[cuda13\]": lambda patch: patch.setattr(stand_in.nvrtc, "getVersion", fail),
    "failed its self-check: it is broken": lambda patch: patch.setattr(stand_in.RawModule, "get_function", fail),
}


@pytest.fixture
def checked(compiler):
    with emulated(self_checks=True) as machine, pytest.MonkeyPatch.context() as machine.patch:
        yield machine


@pytest.mark.parametrize("message", TROUBLES)
def test_cuda_says_in_one_line_what_is_missing_and_auto_goes_on(checked, message):
    TROUBLES[message](checked.patch)
    with pytest.raises(ValueError, match=message) as error:
        device_for("cuda")
    assert "\n" not in str(error.value)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert device_for("auto", decode="gpu" if "driver" in message else "cpu") == "cpu"
    plainly_no_gpu = message.startswith(("no NVIDIA", "sees no"))
    assert [str(one.message) for one in caught] == [f"using the CPU, because {error.value}"] * (not plainly_no_gpu)


@pytest.mark.parametrize("decode", ["cpu", "gpu"])
def test_the_self_check_passes_and_runs_once(libraries, checked, decode):
    for _ in range(2):
        assert device_for("auto", decode=decode) == "cuda:0"
    assert checked.calls["render<Filtered<u8, float, float>>"] == {"cpu": 1, "gpu": 2}[decode]  # and engines alone


def test_the_self_check_notices_wrong_pixels(compiler):
    text = (Path(gpudata.backends.cuda.__file__).parent / "launcher.py").read_text()
    tree = ast.parse(text.replace("int(channels_first)", "0"))
    with (
        emulated(self_checks=True, rewritten=(f"{PACKAGE}.launcher", tree)),
        pytest.raises(ValueError, match="self-check: its batch is not the CPU's"),
    ):
        device_for("cuda")


def spoilt_decoder(sound, spoilt):
    text = (Path(gpudata.backends.cuda.__file__).parent / "jpeg.py").read_text()
    assert sound in text
    return emulated(self_checks=True, rewritten=(f"{PACKAGE}.jpeg", ast.parse(text.replace(sound, spoilt))))


def jpeg_paths(folder, **options):
    files = [grainy_picture(0)]
    dataset, ops = shard_of(folder, files, seek_points=True), [gd.MapBatch(dict)]  # which makes no batch ahead
    with gd.Loader(dataset, ops, batch_size=1, device="cuda", **options) as loader:
        (batch,) = loader
        assert options or np.array_equal(batch["image"].get(), [decoded(files[0])])
        return loader.stats()["jpeg_paths"]


def test_our_decoder_is_checked_once_and_only_for_pictures(checked, tmp_path):
    device_for("cuda")
    assert not checked.calls["jpeg::paint"]
    assert [jpeg_paths(tmp_path), jpeg_paths(tmp_path)] == [{"kernels": 1}] * 2
    assert checked.calls["jpeg::paint"] == 3


@pytest.mark.parametrize(
    ("sound", "spoilt", "cause"),
    [
        ("runtime.memsetAsync(blocks, 0,", "runtime.memsetAsync(blocks, 1,", "they refused 6 of 6"),
        ("(*given, blocks, channels, out)", "(*given, blocks, 1, out)", "their pixels are not the CPU's"),
        ('"jpeg::paint"', '"absent"', "'absent'"),
    ],
)
def test_if_only_our_decoder_fails_its_check_others_decode(libraries, compiler, tmp_path, sound, spoilt, cause):
    failed = f"will decode JPEG for cuda:0, because our JPEG kernels failed their self-check: {cause}"
    with spoilt_decoder(sound, spoilt):
        with pytest.warns(RuntimeWarning, match=f"the CPU {failed}"):
            assert jpeg_paths(tmp_path) == {"cpu": 1}
        with pytest.warns(RuntimeWarning, match=f"nvImageCodec {failed}"):
            assert jpeg_paths(tmp_path, decode="gpu") == {"nvimgcodec": 1}
        code, text = doctor()
        assert code == 0
        assert f'decode="auto": our JPEG kernels failed their self-check: {cause}' in text


def test_a_decoder_that_ruins_the_context_makes_the_gpu_unusable(checked, tmp_path):
    def ruin(*_):
        checked.patch.setattr(stand_in.RawKernel, "__call__", fail)

    checked.patch.setattr(stand_in.runtime, "memsetAsync", ruin)
    with pytest.raises(ValueError, match="cuda:0 failed its self-check: it is broken"):
        jpeg_paths(tmp_path)


def test_the_self_check_notices_a_decoder_that_refuses_everything(libraries, checked):
    checked.codec.refuses = lambda shape: True
    with pytest.raises(ValueError, match="Is nvJPEG installed"):
        device_for("cuda", decode="gpu")


@pytest.mark.parametrize(
    ("cure", "without", "message"),
    [
        (" :enable_roi_fancy_upsampling=1", "", "refused 1 of 3 JPEGs"),
        ("_with_margins(regions, sizes)\n", "regions\n", "its batch is not the CPU's"),
    ],
)
def test_the_self_check_notices_trouble_with_subsampling(
    libraries: None, compiler: None, cure: str, without: str, message: str
) -> None:
    text = (Path(gpudata.backends.cuda.__file__).parent / "nvjpeg.py").read_text()
    with (
        emulated(self_checks=True, rewritten=(f"{PACKAGE}.nvjpeg", ast.parse(text.replace(cure, without)))),
        pytest.raises(ValueError, match=message),
    ):
        device_for("cuda", decode="gpu")


@pytest.mark.parametrize(("capability", "works", "warns"), [((9, 0), True, 0), ((9, 0), False, 1), ((8, 6), False, 0)])
def test_jpeg_engines_that_lie_idle_are_a_warning(
    libraries: None, checked: Machine, capability: tuple[int, int], works: bool, warns: int
) -> None:
    checked.capability, checked.codec.has_engines = capability, works
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert device_for("cuda", decode="gpu") == "cuda:0"
    assert ["NVIDIA_DRIVER_CAPABILITIES" in str(one.message) for one in caught] == [True] * warns


@pytest.mark.parametrize(("device", "rank", "expected"), [("cuda:1", "0", 1), ("auto", "1", 1), ("cuda", "2", 0)])
def test_each_rank_takes_its_own_gpu_and_touches_no_other(checked, device, rank, expected):
    checked.patch.setenv("LOCAL_RANK", rank)
    with gd.Loader(DATASET, batch_size=2, device=device) as loader:
        assert (loader.device, checked.device) == (f"cuda:{expected}", 0)
        checked.local.device = expected  # as torch.cuda.set_device would
        assert next(iter(loader))["image"].__dlpack_device__() == (2, expected)
    assert checked.contexts == {expected}


def test_a_thread_on_another_gpu_gets_it_back(machine):
    with gd.Loader(DATASET, batch_size=2, device="cuda:1") as loader:
        assert loader.spec["image"].shape[1:] == next(iter(loader))["image"].shape[1:]
        assert machine.device == 0
    machine.local.device = 1
    assert device_for("cuda") == "cuda:1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, 'must be "cpu", "cuda", "cuda:N" or "auto"'),
        ({"device": "cuda:2"}, "no cuda:2, as this process sees 2"),
        ({"device": "cuda", "decode": "nvjpeg"}, 'decode must be "auto", "cpu" or "gpu"'),
        ({"device": "cpu", "decode": "gpu"}, 'needs device="cuda"'),
    ],
)
def test_wrong_calls(machine, options, message):
    with pytest.raises(ValueError, match=message):
        device_for(**options)


def test_auto_imports_no_cupy_without_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = "from gpudata.backends.choice import *; print(open_backend('auto', 'cpu', 'host', None, None, 1))"
    code += "; import sys; print('cupy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["host", "False"]


def doctor(*arguments):
    result = CliRunner().invoke(main, ["doctor", *arguments])
    return result.exit_code, result.stdout


def test_doctor_lists_devices_and_their_self_checks(libraries, checked):
    code, text = doctor("--json")
    report = json.loads(text)
    assert (code, report["healthy"], report["cuda"]["driver"]) == (0, True, "13.0")
    assert [(one["device"], one["self_check"]) for one in report["cuda"]["devices"]] == [
        (f"cuda:{index}", {"cpu": None, "auto": None, "gpu": None}) for index in range(2)
    ]
    assert [(one["op_check"], one["jpeg_engines"]) for one in report["cuda"]["devices"]] == [(None, None)] * 2
    assert all(checked.calls[f"{name}<float>"] for name in ("smooth", "measure", "settle", "weigh_planes"))
    assert 0 < report["cpu"]["cores"] <= report["cpu"]["machine_cores"]
    assert "cuda:1  Emulated GPU" in doctor()[1]


@pytest.mark.parametrize(
    ("sound", "spoilt", "problem"),
    [
        ("for down in (0, 1)", "for down in (0,)", "blurring gave pixels up to"),
        ('"measure<', '"absent<', "a choice of ops with statistics failed: 'absent<float>'"),
    ],
)
def test_doctor_notices_a_fault_in_the_kernels_of_rarer_ops(compiler, sound, spoilt, problem):
    text = (Path(gpudata.backends.cuda.__file__).parent / "launcher.py").read_text()
    with emulated(rewritten=(f"{PACKAGE}.launcher", ast.parse(text.replace(sound, spoilt)))):
        code, text = doctor()
    assert code == 1
    assert f"ops: {problem}" in text


def test_doctor_is_content_without_a_gpu_but_not_with_a_broken_one(checked):
    checked.patch.setattr(stand_in.RawModule, "get_function", fail)
    code, text = doctor()
    assert code == 1
    assert "failed its self-check: it is broken" in text
    no_driver(checked.patch)
    code, text = doctor()
    assert code == 0
    assert "there is no NVIDIA driver" in text


def test_doctor_tries_the_jpeg_engines_alone(libraries: None, checked: Machine) -> None:
    checked.codec.has_engines = False
    code, text = doctor()
    assert code == 0
    assert 'decode="gpu": passed its self-check' in text
    assert "JPEG engines: they do not decode" in text
    assert "libnvcuvid.so.1" in text
