"""Who gets a URL's password and signature, and who does not."""

import copy
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest

import gpudata as gd
from indexers.base.errors import Unavailable
from indexers.storage import urls
from tests.gpudata_cli.conftest import run  # noqa: F401
from tests.makers.web import PASSWORD, fresh_process, site  # noqa: F401
from tests.stores.reading import own_caches, shard  # noqa: F401


@pytest.fixture
def url(site, tmp_path):  # noqa: F811
    (tmp_path / "site" / "a").write_bytes(shard([5]))
    return f"{site}/a"


@pytest.mark.parametrize("query", ["", "?sig=SIGNED", "?token=SIGNED"])
def test_a_plain_pickle_works_once_its_url_is_given_again(url, query):
    pickled = pickle.dumps(gd.open(url + query).select(["n"]))
    assert PASSWORD.encode() not in pickled
    assert b"SIGNED" not in pickled
    assert pickle.loads(pickled)[0]["n"] == 5
    urls._addresses.clear()
    dataset = pickle.loads(pickled)
    with pytest.raises(Unavailable, match="open it again by its whole URL"):
        dataset[0]
    gd.open(url + query)
    assert dataset[0]["n"] == 5


def test_a_process_that_multiprocessing_starts_gets_them(url):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(operator.getitem, gd.open(url, ["n"]), 0).result() == {"n": 5}


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("https://host/a?download=1&raw", True),
        ("folder/a?key=1", True),
        ("https://host/a?key=1", False),
        ("https://me:pw@host/a?download=1", False),
        ("s3://key:secret@bucket/a", False),
    ],
)
def test_only_well_known_parameters_are_public(text, public):
    assert urls.is_public(text) == public


@pytest.mark.parametrize("spoil", [Path, lambda url: Path(url).absolute(), " {}".format])
def test_a_url_that_is_given_as_a_path_is_refused_by_its_name(spoil, tmp_path):
    spoilt = spoil(f"https://me:{PASSWORD}@host/a?sig={PASSWORD}")
    for take in (gd.open, gd.Recipe, gd.Recipe.load, lambda path: gd.open(tmp_path, index_dir=path)):
        with pytest.raises(ValueError, match=r"^https://host/a was given as a local path"):
            take(spoilt)
    assert PASSWORD not in urls.scrub(f"cannot open {spoilt}")


def test_a_recipe_shows_and_stores_only_names(url, tmp_path):
    (tmp_path / "c.toml").write_text(f'[source]\nleft = "{url}"\nright = {{ source = ["{url}"] }}')
    recipe = gd.Recipe.load(tmp_path / "c.toml")
    indexed_there = recipe.updated(source=url, index_dir=f"{url}-indexes")
    assert PASSWORD not in f"{recipe} {indexed_there!r} {pickle.dumps([recipe, indexed_there])}"
    recipe = recipe.updated(source=[url])
    assert copy.deepcopy(recipe).dataset()[0]["n"] == 5
    sent = ForkingPickler.dumps(recipe)
    urls._addresses.clear()
    assert pickle.loads(sent).dataset()[0]["n"] == 5


def test_a_url_in_the_wrong_place_is_not_echoed(url, run):  # noqa: F811
    with pytest.raises(ValueError, match="there is no feature") as caught:
        gd.open(url, url)
    shown = [str(caught.value), run(url, code=2).output, run("bench", "--batch-size", url, code=2).output]
    assert [text for text in shown if PASSWORD in text] == []


def test_a_loaders_processes_get_them(url):
    dataset = gd.open(url, ["n"])
    read_there = gd.Map(lambda sample, rng: {"n": sample["n"] + dataset[0]["n"]})
    with gd.Loader(dataset, [read_there], batch_size=1, processes=1) as loader:
        assert next(iter(loader))["n"] == [10]
