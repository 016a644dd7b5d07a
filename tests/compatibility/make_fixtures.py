"""How stored/ was made: `python -m tests.compatibility.make_fixtures`.

It stands for what users of the first release have on their disks, so it is never made again. A new version of a format
gets new fixtures beside it.
"""

import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from astropy.io import fits
from PIL import Image

import gpudata as gd
from tests.compatibility.fixtures import CLASSES, EXPORTS, LOADERS, SOURCES, STORED, ramp, run, two_passes, working_copy
from tests.makers.tfrecord import example, tensor, write_shard

CONFIG = """version = 1
ops = ["RandomCrop(2, of='low')", "RandomVerticalFlip(p=0.7)", "Normalize(1, 2, scale=1/4, fields=['low'])"]
fields = ["low", "high=Image('high')", "exptime=high/header/EXPTIME"]
on = "position"
batch_size = 1
shuffle = true
seed = 3
last_batch = "pad"
layout = "NCHW"

[source]
low = { source = "data/npy/stack.npy", rows = true }
high = { source = "data/fits", hdu = 0, where = "EXPTIME > 0" }

[bench]
seconds = 0.02
step-ms = 1
"""


def picture(rng, height, width, kind):
    Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def make_data(data):
    """The first picture of a source is just large enough for seek points, and so are the Rice tiles."""
    rng = np.random.default_rng(0)
    for name in [*SOURCES, *(f"pictures/{name}" for name in CLASSES)]:
        (data / name).mkdir(parents=True)
    for name, size, kind in [
        ("cat/a.jpg", (32, 128), "JPEG"),
        ("cat/b.png", (3, 4), "PNG"),
        ("dog/c.jpg", (8, 8), "JPEG"),
    ]:
        (data / "pictures" / name).write_bytes(picture(rng, *size, kind))
    records = [
        {"image": picture(rng, *size, "JPEG"), "label": n, "vector": [n, 0.5], "tensor": tensor(ramp((2, 2), start=n))}
        for n, size in enumerate([(32, 128), (8, 8), (8, 9)])
    ]
    write_shard(data / "tfrecord/train-0", map(example, records[:2]))
    write_shard(data / "tfrecord/train-1", map(example, records[2:]))
    np.save(data / "npy/stack.npy", np.asfortranarray(ramp((2, 3, 4), ">f4")))
    np.savez(data / "npz/stored.npz", x=ramp((2, 3), "int16"), y=1.5)
    np.savez_compressed(data / "npz/deflated.npz", x=ramp((2, 3), "int16", 9), y=2.5)
    fits.writeto(data / "fits/a.fits", ramp((6, 8)), fits.Header({"EXPTIME": 2.5}))
    scaled = fits.PrimaryHDU(ramp((6, 8), "int16"), fits.Header({"EXPTIME": 1.5}))
    scaled.header.update(BSCALE=0.5, BZERO=3, BLANK=5)
    scaled.writeto(data / "fits/b.fits")
    fits.CompImageHDU(rng.integers(2000, size=(3, 600), dtype=np.int16)).writeto(data / "rice/integers.fits")


def make_exports(exports):
    for name, (dataset, options) in exports.items():
        gd.export(dataset(), out := Path("exports", name), index_dir="../other", **options)
        manifest = out / "gpudata-export.json"
        manifest.write_text(manifest.read_text().replace(str(Path("data").absolute()), "/fixture"))


def make_states(loaders):
    """Each state is from the first step of the second epoch, and the batches are those of an unbroken run."""
    lines = []
    for name, make in loaders.items():
        with make() as loader:
            list(loader)
            next(iter(loader))
            state = loader.state_dict()
        with make() as loader:
            list(loader)
            second, third = two_passes(loader)
        short = json.loads(json.dumps([second[1:], third]), parse_float=lambda text: round(float(text), 5))
        lines.append(f'"{name}": {{"state": {json.dumps(state)},\n "passes": {json.dumps(short, separators=",:")}}}')
    Path("states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def make_config_and_report(config):
    Path("config.toml").write_text(config)
    Path("config-batches.json").write_text(json.dumps(two_passes(gd.Recipe.load("config.toml").loader())) + "\n")
    report = run("bench", "--config", "config.toml", "--device", "cpu", "--threads", 1)
    report["hardware"] |= {"system": "Linux", "cpu": "a CPU"}
    Path("report.json").write_text(json.dumps(report) + "\n")


def main():
    if STORED.exists():
        raise SystemExit(f"{STORED} exists, and is never made again.")
    with tempfile.TemporaryDirectory() as scratch:
        make_data(Path(scratch, "new/data"))
        with working_copy(Path(scratch, "copy").resolve(), Path(scratch, "new")) as folder:
            for name in SOURCES:
                gd.open(f"data/{name}", seek_points=True)
            make_exports(EXPORTS)
            make_states(LOADERS)
            make_config_and_report(CONFIG)
        shutil.copytree(folder, STORED, ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    main()
