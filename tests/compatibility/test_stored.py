"""What the first release stored opens for good. A failure here is mended in gpudata, never in stored/."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

import gpudata as gd
from gpudata.datasets.files import opened_sources
from tests.compatibility.checks import (
    assert_compared_with_report,
    assert_same_dataset,
    assert_same_passes,
    by_other_readers,
    stored,
)
from tests.compatibility.fixtures import EXPORTS, LOADERS, SOURCES, run, two_passes, working_copy


@pytest.fixture(autouse=True)
def copy(tmp_path):
    with working_copy(tmp_path / "stored"):
        yield


def with_version_2(pattern, offset):
    for path in Path("cache").glob(pattern):
        data = bytearray(path.read_bytes())
        assert struct.unpack_from("<I", data, offset) == (1,)
        struct.pack_into("<I", data, offset, 2)
        path.write_bytes(data)


@pytest.mark.parametrize("source", SOURCES)
def test_an_index_is_used(source):
    assert run("index", f"data/{source}")["scanned_files"] == 0
    np.testing.assert_equal(list(gd.open(f"data/{source}")), by_other_readers(source))


def test_a_newer_index_is_made_again():
    with_version_2("indexes/*.index", 8)
    assert [run("index", "data/tfrecord")["scanned_files"] for _ in range(2)] == [2, 0]


def centre_crop(source):
    """Of the first image, checked against another reader. It gives how many regions were cut by seek points."""
    name, size = ("data", (1, 100)) if source == "rice" else ("image", (10, 20))
    dataset, whole = gd.open(f"data/{source}", name)[:1], by_other_readers(source)[0][name]
    with gd.Loader(dataset, [gd.CenterCrop(size)], batch_size=1) as loader:
        (batch,) = loader
    top, left = (np.array(whole.shape[:2]) - size) // 2
    np.testing.assert_array_equal(batch[name][0], whole[top : top + size[0], left : left + size[1]])
    return opened_sources(dataset)[0].seek_points.tally.cut


@pytest.mark.parametrize("source", ["tfrecord", "pictures", "rice"])
def test_seek_points_are_used(source):
    assert centre_crop(source) > 0


def test_newer_seek_points_are_passed_over_and_found_again():
    with_version_2("seek/*/*.points", -16)
    assert centre_crop("pictures") == 0
    run("index", "data/pictures", "--seek-points")
    assert centre_crop("pictures") > 0


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_opens(name):
    assert_same_dataset(gd.open(f"exports/{name}"), EXPORTS[name][0]())


@pytest.mark.parametrize("name", ["npy", "fits"])
def test_an_export_has_its_headers(name):
    assert gd.open(f"exports/{name}", "data/header/EXPTIME")[0] == {"data/header/EXPTIME": 2.5}


def test_a_newer_export_asks_for_an_upgrade():
    Path(path := "exports/npy/gpudata-export.json").write_text(json.dumps({"version": stored(path)["version"] + 1}))
    with pytest.raises(gd.DataError, match=r"gpudata-export.json: .*version 2.*Upgrade gpudata"):
        gd.open("exports/npy")


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_resumes_to_the_recorded_batches(name):
    saved, loader = stored("states.json")[name], LOADERS[name]()
    loader.load_state_dict(saved["state"])
    assert (loader.epoch, loader.step) == (1, 1)
    assert_same_passes(two_passes(loader), saved["passes"])


def test_a_newer_state_asks_for_an_upgrade():
    state = stored("states.json")["shuffle"]["state"]
    with LOADERS["shuffle"]() as loader, pytest.raises(ValueError, match=r"version 2.*Upgrade gpudata"):
        loader.load_state_dict({"version": state["version"] + 1})


def test_a_config_gives_the_recorded_batches():
    assert_same_passes(two_passes(gd.Recipe.load("config.toml").loader()), stored("config-batches.json"))


def test_a_newer_config_asks_for_an_upgrade():
    Path("config.toml").write_text("version = 2\nkey_of_the_future = 1\n")
    with pytest.raises(ValueError, match=r"config.toml: .*version = 1, not 2.*Upgrade gpudata"):
        gd.Recipe.load("config.toml")


def test_a_report_is_compared_with():
    assert_compared_with_report()


def test_a_newer_report_asks_for_an_upgrade():
    Path("report.json").write_text(json.dumps({"schema": stored("report.json")["schema"] + 1}))
    message = run("bench", "data/npy", "--compare", "report.json", code=2)["error"]["message"]
    assert message == "report.json: the report has schema 2, and this gpudata reads 1. Upgrade gpudata"
