"""Boxes, instance masks and keypoints on each device."""

import pytest

import gpudata as gd
from tests.cuda.helpers import assert_as_on_cpu
from tests.makers.objects import scenes


@pytest.mark.parametrize("ragged", [False, True])
def test_a_detection_recipe(device, ragged):
    ops = [
        gd.RandomZoomOut(114, (1, 2)),
        gd.RandomIoUCrop(),
        gd.ScaleJitter(32, (0.5, 1.5)),
        gd.RandomHorizontalFlip(),
        gd.SanitizeBoundingBoxes(2),
        gd.PadBatch(8),
    ]
    (batch,) = assert_as_on_cpu(scenes(), ops, device=device, ragged=ragged, tolerance=1e-6)
    assert [masks.any(axis=(1, 2)).sum() for masks in batch["masks"]] == batch["boxes_count"].tolist()
