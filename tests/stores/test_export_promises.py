"""What every export promises: from any kind of dataset, to a folder or a store, through any entry point."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from astropy.io import fits
from click.testing import CliRunner

import gpudata as gd
from gpudata_cli.main import main
from indexers.base.errors import Unavailable
from indexers.storage.folder import Output
from indexers.storage.remote.folder import RemoteFolder
from tests.makers.exports import assert_same, contents, frames, pets
from tests.makers.tfrecord import example, write_shard

MANIFEST = "gpudata-export.json"
RELEASED = Path(__file__).parents[1] / "compatibility/stored"


class Stop(BaseException):
    pass


class Refused(Exception):
    pass


class Local:
    """A folder with the methods of a `Place` in a store."""

    def __init__(self, path):
        self.path, self.s3 = path, str(path)

    def __truediv__(self, name):
        return Local(self.path / name)

    def write(self, name, data):
        self.path.mkdir(exist_ok=True)
        (self.path / name).write_bytes(data)

    def read(self, name):
        return (self.path / name).read_bytes()

    def remove(self, name):
        (self.path / name).unlink()

    def upload(self, folder):
        shutil.copytree(folder, self.path)

    def contents(self):
        return contents(self.path)


def by_python(source, out, **options):
    opened = gd.open(source, on_error=options.get("on_error", "raise"))
    return vars(gd.export(opened, out, **options))


def by_recipe(source, out, **options):
    dataset, ops = gd.Recipe(source, on_error=options.get("on_error", "raise")).pipeline()
    return vars(gd.export(dataset, out, ops, **options))


def by_command(source, out, **options):
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    result = CliRunner().invoke(main, ["export", str(source), "--out", out, "--json", *flags])
    if result.exit_code:
        raise Refused(" ".join(result.output.split()))
    return json.loads(result.stdout)


def site(kind, request):
    return Local(request.getfixturevalue("tmp_path") / "out") if kind == "folder" else request.getfixturevalue("place")


@pytest.fixture(params=["folder", "store"])
def out(request):
    return site(request.param, request)


@pytest.fixture(params=[("folder", by_python), ("folder", by_recipe), ("folder", by_command), ("store", by_command)])
def way(request):
    """A place, and a function that exports a source to it."""
    place, entry = site(request.param[0], request), request.param[1]
    return place, lambda source, **options: entry(source, place.s3, **options)


def refused(message):
    return pytest.raises((ValueError, gd.DataError, Refused), match=message)


def arrays(folder, count=3, first=0):
    folder.mkdir()
    for number in range(count):
        np.save(folder / f"{number}.npy", np.array([first + number]))
    return folder


def numbers(count=4, first=0):
    return gd.arrays({"n": np.arange(count) + first})


def values(source):
    return [int(value.item()) for sample in gd.open(source) for value in sample.values()]


def visible(place):
    return {name: data for name, data in place.contents().items() if not name.startswith(".")}


def stopped_after(monkeypatch, changes, dataset, out, **options):
    """Export, but stop dead in place of a change to the folder or the store. False if it got to its end."""
    left = [changes]

    def counted(function, is_change=lambda *_, **__: True):
        def call(*arguments, **options):
            left[0] -= is_change(*arguments, **options)
            if left[0] < 0:
                raise Stop
            return function(*arguments, **options)

        return call

    def changes_objects(_bucket, names, doing, _request):
        return bool(names) and doing not in ("read", "listed")

    with monkeypatch.context() as patch:
        patch.setattr(Output, "discard", Output._release)
        patch.setattr("gpudata.exporting.driver.open_table", lambda *_, **__: None)
        if isinstance(out, Local):
            for name in ("replace", "unlink", "link"):
                patch.setattr(os, name, counted(getattr(os, name)))
        else:
            patch.setattr(RemoteFolder, "_each", counted(RemoteFolder._each, changes_objects))
        try:
            gd.export(dataset, out.s3, threads=1, **options)
        except Stop:
            return True
    return False


# Overwriting destroys nothing before its replacement is whole.


def test_a_stop_at_any_step_of_an_overwrite_leaves_one_whole_export(tmp_path, out, monkeypatch):
    options, seen = {"to": "npy", "overwrite": True}, []
    gd.export(numbers(2, first=10), tmp_path / "old", to="npy")
    gd.export(numbers(1), tmp_path / "new", to="npy")
    for changes in range(100):
        (place := out / str(changes)).upload(tmp_path / "old")
        if not stopped_after(monkeypatch, changes, numbers(1), place, **options):
            break
        seen.append(values(place.s3))
        gd.export(numbers(1), place.s3, **options)
        assert place.contents() == contents(tmp_path / "new")
    old = seen.count([10, 11])
    assert seen == [[10, 11]] * old + [[0]] * (len(seen) - old)
    assert 5 < old < len(seen) - 5


class Doubled:
    def __init__(self, source):
        self.dataset = gd.open(source)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return {"n": self.dataset[index]["n"] * 2}


def test_an_overwrite_may_read_the_export_that_it_replaces(out):
    gd.export(numbers(), out.s3, to="npy", stack=True)
    gd.export(gd.source(Doubled(out.s3)), out.s3, to="npy", stack=True, overwrite=True, verify=True)
    assert values(out.s3) == [0, 2, 4, 6]


def test_another_export_may_read_and_replace_one_whose_swap_was_stopped(out, monkeypatch):
    def stop(*_):
        raise Stop

    gd.export(numbers(first=10), out.s3, to="npy")
    with monkeypatch.context() as patch:
        patch.setattr("indexers.storage.folder.LocalFolder.copy_from", stop)
        patch.setattr(RemoteFolder, "copy_from", stop)
        with pytest.raises(Stop):
            gd.export(numbers(), out.s3, to="npy", overwrite=True)
    with pytest.raises(gd.DataError, match="unfinished"):
        gd.open(f"{out.s3}/*")
    gd.export(gd.source(Doubled(out.s3)), out.s3, to="tfrecord", overwrite=True)
    assert values(out.s3) == [0, 2, 4, 6]
    assert len(out.contents()) == 3


def test_an_overwrite_that_fails_leaves_the_old_export(out):
    def late_failure(sample, rng):
        if sample["n"] == 777:
            raise KeyError("no such label")
        return sample

    gd.export(numbers(), out.s3, to="tfrecord")
    before = out.contents()
    with pytest.raises(KeyError):
        gd.export(numbers(1000), out.s3, [gd.Map(late_failure)], to="tfrecord", shard_size=500, overwrite=True)
    assert visible(out) == before
    gd.export(numbers(), out.s3, to="tfrecord", overwrite=True)
    assert out.contents() == before


@pytest.mark.parametrize(("name", "to"), [("data-00000-of-00001.tfrecord", "tfrecord"), ("1.fits", "fits")])
def test_a_file_in_the_way_is_refused_before_anything_is_removed(tmp_path, way, name, to):
    (place, export), source = way, arrays(tmp_path / "in")
    export(source, to="npy")
    place.write(name, b"mine")
    before = place.contents()
    with refused(f"{name} is in the way"):
        export(source, to=to, overwrite=True)
    assert visible(place) == before
    place.remove(name)
    export(source, to=to, overwrite=True)
    assert values(place.s3) == [0, 1, 2]
    assert not any(name.endswith(".npy") for name in place.contents())


def test_a_file_that_was_edited_is_neither_removed_nor_replaced(tmp_path, way, recwarn):
    (place, export), source = way, arrays(tmp_path / "in")
    export(source, to="npy")
    place.write("1.npy", edited := place.read("2.npy"))  # of the same size
    with refused(r"1\.npy is in the way, and was changed"):
        export(source, to="npy", overwrite=True)
    assert values(place.s3) == [0, 2, 2]
    export(source, to="tfrecord", overwrite=True)
    assert {name: data for name, data in place.contents().items() if name.endswith(".npy")} == {"1.npy": edited}
    assert values(place.s3) == [0, 1, 2]


def test_an_overwrite_needs_no_hard_links(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "not on this file system")

    monkeypatch.setattr(os, "link", link)
    for first in (10, 0):
        gd.export(numbers(first=first), tmp_path, to="npy", overwrite=True)
    assert values(tmp_path) == [0, 1, 2, 3]


# "Done" is true.


def shards(folder):
    return gd.open(write_shard(folder / "shard", [example({"n": n, "x": [0.5, n]}) for n in range(4)]))


KINDS = {
    "records": shards,
    "pictures": pets,
    "fits": frames,
    "npy": lambda folder: gd.open(arrays(folder)),
    "arrays": lambda _: numbers(),
    "source": lambda _: gd.source([{"n": n} for n in range(4)]),
    "cache": lambda folder: frames(folder).cache(),
    "decoded cache": lambda folder: pets(folder).cache(decoded=True),
    "where": lambda folder: frames(folder).where("EXPTIME > 0"),
    "split": lambda folder: shards(folder).split(0.5)[0],
    "select": lambda folder: shards(folder).select({"m": "n"}),
    "concat": lambda folder: gd.concat([frames(folder / "a"), frames(folder / "b")]),
    "join": lambda folder: gd.join({"a": frames(folder / "a"), "b": frames(folder / "b")}),
    "random join": lambda folder: gd.join({"a": frames(folder / "a"), "b": frames(folder / "b")}, on="random"),
    "windows": lambda folder: gd.windows(frames(folder), 2),
    "export": lambda folder: gd.open(gd.export(frames(folder / "a"), folder / "b", to="npy", stack=True).out),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_dataset_is_exported_twice_and_mended(tmp_path, kind):
    dataset, out, options = KINDS[kind](tmp_path / "in"), tmp_path / "out", {"to": "tfrecord", "shard_size": 1}
    first = gd.export(dataset, out, **options)
    before = contents(out)
    assert vars(gd.export(dataset, out, **options)) == vars(first) | {"resumed": len(dataset)}
    min(out.glob("*.tfrecord")).unlink()
    assert gd.export(dataset, out, verify=True, **options).resumed == len(dataset) - 1
    assert contents(out) == before
    with refused("an export of other data"):
        gd.export(dataset[::-1], out, **options)


@pytest.mark.parametrize("options", [{"to": "tfrecord", "compress": "gzip", "shard_size": 2}, {"to": "npy"}])
def test_a_rerun_writes_what_was_lost_and_tells_of_what_has_changed(tmp_path, way, options):
    (place, export), source = way, arrays(tmp_path / "in")
    export(source, **options)
    name = min(before := place.contents())
    place.write(name, b"cut")
    with refused(f"{name}: it has changed since it was written"):
        export(source, **options)
    assert place.read(name) == b"cut"
    place.remove(name)
    assert export(source, **options)["resumed"] < 3
    assert place.contents() == before


def test_a_rerun_notices_a_local_file_that_has_changed_but_kept_its_size(tmp_path):
    gd.export(numbers(), tmp_path, to="npy")
    shutil.copy2(tmp_path / "000000.npy", tmp_path / "000001.npy")
    with refused(r"000001\.npy: it has changed"):
        gd.export(numbers(), tmp_path, to="npy")


def test_a_rerun_notices_a_source_that_was_replaced_with_its_size_and_time(tmp_path, way):
    (_, export), source = way, arrays(tmp_path / "in", 200)
    export(source, to="npy", stack=True)
    then = os.stat(path := source / "7.npy")
    np.save(path, np.array([-1]))
    os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))
    with refused("an export of other data"):
        export(source, to="npy", stack=True)


def test_a_large_copy_of_an_export_is_read_through_only_once(tmp_path, monkeypatch):
    gd.export(numbers(), tmp_path / "first", to="npy")
    os.utime(shutil.copytree(tmp_path / "first", tmp_path / "copy") / "gpudata-parts.jsonl", (1, 1))
    monkeypatch.setattr("gpudata.exporting.claim._CHEAP_BYTES", 0)
    assert gd.export(numbers(), tmp_path / "copy", to="npy").resumed == 4
    assert (tmp_path / "copy/gpudata-parts.jsonl").stat().st_mtime_ns >= (
        tmp_path / "copy/000003.npy"
    ).stat().st_ctime_ns


def test_a_rerun_notices_that_a_cache_held_what_its_file_no_longer_does(tmp_path):
    cached = gd.open(source := arrays(tmp_path / "in", 200)).cache()
    list(gd.Loader(cached, batch_size=200))
    np.save(source / "7.npy", np.array([-1]))
    gd.export(cached, tmp_path / "out", to="npy", stack=True)
    with refused("an export of other data"):
        gd.export(source, tmp_path / "out", to="npy", stack=True)


def test_a_rerun_takes_the_same_data_in_other_files_and_compares_it_once(tmp_path, way, monkeypatch):
    (place, export), source = way, arrays(tmp_path / "in")
    export(source, to="npy")
    (source / "0.npy").chmod(0o600)
    os.utime(source / "1.npy", (1, 1))
    place.remove("2.npy")
    assert export(source, to="npy")["resumed"] < 3
    assert export(moved := source.rename(tmp_path / "moved"), to="npy")["resumed"] == 3
    monkeypatch.delattr("gpudata.exporting.job.ExportJob.compare")
    assert export(moved, to="npy")["resumed"] == 3
    assert values(place.s3) == [0, 1, 2]


@pytest.mark.parametrize("changed", [None, 7, 807])
def test_an_unfinished_export_goes_on_if_what_it_has_written_is_still_right(tmp_path, monkeypatch, changed):
    source, out, options = tmp_path / "in.npy", Local(tmp_path / "out"), {"to": "tfrecord", "shard_size": 250}
    np.save(source, data := np.arange(1000))
    assert stopped_after(monkeypatch, 5, gd.open(source, rows=True), out, **options)
    if changed:
        data[changed] = -1
    np.save(source, data)
    if changed == 7:
        with refused("an unfinished export of other data"):
            gd.export(gd.open(source, rows=True), out.s3, **options)
        return
    for changes in range(2):  # while it takes over the receipts
        assert stopped_after(monkeypatch, changes, gd.open(source, rows=True), out, **options)
    assert gd.export(gd.open(source, rows=True), out.s3, **options).resumed == 500
    assert values(out.s3) == data.tolist()


def test_a_rerun_notices_a_change_in_a_file_that_a_function_reads(tmp_path):
    def look_up(sample, _rng):
        return {"n": np.load(tmp_path / "labels.npy")[sample["n"]]}

    np.save(tmp_path / "labels.npy", labels := np.arange(300))
    for resumed in (0, 300):
        assert gd.export(numbers(300), tmp_path / "out", [gd.Map(look_up)], to="tfrecord").resumed == resumed
    np.save(tmp_path / "labels.npy", np.where(labels == 7, -1, labels))
    with refused("an export of other data"):
        gd.export(numbers(300), tmp_path / "out", [gd.Map(look_up)], to="tfrecord")


def test_a_rerun_notices_a_change_behind_a_source_that_is_stored_as_jpeg(tmp_path):
    class Tiles(Bytes):
        def __getitem__(self, index):
            return np.full((8, 8, 3), super().__getitem__(index))

    (path := tmp_path / "bytes").write_bytes(bytes(1000))
    tiles = gd.source(Tiles(path), {"tile": gd.Image()})
    gd.export(tiles, tmp_path / "out", to="tfrecord", quality=90)
    path.write_bytes(bytes(7) + b"\xff" + bytes(992))
    with refused("an export of other data"):
        gd.export(tiles, tmp_path / "out", to="tfrecord", quality=90)


@pytest.mark.parametrize("op", [gd.Map, gd.MapBatch])
def test_a_rerun_notices_a_changed_function(tmp_path, op):
    def without(wrong):
        return [op(lambda sample, *_: {"n": np.where(sample["n"] == wrong, -1, sample["n"])})]

    for resumed in (0, 1000):
        assert gd.export(numbers(1000), tmp_path, without(7), to="tfrecord").resumed == resumed
    with refused("an export of other data, or with other code"):
        gd.export(numbers(1000), tmp_path, without(8), to="tfrecord")


class Bytes:
    """The bytes of a file that gpudata knows nothing of."""

    def __init__(self, path):
        self.path = str(path)

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return np.fromfile(self.path, np.uint8, 1, offset=index)[0]


def test_the_data_behind_a_source_of_the_users_is_never_stale(tmp_path, monkeypatch):
    path, out, options = tmp_path / "bytes", Local(tmp_path / "out"), {"to": "tfrecord", "shard_size": 250}
    path.write_bytes(bytes(1000))
    assert stopped_after(monkeypatch, 5, gd.source(Bytes(path)), out, **options)
    path.write_bytes(changed := bytes(7) + b"\1" + bytes(992))
    assert gd.export(gd.source(Bytes(path)), out.s3, **options).resumed == 250
    assert values(out.s3) == list(changed)
    path.write_bytes(bytes(1000))
    with refused("an export of other data"):
        gd.export(gd.source(Bytes(path)), out.s3, **options)


def test_an_export_of_the_released_version_stays_until_it_is_overwritten(tmp_path, way):
    (place, export), source = way, arrays(tmp_path / "in")
    place.upload(released := next(RELEASED.rglob("exports/npy")))
    with refused("or version of gpudata"):
        export(source, to="npy")
    assert place.contents() == contents(released)
    assert_same(gd.open(place.s3), gd.open(released))
    export(source, to="npy", overwrite=True)
    assert sorted(place.contents()) == ["0.npy", "1.npy", "2.npy", MANIFEST, "gpudata-parts.jsonl"]


# A conversion keeps everything, or says what it left. The exporting tests have this for each kind of loss.


@pytest.mark.filterwarnings("ignore:left out")
def test_files_and_samples_that_are_left_out_are_counted_and_named(tmp_path, way):
    (place, export), source = way, tmp_path / "in"
    frames(source, 4)
    os.truncate(source / "sun-1.fits", 3000)
    (source / "sun-2.fits").write_bytes((source / "sun-2.fits").read_bytes()[:2880] + bytes(2880))
    with refused(r"sun-1\.fits"):
        export(source, to="npy")
    for _ in range(2):
        summary = export(source, to="npy", on_error="skip")
        assert (summary["samples"], summary["skipped"]) == (2, 2)
        assert [Path(line.partition(".fits")[0]).name for line in summary["left_out"]] == ["sun-1", "sun-2"]
    assert json.loads(place.read(MANIFEST))["left_out"] == list(summary["left_out"])


@pytest.mark.filterwarnings("ignore::gpudata.DataWarning")
def test_files_of_no_known_format_and_those_lost_since_opening_are_named(tmp_path):
    (arrays(source := tmp_path / "in") / "photo.heic").write_bytes(b"not for gpudata")
    dataset = gd.open(source)
    (source / "1.npy").unlink()
    summary = gd.export(dataset, tmp_path / "out", to="npy", on_error="skip")
    assert [Path(line.partition(": ")[0]).name for line in summary.left_out] == ["photo.heic", "1.npy"]
    assert (summary.samples, summary.skipped) == (2, 2)


def test_what_no_field_holds_goes_along(tmp_path, way):
    (place, export), source = way, tmp_path / "20140101T1200.fits"
    fits.HDUList([fits.PrimaryHDU(np.ones((2, 2))), fits.ImageHDU(np.eye(2), name="ERR")]).writeto(source)
    assert not export(source, to="npy", stack=True)["lossy"]
    assert gd.open(place.s3, "hdu/ERR")[0]["hdu/ERR"].tolist() == [[1, 0], [0, 1]]
    assert len(gd.join({"a": gd.open(place.s3), "b": gd.open(source)}, on="time", within="1s")) == 1
    assert len(gd.open(f"{place.s3}/**/*")) == 1  # what is kept apart is no data


# Nothing leaks.


def test_no_secret_of_a_url_is_stored(tmp_path):
    url = "https://me:hunter22@127.0.0.1/labels.csv?X-Amz-Signature=c0ffee42"

    def fetch(sample, rng):
        if sample["n"] == 1:
            raise gd.DataError(f"{url} has no such row")
        return sample

    with pytest.warns(gd.DataWarning, match="labels.csv has no such row") as warned:
        summary = gd.export(numbers(), tmp_path, [gd.Map(fetch)], to="npy", on_error="skip", notes={url: [url]})
    told = repr([summary, contents(tmp_path), [str(warning.message) for warning in warned]])
    assert "hunter22" not in told
    assert "c0ffee42" not in told


@pytest.mark.parametrize("private", ["in", "in/1.npy", f"out/{MANIFEST}", "out/a/0.npy"])
@pytest.mark.parametrize(("mode", "modes"), [(0o644, {0o644, 0o755}), (0o640, {0o640, 0o750}), (0o400, {0o600, 0o700})])
def test_files_are_no_more_readable_than_the_source_or_what_they_replace(tmp_path, private, mode, modes):
    umask = os.umask(0o022)
    try:
        source, out = arrays(tmp_path / "in"), tmp_path / "out"
        gd.export(gd.join({"a": gd.open(source), "b": gd.open(source)}), out, to="npy")
        (tmp_path / private).chmod(mode | 0o300 if private == "in" else mode)
        gd.export(gd.join({"c": gd.open(source), "d": gd.open(source)}), out, to="npy", overwrite=True)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.rglob("*")} == modes


def test_an_outage_does_not_hide_the_permissions_of_what_is_replaced(tmp_path):
    source, out = arrays(tmp_path / "in"), tmp_path / "out"
    gd.export(source, out, to="npy")
    before, outage = contents(out), Unavailable("the mount timed out")
    with mock.patch("gpudata.exporting.driver.read_parts", side_effect=outage), pytest.raises(Unavailable):
        gd.export(gd.open(source)[1:], out, to="npy", overwrite=True)
    assert contents(out) == before
