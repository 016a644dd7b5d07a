"""Volumes through exports."""

import io

import numpy as np
import pytest
import tifffile
from astropy.io import fits
from astropy.wcs import WCS

import gpudata as gd
from tests.makers.batches import one_batch
from tests.makers.volumes import numbered_volume, volumes_of


@pytest.mark.parametrize("axes", ["DHW", "CDHW", "DHWC"])
@pytest.mark.parametrize(
    "target", [{"to": "npy"}, {"to": "npy", "stack": True}, {"to": "fits", "compress": "rice"}, {"to": "tfrecord"}]
)
def test_volumes_of_varying_depth_come_back(tmp_path, axes, target):
    volumes = [numbered_volume(axes, depth, np.int16) for depth in (3, 6)]
    gd.export(dataset := volumes_of(volumes, axes), tmp_path / "out", **target)
    back = gd.open(tmp_path / "out")
    assert back.fields == dataset.fields
    np.testing.assert_equal([sample["image"] for sample in back], volumes)
    ops = [gd.RandomCrop((2, 4, 4)), gd.RandomDepthFlip()]
    np.testing.assert_equal(one_batch(back, ops), one_batch(dataset, ops))


def test_pictures_cannot_hold_volumes(tmp_path):
    with pytest.raises(ValueError, match="cannot hold the field 'image'"):
        gd.export(volumes_of([numbered_volume("DHW", dtype=np.uint8)], "DHW"), tmp_path / "out", to="images")


@pytest.mark.parametrize("ops", [[gd.RandomCrop((3, 4, 5)), gd.RandomDepthFlip(1)], [gd.CenterCrop((13, 4, 4))]])
def test_each_voxel_of_a_cube_keeps_its_place_in_the_world(tmp_path, ops):
    world, cube = WCS(naxis=3), numbered_volume("DHW", start=1)
    world.wcs.ctype, world.wcs.cdelt, world.wcs.crpix = ["RA---TAN", "DEC--TAN", "FREQ"], [0.1, 0.1, 5e6], [3, 4, 2]
    world.wcs.crval = [10, 20, 1e9]
    for number in range(2):
        header = fits.Header([*world.to_header().cards, ("NUMBER", number)])
        fits.writeto(tmp_path / f"{number}.fits", cube, header)
    gd.export(gd.open(tmp_path / "*.fits", {"data": gd.Image(axes="DHW")}), tmp_path / "out", to="fits", ops=ops)
    crop, header = fits.getdata(io.BytesIO((tmp_path / "out/1.fits").read_bytes()), header=True)
    places = np.argwhere(crop > 0)
    sources = np.unravel_index(crop[crop > 0].astype(int) - 1, cube.shape)
    assert header["NUMBER"] == 1
    np.testing.assert_allclose(
        WCS(header).array_index_to_world_values(*places.T), world.array_index_to_world_values(*sources)
    )


def test_what_ties_a_tiff_to_the_world_is_listed_as_lost(tmp_path):
    volume, size = numbered_volume("DHW", dtype=np.uint16), ("image: the size of its pixels or voxels",)
    tifffile.imwrite(tmp_path / "plain.tif", volume, imagej=True, metadata={"axes": "ZYX"})
    tifffile.imwrite(tmp_path / "sized.tif", volume, imagej=True, metadata={"axes": "ZYX", "spacing": 3.5})
    tifffile.imwrite(tmp_path / "map.tif", volume[0], extratags=[(33550, "d", 3, (30, 30, 0))])
    plain, sized = (gd.open(tmp_path / f"{name}.tif", {"image": gd.Image(axes="DHW")}) for name in ("plain", "sized"))
    land, place = gd.open(tmp_path / "map.tif"), ("image: the georeferencing",)
    cases = [(plain, ()), (sized, size), (gd.tiles(sized, 4), size), (land, place), (gd.tiles(land, 4), place)]
    for number, (dataset, lost) in enumerate(cases):
        assert gd.export(dataset, tmp_path / f"out/{number}", to="npy").lossy == lost
