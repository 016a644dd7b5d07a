import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from indexers.base.background import compile_in_foreground

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
compile_in_foreground()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep indexes and sample data out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUDATA_INDEX_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def _folder_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def samples():
    """Public files with their right answers in expected.json."""
    return _folder_from("GPUDATA_SAMPLES")


@pytest.fixture(scope="session")
def photos():
    """A folder of real JPEG photographs."""
    return _folder_from("GPUDATA_PHOTOS")
