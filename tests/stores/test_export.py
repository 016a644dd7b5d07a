"""Exports to a real S3 server."""

import json
import os
import tempfile
import threading

import numpy as np
import pytest
from click.testing import CliRunner

import gpudata as gd
from gpudata.exporting.job import ExportJob
from gpudata_cli.main import main
from indexers.storage.remote import folder as bucket
from indexers.storage.remote.folder import RemoteFolder
from tests.makers.batches import noise
from tests.makers.exports import assert_same, contents, frames, pets
from tests.stores.reading import shard
from tests.stores.servers import KEY_ID, SECRET

SHARDS = {"to": "tfrecord", "shard_size": 2}
MARKER = "gpudata-unfinished.json"


class Stop(BaseException):
    pass


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("GPUDATA_STORE_ATTEMPTS", "2")


def numbers(count=6, first=0):
    return gd.arrays({"n": np.arange(count) + first})


def locally(tmp_path, *arguments, **options):
    gd.export(arguments[0], tmp_path / "local", *arguments[1:], **options)
    return contents(tmp_path / "local")


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (pets, {"to": "tfrecord", "shard_size": 4, "compress": "gzip"}),
        (pets, {"to": "npy", "stack": True, "shard_size": 4}),
        (pets, {"to": "images"}),
        (pets, {"to": "zarr", "shard_size": 4}),
        (pets, {"to": "webdataset", "shard_size": 4}),
        (pets, {"to": "parquet", "shard_size": 4}),
        (frames, {"to": "fits"}),
        (frames, {"to": "npy"}),
    ],
)
def test_a_bucket_gets_the_bytes_that_a_folder_gets(tmp_path, private_place, make, options):
    source = make(tmp_path / "in")
    summary = gd.export(source, private_place.s3 + "/", verify=True, **options)
    assert (summary.out, summary.verified) == (private_place.s3, True)
    assert private_place.contents() == locally(tmp_path, source, **options)
    assert_same(exported := gd.open(private_place.s3), gd.open(tmp_path / "local"))
    if make is frames:
        assert len(exported.where("EXPTIME > 0")) == 2


def test_the_command_from_a_url_to_a_url(tmp_path, place, private_place, proxy):
    frames(tmp_path / "in")
    place.upload(tmp_path / "in")
    source = place.http.replace("://", "://someone:hunter22@") + "/sun-1.fits"
    out, idx = private_place / "out", private_place / "idx"
    command = ["export", place.s3, source, "--to", "tfrecord", "--out", out.s3, "--idx", idx.s3]
    proxy.ignore_range(path="sun-1", method="GET")  # which drops the password too: this server knows no such user
    assert "Would write 4 samples" in CliRunner().invoke(main, [*command, "--dry-run"]).output
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}
    result = CliRunner().invoke(main, [*command, "--verify", "--json"])
    assert json.loads(result.stdout)["samples"] == 4
    assert idx.read("data-00000-of-00001.tfrecord.idx").count(b"\n") == 4
    for text in [result.output.encode(), *private_place.contents().values()]:
        assert not any(secret.encode() in text for secret in (KEY_ID, SECRET, "hunter22"))
    with pytest.raises(ValueError, match="index of other records"):
        gd.export(numbers(), (private_place / "other").s3, to="tfrecord", idx=idx.s3)


def test_a_stop_at_any_change_shows_no_part_of_an_export_and_is_resumed(tmp_path, place, monkeypatch):
    new, options = numbers(2), SHARDS
    unbroken, each, left = locally(tmp_path, new, **options), RemoteFolder._each, [0]

    def counted(self, names, doing, request):
        left[0] -= bool(names) and doing not in ("read", "listed")
        if left[0] < 0:
            raise Stop
        return each(self, names, doing, request)

    for steps in range(1, 100):
        out, left[0] = place / str(steps), steps
        with monkeypatch.context() as patch:
            patch.setattr(RemoteFolder, "_each", counted)
            try:
                gd.export(new, out.s3, threads=1, **options)
                break
            except Stop:
                pass
        for source in [out.s3, f"{out.s3}/*", *(f"{out.http}/{name}" for name in out.names() if "of-" in name)]:
            with pytest.raises(gd.DataError, match="unfinished"):
                gd.open(source, on_error="skip")
        gd.export(new, out.s3, **options)
        assert out.contents() == unbroken
    assert 5 < steps < 99


