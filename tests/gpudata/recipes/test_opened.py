import os

import numpy as np
import pytest
from PIL import Image

import gpudata as gd
from gpudata.datasets.files import describe, opened_sources, summary


def test_each_source_is_found_once_however_it_is_wrapped(tmp_path):
    np.save(tmp_path / "0.npy", np.zeros(3))
    first, second = gd.open(tmp_path), gd.open(tmp_path)
    dataset = gd.join({"a": gd.concat([first, first[:1]]).cache(), "b": gd.concat([second, first])}, on="position")
    assert list(map(id, opened_sources(dataset))) == [id(opened_sources(one)[0]) for one in (first, second)]


def test_pictures_in_one_line(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    assert summary(describe(gd.open(tmp_path))).startswith("1 sample in 1 image file, ")


@pytest.fixture
def arrays(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(4):
        np.save(tmp_path / "data" / f"{number}.npy", np.full(8, number))
    return tmp_path / "data"


@pytest.mark.parametrize("opener", [gd.open, lambda source, **options: gd.Recipe(source, **options).dataset()])
def test_what_is_left_out_is_told(arrays, opener):
    os.truncate(arrays / "2.npy", 140)
    with pytest.warns(gd.DataWarning, match="left out what is damaged in .*2.npy"):
        dataset = opener(arrays, on_error="skip")
    assert [error.path for error in dataset.base.indexed.damage] == [str(arrays / "2.npy")]


def test_the_identity_notices_a_rewrite(arrays):
    stamped = gd.open(arrays).identity()
    assert gd.open(arrays).identity() == stamped
    before = (arrays / "1.npy").stat()
    np.save(arrays / "1.npy", np.full(8, 9))
    os.utime(arrays / "1.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert gd.open(arrays).identity() != stamped
