"""Changed or missing input is an error, and a shortage is no damage."""

import errno
import operator
import os
import pickle
import resource
import shutil
import warnings
import zipfile
import zlib
from contextlib import contextmanager
from unittest import mock

import duckdb
import numpy as np
import pytest
from astropy.io import fits

import gpudata as gd
from indexers.base.errors import Unavailable
from indexers.storage import compression, files
from indexers.storage.paths import file_set
from tests.makers.decoding import encode
from tests.makers.tfrecord import example, write_shard


def picture(value):
    return np.full((4, 4), value, np.uint8)


WRITERS = {
    "npy": lambda path, value: np.save(path, picture(value)),
    "fits": lambda path, value: fits.writeto(path, picture(value), overwrite=True),
    "bmp": lambda path, value: path.write_bytes(encode(picture(value), "BMP")),
    "tfrecord": lambda path, value: write_shard(path, [example({"n": [value]})]),
}


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture(params=["kept open", "opened for each read"])
def descriptors(request, monkeypatch):
    if request.param != "kept open":
        monkeypatch.setattr(files.FileSet, "_keep", lambda *_: False)


def rewrite(path, write):
    """In place, with the size and the mtime kept."""
    before = path.stat()
    write(new := path.parent.parent / path.name)
    assert new.stat().st_size == before.st_size
    path.write_bytes(new.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def epoch(dataset, **options):
    with gd.Loader(dataset, batch_size=2, **options) as loader:
        return [array.tolist() for batch in loader for array in batch.values()]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_rewrite_stops_a_run_but_a_new_mode_or_link_does_not(data, suffix, descriptors):
    first, second = paths = [data / f"{name}.{suffix}" for name in "ab"]
    for path in paths:
        WRITERS[suffix](path, 1)
    gd.open(data)
    dataset = gd.open(data)  # from the stored index
    before = epoch(dataset)
    first.chmod(first.stat().st_mode)
    os.link(second, data.parent / "link")
    assert epoch(dataset) == before
    rewrite(second, lambda path: WRITERS[suffix](path, 2))
    for read in (epoch, lambda same: same[1], lambda same: epoch(pickle.loads(pickle.dumps(same)))):
        with pytest.raises(gd.DataError, match=rf"b.{suffix}: the file changed"):
            read(dataset)
    assert epoch(gd.open(data)) != before


def test_a_rewrite_of_a_large_files_end_is_noticed(data):
    np.save(data / "a.npy", values := np.zeros(2**16))
    dataset, values[-1] = gd.open(data), 1
    rewrite(data / "a.npy", lambda path: np.save(path, values))
    with pytest.raises(gd.DataError, match="the file changed"):
        dataset[0]


def test_records_that_moved_are_noticed_wherever_they_lie(data):
    def write(path, sizes):
        write_shard(path, [bytes(size) for size in (2**15, *sizes, 2**15)])

    write(data / "shard", (5, 9))
    dataset = gd.open(data)
    rewrite(data / "shard", lambda path: write(path, (9, 5)))
    with pytest.raises(gd.DataError, match="the file changed"):
        dataset[0]


@pytest.mark.parametrize("read", [epoch, lambda dataset: dataset[1]["data"].tolist()])
def test_a_run_follows_a_folder_that_moves_but_no_file_that_vanishes(data, descriptors, read):
    for name in "ab":
        np.save(data / name, picture(1))
    expected, dataset = read(gd.open(data)), gd.open(data)
    data.rename(moved := data.with_name("moved"))
    (moved / "b.npy").chmod(0o600)
    assert read(dataset) == expected
    (moved / "b.npy").unlink()
    with pytest.raises(gd.DataError, match=r"data/b.npy: .*vanished"):
        read(dataset)


def shards(folder, numbers, total, name="train-{:05}-of-{:05}.npy"):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        np.save(folder / name.format(number, total), picture(number))
    return sorted(folder.iterdir())


@pytest.mark.parametrize(("numbers", "absent"), [((0, 1, 3), 2), ((0, 1, 2), 3), ((1, 2, 4), 3), ((1, 2, 3), 0)])
def test_a_missing_shard_is_refused_or_left_out(data, numbers, absent):
    paths = shards(data, numbers, 4)
    for source in (data, data / "train-*", paths):
        with pytest.raises(gd.DataError, match=f"train-0000{absent}-of-00004.npy: this shard is missing.* 3 of 4"):
            gd.Recipe(source).dataset()
    with pytest.warns(gd.DataWarning, match="left out .*this shard is missing"):
        assert len(gd.open(data, on_error="skip").base.indexed.damage) == 1


def test_whole_sets_and_chosen_shards_are_taken_in_silence(data, tmp_path):
    paths = shards(data, (1, 2, 3, 4), 4)
    spread = [shards(tmp_path / name, [number], 2)[0].parent for number, name in enumerate("ab")]
    (pages := tmp_path / "pages").mkdir()
    (pages / "page-1-of-2.png").write_bytes(encode(picture(0), "PNG"))
    sources = [data, paths[:3], data / "train-0000[12]-*", spread, *spread[0].iterdir(), pages]
    with warnings.catch_warnings(action="error"):
        assert [len(gd.open(source)) for source in sources] == [4, 3, 2, 2, 1, 1]


def test_links_choose_among_shards_and_a_glob_misses_those_that_it_would_match(data, tmp_path):
    paths = shards(data, range(6), 6)
    (links := tmp_path / "links").mkdir()
    for path in paths[:4]:
        (links / path.name).symlink_to(path)
    paths[1].unlink()
    (links / paths[1].name).unlink()
    assert [len(gd.open(source)) for source in (links, data / "train-0000[024]-*")] == [3, 3]
    with pytest.raises(gd.DataError, match=r"train-00001-of-00006\.npy: this shard is missing"):
        gd.open(data / "train-0000[0-3]-*")


def test_a_small_part_of_a_set_is_a_subset(data):
    shards(data, (0, 1), 1024)
    with pytest.warns(gd.DataWarning, match="only 2 of 1,024 shards"):
        assert len(gd.open(data)) == 2


def test_a_whole_set_in_one_folder_does_not_hide_a_hole_in_another(data):
    shards(data / "a", range(3), 3)
    shutil.copytree(data / "a", data / "b")
    (data / "b" / "train-00001-of-00003.npy").unlink()
    with pytest.raises(gd.DataError, match="b/train-00001-of-00003"):
        gd.open(data)


@contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_loader_skips_nothing_for_want_of_descriptors(data, descriptors):
    shards(data, range(4), 4)
    epoch(gd.open(data))  # so that nothing is left to import
    with gd.Loader(gd.open(data), batch_size=2, on_error="skip") as loader:
        with pytest.raises(Unavailable, match="ulimit"), no_descriptors():
            list(loader)
        assert not loader.errors


def fail_on(monkeypatch, call, ending, code):
    real = getattr(os, call)

    def failing(path, *arguments, **options):
        if str(path).endswith(ending):
            raise OSError(code, os.strerror(code))
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, call, failing)


