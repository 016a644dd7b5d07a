"""What release 0.2 stored opens for good. A failure here is mended in gpudata, never in stored-0.2/."""

import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from PIL import Image

import gpudata as gd
from tests.compatibility import fixtures_0_2 as new
from tests.compatibility.checks import (
    assert_compared_with_report,
    assert_same_dataset,
    assert_same_passes,
    by_other_readers,
    stored,
)
from tests.compatibility.fixtures import SOURCES, run, two_passes
from tests.makers.annotations import assert_scenes
from tests.makers.learning import middle, used_by


@pytest.fixture(autouse=True)
def copy(tmp_path):
    with new.working_copy_0_2(tmp_path):
        yield


def files_in(folder):
    """The files of a folder in the cache. One that is written again has another inode."""
    return {path: path.stat().st_ino for path in Path("cache", folder).iterdir() if path.suffix != ".lock"}


@pytest.mark.parametrize("source", SOURCES)
def test_an_index_of_version_2_is_used(source):
    assert run("index", f"data/{source}")["scanned_files"] == 0
    np.testing.assert_equal(list(gd.open(f"data/{source}")), by_other_readers(source))


@pytest.mark.parametrize("source", new.NEW_SOURCES)
def test_the_index_of_a_new_format_is_used(source):
    options, samples = new.NEW_SOURCES[source]
    assert run("index", f"data/{source}", *(f"--{option}" for option in options))["scanned_files"] == 0
    np.testing.assert_equal(list(gd.open(f"data/{source}", **options)), samples)


def test_an_expanded_copy_is_used():
    before = files_in("expanded"), files_in("expanded-from")
    assert len(list(gd.open("data/gzip/shard-0.tar.gz"))) == 2
    assert (files_in("expanded"), files_in("expanded-from")) == before


@pytest.mark.skipif(sys.platform != "linux", reason="the annotations were named through /proc")
@pytest.mark.parametrize("name", new.ANNOTATIONS)
def test_parsed_annotations_are_used(name):
    before = files_in("annotations")
    assert_scenes(new.annotated(name))
    assert files_in("annotations") == before


@pytest.mark.parametrize("source", ["photos", "wide-rice"])
def test_learnt_seek_points_serve_the_first_epoch(source):
    (path,) = Path("data", source).iterdir()
    whole = fits.getdata(path) if source == "wide-rice" else np.asarray(Image.open(path))
    assert sum(one["cut"] for one in run("index", f"data/{source}")["seek_points"]["learnt"]) > 0
    with new.learning_loader(source) as loader:
        ((crop,),) = next(iter(loader)).values()
        assert used_by(loader.dataset) > 0
    np.testing.assert_array_equal(crop, middle(whole, *crop.shape[:2]))


@pytest.mark.parametrize("name", new.EXPORTS)
def test_an_export_opens(name):
    assert_same_dataset(gd.open(f"exports/{name}"), new.EXPORTS[name][0]())


def test_an_export_to_parquet_has_its_lists_and_classes():
    dataset = gd.open("exports/parquet")
    expected = [
        {"image": np.full((2, 3, 3), n), "label": n, "tags": ["é"] * n, "raw": bytes([n]), "grid": np.eye(n + 1)}
        for n in range(2)
    ]
    np.testing.assert_equal(list(dataset), expected)
    assert (dataset.fields["label"].classes, dataset.fields["label"].dtype) == (("a", "b"), "uint8")


def test_an_export_to_webdataset_has_its_text_and_lists():
    expected = [
        {"label": n, "caption": f"é {n}", "raw": bytes([n]), "tags": ["a"] * (n + 1), "vector": np.float32([n, 0.5])}
        for n in range(2)
    ]
    np.testing.assert_equal(list(gd.open("exports/webdataset")), expected)


def test_an_export_has_what_lies_beyond_its_fields():
    (alpha,) = gd.open("exports/tfrecord-alpha", "image/alpha")[0].values()
    np.testing.assert_array_equal(alpha, new.RGBA[..., 3])


def test_an_export_has_the_times_and_neighbours_of_its_source():
    pairs = gd.windows(gd.open("exports/npy-timed"), 2, max_gap="90s")
    assert [pair["data"][:, 0, 0].tolist() for pair in pairs] == [[0, 1], [1, 2]]


def test_an_export_whose_swap_was_stopped_opens_as_the_new_one():
    assert [sample["x"] for sample in gd.open("exports/stopped-swap")] == [3, 4, 5]


@pytest.mark.parametrize("name", new.LOADERS)
def test_a_state_resumes_to_the_recorded_batches(name):
    saved, loader = stored("states.json")[name], new.LOADERS[name]()
    loader.load_state_dict(saved["state"])
    assert (loader.epoch, loader.step) == (1, 1)
    assert_same_passes(two_passes(loader), saved["passes"])


def test_a_config_gives_the_recorded_batches():
    assert_same_passes(two_passes(gd.Recipe.load("config.toml").loader()), stored("config-batches.json"))


def test_a_report_is_compared_with():
    assert_compared_with_report()
