"""Running the examples of a docs page."""

import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from astropy.io import fits

from tests.makers.batches import magnetogram, noise


def blocks_of(name, language):
    text = (Path(__file__).parents[2] / "docs" / name).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_page(name, without=None):
    """Leave out the blocks that import the module `without`."""
    names, blocks = {"__name__": __name__}, blocks_of(name, "python")
    exec("\n".join(block for block in blocks if f"import {without}\n" not in block), names)
    return names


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
