"""Advice in an error works when it is followed. Each test takes the cure from the message, as a user would."""

import ast
import gzip
import json
import re
import shlex
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import gpudata as gd
from tests.gpudata_cli.conftest import run  # noqa: F401
from tests.makers.decoding import encode, noise
from tests.makers.faults import FAULTS, npy, write
from tests.makers.fits import plain
from tests.makers.tfrecord import example, record

# ruff: noqa: F811

COMPLAINTS = (gd.DataError, gd.DataWarning, ValueError, TypeError)


def flat(*names):
    return {f"{name}.npy": npy(np.zeros((4, 4), np.float32)) for name in names}


def timed(second):
    return plain(np.zeros((4, 4), np.int16), ("DATE-OBS", f"2020-01-01T00:00:{second:02}"))


FOLDERS = {
    "low": lambda: flat("a", "b"),
    "high": lambda: flat("a", "b", "c"),
    "early": lambda: {"a.fits": timed(0)},
    "late": lambda: {"b.fits": timed(30)},
    "holed": lambda: flat("train-0-of-3", "train-2-of-3"),
    "uneven": lambda: {f"{side}.npy": npy(np.zeros((side, side))) for side in (4, 5)},
    "cubes": lambda: {"a.npy": npy(np.zeros((8, 8, 8), np.float32))},
    "shards": lambda: {f"pets-{split}.tfrecord": record(example({"n": [1]})) for split in ("train", "test")},
    "pets/train": lambda: {"a.png": encode(noise(4, 4, 3), "PNG")},
    "pets/val": lambda: {"a.png": encode(noise(4, 4, 3), "PNG")},
    "packed": lambda: {"a.npy.gz": gzip.compress(npy(np.zeros(100)))},
    "cut": lambda: flat("a", "b") | {"c.npy": npy(np.zeros((4, 4), np.float32))[:-8]},
    "sparse": lambda: {"a": record(example({"n": [1], "m": [2]})) + record(example({"n": [1]}))},
    "tfds": lambda: {
        "dataset_info.json": json.dumps({"splits": [{"name": "train"}, {"name": "test"}]}).encode(),
        **{f"x-{split}.tfrecord-00000-of-00001": record(example({"n": [1]})) for split in ("train", "test")},
    },
}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, files in FOLDERS.items():
        write(tmp_path / name, files())


def load(dataset, *ops, **options):
    with gd.Loader(dataset, ops, **{"batch_size": 2, "threads": 1} | options) as loader:
        return list(loader)


def complaint(attempt, *arguments):
    with warnings.catch_warnings(action="error", category=gd.DataWarning), pytest.raises(COMPLAINTS) as caught:
        attempt(*arguments)
    return str(caught.value)


def advised(message, name):
    """The value of the last `name=value` in a message."""
    rest = message[list(re.finditer(rf"\b{name}=(?=[^ ,.])", message))[-1].end() :]
    for end in re.finditer(r"[ ,.:;)]|$", rest):
        with suppress(SyntaxError):
            return eval(compile(ast.parse(rest[: end.start()], mode="eval"), "advice", "eval"), {"gd": gd})
    raise AssertionError(f"no value follows {name}= in: {message}")


def numbers(count=3):
    return gd.arrays({"x": np.arange(count)})


def counting():
    return ({"x": number} for number in range(4))


def pictures():
    return gd.open("pets/train")


# The keyword that the advice should give a value, and what fails without it.
CURES = {
    "a missing shard": ("on_error", lambda **cure: load(gd.open("holed", **cure))),
    "a cut array": ("on_error", lambda **cure: load(gd.open("cut", **cure))),
    "too many errors": (
        "max_errors",
        lambda **cure: load(gd.open("sparse"), **{"on_error": "skip", "max_errors": 0} | cure),
    ),
    "no partner": ("missing", lambda **cure: load(gd.join({"a": "low", "b": "high"}, **cure))),
    "no tolerance": ("within", lambda **cure: load(gd.join({"a": "early", "b": "late"}, on="time", **cure))),
    "no names": ("on", lambda **cure: load(gd.join({"a": numbers(), "b": numbers()}, **cure))),
    "unequal shapes": ("ragged", lambda **cure: load(gd.open("uneven"), **cure)),
    "unknown axes": ("fields", lambda **cure: load(gd.open("cubes", **cure), gd.CenterCrop(2))),
    "no image": ("fields", lambda **cure: load(gd.arrays({"x": np.zeros((2, 4, 4))}, **cure), gd.CenterCrop(2))),
    "a crop too large": ("pad_if_needed", lambda **cure: load(gd.open("low"), gd.RandomCrop(8, **cure))),
    "figures for 0-1": ("scale", lambda **cure: load(pictures(), gd.Normalize([0.5] * 3, [0.2] * 3, **cure))),
    "no labels to mix": ("labels", lambda **cure: load(gd.open("low"), gd.MixUp(**cure))),
    "nothing left": ("last_batch", lambda **cure: load(numbers(1), **{"last_batch": "drop"} | cure)),
    "an idle rank": ("last_batch", lambda **cure: load(numbers(5), shard=(1, 2), **cure)),
    "ranks of a stream": (
        "repeatable",
        lambda **cure: load(gd.stream(counting, **cure), shard=(0, 2), last_batch="pad"),
    ),
}


