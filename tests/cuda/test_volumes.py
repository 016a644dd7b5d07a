"""Volumes, bands, cut-outs and tiles on the device."""

import numpy as np
import pytest

import gpudata as gd
from tests.cuda.helpers import assert_as_on_cpu, files_of, rice_files
from tests.makers.batches import noise
from tests.makers.fits import compressed
from tests.makers.volumes import numbered_volume


@pytest.mark.parametrize(
    ("axes", "ops", "options"),
    [
        ("CDHW", [gd.RandomCrop((3, 5, 6), around="mask"), gd.RandomDepthFlip(), gd.RandomRot90(1)], {}),
        ("DHWC", [gd.CenterCrop((6, 8, 8)), gd.Asinh((1, 9))], {"layout": "NCHW"}),
        ("CDHW", [gd.RandomCrop(5)], {"layout": "NHWC", "ragged": True}),
        ("CDHW", [gd.Resize((5, 6, 7)), gd.RandomCrop((3, 4, 4)), gd.RandomDepthFlip(), gd.Cast("float16")], {}),
        ("DHW", [gd.RandomAutocontrast(1), gd.RandomDepthFlip()], {"ragged": True}),
        ("TCDHW", [gd.Resize((9, 6, 7), "bicubic"), gd.CutMix(labels=())], {}),
    ],
)
def test_as_on_the_cpu(cuda, tmp_path, axes, ops, options):
    for part in ("image", "mask"):
        (tmp_path / part).mkdir()
    for depth in (4, 7, 11):
        np.save(tmp_path / f"image/{depth}.npy", numbered_volume(axes, depth))
        np.save(tmp_path / f"mask/{depth}.npy", noise((depth, 10, 12)) > 250)
    kinds = {"image": gd.Image(axes=axes), "mask": gd.Mask(axes="DHW")}
    dataset = gd.join({part: gd.open(tmp_path / part, {"data": kind}) for part, kind in kinds.items()})
    assert_as_on_cpu(dataset, ops, device=cuda, tolerance=1e-3, **options)


@pytest.mark.parametrize("before", [[gd.Asinh(50, fields="a")], [gd.RandomVerticalFlip(1, fields="b")]])
def test_the_parts_of_a_stack_are_decoded_on_the_device(cuda, tmp_path, before):
    rice, images = rice_files(tmp_path)
    dataset = gd.join({"a": rice, "b": gd.arrays({"b": np.float32(images)[::-1]}, {"b": gd.Image()})}, on="position")
    ops = [*before, gd.Stack(["a", "b"], into="image"), gd.RandomResizedCrop(9), gd.Clip((-1, 0), (2, 80))]
    assert_as_on_cpu(dataset, ops, device=cuda, tolerance=1e-5)


def test_a_stack_of_two_fields_of_one_image(cuda, tmp_path):
    twins = rice_files(tmp_path)[0].select({"a": "image", "b": "image"})
    ops = [gd.Stack(["a", "b"], into="image"), gd.RandomCrop(5)]
    assert_as_on_cpu(twins, ops, device=cuda, repeats=2)


def test_the_planes_of_rice_cubes_are_decoded_on_the_device(cuda, tmp_path):
    files_of(tmp_path, [compressed(numbered_volume("DHW", depth, np.int16)) for depth in (4, 6)])
    cubes = gd.open(tmp_path, {"image": gd.Image(axes="DHW")})
    assert_as_on_cpu(cubes, [gd.RandomCrop((3, 4, 5)), gd.RandomDepthFlip()], device=cuda)


def test_stamps_past_an_edge_and_tiles_that_are_stitched_from_the_device(cuda, tmp_path):
    rice, images = rice_files(tmp_path)
    stamps = gd.cutouts(rice[:1], {"x": [0, 6, 2], "y": [1, 6, 7]}, 8, at=("x", "y"), pixels=True, fill=-1)
    assert_as_on_cpu(stamps, [gd.RandomHorizontalFlip()], device=cuda)
    tiles = gd.tiles(rice, 12, overlap=3)
    with gd.Loader(tiles, batch_size=16, device=cuda, layout="NCHW") as loader:
        np.testing.assert_equal([one["data"] for one in tiles.stitch(batch["image"] for batch in loader)], list(images))
