"""Scenes whose boxes, masks and keypoints all show the same rectangles."""

import numpy as np

import gpudata as gd

BOXES = [[2, 3, 10, 9], [20, 14, 38, 28], [6, 0, 18, 30]]
SCENES = [BOXES, [], BOXES[:1], BOXES[1:]]


def scene(boxes, size=(30, 40)):
    """A mask has its box's label as its value. The points are the centres of its first and its last pixel."""
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    masks = np.zeros((len(boxes), *size), np.uint8)
    for label, (x0, y0, x1, y1) in enumerate(boxes.astype(int), 1):
        masks[label - 1, y0:y1, x0:x1] = label
    points = np.dstack([(boxes + np.array([0.5, 0.5, -0.5, -0.5])).reshape(-1, 2, 2), np.full((len(boxes), 2), 2)])
    image = np.dstack([masks.max(axis=0, initial=0) * 60] * 3)
    return {"image": image, "boxes": boxes, "labels": np.arange(len(boxes)) + 1, "masks": masks, "points": points}


def scenes(boxes_by_sample=SCENES, sizes=None, **fields):
    samples = [scene(boxes, sizes[row] if sizes else (30, 40)) for row, boxes in enumerate(boxes_by_sample)]
    declared = {
        "image": gd.Image(),
        "boxes": gd.Boxes(normalized=False, labels="labels", max_count=4),
        "labels": "labels",
        "masks": gd.Mask(per="boxes"),
        "points": gd.KeyPoints(per="boxes"),
    }
    return gd.source(samples, declared | fields)


def assert_objects_agree(batch, slack=1e-4):
    """In a ragged batch, each box hugs its mask, and each point that is seen lies on it."""
    names = ("image", "boxes", "labels", "masks", "points", "boxes_count")
    for image, boxes, labels, masks, points, count in zip(*(batch[name] for name in names), strict=True):
        assert masks.shape == (count, *image.shape[:2])
        for box, label, mask, own in zip(boxes, labels, masks, points, strict=True):
            ys, xs = np.nonzero(mask)
            assert set(mask[ys, xs]) == {label}
            np.testing.assert_allclose(box, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=slack)
            for x, y, visibility in own:
                near = np.hypot(xs + 0.5 - x, ys + 0.5 - y).min() <= 2 * slack
                assert near if visibility else (x, y) == (0, 0)