@pytest.mark.parametrize("call", ["open", "stat"])
@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOMEM, errno.ETIMEDOUT, errno.ESTALE, errno.ECONNRESET])
def test_opening_leaves_nothing_out_for_a_shortage_or_an_outage(data, monkeypatch, code, call):
    shards(data, range(2), 2)
    fail_on(monkeypatch, call, "00001-of-00002.npy", code)
    with pytest.raises(Unavailable, match="00001-of"):
        gd.open(data, on_error="skip")


@pytest.mark.parametrize("name", ["a.fits", "a.zip"])
def test_an_outage_at_any_read_of_a_scan_is_no_damage(data, monkeypatch, name):
    fits.HDUList([fits.PrimaryHDU(np.eye(99)), fits.ImageHDU(np.eye(99))]).writeto(data / "a.fits")
    with zipfile.ZipFile(data / "a.zip", "w") as archive:
        archive.write(data / "a.fits", "a.fits")
    real, reads, failing = os.preadv, [], None

    def preadv(*arguments):
        reads.append(arguments)
        if len(reads) - 1 == failing:
            raise OSError(errno.ETIMEDOUT, "timed out")
        return real(*arguments)

    monkeypatch.setattr(os, "preadv", preadv)
    gd.open(data / name, index_dir=data / "sound")
    assert len(reads) > 3
    for failing in range(len(reads)):
        reads.clear()
        with pytest.raises(Unavailable, match="timed out"):
            gd.open(data / name, on_error="skip", index_dir=data / str(failing))


def test_a_table_is_not_left_out_for_want_of_memory(data, monkeypatch):
    (data / "a.csv").write_text("a,b\n1,2\n")
    database = mock.MagicMock()
    database.__enter__().read_csv.side_effect = duckdb.OutOfMemoryException("could not allocate a block")
    monkeypatch.setattr(duckdb, "connect", lambda config: database)
    with pytest.raises(Unavailable, match="more memory"):
        gd.open(data / "a.csv", on_error="skip")[0]


def test_an_outage_does_not_make_a_compressed_file_one_of_no_format(data, monkeypatch):
    np.save(data / "a.npy", picture(1))
    (data / "b.z").write_bytes(zlib.compress((data / "a.npy").read_bytes()))

    def expand(*_):
        raise Unavailable("the mount timed out")

    monkeypatch.setattr(compression, "expand", expand)
    with pytest.raises(Unavailable, match="timed out"):
        gd.open(data)


@pytest.mark.parametrize("pattern", ["*/*.npy", "*/**/*.npy"])
@pytest.mark.parametrize("code", [errno.ENOTCONN, errno.ESTALE, errno.EACCES])
def test_a_glob_does_not_pass_over_a_dead_mount(data, monkeypatch, code, pattern):
    for name in "ab":
        shards(data / name, [0], 1)
    fail_on(monkeypatch, "stat", "/b", code)
    with pytest.raises(gd.DataError, match="b: cannot be read"):
        gd.open(data / pattern)


def test_a_copy_of_files_and_objects_still_notices_a_rewrite(data):
    np.save(path := data / "a.npy", picture(1))
    size, mtime_ns, ctime_ns = files.stamp_of(str(path))
    mixed = file_set([str(path), "s3://bucket/never-read.npy"], np.array([size, 1]), np.array([mtime_ns, 1]))
    mixed.watch(np.array([ctime_ns - 1, 0]), operator.is_)  # which calls every file rewritten
    with pytest.raises(gd.DataError, match="changed after"), pickle.loads(pickle.dumps(mixed)).open(0):
        pass


def test_a_glob_does_not_pass_over_a_folder_that_it_cannot_list(data, monkeypatch):
    for name in "ab":
        shards(data / name, [0], 1)
    listdir = os.listdir

    def failing(path):
        if str(path).endswith("/b"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", failing)
    with pytest.raises(gd.DataError, match="b: cannot be read: Permission denied"):
        gd.open(data / "*" / "*.npy")
