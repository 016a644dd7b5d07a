"""Data in a store, for tasks that run elsewhere."""

import pytest

from indexers.index import seek_points
from indexers.index.scanning import Scanner
from tests.makers.seek_points import PICTURES
from tests.makers.tfrecord import example, record

SHARDS = {f"train-{n}-of-3": b"".join(record(example({"image": data})) for data in PICTURES[n::3]) for n in range(3)}


def stored(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.suffix in (".index", ".points")
    }


@pytest.fixture
def no_local_work(monkeypatch):
    def forbid():
        for kind, name in ((Scanner, "scan_all"), (seek_points, "_run_here")):
            monkeypatch.setattr(kind, name, lambda *_: pytest.fail("the driver did the work"))

    return forbid
