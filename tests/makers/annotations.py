"""The scenes of `objects` as pictures with COCO and YOLO annotations."""

import json

import numpy as np

from tests.makers.objects import SCENES, scene
from tests.makers.sources import png

CLASSES = ("cat", "dog", "no")


def write_pictures(folder):
    folder.mkdir(parents=True)
    for number, boxes in enumerate(SCENES):
        (folder / f"{number}.png").write_bytes(png(scene(boxes)["image"]))
    return folder


def coco_document():
    """The ids have gaps, and nothing is in order."""
    annotations = []
    for number, boxes in reversed(list(enumerate(SCENES))):
        for label, ((x0, y0, x1, y1), points) in enumerate(zip(boxes, scene(boxes)["points"], strict=True)):
            shapes = {
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "segmentation": [[x0, y0, x1, y0, x1, y1, x0, y1]],
                "keypoints": points.ravel().tolist(),
            }
            ids = {"id": 100 + len(annotations), "image_id": 10 * number, "category_id": 3 * label + 1}
            annotations.append(ids | shapes | {"iscrowd": int(label == 2), "area": 5.0})
    categories = [
        {"id": 3 * k + 1, "name": name, "keypoints": ["left_ear", "right_ear"]} for k, name in enumerate(CLASSES)
    ]
    images = [{"id": 10 * k, "file_name": f"{k}.png", "height": 30, "width": 40} for k in range(len(SCENES))]
    return {"annotations": annotations, "images": images[::-1], "categories": categories[::-1]}


def write_coco(path, document=None):
    path.write_text(json.dumps(document or coco_document()))
    return path


def write_yolo(folder, kind="boxes"):
    """A picture without objects gets no file."""
    folder.mkdir(parents=True)
    for number, boxes in enumerate(SCENES):
        lines = []
        for label, (box, points) in enumerate(zip(boxes, scene(boxes)["points"], strict=True)):
            x0, y0, x1, y1 = np.divide(box, (40, 30, 40, 30))
            numbers = [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
            more = {"polygons": [x0, y0, x1, y0, x1, y1, x0, y1], "points": [*numbers, *(points / (40, 30, 1)).flat]}
            lines.append(" ".join([str(label), *(f"{value:.6f}" for value in more.get(kind, numbers))]))
        if lines:
            (folder / f"{number}.txt").write_text("\n".join(lines) + "\n")
    return folder


def assert_scenes(dataset):
    """The dataset has what it can of `SCENES`, in order."""
    for sample, boxes in zip(dataset, SCENES, strict=True):
        expected = scene(boxes)
        np.testing.assert_array_equal(sample["image"], expected["image"])
        np.testing.assert_allclose(sample["boxes"], expected["boxes"], atol=1e-4)
        assert sample["classes"].tolist() == list(range(len(boxes)))
        if "masks" in sample:
            np.testing.assert_array_equal(sample["masks"], expected["masks"].clip(0, 1), strict=True)
        if "keypoints" in sample:
            np.testing.assert_allclose(sample["keypoints"], expected["points"], atol=1e-4)
