import pytest

import gpudata as gd
from gpudata.recipes.opened import opened_sources
from tests.cuda.helpers import assert_alike, load
from tests.indexers.images.decoding import encode, noise
from tests.indexers.seek.test_rice import IMAGES


@pytest.mark.parametrize("name", ["u1", "i2", "cube", "dithered", "with NaN"])
@pytest.mark.parametrize("ops", [[], [gd.RandomCrop((2, 333))]], ids=["whole", "crop"])
def test_pieces_of_rice_tiles(cuda, tmp_path, name, ops):
    for number in range(3):
        (tmp_path / f"{number}.fits").write_bytes(IMAGES[name]())
    expected = load(gd.open(tmp_path), ops, device="cpu")
    dataset = gd.open(tmp_path, seek_points=True)
    assert_alike(load(dataset, ops, device=cuda), expected)
    tally = opened_sources(dataset)[0].seek_points.tally
    assert tally.cut >= 3  # the next epoch may have begun
    assert tally.ordinary == 0


def test_reduced_pictures(cuda, tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode(noise(200, 300, 3), "JPEG"))
    dataset, ops = gd.open(tmp_path, {"image": gd.Image(reduce=True)}, seek_points=True), [gd.RandomResizedCrop(16)]
    assert_alike(load(dataset, ops, device=cuda), load(dataset, ops, device="cpu"), tolerance=1)
