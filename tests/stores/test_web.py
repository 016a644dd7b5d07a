"""A plain web server, and the credentials that URLs carry."""

import gzip
import json
import logging
import os
import pickle
import subprocess
import sys
import traceback

import numpy as np
import pytest

import gpudata as gd
from indexers.storage import urls
from indexers.storage.urls import for_workers, name_of
from tests.gpudata_cli.conftest import run  # noqa: F401
from tests.makers import faults
from tests.makers.web import (
    PASSWORD,
    Handler,
    fresh_process,  # noqa: F401
    serving,
    site,  # noqa: F401
)
from tests.stores.reading import assert_same, numbers, own_caches, shard  # noqa: F401
from tests.stores.servers import KEY_ID, SECRET

# ruff: noqa: F811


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


def answering(reply):
    """A server whose `reply(path, first, end)` gives a status, headers and a body."""

    class Answering(Handler):
        def do_GET(self):
            first, last = map(int, self.headers["Range"][6:].split("-"))
            status, headers, body = reply(self.path, first, last + 1)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    return serving(Answering)


def ranged(whole, first, end):
    return 206, {"Content-Range": f"bytes {first}-{min(end, len(whole)) - 1}/{len(whole)}"}, whole[first:end]


def test_every_link_of_a_page_counts():
    links = """<![odd]><a href="it's">, <a href="Ol&#39;"> <a class=x href=bare> <A HREF='get?download=1'>
        <a href="?C=N;O=D"> <a href="#top"> <a href="../"> <a href="deep"> <!-- <a href="gone"> -->"""
    site = {"/d/": links.encode(), "/d/deep/": b"<a href=/d/deep/a%20b>"}
    site |= {f"/d/{name}": shard([n]) for n, name in enumerate(["Ol'", "bare", "deep/a%20b", "get", "it's"])}

    def reply(path, first, end):
        path = path.removesuffix("?sig=1")
        if path + "/" in site:
            return 301, {"Location": path + "/"}, b""
        return ranged(site[path], first, min(end, first + 50)) if path in site else (404, {}, b"")

    with answering(reply) as host:
        for source in ("d/", "d/?sig=1"):
            assert numbers(gd.open(f"http://{host}/{source}")) == list(range(5))


@pytest.mark.parametrize("key", ["token", "sku", "st", "policy"])
def test_a_query_that_chooses_the_file_is_no_signature(key):
    with answering(
        lambda path, *span: ranged(shard([int(path[-1])]), *span) if "?" in path else (404, {}, b"")
    ) as host:
        assert numbers(gd.open([f"http://{host}/get?{key}={number}" for number in (1, 2)])) == [1, 2]


def test_queries_keep_their_own_names():
    assert name_of("https://host/get?id=50546") != name_of("https://host/get?id=108180")  # alike in 32 bits


def test_a_server_that_sends_a_file_under_any_name():
    with answering(lambda path, *span: ranged(faults.npy(faults.pixels(1)), *span)) as host:
        assert len(gd.open(f"http://{host}/files/7/a.npy")) == 1


def test_a_range_that_was_compressed_on_its_way_is_not_taken_for_data():
    whole = faults.npy(np.random.default_rng(0).integers(0, 256, (200, 200), np.uint8))

    def reply(path, first, end):
        status, headers, body = ranged(whole, first, end) if path == "/a.npy" else (404, {}, b"")
        if len(body) > 20_000:
            headers["Content-Encoding"], body = "gzip", gzip.compress(body)
        return status, headers, body

    with answering(reply) as host, pytest.raises(gd.DataError, match="longer than the range"):
        gd.open(f"http://{host}/a.npy")[0]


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
        ("https://host/a.npy?sp=r&se=2030&sv=1&sr=b&skoid=7&sig=S", "https://host/a.npy"),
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


def test_credentials_are_kept_out_of_everything(site, private_place, proxy, tmp_path, run, caplog, monkeypatch):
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

    shown.append(str(pickle.dumps(dataset)))
    with for_workers():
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


def test_a_url_that_is_signed_again_keeps_its_index(private_place, run):
    private_place.write("a", shard([1]))
    urls = [private_place.files.sign(f"{private_place.key}/a", seconds) for seconds in (100, 200)]
    assert [run("index", url, "--json").record["scanned_files"] for url in urls] == [1, 0]


def test_local_work_imports_nothing_of_stores(tmp_path):
    (tmp_path / "a.npy").write_bytes(faults.npy(faults.pixels(1)))
    code = "import sys, gpudata as gd, gpudata_cli.index; gd.open(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.npy"], text=True).split()
    assert "indexers.formats.npy" in modules
    assert {"fsspec", "aiohttp", "s3fs", "distributed"}.isdisjoint(modules)
