import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from indexers.base.errors import DataError
from indexers.storage.files import FileSet

SIZE = 300


def write_files(folder, count):
    paths = [folder / f"é {number}" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(np.random.default_rng(number).bytes(SIZE))
    return FileSet(list(map(str, paths)), np.full(count, SIZE), np.array([path.stat().st_mtime_ns for path in paths]))


def read(files, ranges):
    numbers, offsets, sizes = np.array(ranges, np.int64).reshape(-1, 3).T
    out = np.zeros(sizes.sum(), np.uint8)
    files.read_ranges(numbers, offsets, sizes, out, sizes.cumsum() - sizes)
    return out.tobytes()


def open_descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.fixture(params=["kept open", "opened for each read"])
def files(request, tmp_path, monkeypatch):
    limit = 0 if request.param == "opened for each read" else 2**20
    monkeypatch.setattr("indexers.storage.files._kept_descriptors", set())
    monkeypatch.setattr(resource, "getrlimit", lambda _kind: (limit, limit))
    return write_files(tmp_path, 3)


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0, 50, 100, 151]), st.sampled_from([0, 1, 50, 149]))))
def test_ranges_come_in_the_order_asked(files, ranges):
    contents = [Path(path).read_bytes() for path in files.paths]
    assert read(files, ranges) == b"".join(contents[number][at : at + size] for number, at, size in ranges)


def rewrite(path):
    Path(path).write_bytes(bytes(SIZE))
    os.utime(path, ns=(1, 1))


def replace(path):
    Path(f"{path}.new").write_bytes(bytes(SIZE))
    os.utime(f"{path}.new", ns=(1, 1))
    os.replace(f"{path}.new", path)


@pytest.mark.parametrize("ranges", [[(1, 0, 200)], [(0, 0, 9), (1, 0, 200), (2, 0, 9)]], ids=["one", "several"])
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: os.truncate(path, 7), "shrank.*found 7"),
        (os.unlink, "vanished"),
        (rewrite, "changed"),
        (replace, "changed"),
    ],
)
def test_a_file_that_changes_is_named(files, ranges, harm, cause):
    read(files, ranges)
    harm(files.paths[1])
    with pytest.raises(DataError, match=f"é 1: .*{cause}"):
        read(files, ranges)


def test_a_range_past_the_end_is_an_error(files):
    with pytest.raises(DataError, match=r"é 2: .*fell short"):
        read(files, [(0, 0, 9), (2, SIZE - 1, 2)])


def test_a_copy_has_descriptors_of_its_own_and_all_are_closed(files):
    ranges, before = [(0, 5, 9), (2, 0, 9)], open_descriptors()
    first = pickle.loads(pickle.dumps(files))
    expected = read(first, ranges)
    second = pickle.loads(pickle.dumps(first))
    del first
    assert read(second, ranges) == expected
    del second
    assert open_descriptors() <= before


def test_more_files_than_descriptors(tmp_path):
    code = f"""
import resource
from pathlib import Path
from tests.indexers.storage.test_files import SIZE, read, write_files
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
files = write_files(Path({str(tmp_path)!r}), 500)
assert read(files, [(number, 0, SIZE) for number in range(500)]) == b"".join(Path(p).read_bytes() for p in files.paths)
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True)
