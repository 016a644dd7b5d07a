"""A folder on a disk and one in a store keep the same promises."""

import pytest
from crc32c import crc32c

from indexers.storage.paths import folder_at


@pytest.fixture(params=["disk", "store"])
def folder(request, tmp_path):
    return folder_at(tmp_path / "new" if request.param == "disk" else request.getfixturevalue("place").s3)


def test_what_is_written_is_listed_read_and_removed(folder):
    assert (folder.names_in(), folder.read("a"), folder.stamps_in(["inner"])) == (set(), None, [{}])
    folder.write("a", [b"ab", memoryview(b"c")])
    folder.within("inner").write("b", [b"de"])
    folder.within("inner/deeper").write("c", [b"f"])
    assert folder.names_in() == {"a", "inner"}
    assert folder.read_all(["a", "absent", "inner/b"]) == [b"abc", None, b"de"]
    assert folder.checksum("a") == crc32c(b"abc")

    inner, absent = folder.stamps_in(["inner", "absent"])
    assert (list(inner), absent) == (["inner/b"], {})
    with folder.open("inner/b", inner["inner/b"]) as file:
        assert file.read(1, 9) == b"e"

    folder.remove(["a", "absent"])
    assert folder.taken(["a", "inner/b"]) == ["inner/b"]


def test_a_write_that_fails_or_gives_no_name_changes_nothing(folder):
    def pieces():
        yield b"new"
        raise KeyError

    folder.write("a", [b"old"])
    with pytest.raises(KeyError):
        folder.write("a", pieces())
    assert folder.create(lambda out: out.writelines([b"unwanted"]), folder.mode) is None
    assert (folder.names_in(), folder.read("a")) == ({"a"}, b"old")
