"""Volumes in the statistics and the preview, whole and a band at a time."""

import numpy as np
import pytest

import gpudata as gd
from gpudata.inspecting import overview
from gpudata.inspecting.preview import sheet
from gpudata.inspecting.samples import show
from gpudata.inspecting.statistics import statistics
from gpudata.inspecting.tiles import tiles_of
from tests.makers.volumes import numbered_volume, volumes_of


@pytest.fixture(params=[2**24, 3000], autouse=True)
def band_bytes(request, monkeypatch):
    monkeypatch.setattr(overview, "BAND_BYTES", request.param)


@pytest.mark.parametrize("axes", ["CDHW", "DHWC"])
def test_statistics_are_by_channel(axes):
    volumes = [numbered_volume(axes, depth) for depth in (5, 9)]
    found = statistics(volumes_of(volumes, axes), [gd.RandomDepthFlip()], {})["fields"]["image"]
    channels = np.hstack([np.moveaxis(volume, axes.index("C"), 0).reshape(2, -1) for volume in volumes])
    np.testing.assert_allclose([found["mean"], found["std"]], [channels.mean(1), channels.std(1)], rtol=1e-5)


def test_the_preview_shows_the_middle_plane():
    mask = np.zeros((9, 10, 12), np.int32) + np.arange(9, dtype=np.int32).reshape(-1, 1, 1)
    ops = [gd.CenterCrop((8, 10, 12)), gd.RandomDepthFlip(1)]
    (shown,) = show(volumes_of([numbered_volume("CDHW")], "CDHW", [mask]), ops, [0], {})
    before, after = tiles_of(shown, ops)
    assert before[1].caption == ["image, plane 4 of 9, channel 1 of 2", "float32 2x9x10x12, 1080 to 2159"]
    assert [[value for value, _ in tiles[-1].classes] for tiles in (before, after)] == [["4"], ["3"]]
    assert sheet([shown], ops, "").width > 256
