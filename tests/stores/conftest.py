import contextlib
import os
import ssl
import subprocess
import uuid
from dataclasses import dataclass
from typing import Any

import pytest

from tests.stores.proxy import Proxy
from tests.stores.servers import LOOPBACK, PRIVATE, PUBLIC, clients_use, find_weed, starting_s3_server

READY = pytest.StashKey()


@dataclass(frozen=True)
class Place:
    """An empty folder in a bucket. `s3` and `http` go through the proxy; the methods go straight to the server."""

    files: Any
    key: str
    proxy: Proxy

    @property
    def s3(self):
        return f"s3://{self.key}"

    @property
    def http(self):
        return f"{self.proxy.url}/{self.key}"

    def __truediv__(self, name):
        return Place(self.files, f"{self.key}/{name}", self.proxy)

    def write(self, name, data):
        self.files.pipe_file(f"{self.key}/{name}", data)

    def read(self, name):
        return self.files.cat_file(f"{self.key}/{name}")

    def remove(self, name):
        self.files.rm_file(f"{self.key}/{name}")

    def upload(self, folder):
        found = (path for path in folder.rglob("*") if path.is_file())
        self.files.pipe({f"{self.key}/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in found})

    def names(self):
        return sorted(key.removeprefix(f"{self.key}/") for key in self.files.find(self.key))

    def contents(self):
        return {name: self.read(name) for name in self.names()}


def started(config):
    if READY not in config.stash:
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        config.stash[READY] = stack.enter_context(starting_s3_server())
    return config.stash[READY]


def pytest_collection_finish(session):
    """The server warms up while other tests run."""
    if find_weed() and any("lasting_proxy" in item.fixturenames for item in session.items):
        started(session.config)


@pytest.fixture(scope="session")
def server(pytestconfig):
    if not find_weed():
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("SeaweedFS is needed: put `weed` on PATH, or name it in GPUDATA_WEED")
    return started(pytestconfig)()


@pytest.fixture(scope="session")
def direct(server):
    return server.filesystem()


@pytest.fixture(scope="session")
def lasting_proxy(server):
    """One for all tests, since clients are cached with their endpoint."""
    with Proxy(server.port) as running:
        yield running


@pytest.fixture
def proxy(lasting_proxy):
    """The proxy, without faults and with an empty log. `s3://` leads to it during the test."""
    lasting_proxy.reset()
    with clients_use(lasting_proxy.url):
        yield lasting_proxy
    lasting_proxy.reset()


@pytest.fixture
def place(direct, proxy):
    """A folder that anyone may read, so also over plain HTTP."""
    return Place(direct, f"{PUBLIC}/{uuid.uuid4().hex[:12]}", proxy)


@pytest.fixture
def private_place(direct, proxy):
    return Place(direct, f"{PRIVATE}/{uuid.uuid4().hex[:12]}", proxy)


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-made certificate for the loopback address. Its key lies beside it."""
    path = tmp_path_factory.mktemp("tls") / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=tests"
    rest = ["-addext", f"subjectAltName=IP:{LOOPBACK}", "-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([*request.split(), *rest], check=True, capture_output=True)
    return path


@pytest.fixture
def tls_proxy(server, proxy, certificate):
    """A second proxy, for `https://`. A process trusts it if it starts with SSL_CERT_FILE naming `certificate`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    with Proxy(server.port, tls=context) as running:
        yield running
