"""The kernels under the real compilers: NVRTC for four generations of GPU, and g++ with ASan and UBSan."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpudata.backends.cuda.sources import KERNELS, OPTIONS, source
from tests.cuda.emulation import shim


def compiler_log(text, names, options):
    """It is kept for as long as the source, the options and NVRTC stay the same."""
    from cupy.cuda import nvrtc

    if not (path := shim.cached("nvrtc", ".log", text, names, options, nvrtc.getVersion())).exists():
        program = nvrtc.createProgram(text, "kernels.cu", (), ())
        for name in names:
            nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        path.write_text(nvrtc.getProgramLog(program))
        nvrtc.destroyProgram(program)
    return path.read_text()


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("files", list(dict.fromkeys(KERNELS.values())), ids=lambda files: files[-1])
def test_every_kernel_compiles_and_stays_in_registers(libraries, files, architecture):
    names = [name for name in KERNELS if KERNELS[name] == files]
    log = compiler_log(source(files), names, [*OPTIONS, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"])
    assert log.count("Compiling entry function") == len(names)
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)) == {"0"}


def test_kernels_are_clean_under_asan_and_ubsan(libraries, compiler):
    """Each piece of device memory is an allocation of its own there, so a read of the next table or tile is seen."""
    shim.build(sanitised=True)
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {shim.SANITISED: "1", "LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}
    files = [
        str(Path(__file__).with_name(name)) for name in ("test_kernels.py", "test_stored.py", "test_jpeg_kernels.py")
    ]
    command = [sys.executable, "-m", "pytest", "-qsxrs", "-m", "not gpu", "-p", "no:cacheprovider", *files]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:3000]
    assert all("is not set" in reason for reason in re.findall("SKIPPED.*", result.stdout))  # such as GPUDATA_PHOTOS
