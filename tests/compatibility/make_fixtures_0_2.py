"""How stored-0.2/ was made: `python -m tests.compatibility.make_fixtures_0_2`.

It stands for what users of release 0.2 have on their disks, so it is never made again. The files directly in data/,
their index, and the exports "parquet", "webdataset", "zarr" and "tfrecord-objects" were there before this script ran.
"""

import gzip
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tifffile
from astropy.io import fits
from PIL import Image

import gpudata as gd
from indexers.base.background import compile_in_foreground
from tests.compatibility import fixtures_0_2 as new
from tests.compatibility.fixtures import SOURCES, ramp
from tests.compatibility.make_fixtures import make_config_and_report, make_exports, make_states
from tests.makers.annotations import write_coco, write_pictures, write_yolo
from tests.makers.decoding import encode, noise

CONFIG = """version = 1
derive = ["split(0.5, seed=2)[0]", "tiles(24, overlap=2)"]
ops = [
    "RandomCrop(3)",
    "RandomApply([RandomChoice([RandomHorizontalFlip(1), RandomVerticalFlip(1)])], p=0.8)",
    "Views({'one': (2, [RandomCrop(2)])})",
]
source = "data/scenes/images"
batch_size = 2
repeats = 2
shuffle = true
seed = 3

[bench]
seconds = 0.02
step-ms = 1
"""


def make_data(data):
    """The photo and the Rice tiles are just large enough for learnt seek points."""
    rng = np.random.default_rng(0)
    for name in ("gzip", "tiff", "alpha", "timed", "photos", "wide-rice"):
        (data / name).mkdir()
    (data / "gzip/shard-0.tar.gz").write_bytes(gzip.compress((data / "shard-0.tar").read_bytes(), mtime=0))
    tifffile.imwrite(data / "tiff/a.tif", new.BANDS, photometric="minisblack", planarconfig="contig")
    Image.fromarray(new.RGBA).save(data / "alpha/a.png")
    for minute in (0, 1, 2, 9):
        image = fits.PrimaryHDU(ramp((2, 2), start=minute), fits.Header({"DATE-OBS": f"2014-01-01T00:0{minute}:00"}))
        image.writeto(data / f"timed/{minute}.fits")
    (data / "photos/a.jpg").write_bytes(encode(noise(32, 160, 3), "JPEG", quality=98))
    fits.CompImageHDU(rng.integers(30000, size=(2, 2048), dtype=np.int16)).writeto(data / "wide-rice/a.fits")
    write_pictures(data / "scenes/images")
    write_coco(data / "scenes/coco.json")
    write_yolo(data / "scenes/labels", "polygons")


def make_cache():
    for name in SOURCES:
        gd.open(f"data/{name}")
    for name, (options, _) in new.NEW_SOURCES.items():
        gd.open(f"data/{name}", **options)
    for name in new.ANNOTATIONS:
        new.annotated(name)
    for name in ("photos", "wide-rice"):
        with new.learning_loader(name) as loader:
            list(loader)


def make_stopped_swap():
    """The folder as it is when an export that overwrites another is killed in the midst of swapping the two."""
    out, stopped, unlink = Path("../swapping"), Path("exports/stopped-swap"), os.unlink
    gd.export(gd.arrays({"x": [1, 2]}), out, to="tfrecord", name="old", index_dir="../other")

    def look(*arguments, **options):
        unlink(*arguments, **options)
        marker = out / "gpudata-unfinished.json"
        if not stopped.exists() and marker.exists() and json.loads(marker.read_text()).get("replacement"):
            shutil.copytree(out, stopped)

    with mock.patch("os.unlink", look):
        gd.export(gd.arrays({"x": [3, 4, 5]}), out, to="tfrecord", overwrite=True, index_dir="../other")


def main():
    if (new.STORED_0_2 / "states.json").exists():
        raise SystemExit(f"{new.STORED_0_2} is whole, and is never made again.")
    compile_in_foreground()  # or another decoder serves, which learns no seek points
    make_data(new.STORED_0_2 / "data")
    with tempfile.TemporaryDirectory() as scratch, new.working_copy_0_2(Path(scratch).resolve()) as folder:
        make_cache()
        shutil.copytree("cache", new.STORED_0_2 / "cache", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*lock"))
        make_exports({name: one for name, one in new.EXPORTS.items() if not Path("exports", name).exists()})
        make_stopped_swap()
        make_states(new.LOADERS)
        make_config_and_report(CONFIG)
        shutil.rmtree("cache")
        shutil.rmtree("data")
        shutil.copytree(folder, new.STORED_0_2, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
