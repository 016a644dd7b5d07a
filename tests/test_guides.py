"""The code of the worked guides, run on small data in the layouts that they describe."""

import io
import shlex
import zipfile
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

import gpudata as gd
from tests.gpudata_cli.conftest import run  # noqa: F401
from tests.makers.batches import coordinates, noise, one_batch
from tests.makers.guides import blocks_of, run_page, write_science_data
from tests.makers.tfrecord import example, write_shard

# ruff: noqa: F811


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

    for number, picture in enumerate(pictures):
        Path(f"pictures/{number % 3}").mkdir(parents=True, exist_ok=True)
        Path(f"pictures/{number % 3}/{number}.jpg").write_bytes(picture["image/encoded"])

    names = run_page("vision.md")
    assert set(names["batch"]["mask"].ravel()) == {0, 5, 10, 255}
    for preset, name in {"resnet-v2": "resnet", "deit": "deit", "dino": "dino"}.items():
        assert gd.preset(preset, names["pictures"])[1] == names[name]
    Path("views.toml").write_text(*blocks_of("vision.md", "toml"))
    assert next(iter(gd.Recipe.load("views.toml").loader()))["small"].shape == (4, 8, 96, 96, 3)


def test_science_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_science_data()
    names = run_page("science.md", without="torch")
    batch = names["batch"]
    assert len(names["train"]) + len(names["test"]) < len(names["sun"]) == 19
    np.testing.assert_array_equal(batch["high"], batch["low"].repeat(4, axis=2).repeat(4, axis=3))
    np.testing.assert_allclose(names["squash"].inverse(batch["hmi"]), names["gauss"], atol=0.11)
    assert batch["high_valid"].mean() >= 0.9
    plain, turned = (one_batch(names["test"], ops) for ops in ([], [names["upright"]]))
    np.testing.assert_array_equal(turned["hmi"], plain["hmi"][:, ::-1, ::-1])
    np.testing.assert_array_equal(turned["high"], plain["high"])

    assert all(case["target/flare"] == 2 * (case["past/sharp"][1, 0, 0] == 2) for case in names["cases"])
    assert not set(names["known"].paths()) & set(names["unseen"].paths())
    assert (len(names["stamps"]), len(gd.open("distant"))) == (3, 2)
    for path in names["new"].paths():
        np.testing.assert_array_equal(np.load(f"segmented/{Path(path).name}"), np.load(f"mask/{Path(path).name}"))


def test_converting_guide(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    photos = {f"{number:04}": encoded(Image.fromarray(coordinates(20 + number, 30)), "JPEG") for number in range(10)}
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for name, photo in photos.items():
            archive.writestr(f"{name}.jpg", photo)
    Path("labels.csv").write_text("id,breed\n" + "".join(f"{k},{('pug', 'akita')[k % 2]}\n" for k in range(10)))
    with zipfile.ZipFile("dogs.zip", "w") as archive:
        for number, photo in enumerate(photos.values()):
            archive.writestr(f"{'train' if number < 6 else 'test'}/{number % 6}.jpg", photo)
        archive.writestr("train.csv", "Image ID,Breed Name\n" + "".join(f"{k},Breed {k % 2}\n" for k in range(6)))
    with h5py.File("galaxies.h5", "w") as file:
        file["images"], file["ans"] = noise((6, 69, 69, 3)), np.arange(6)

    for command in "".join(blocks_of("converting.md", "sh")).replace("\\\n", "").splitlines():
        run(*shlex.split(command)[1:])
    names = run_page("converting.md", without="tensorflow as tf")
    assert (list(names["breeds"]), len(names["train"]), len(names["val"])) == (["akita", "pug"], 8, 2)
    assert all(pet["label"] == 1 - len(pet["image"]) % 2 for pet in names["pets"])
    assert sorted((len(dog["image"]), dog["label"]) for dog in gd.open("dogs/train")) == [
        (20 + k, k % 2) for k in range(6)
    ]
    assert (len(gd.open("dogs/test")), list(gd.open("shards/*.tar").fields)) == (4, ["jpg", "cls"])
    galaxies = one_batch(gd.open("records"))
    np.testing.assert_array_equal(galaxies["image"], noise((6, 69, 69, 3)))
    assert galaxies["label"].tolist() == list(range(6))
