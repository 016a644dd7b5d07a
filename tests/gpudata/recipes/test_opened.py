import numpy as np
from PIL import Image

import gpudata as gd
from gpudata.datasets.opened import describe, opened_sources, summary


def test_each_source_is_found_once_however_it_is_wrapped(tmp_path):
    np.save(tmp_path / "0.npy", np.zeros(3))
    first, second = gd.open(tmp_path), gd.open(tmp_path)
    dataset = gd.join({"a": gd.concat([first, first[:1]]).cache(), "b": gd.concat([second, first])}, on="position")
    assert list(map(id, opened_sources(dataset))) == [id(opened_sources(one)[0]) for one in (first, second)]


def test_pictures_in_one_line(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    assert summary(describe(gd.open(tmp_path))).startswith("1 sample in 1 image file, ")
