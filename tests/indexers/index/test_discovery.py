import os

import pytest

from indexers.base.errors import DataError
from indexers.index.discovery import parts_of
from indexers.storage.paths import find_files


@pytest.fixture
def found(tmp_path, monkeypatch):
    """Make some files, and give what a source finds among them by relative names."""
    monkeypatch.chdir(tmp_path)

    def find(source, *names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        paths = find_files(parts_of(source), {})
        assert all(map(os.path.isabs, paths))
        return [os.path.relpath(path) for path in paths]

    return find


def test_a_folder_is_sorted_and_recursive_and_passes_over_hidden_and_side_files(found):
    data = ["d/B.NPY", "d/a/x y.fits", "d/train-00000-of-00002", "d/été.npy"]
    sides = ["d/.hidden", "d/.git/x", "d/README", "d/a.idx", "d/a/info.JSON", "d/__MACOSX/x.npy", "d/_SUCCESS"]
    assert found("d", *reversed(data), *sides) == data


def test_a_list_keeps_its_order_and_may_name_anything(found, tmp_path):
    source = ["z", tmp_path / "d", "a*", ".hidden"]
    assert found(source, "z", "d/2", "d/1", "a2", "a1", ".hidden") == ["z", "d/1", "d/2", "a1", "a2", ".hidden"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("d/t-*", ["d/t-1", "d/t-2"]),
        ("d/t-[!1]", ["d/t-2"]),
        ("d/s?", ["d/s1/deep/c.npy", "d/s1/t-3"]),
        ("*/*/t-*", ["d/s1/t-3"]),
        ("d/**/t-[1-3]", ["d/s1/t-3", "d/t-1", "d/t-2"]),
        ("?/**/t-[!1]", ["d/s1/t-3", "d/t-2"]),
        ("**/*.npy", ["d/s1/deep/c.npy"]),
        ("d/**/deep", ["d/s1/deep/c.npy"]),
        ("d/**", ["d/s1/deep/c.npy", "d/s1/t-3", "d/t-1", "d/t-2"]),
    ],
)
def test_globs(found, pattern, expected):
    assert found(pattern, "d/t-2", "d/t-1", "d/t-1.idx", "d/s1/t-3", "d/s1/deep/c.npy") == expected


def test_what_exists_is_never_a_glob(found):
    assert found("a[1].npy", "a[1].npy", "a1.npy") == ["a[1].npy"]
    assert found("run [2]/t-*", "run [2]/t-1", "run 2/t-1") == ["run [2]/t-1"]


@pytest.mark.parametrize("source", ["d", "d/**/*"])
def test_links_are_followed_and_each_folder_is_entered_once(found, source):
    found(".", "d/real/a", "outside/b", "beside/c")
    for link, target in {"d/alias": "real", "d/out": "../outside", "d/real/loop": "..", "d/up": ".."}.items():
        os.symlink(target, link)
    os.symlink("real/a", "d/file")
    assert found(source) == ["d/file", "d/out/b", "d/real/a"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing", "no such file"),
        ("d", "no data files"),
        ("d/*.npy", "matches"),
        ("s3://key@b/x", r"^s3://b/x: s3:// URLs cannot carry"),
    ],
)
def test_nothing_found(found, source, message):
    with pytest.raises(DataError, match=message):
        found(source, "d/README.md")


@pytest.mark.parametrize(("source", "error"), [([], ValueError), ("", ValueError), (3, TypeError), (b"d", TypeError)])
def test_wrong_calls(source, error):
    with pytest.raises(error, match="source"):
        parts_of(source)


@pytest.mark.parametrize("source", ["d", "d/*", "d/**/*"])
def test_a_keystone_stands_for_all_that_lies_in_its_folder(found, source):
    found("d", "d/a/.second", "d/a/first.json", "d/a/x/first.json", "d/a/x/0", "d/b/.second", "d/b/0", "d/c/0")
    paths = find_files([source], {}, ["first.json", ".second"])
    assert list(map(os.path.relpath, paths)) == ["d/a/first.json", "d/b/.second", "d/c/0"]
