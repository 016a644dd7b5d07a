"""A plain web server, and the credentials that URLs carry."""

import base64
import contextlib
import functools
import http.server
import json
import logging
import os
import pickle
import subprocess
import sys
import threading
import traceback

import pytest

import gpudata as gd
from indexers.remote import name_of, urls
from tests.gpudata_cli.conftest import run  # noqa: F401
from tests.makers import faults
from tests.stores.reading import assert_same, numbers, own_caches, shard  # noqa: F401
from tests.stores.servers import KEY_ID, LOOPBACK, SECRET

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


@pytest.mark.parametrize("source", ["pets", "pets/", "pets/*/*.jpg", "pets/cat/[01]*"])
def test_pages_of_links_are_folders(site, tmp_path, source):
    assert_same(gd.open(f"{site}/{source}"), gd.open(f"{tmp_path}/site/{source}"))


def test_without_an_etag_the_time_tells_a_change(site, tmp_path):
    (path := tmp_path / "site" / "a").write_bytes(shard([1]))
    dataset = gd.open(f"{site}/a")
    path.write_bytes(shard([2]))
    os.utime(path, (1e9, 1e9))
    with pytest.raises(gd.DataError, match="changed after"):
        dataset[0]
    assert numbers(gd.open(f"{site}/a")) == [2]


def test_a_server_that_sends_small_ranges_and_answers_all_else_with_a_page():
    shards = {"/get?id=1": shard(range(4)), "/get?id=2": shard(range(4, 8))}

    class Stingy(Handler):
        def do_GET(self):
            body = whole = shards.get(self.path, b"<!DOCTYPE html><p>Welcome")
            self.send_response(206 if self.path in shards else 200)
            if self.path in shards:
                first = int(self.headers["Range"][6:].partition("-")[0])
                body = whole[first : first + 100]
                self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(whole)}")
            self.end_headers()
            self.wfile.write(body)

    with serving(Stingy) as host:
        assert numbers(gd.open([f"http://{host}{path}" for path in shards])) == list(range(8))


def test_a_loop_of_links_ends(site, tmp_path):
    (tmp_path / "site" / "pets" / "loop").symlink_to(".")
    with pytest.raises(gd.DataError, match="go deeper than 16"):
        gd.open(f"{site}/pets/")


def test_https_checks_the_certificate(place, tls_proxy, certificate):
    place.write("a", shard(range(3)))
    url = f"{tls_proxy.url}/{place.key}/a"
    with pytest.raises(gd.DataError, match="certificate"):
        gd.open(url)
    command = [sys.executable, "-m", "gpudata_cli", "index", url, "--json"]
    done = subprocess.run(command, env=os.environ | {"SSL_CERT_FILE": str(certificate)}, capture_output=True)
    assert json.loads(done.stdout)["samples"] == 3


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://me:p@ss@host:8/a.npy", "https://host:8/a.npy"),
        ("https://host:8/a@b.npy", "https://host:8/a@b.npy"),
        ("HTTPS://host/a.npy?X-Amz-Credential=K&X-Amz-Signature=S", "https://host/a.npy"),
        ("s3://KEY:se/cret@bucket/a", "s3://bucket/a"),
        ("s3://bucket/train-?/year=2020", "s3://bucket/train-?/year=2020"),
        ("https://me:p#ss@host/a", "https://host/a"),
        ("folder/a?b", "folder/a?b"),
    ],
)
def test_names(url, name):
    assert name_of(url) == name_of(name) == name


def test_text_loses_its_credentials():
    assert urls.scrub("url='https://me:it's@host/a?sig=1', then s3://b/k") == "url='https://host/a', then s3://b/k"


def test_credentials_are_kept_out_of_everything(site, private_place, proxy, tmp_path, run, caplog, monkeypatch):  # noqa: F811
    caplog.set_level(logging.DEBUG, "fsspec")
    private_place.write("b.tfrecord", shard([1]))
    (tmp_path / "site" / "a.tfrecord").write_bytes(shard([0]))
    signed = private_place.files.sign(f"{private_place.key}/b.tfrecord")
    sources = [f"{site}/a.tfrecord", signed, f"{private_place.s3}/b.tfrecord"]
    secrets = [PASSWORD, KEY_ID, SECRET, signed.partition("Signature=")[2][:12]]
    monkeypatch.setenv("GPUDATA_DISK_CACHE", "1MB")

    dataset = gd.open(sources)
    with gd.Loader(dataset, batch_size=1) as loader:
        shown = [repr(dataset), repr(loader), repr(loader.state_dict())]
    (tmp_path / "c.toml").write_text(f"source = {json.dumps(sources)}")
    for command in ("index --verify", "inspect", "export --to tfrecord --out out --overwrite"):
        shown += [run(*command.split(), *sources).output, run(*command.split(), "--config", "c.toml", "--json").output]
    (tmp_path / "c.toml").write_text(f'source = "{sources[0]}" oops')
    shown.append(run("index", "--config", "c.toml", code=2).output)
    shown.append(run("index", sources[0], f"b={sources[1]}", "--debug", code=2).output)
    (tmp_path / "c.toml").unlink()

    pickled = pickle.dumps(dataset)
    urls._addresses.clear()
    assert numbers(pickle.loads(pickled)) == [0, 1, 1]

    with proxy.down():
        for failing in (
            f"{site}/missing",
            f"{site}/no/*.npy",
            signed.replace("b.tf", "c.tf"),
            sources[2],
            f"s3://{KEY_ID}:{SECRET}@b/a",
        ):
            shown.append(run("index", failing, "--debug", "--json", code=1).output)
            with pytest.raises(gd.DataError) as caught:
                gd.open(failing)
            shown += traceback.format_exception(caught.value)
    shown += [f"{path} {path.read_bytes()}" for path in tmp_path.rglob("*") if path.is_file()] + [caplog.text]
    assert [text for text in shown if any(secret in text for secret in secrets)] == []


def test_a_url_that_is_signed_again_keeps_its_index(private_place, run):  # noqa: F811
    private_place.write("a", shard([1]))
    urls = [private_place.files.sign(f"{private_place.key}/a", seconds) for seconds in (100, 200)]
    assert [run("index", url, "--json").record["scanned_files"] for url in urls] == [1, 0]


def test_local_work_imports_nothing_of_stores(tmp_path):
    (tmp_path / "a.npy").write_bytes(faults.npy(faults.pixels(1)))
    code = "import sys, gpudata as gd, gpudata_cli.index; gd.open(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.npy"], text=True).split()
    assert "indexers.npy" in modules
    assert {"fsspec", "aiohttp", "s3fs", "distributed"}.isdisjoint(modules)
