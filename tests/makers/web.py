"""A web server on loopback, with and without a password."""

import base64
import contextlib
import functools
import http.server
import threading

import pytest

from indexers.storage import urls
from tests.makers import faults
from tests.stores.servers import LOOPBACK

PASSWORD = "hunter2hunter2"


class Handler(http.server.SimpleHTTPRequestHandler):
    """Python's own server: it ignores Range, has no ETags, and shows folders as pages. This one wants a password."""

    def do_GET(self):
        if self.headers["Authorization"] != "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode():
            return self.send_error(401)
        return super().do_GET()

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients hang up once they have their range."""


@contextlib.contextmanager
def serving(handler):
    with Server((LOOPBACK, 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(urls, "_addresses", {})
    monkeypatch.setenv("NO_PROXY", "*")


@pytest.fixture
def site(tmp_path):
    for number, folder in enumerate(["cat", "cat", "hot dög", "hot dög"]):
        faults.write(tmp_path / "site" / "pets" / folder, {f"{number}%.jpg": faults.jpeg(number), "notes.txt": b"."})
    with serving(functools.partial(Handler, directory=tmp_path / "site")) as host:
        yield f"http://me:{PASSWORD}@{host}"
