"""Class numbers and sets of shards are judged in a store as on a disk."""

import functools
import os
from urllib.parse import parse_qs, urlsplit

import pytest

import gpudata as gd
from tests.makers import faults
from tests.makers.google import bucket  # noqa: F401
from tests.makers.web import PASSWORD, Handler, fresh_process, serving  # noqa: F401
from tests.stores.reading import own_caches, shard  # noqa: F401

FILES = {f"pets/{folder}/1.jpg": faults.jpeg(0) for folder in ("train/a", "train/b", "train/c", "val/a", "val/c")}
FILES |= {"pets/train/annotations/all.json": b"{}"}
FILES |= {f"{folder}/x-{number}-of-3": shard([number]) for folder in ("whole", "holed") for number in range(3)}
del FILES["holed/x-1-of-3"]


@pytest.fixture
def web(tmp_path):
    for name, content in FILES.items():
        faults.write(tmp_path / "site" / os.path.dirname(name), {os.path.basename(name): content})
    with serving(functools.partial(Handler, directory=tmp_path / "site")) as host:
        yield f"http://me:{PASSWORD}@{host}"


@pytest.fixture
def google(bucket):  # noqa: F811
    answer = bucket.answer

    def with_levels(target, span):
        query = parse_qs(urlsplit(target).query)
        if "delimiter" not in query:
            return answer(target, span)
        prefix = query.get("prefix", [""])[0]
        inside = [name.removeprefix(prefix) for name in FILES if name.startswith(prefix)]
        folders = sorted({f"{prefix}{name.split('/')[0]}/" for name in inside if "/" in name})
        return 200, {"prefixes": folders, "items": [bucket.facts(prefix + name) for name in inside if "/" not in name]}

    bucket.objects, bucket.answer = FILES, with_levels
    return "gs://bucket"


@pytest.fixture(params=["web", "google"])
def top(request):
    return request.getfixturevalue(request.param)


def test_a_split_has_the_numbers_of_the_training_split(top):
    assert [sample["label"] for sample in gd.open(f"{top}/pets/val", "label")] == [0, 2]


def test_a_missing_shard_is_refused_and_a_chosen_subset_is_not(top):
    with pytest.raises(gd.DataError, match="holed/x-1-of-3: this shard is missing"):
        gd.open(f"{top}/holed")
    assert len(gd.open(f"{top}/whole/x-[02]*")) == 2
