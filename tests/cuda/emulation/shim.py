"""The kernels' own source, built for the host and kept by its hash."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from gpudata.backends.cuda.sources import KERNELS, source

SANITISED = "GPUDATA_TEST_SANITISED"  # set in a process that has ASan's library preloaded

_FLAGS = ["-std=c++17", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-Wno-unknown-pragmas"]
_WATCHING = ["-O1", "-fno-inline-functions", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
_SANITISING = ["-O0", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def cached(stem, suffix, *inputs):
    """Where to keep what is made from these inputs."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    return user_cache_path("gpudata-tests", ensure_exists=True) / f"{stem}-{digest}{suffix}"


def build(sanitised):
    files = tuple(dict.fromkeys(name for names in KERNELS.values() for name in names))
    exports = [f"EXPORT({number}, {name})" for number, name in enumerate(KERNELS)]
    text = "\n".join([Path(__file__).with_name("shim.h").read_text(), source(files), *exports])
    flags = _FLAGS + (_SANITISING if sanitised else _WATCHING)
    library = cached("kernels", ".so", text, flags, subprocess.check_output(["g++", "--version"]))
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            subprocess.run(
                ["g++", *flags, "-xc++", "-c", "-", "-o", "k.o"], input=text.encode(), cwd=folder, check=True
            )
            subprocess.run(
                ["g++", "-shared", *(flags if sanitised else ()), "k.o", "-o", "k.so"], cwd=folder, check=True
            )
            os.replace(Path(folder, "k.so"), library)
    return library


@functools.cache
def _library():
    return ctypes.CDLL(str(build(SANITISED in os.environ)))


def kernel(name):
    """Its launcher, and a letter for each of its parameters."""
    number = list(KERNELS).index(name)
    launch, kinds = _library()[f"launch_{number}"], _library()[f"kinds_{number}"]
    launch.argtypes, launch.restype = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2, ctypes.c_int64
    kinds.restype = ctypes.c_char_p
    return launch, kinds().decode()
