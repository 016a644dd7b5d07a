import numpy as np
import pytest

import gpudata as gd
from tests.cuda.helpers import assert_alike, load
from tests.makers.archives import fits_of, npy, picture, saved, tar_of, zip_of
from tests.makers.batches import noise


@pytest.mark.parametrize("suffix", ["jpg", "npy", "fits"])
def test_crops_of_members(cuda, tmp_path, suffix):
    frames = [noise((24, 32), np.int16, seed) for seed in range(3)]
    files = {
        "jpg": map(picture, range(3)),
        "npy": map(npy, frames),
        "fits": (fits_of(one, rice=True) for one in frames),
    }
    members = {f"{number}.{suffix}": data for number, data in enumerate(files[suffix])}
    shard, folder = saved(tmp_path / "a-0.tar", tar_of(members)), saved(tmp_path / "a.zip", zip_of(members))
    expected = load(gd.open(folder, {"x": gd.Image()}), [gd.RandomCrop(9)], device="cpu")
    for source in (shard, folder):
        assert_alike(load(gd.open(source, {"x": gd.Image()}), [gd.RandomCrop(9)], device=cuda, decode="cpu"), expected)