@pytest.mark.parametrize("fault", ["drop", "lose_reply", "cut", 503])
def test_a_passing_fault_in_every_kind_of_request_changes_nothing(tmp_path, place, proxy, fault):
    kinds = [("PUT", name) for name in (MARKER, "work/", "00001-of", "parts", "export.json")]
    kinds += [("GET", "list-type"), ("GET", "export.json"), ("GET", "00001-of"), ("POST", "delete"), ("DELETE", "")]
    plant = getattr(proxy, fault) if isinstance(fault, str) else lambda **which: proxy.answer(fault, **which)
    faults = [plant(method=method, path=path, times=1) for method, path in kinds]
    gd.export(numbers(), place.s3, verify=True, **SHARDS)
    assert all(fault.hits for fault in faults)
    assert place.contents() == locally(tmp_path, numbers(), **SHARDS)


def test_an_upload_that_the_store_got_tired_of_is_made_again(tmp_path, place, proxy):
    fault = proxy.answer(400, method="PUT", path="00001-of", times=1)
    gd.export(numbers(), place.s3, **SHARDS)
    assert (place.contents(), fault.hits) == (locally(tmp_path, numbers(), **SHARDS), 1)


@pytest.mark.parametrize(
    ("status", "cause"),
    [(403, "access is denied"), (404, "there is no such bucket"), (503, "the store failed on each")],
)
def test_a_lasting_fault_is_told_and_only_the_rest_is_uploaded(tmp_path, place, proxy, monkeypatch, status, cause):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    proxy.answer(status, method="PUT", path="00002-of")
    with pytest.raises(gd.DataError, match=rf"00002-of-00003\.tfrecord: cannot be written: {cause}.* goes on from"):
        gd.export(numbers(), place.s3, threads=1, on_error="skip", **SHARDS)
    assert not os.listdir(scratch)
    proxy.reset()
    assert gd.export(numbers(), place.s3, on_error="skip", **SHARDS).resumed == 4
    assert sum(request.method == "PUT" and "-of-" in request.path for request in proxy.requests) == 1
    assert place.contents() == locally(tmp_path, numbers(), on_error="skip", **SHARDS)


def test_an_outage_is_told_and_its_samples_are_not_skipped(tmp_path, place, proxy):
    frames(tmp_path / "in")
    place.upload(tmp_path / "in")
    source = gd.open(place.s3)
    with proxy.down(), pytest.raises(gd.DataError, match="cannot be listed: the store failed"):
        gd.export(numbers(), (place / "out").s3, to="npy")
    proxy.answer(503, path="sun-1")
    with pytest.raises(gd.DataError, match=r"sun-1\.fits: cannot be read: the store failed"):
        gd.export(source, tmp_path / "out", to="npy", on_error="skip")


def test_an_interrupt_does_not_wait_for_a_silent_store(place, proxy, monkeypatch):
    monkeypatch.setenv("GPUDATA_STORE_TIMEOUT", "3600")
    silence = proxy.hang(method="PUT", path="-of-")

    def progress(_stage, _done, _total):
        if silence.hits:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gd.export(numbers(), place.s3, progress=progress, **SHARDS)
    assert MARKER in place.names()


def test_nor_for_a_silent_source_that_helper_threads_read(tmp_path, place, proxy, monkeypatch):
    monkeypatch.setenv("GPUDATA_STORE_TIMEOUT", "3600")
    place.write("a", shard(range(4)))
    source, silences = gd.open(place.s3), []

    def going_silent(_stage, _done, _total):
        if silences and silences[0].hits:
            raise KeyboardInterrupt

    monkeypatch.setattr(
        ExportJob, "write", lambda *all, write=ExportJob.write: (silences.append(proxy.hang()), write(*all))[1]
    )
    with pytest.raises(KeyboardInterrupt):
        gd.export(source, tmp_path / "out", to="tfrecord", threads=4, progress=going_silent)


def test_a_large_shard_goes_up_in_pieces(tmp_path, place, proxy, monkeypatch):
    monkeypatch.setattr(bucket, "_PIECE_BYTES", 5 * 2**20)
    source, options = gd.arrays({"x": noise((3, 2**20), np.float32)}), {"to": "npy", "stack": True}
    proxy.answer(500, path="partNumber=2", times=1)
    gd.export(source, place.s3, verify=True, **options)
    assert max(int(request.headers.get("content-length", 0)) for request in proxy.requests) == 5 * 2**20
    assert place.contents() == locally(tmp_path, source, **options)


