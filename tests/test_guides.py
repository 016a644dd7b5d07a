"""The code of the worked guides, run on small data in the layouts that they describe."""

import io
import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from astropy.io import fits
from PIL import Image

from tests.gpudata.helpers import coordinates, magnetogram, noise, one_batch
from tests.makers.tfrecord import example, write_shard


def run_page(name, without=None):
    """Leave out the blocks that import the module `without`."""
    text = (Path(__file__).parents[1] / "docs" / name).read_text()
    names = {"__name__": __name__}
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    exec("\n".join(block for block in blocks if f"import {without}\n" not in block), names)
    return names


def encoded(image, kind):
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def test_vision_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pictures = [{"image/encoded": encoded(Image.fromarray(coordinates(90 + k, 120)), "JPEG")} for k in range(8)]
    write_shard("imagenet/train-0", [example(one | {"image/class/label": [1000]}) for one in pictures])
    sides = {"xmin": 0.1, "ymin": 0.2, "xmax": 0.9, "ymax": 0.8}
    box = {f"image/object/bbox/{side}": [share] for side, share in sides.items()} | {"image/object/class/label": [3]}
    write_shard("detection/train", [example(one | box) for one in pictures[1:]] + [example(pictures[0])])
    masks = [Image.fromarray(noise((90 + k, 120)) % 3 * 5) for k in range(8)]
    for mask in masks:
        mask.putpalette(noise(768).tobytes())
    feature = "image/segmentation/class/encoded"
    write_shard(
        "segmentation/train", [example(one | {feature: encoded(masks[k], "PNG")}) for k, one in enumerate(pictures)]
    )

    assert set(run_page("vision.md")["batch"]["mask"].ravel()) == {0, 5, 10, 255}


def write_solar_data():
    for folder in ("low", "high", "hmi", "aia"):
        Path(folder).mkdir()
    for frame in range(20):
        time, low = datetime(2020, 5, 12) + frame * timedelta(hours=6), magnetogram(32, frame)
        high = low.repeat(4, axis=0).repeat(4, axis=1)
        np.save(f"low/{time:%Y%m%d_%H%M%S}", low)
        np.save(f"high/{time:%Y%m%d_%H%M%S}", high)
        hmi = fits.CompImageHDU(np.nan_to_num(high * 10, nan=-(2**31)).astype(np.int32))
        hmi.header.update(BSCALE=0.1, BLANK=-(2**31), QUALITY=int(frame == 3))
        hmi.writeto(f"hmi/hmi.m_720s.{time:%Y%m%d_%H%M%S}_TAI.1.magnetogram.fits")
        fits.writeto(f"aia/AIA{time:%Y%m%d_%H%M%S}_0193.fits", noise((8, 8), np.int16), fits.Header({"EXPTIME": 2.9}))


def test_solar_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_solar_data()
    names = run_page("solar.md", without="torch")
    batch = names["batch"]
    assert len(names["train"]) + len(names["test"]) < len(names["sun"]) == 19
    np.testing.assert_array_equal(batch["high"], batch["low"].repeat(4, axis=2).repeat(4, axis=3))
    np.testing.assert_allclose(names["squash"].inverse(batch["hmi"]), names["gauss"], atol=0.11)
    assert batch["high_valid"].mean() >= 0.9
    plain, turned = (one_batch(names["test"], ops) for ops in ([], [names["upright"]]))
    np.testing.assert_array_equal(turned["hmi"], plain["hmi"][:, ::-1, ::-1])
    np.testing.assert_array_equal(turned["high"], plain["high"])
