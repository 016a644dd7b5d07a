"""The detection ops against torchvision's, and its Mask R-CNN on our batches."""

import os

import numpy as np
import pytest

import gpudata as gd
from tests.makers.annotations import write_coco, write_pictures
from tests.makers.batches import coordinates, noise, one_batch
from tests.makers.guides import run_page
from tests.makers.objects import BOXES, scene, scenes

COUNT = 1500
FIELDS = {
    "image": gd.Image(),
    "boxes": gd.Boxes(normalized=False, labels="labels"),
    "labels": "labels",
    "masks": gd.Mask(per="boxes"),
}


@pytest.fixture(scope="module")
def v2():
    if not os.environ.get("CI"):
        pytest.importorskip("torchvision")
    from torchvision.transforms import v2

    return v2


def theirs(transform, sample):
    import torch
    from torchvision import tv_tensors

    boxes = tv_tensors.BoundingBoxes(sample["boxes"].copy(), format="xyxy", canvas_size=sample["image"].shape[:2])
    image, labels = tv_tensors.Image(sample["image"].transpose(2, 0, 1)), torch.from_numpy(sample["labels"])
    result = transform({"image": image, "boxes": boxes, "labels": labels, "masks": tv_tensors.Mask(sample["masks"])})
    return {name: value.numpy() for name, value in result.items()} | {"image": result["image"].permute(1, 2, 0).numpy()}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ScaleJitter", [(90, 50), (1.5, 1.5)]),
        ("ScaleJitter", [(21, 50), (1, 1)]),
        ("RandomShortestSize", [47]),
        ("RandomShortestSize", [47, 50]),
        ("SanitizeBoundingBoxes", [7]),
        ("SanitizeBoundingBoxes", [1, 253]),
    ],
)
def test_same_values(v2, name, arguments):
    sample = scene([*BOXES, [5, 5, 5, 9]]) | {"image": noise((30, 40, 3))}
    found = one_batch(gd.source([sample], FIELDS), [getattr(gd, name)(*arguments)], ragged=True)
    expected = theirs(getattr(v2, name)(*arguments), sample)
    np.testing.assert_allclose(found["image"][0].astype(int), expected["image"], atol=1)
    np.testing.assert_allclose(found["boxes"][0], expected["boxes"], atol=1e-4)
    assert found["labels"][0].tolist() == expected["labels"].tolist()
    # torchvision moves masks by its "nearest", which is up to half a pixel off the image. Ours is its "nearest-exact".
    assert (found["masks"][0] == expected["masks"]).mean() > 0.95


def figures(image, boxes):
    """What a draw has decided: the size, the corner that the first pixel comes from, and where the boxes are."""
    return [*image.shape[:2], *image[0, 0, :2], len(boxes), *boxes[0]]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ScaleJitter", {"target_size": (40, 50)}),
        ("RandomShortestSize", {"min_size": [20, 30, 45], "max_size": 50}),
        ("RandomZoomOut", {"side_range": (1, 2.5), "p": 0.7}),
        ("RandomIoUCrop", {}),
        ("RandomIoUCrop", {"sampler_options": [0.2, 0.6], "min_scale": 0.5, "trials": 3}),
    ],
)
def test_same_distributions(v2, name, options):
    import torch

    torch.manual_seed(0)
    sample, transform = scene(BOXES) | {"image": coordinates(30, 40)}, getattr(v2, name)(**options)
    if name == "RandomIoUCrop":  # which leaves it to this op to drop what it has zeroed
        transform = v2.Compose([transform, v2.SanitizeBoundingBoxes()])
    dataset = gd.source([sample] * COUNT, FIELDS).select(["image", "boxes"])
    batch = one_batch(dataset, [getattr(gd, name)(**options)], ragged=True)
    found = np.array(list(map(figures, batch["image"], batch["boxes"])), float).round(2)
    drawn = (theirs(transform, sample) for _ in range(COUNT))
    expected = np.array([figures(one["image"], one["boxes"]) for one in drawn], float).round(2)
    skipped = (2, 3) if name in ("ScaleJitter", "RandomShortestSize") else ()  # those may round either way
    for column in set(range(found.shape[1])) - set(skipped):
        edges = np.unique(expected[:, column]) + 0.011
        ours, others = ((values[:, column, np.newaxis] < edges).mean(axis=0) for values in (found, expected))
        assert np.abs(ours - others).max() < 2 * np.sqrt(2 / COUNT), column  # Kolmogorov and Smirnov's test


def test_keypoints_are_resized_as_in_its_detection_recipe(v2):
    import torch
    from torchvision.models.detection.transform import resize_keypoints

    dataset = scenes([BOXES])
    found = one_batch(dataset, [gd.Resize((45, 70))], ragged=True)["points"][0]
    expected = resize_keypoints(torch.from_numpy(dataset[0]["points"]), [30, 40], [45, 70])
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_mask_rcnn_takes_a_step(v2, tmp_path, monkeypatch):
    """The page's own training loop, with a tiny model in place of its ResNet."""
    import torch
    from torchvision.models import detection
    from torchvision.models.detection.rpn import AnchorGenerator

    def tiny(num_classes, **_):
        backbone = torch.nn.Conv2d(3, 8, 8, 8)
        backbone.out_channels = 8
        few = {"rpn_post_nms_top_n_train": 8, "box_batch_size_per_image": 4, "min_size": 64, "max_size": 96}
        anchors = AnchorGenerator(((16, 32),), ((1.0,),))
        model = detection.MaskRCNN(backbone, num_classes, rpn_anchor_generator=anchors, **few)
        first.append(backbone.weight.detach().clone())
        return model

    first = []
    torch.manual_seed(0)
    monkeypatch.setattr(detection, "maskrcnn_resnet50_fpn", tiny)
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "train2017")
    write_coco(tmp_path / "instances_train2017.json")
    names = run_page("detection.md")
    losses = {name: loss.item() for name, loss in names["losses"].items()}
    assert np.isfinite(list(losses.values())).all()
    assert losses["loss_mask"] > 0
    assert not torch.equal(names["model"].backbone.weight, first[0])