@pytest.mark.filterwarnings("ignore:left out", "ignore:joining")
@pytest.mark.parametrize("name", CURES)
def test_an_advised_argument_cures(name):
    keyword, attempt = CURES[name]
    assert attempt(**{keyword: advised(complaint(attempt), keyword)})


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize("name", FAULTS)
def test_advice_to_skip_works_where_it_says_to_give_it(name):
    FAULTS[name]().write(Path("data"))
    message = complaint(lambda: load(gd.open("data")))
    if "on_error=" not in message:
        assert re.search(r"again|Save |default=|Leave", message)  # the cure lies in the files or the fields
        return
    cure = {"on_error": advised(message, "on_error")}
    opening = {} if "the loader" in message else cure
    loading = cure if re.search(r"\bload(er)?\b", message) else {}
    assert load(gd.open("data", **opening), **loading)


@pytest.mark.parametrize(("source", "joined"), [("shards", "shards/{}"), ("pets", "{}")])
def test_the_advised_source_has_one_split(source, joined):
    example = re.search(r"such as '(.*?)'", complaint(gd.open, source))[1]
    with warnings.catch_warnings(action="error"):
        assert len(gd.open(joined.format(example))) == 1


@pytest.mark.parametrize(
    ("wrong", "attempt"),
    [
        ("dta", lambda name: gd.open("low", [name])),
        ("trian", lambda name: gd.open("tfds", split=name)),
        ("batchsize", lambda name: gd.Recipe("low").updated(**{name: 2}).loader().dataset),
        ("imagenet_eval", lambda name: gd.preset(name, pictures())),
    ],
)
def test_a_suggested_name_is_accepted(wrong, attempt):
    assert attempt(re.search(r"Did you mean '(.*?)'", complaint(attempt, wrong))[1])


@pytest.mark.parametrize(
    ("source", "limit"), [("pets/train", "PIXELS"), ("packed", "EXPANDED_BYTES"), ("early", "HEADER_BYTES")]
)
def test_the_variable_that_is_named_lifts_a_limit(source, limit, monkeypatch):
    monkeypatch.setenv(f"GPUDATA_MAX_{limit}", "10")
    monkeypatch.setenv(re.search(r"set (GPUDATA_\w+)", complaint(lambda: load(gd.open(source))))[1], "1e6")
    assert load(gd.open(source))


def test_each_split_that_is_offered_opens(run):
    offered = ast.literal_eval(re.search(r"one of (\[.*\])", complaint(gd.open, "tfds"))[1])
    assert [run("index", "tfds", "--split", name, "--json").record["samples"] for name in offered] == [1, 1]


def test_a_changed_file_is_read_once_it_is_opened_again():
    dataset = gd.open("low")
    Path("low/a.npy").write_bytes(npy(np.ones((4, 4))[:3]))
    assert "Open the dataset again" in complaint(load, dataset)
    assert gd.open("low")[0]["data"].shape == (3, 4)


def test_a_missing_value_takes_the_advised_default():
    assert "gd.Value(..., default=...)" in complaint(load, gd.open("sparse"))
    assert load(gd.open("sparse", {"m": gd.Value("m", default=0)}))[0]["m"].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("command", "code", "flag"),
    [
        ("index holed", 1, "--on-error"),
        ("index cut", 1, "--on-error"),
        ("index a=low b=high", 1, "--missing"),
        ("index a=early b=late --on time", 2, "--within"),
        ("inspect cubes --op CenterCrop(2)", 2, "--field"),
        ("export cut --to npy --out out", 1, "--on-error"),
    ],
)
def test_an_advised_flag_cures(run, command, code, flag):
    message = " ".join(run(*command.split(), code=code).stderr.split())
    cure = re.findall(rf"{flag} (?:'[^']*'|\w+)", message)[-1]
    assert run(*command.split(), *shlex.split(cure)).stdout
