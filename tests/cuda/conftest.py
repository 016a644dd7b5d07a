import importlib.util
import os
import shutil

import pytest

from gpudata.backends.cuda.opening import NoGpu, find_driver
from tests.cuda.emulation.installing import emulated, fit_tightly
from tests.cuda.emulation.shim import SANITISED

REAL = pytest.param("gpu", marks=pytest.mark.gpu)


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture
def libraries():
    found = all(map(importlib.util.find_spec, ("cupy", "ml_dtypes", "nvidia", "nvidia.nvimgcodec")))
    require(found, "CuPy, ml_dtypes and nvImageCodec: pip install '.[cuda-test]'")


@pytest.fixture
def compiler():
    require(shutil.which("g++"), "g++")


@pytest.fixture
def machine(compiler):
    """`device="cuda"` is an emulated GPU for the length of the test."""
    with emulated() as machine:
        if SANITISED in os.environ:
            fit_tightly()
        yield machine


def _device(request):
    if request.param == "emulated":
        request.getfixturevalue("machine")
    elif request.param == "gpu":
        try:
            find_driver()
        except NoGpu as error:
            pytest.skip(str(error))
    return "cpu" if request.param == "cpu" else "cuda"


device = pytest.fixture(_device, params=["cpu", "emulated", REAL], name="device")
cuda = pytest.fixture(_device, params=["emulated", REAL], name="cuda")


def pytest_itemcollected(item):
    """Of this folder, `make test` has time only for the contract of the two back ends."""
    if item.path.name != "test_contract.py":
        item.add_marker(pytest.mark.slow)
