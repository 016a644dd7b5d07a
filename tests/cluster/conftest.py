import pytest

from gpudata.runtime.cluster import connect
from tests.cluster.nodes import Nodes


@pytest.fixture(scope="session")
def nodes(private_cache):
    """A scheduler at `nodes.address`, and two workers."""
    with Nodes() as running:
        yield running


@pytest.fixture
def executor(nodes):
    with connect(nodes.address) as connected:
        yield connected
