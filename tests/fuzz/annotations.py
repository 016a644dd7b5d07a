"""The readers of COCO and YOLO annotations, and the drawing of their masks."""

import json
import random
from contextlib import suppress

import numpy as np

from tests.fuzz.driver import Target
from tests.makers.annotations import coco_document

ODD_VALUES = [None, True, -1, 0, 1e30, 2**70, float("nan"), "", "x", "7", [], [[]], [1], [[1, 2]], {}, {"counts": ""}]


def coco_seeds():
    document = coco_document()
    document["annotations"][0]["segmentation"] = {"size": [30, 40], "counts": [100, 50, 1050]}
    document["annotations"][1]["segmentation"] = {"size": [30, 40], "counts": "T3b1jP1"}
    return [json.dumps(document).encode()]


def with_an_odd_value(data):
    """Most mutants are no JSON. Those become the seed with one value of another kind."""
    with suppress(ValueError):
        json.loads(data)
        return data
    rng, document = random.Random(data), json.loads(coco_seeds()[0])
    holder, key = document, rng.choice(list(document))
    while isinstance(holder[key], list | dict) and rng.random() < 0.85:
        holder = holder[key]
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    holder[key] = rng.choice(ODD_VALUES)
    return json.dumps(document).encode()


def draw(objects):
    from indexers.base.arena import Arena
    from indexers.codecs.outlines import OutlinePixels
    from indexers.formats.annotations.matching import matched
    from indexers.formats.annotations.objects import SHARE_UNIT

    json.dumps([objects.names, objects.classes, objects.flip_pairs, objects.faults])
    arrays, unit = objects.arrays, SHARE_UNIT * objects.normalized
    if count := len(arrays["outlines"]):
        pixels = OutlinePixels(arrays["outlines"], arrays["parts"], arrays["corners"], arrays["runs"], (30, 40), unit)
        for region in ([0, 0, 30, 40], [7, 9, 11, 13]):
            (stored,) = pixels.read(np.arange(count), np.tile(region, (count, 1)), Arena())
            assert all(crop.max() <= 1 for crop in stored.crops)
    matched(objects, [f"/pictures/{number}.png" for number in range(4)], skip_bad=True)


def run_coco(data, _folder):
    from indexers.formats.annotations import coco, yolo

    draw(coco.read("a.json", yolo.decoded(data)))


def run_yolo(data, _folder):
    from indexers.formats.annotations import yolo

    description, _, lines = data.rpartition(b"---")
    described = yolo.described("data.yaml", description) if description else yolo.Description()
    draw(yolo.read("/labels", [("/labels/0.txt", lines)], described))


YOLO_SEEDS = [
    b"0 .5 .5 .2 .3\n1 .1 .1 .9 .2 .5 .95\n",
    b"0 .5 .5 .2 .3 .1 .1 2 .3 .3 0\n",
    b"names: {0: a, 1: b}\nkpt_shape: [2, 2]\nflip_idx: [1, 0]\n---1 .5 .5 .2 .3 .1 .1 .3 .3\n",
]
TARGETS = {"coco": Target(coco_seeds, run_coco, with_an_odd_value), "yolo": Target(lambda: YOLO_SEEDS, run_yolo)}