def test_a_file_costs_one_upload_and_no_question(place, proxy):
    gd.export(numbers(64), place.s3, to="npy", batch_size=32)
    writing = proxy.requests[: next(at for at, request in enumerate(proxy.requests) if request.method == "DELETE")]
    assert [request.method for request in writing if ".npy" in request.path] == ["PUT"] * 64
    assert len(writing) < 64 + 32


def test_overwrite_removes_only_what_an_export_wrote(tmp_path, place):
    place.write("a1.npy", b"mine")
    with pytest.raises(ValueError, match=r"not empty: it holds a1\.npy"):
        gd.export(numbers(), place.s3, to="npy")
    for name in ("a[1]", "a*", "é #+%41"):
        np.save(tmp_path / name, noise((2, 2)))
    gd.export(tmp_path, place.s3, to="npy", overwrite=True, verify=True)
    assert gd.export(tmp_path, place.s3, to="npy").resumed == 3
    with pytest.raises(ValueError, match="an export of other data"):
        gd.export(numbers(1), place.s3, to="fits")
    gd.export(numbers(1), place.s3, to="fits", overwrite=True)
    assert place.names() == ["000000.fits", "a1.npy", "gpudata-export.json", "gpudata-parts.jsonl"]
    place.write("000000.npy", b"mine too")
    for _ in range(2):
        with pytest.raises(ValueError, match="in the way"):
            gd.export(numbers(1), place.s3, to="npy", overwrite=True)
    assert place.read("000000.npy") == b"mine too"


def test_overwrite_does_not_take_an_object_that_may_not_be_read_for_absent(place, proxy):
    place.write("000000.npy", b"mine, and archived")
    proxy.answer(403, method="GET", path=r"000000\.npy")
    with pytest.raises(ValueError, match=r"000000\.npy is in the way"):
        gd.export(numbers(1), place.s3, to="npy", overwrite=True)
    assert place.read("000000.npy") == b"mine, and archived"


def test_places_that_are_refused(tmp_path, place):
    frames(tmp_path / "in")
    (place / "in").upload(tmp_path / "in")
    gd.export(numbers(1), f"{place.s3}/done", to="npy")
    before = place.names()
    for source, out, message in [
        ("in", f"{place.s3}/in", "holds the input"),
        ("in", f"{place.s3}/in/out", "lies in the input"),
        ("*/*.fits", f"{place.s3}/out", "lies in the input"),
        ("in", f"{place.s3}/done/more", "lies in the export"),
        ("done", f"{place.s3}/in/sun-0.fits", "is not a folder"),
        ("in", place.http.replace("://", "://me:hunter22@"), "cannot be written to"),
        ("in", place.s3.replace("://", "://me:hunter22@"), "cannot carry credentials"),
        ("in", "s3://", "cannot be written to"),
    ]:
        with pytest.raises((ValueError, gd.DataError), match=message) as error:
            gd.export(f"{place.s3}/{source}", out, to="fits", overwrite=True)
        assert "hunter22" not in str(error.value)
    assert place.names() == before


def test_verify_finds_a_changed_object(tmp_path, place):
    gd.export(numbers(), place.s3, to="npy")
    place.write("000004.npy", place.read("000003.npy"))
    with pytest.raises(gd.DataError, match=r"000004\.npy: .*checksum"):
        gd.export(numbers(), place.s3, to="npy", verify=True)


@pytest.mark.parametrize("same", [True, False])
def test_an_upload_that_lands_after_another_run_has_finished(tmp_path, place, monkeypatch, same):
    other, put, first = numbers(2, first=0 if same else 10), RemoteFolder.put, threading.Lock()

    def late(self, outputs):
        if "-of-" in min(outputs) and first.acquire(blocking=False):
            gd.export(other, place.s3, overwrite=True, **SHARDS)
        put(self, outputs)

    monkeypatch.setattr(RemoteFolder, "put", late)
    if same:
        gd.export(numbers(2), place.s3, **SHARDS)
        assert place.contents() == locally(tmp_path, other, **SHARDS)
    else:
        with pytest.raises(ValueError, match="another export has taken over"):
            gd.export(numbers(2), place.s3, **SHARDS)
        with pytest.raises(gd.DataError, match="00000-of-00001"):
            gd.open(place.s3)
