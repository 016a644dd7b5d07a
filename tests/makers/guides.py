"""Running the examples of a docs page."""

import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from astropy.io import fits

from tests.makers.batches import magnetogram, noise

DOCS = Path(__file__).parents[2] / "docs"


def blocks_of(name, language):
    (page,) = DOCS.rglob(name)
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(name, without=None):
    """Leave out the blocks that import the module `without`."""
    names, blocks = {"__name__": __name__}, blocks_of(name, "python")
    exec("\n".join(block for block in blocks if f"import {without}\n" not in block), names)
    return names


def write_science_data():
    for write in (_write_discs, _write_flares, _write_galaxies, _write_scans):
        write()


def _write_discs():
    for folder in ("low", "high", "hmi", "aia"):
        Path(folder).mkdir()
    for frame in range(20):
        time, low = datetime(2020, 5, 12) + frame * timedelta(hours=6), magnetogram(32, frame)
        high = low.repeat(4, axis=0).repeat(4, axis=1)
        np.save(f"low/{time:%Y%m%d_%H%M%S}", low)
        np.save(f"high/{time:%Y%m%d_%H%M%S}", high)
        hmi = fits.CompImageHDU(np.nan_to_num(high * 10, nan=-(2**31)).astype(np.int32))
        hmi.header.update(BSCALE=0.1, BLANK=-(2**31), QUALITY=int(frame == 3), CDELT1=0.5, CDELT2=0.5)
        hmi.writeto(f"hmi/hmi.m_720s.{time:%Y%m%d_%H%M%S}_TAI.1.magnetogram.fits")
        fits.writeto(f"aia/AIA{time:%Y%m%d_%H%M%S}_0193.fits", noise((8, 8), np.int16), fits.Header({"EXPTIME": 2.9}))


def _write_flares():
    Path("sharps").mkdir()
    rows = ["harp,time,class"]
    for harp in range(10, 20):
        for hour in set(range(5)) - {harp - 10}:
            time = datetime(2014, 10, harp, hour)
            header = fits.Header({"HARPNUM": harp, "T_REC": f"{time:%Y.%m.%d_%H:%M:%S}_TAI"})
            fits.writeto(f"sharps/{harp}.{hour}.fits", np.full((harp, 2 * harp), hour, np.float32), header)
            rows.append(f"{harp},{time - timedelta(seconds=35):%Y-%m-%d %H:%M:%S},{'M' if hour == 3 else 'none'}")
    Path("flares.csv").write_text("\n".join(rows))


def _write_galaxies():
    sky = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": -1e-3, "CDELT2": 1e-3, "CRPIX1": 50, "CRPIX2": 50}
    for band in "gri":
        Path(band).mkdir()
        for ra in (10, 11):
            fits.writeto(f"{band}/{ra}.fits", noise((100, 100), np.float32), fits.Header(sky | {"CRVAL1": ra}))
    Path("galaxies.csv").write_text("ra,dec,redshift\n10.01,0.04,0.2\n11,-0.01,1.4\n12,0,2\n10,0,1.1\n")


def _write_scans():
    for folder in ("image", "mask"):
        Path(folder).mkdir()
    for number in range(10):
        scan = np.random.default_rng(number).random((1, 16 + number, 20, 18), np.float32)
        np.save(f"image/case_{number}", scan)
        np.save(f"mask/case_{number}", (scan > 0.5).astype(np.uint8))
