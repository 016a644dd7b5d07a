import pytest
from PIL import Image

import gpudata as gd
from gpudata.datasets.files import opened_sources
from tests.cuda.helpers import assert_alike, assert_as_on_cpu, decoded, load, picture
from tests.makers.decoding import encode, noise
from tests.makers.seek_points import IMAGES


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


@pytest.mark.parametrize("decode", ["auto", "cpu", "gpu"])
def test_pieces_of_jpegs(libraries, cuda, tmp_path, decode):
    for number in range(3):
        large = Image.fromarray(decoded(picture(number))).resize((700, 400))
        large.save(tmp_path / f"{number}.jpg", subsampling=number, quality=95)
    ops, dataset = [gd.RandomCrop((9, 13))], gd.open(tmp_path, seek_points=True)
    assert_alike(load(dataset, ops, device=cuda, decode=decode), load(gd.open(tmp_path), ops, device="cpu"))
    assert opened_sources(dataset)[0].seek_points.tally.cut >= 3


@pytest.mark.parametrize("decode", ["auto", "cpu", "gpu"])
def test_reduced_pictures(libraries, cuda, tmp_path, decode):
    (tmp_path / "a.jpg").write_bytes(encode(noise(200, 300, 3), "JPEG"))
    dataset, ops = gd.open(tmp_path, {"image": gd.Image(reduce=True)}, seek_points=True), [gd.RandomResizedCrop(16)]
    assert_as_on_cpu(dataset, ops, device=cuda, decode=decode, tolerance=2e-5)
