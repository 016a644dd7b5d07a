import zipfile

import numpy as np
import pytest

from indexers.base.errors import DataError
from indexers.contract import Options
from indexers.index.opening import open_table
from indexers.storage.files import File
from tests.makers.archives import npy, zip_of


def test_a_member_that_fails_its_checksum_is_read_for_it_once(tmp_path, monkeypatch):
    archive = zip_of({"a/0.npy": npy(np.full(100, 7, np.uint8))}, zipfile.ZIP_STORED)
    (tmp_path / "a.zip").write_bytes(archive.replace(b"\7" * 100, b"\7" * 99 + b"\0"))
    files = open_table(tmp_path / "a.zip", Options()).table.files
    with pytest.raises(DataError, match=r"0\.npy: it is damaged: its CRC") as first:
        files.check_sum(0)
    monkeypatch.setattr(File, "read_into", lambda *_: pytest.fail("it was read again"))
    with pytest.raises(DataError) as second:
        files.check_sum(0)
    assert str(second.value) == str(first.value)
