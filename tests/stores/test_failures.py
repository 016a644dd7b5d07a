"""Whatever a store does, the result is the right data or a clear error."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import gpudata as gd
from gpudata.datasets.files import opened_sources
from gpudata.loader import engine_of
from indexers.base import tasks
from indexers.base.errors import Unavailable
from indexers.storage.remote import requests
from tests.gpudata_cli.conftest import run  # noqa: F401
from tests.makers import faults
from tests.makers.decoding import encode, noise
from tests.makers.fits import plain
from tests.stores.reading import numbers, own_caches, put, reads, shard  # noqa: F401
from tests.stores.servers import KEY_ID, SECRET

ALL = list(range(12))
DATA = {"method": "GET", "path": r"\.tfrecord"}


@pytest.fixture(params=["s3", "http"])
def url(request, place):
    place.write("a.tfrecord", shard(ALL, 10_000))
    return f"{getattr(place, request.param)}/a.tfrecord"


PASSING = {
    "ignored range": lambda proxy: proxy.ignore_range(**DATA),
    "short reply": lambda proxy: proxy.cut(after=0, times=2, **DATA),
    "half a reply": lambda proxy: proxy.cut(times=2, **DATA),
    "503": lambda proxy: proxy.answer(503, times=2, **DATA),
    "429": lambda proxy: proxy.answer(429, times=2, **DATA),
    "dropped": lambda proxy: proxy.drop(times=2, **DATA),
}


@pytest.mark.parametrize("name", PASSING)
def test_a_fault_that_can_be_overcome_gives_the_right_data(url, proxy, name):
    while_indexing = PASSING[name](proxy)
    dataset = gd.open(url)
    proxy.reset()
    while_reading = PASSING[name](proxy)
    assert sorted(numbers(dataset, shuffle=True)) == ALL
    assert while_indexing.hits
    assert while_reading.hits


LASTING = {
    r"cannot be read: access is denied \(HTTP 403\)": lambda proxy: proxy.answer(403, **DATA),
    r"each of 3 attempts \(HTTP 500\)": lambda proxy: proxy.answer(500, **DATA),
    "each of 3 attempts": lambda proxy: proxy.cut(**DATA),
}


@pytest.mark.parametrize("message", LASTING)
def test_a_lasting_fault_is_an_error_that_is_never_skipped(url, proxy, message):
    dataset = gd.open(url)
    LASTING[message](proxy)
    for on_error in ("skip", "replace"):
        with pytest.raises(Unavailable, match=message) as caught:
            numbers(dataset, on_error=on_error)
        assert caught.value.path == url


def test_an_outage_is_an_error_and_reading_goes_on_after_it(url, proxy):
    dataset = gd.open(url, ["n"])
    with gd.Loader(dataset, batch_size=4) as loader, proxy.down():
        for action in (lambda: dataset[0], lambda: gd.open(url, on_error="skip"), loader.state_dict):
            with pytest.raises(Unavailable, match="each of 3 attempts"):
                action()
    assert numbers(dataset) == ALL


def test_closing_a_loader_ends_its_threads_while_the_store_is_silent(url, proxy):
    before = set(threading.enumerate())
    with gd.Loader(gd.open(url, ["n"]), batch_size=1) as loader:
        fault, deadline = proxy.hang(**DATA), time.monotonic() + 10
        engine_of(loader).pipeline.workers.submit(lambda: loader.dataset[0])
        while not fault.hits and time.monotonic() < deadline:
            time.sleep(0.01)
    assert fault.hits
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "gpudata"]


def test_silence_times_out(place, proxy, monkeypatch):
    monkeypatch.setenv("GPUDATA_STORE_TIMEOUT", "1")
    place.write("a.tfrecord", shard(ALL))
    fault = proxy.hang(times=1, **DATA)
    assert (numbers(gd.open(place.s3)), fault.hits) == (ALL, 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tfrecord", shard(ALL, 10_000)),
        ("a.fits", plain(noise(200, 200)) + plain(noise(9, 9), name="B")),
        ("a.tiff", encode(noise(200, 200, 3), "TIFF", compression="tiff_lzw")),
        ("a.npz", faults.npz(noise(200, 200))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_outage_in_the_middle_of_a_scan_is_not_taken_for_damage(place, proxy, name, content):
    place.write(name, content)
    proxy.answer(503, method="GET", path=name, skip=1)
    with pytest.raises(Unavailable, match="HTTP 503"):
        gd.open(place.s3, on_error="skip")
    proxy.reset()
    assert opened_sources(gd.open(place.s3))[0].scanned == 1


@pytest.mark.parametrize(
    "command", ["index --verify", "inspect --on-error skip", "export --to npy --out o --on-error skip"]
)
def test_commands_report_an_outage_as_such(place, proxy, run, command):  # noqa: F811
    put(place, faults.shards())
    run("index", place.s3)
    proxy.answer(503, method="GET", path="train-1-of")
    result = run(*command.split(), place.s3 + "/train-1*" * ("inspect" in command), "--json", code=1)
    assert "HTTP 503" in result.record["error"]["cause"]


def test_a_large_file_on_a_server_that_ignores_range_is_refused(url, proxy, monkeypatch):
    monkeypatch.setenv("GPUDATA_MAX_UNRANGED_BYTES", "50000")
    proxy.ignore_range(**DATA)
    with pytest.raises(Unavailable, match="ignores Range"):
        gd.open(url, on_error="skip")


def test_what_is_not_there_or_not_allowed_is_named(place, private_place):
    private_place.write("a", shard(ALL))
    place.write("notes/README.md", b"words")
    for source, message in [
        (f"{place.s3}/missing", "no such object"),
        (f"{place.http}/missing", "no such object"),
        ("s3://no-such-bucket/data/", "no such object"),
        (f"{place.s3}/notes", "holds no data files"),
        (f"{place.s3}/notes/*.npy", "no data file matches"),
        (f"{private_place.http}/a", "access is denied"),
        (f"{private_place.s3}/a?versionId=1", "cannot name a version"),
        ("http://127.0.0.1:99999/a", "the request failed"),
        ("ftp://127.0.0.1/a", "ftp:// URLs are not supported"),
    ]:
        with pytest.raises(gd.DataError, match=message) as caught:
            gd.open(source)
        assert caught.value.path.rstrip("/") == source.rstrip("/")


def test_a_replaced_object_is_an_error_until_it_is_indexed_again(url, place):
    dataset = gd.open(url)
    place.write("a.tfrecord", shard(range(12, 24), 10_000))  # of the same size
    with pytest.raises(Unavailable, match="changed after it was indexed"):
        numbers(dataset, on_error="skip")
    dataset = gd.open(url)
    assert numbers(dataset) == list(range(12, 24))
    place.write("a.tfrecord", shard([1]))
    with pytest.raises(Unavailable, match="changed after it was indexed"):
        dataset[11]
    place.remove("a.tfrecord")
    with pytest.raises(gd.DataError, match="no such object"):
        dataset[0]


def test_damage_is_still_skipped(place):
    place.write("a", faults.flipped(shard(ALL), len(shard(range(5))) + 50))
    with pytest.warns(gd.DataWarning, match=f"{place.s3}/a, record 5"):
        assert numbers(gd.open(place.s3), on_error="skip") == [n for n in ALL if n != 5]


def test_a_bucket_that_takes_no_signed_urls_is_read_by_the_s3_client(private_place, proxy, monkeypatch):
    requests._system.cache_clear()
    private_place.write("a.tfrecord", shard(ALL))
    fault = proxy.answer(400, path="X-Amz-Signature")
    try:
        dataset, tried = gd.open(private_place.s3), fault.hits
        assert numbers(dataset) == ALL
        assert fault.hits == tried > 0
        private_place.write("a.tfrecord", shard(ALL[::-1]))
        with pytest.raises(Unavailable, match="changed after it was indexed"):
            dataset[0]
    finally:
        requests._system.cache_clear()


@pytest.mark.parametrize(
    ("scheme", "module", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("https", "aiohttp", "https")]
)
def test_a_missing_extra_says_what_to_install(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    requests._system.cache_clear()
    with pytest.raises(gd.DataError, match=rf"gpudata\[{extra}\]: .* pip install"):
        gd.open(f"{scheme}://127.0.0.1/a")


def test_each_page_of_a_listing_has_its_own_attempts(place, proxy, monkeypatch):
    put(place, {str(number): shard([number]) for number in range(5)})
    system, _ = requests.filesystem(place.s3)
    call = system._call_s3

    def in_small_pages(method, **options):
        return call(method, **options | ({"MaxKeys": 1} if method == "list_objects_v2" else {}))

    monkeypatch.setitem(vars(system), "_call_s3", in_small_pages)
    planted = [proxy.answer(500, path="continuation-token", skip=skip, times=1) for skip in (1, 2, 3)]
    assert numbers(gd.open(place.s3 + "/")) == list(range(5))
    assert all(fault.hits for fault in planted)
    assert sum("list-type" in request.path for request in proxy.requests) <= 6 + len(planted)


def test_a_file_of_keys_that_is_rewritten_is_read_again(private_place, tmp_path, monkeypatch):
    private_place.write("a", shard(ALL))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys := tmp_path / "keys"))
    keys.write_text(f"[default]\naws_access_key_id={KEY_ID}\naws_secret_access_key=expired")
    os.utime(keys, (1e9, 1e9))
    with pytest.raises(Unavailable, match="access is denied"):
        gd.open(private_place.s3)
    keys.write_text(keys.read_text().replace("expired", SECRET))
    assert numbers(gd.open(private_place.s3)) == ALL


@pytest.mark.parametrize("silent", ["scan", "scan and index", "index"])
def test_ctrl_c_ends_an_opening_that_waits_for_a_silent_store(place, proxy, monkeypatch, silent):
    monkeypatch.setenv("GPUDATA_STORE_TIMEOUT", "600")
    monkeypatch.setattr(tasks, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr("indexers.storage.remote.objects.GRACE_SECONDS", 0.1)
    put(place, {"data/a/a.tfrecord": shard(ALL), "data/b/b.tfrecord": shard(ALL)})
    fault = proxy.hang(method="PUT") if silent == "index" else proxy.hang(path=r"b\.tfrecord")
    if silent == "scan and index":
        proxy.hang(method="PUT")

    def interrupt():
        deadline = time.monotonic() + 30
        while not (fault.hits and any(r.nbytes for r in reads(proxy, "a.tfrecord"))) and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)  # for the other shard's scan to end, so that there is something to save
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            gd.open(f"{place.s3}/data", index_dir=f"{place.s3}/index")
    finally:
        signal.signal(signal.SIGINT, before)
    assert not [one for one in threading.enumerate() if one.name.startswith(("gpudata-index", "gpudata-request"))]


def test_python_ends_while_a_loaders_thread_waits_for_a_store():
    code = """
import threading
from indexers.storage.remote.requests import in_threads
waiting = threading.Event()
def request(_):
    waiting.set(), threading.Event().wait()
threading.Thread(target=in_threads, args=(request, [1, 2]), daemon=True).start()
waiting.wait()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_a_fork_does_not_inherit_a_held_lock():
    code = """
import os, signal
from indexers.storage.remote import requests
def forking(*_):
    requests._system = lambda *_: None
    if not os.fork():
        signal.alarm(20)
        requests.web_system()
        os._exit(0)
requests._system = forking
requests.web_system()
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
