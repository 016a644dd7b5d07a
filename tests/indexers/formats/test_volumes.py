"""Volumes from each format: the right box, and only the bytes under it."""

from functools import partial

import numpy as np
import pytest
import tifffile
from PIL import Image

import gpudata as gd
from tests.makers import fits
from tests.makers.batches import noise, one_batch
from tests.makers.tfrecord import example, write_shard
from tests.makers.volumes import bytes_read, numbered_volume, source_of

OPS = [gd.RandomCrop((3, 4, 20)), gd.RandomDepthFlip(), gd.RandomVerticalFlip(), gd.RandomHorizontalFlip()]
WRITERS = {
    "npy": lambda path, volume: np.save(path, volume),
    "swapped": lambda path, volume: np.save(path, volume.astype(">i4")),
    "fortran": lambda path, volume: np.save(path, np.asfortranarray(volume)),
    "npz": lambda path, volume: np.savez(path, data=volume),
    "deflated": lambda path, volume: np.savez_compressed(path, data=volume),
    "fits": lambda path, volume: path.with_suffix(".fits").write_bytes(fits.plain(volume)),
    "rice": lambda path, volume: path.with_suffix(".fits").write_bytes(fits.compressed(volume)),
    "cubes": lambda path, volume: path.with_suffix(".fits").write_bytes(
        fits.compressed(volume, tile_shape=(1,) * (volume.ndim - 3) + (2, 4, 2))
    ),
    "gzip": lambda path, volume: path.with_suffix(".fits").write_bytes(fits.compressed(volume, codec="GZIP_1")),
}


def written(folder, kind, axes, depths, size=(10, 24)):
    volumes = [numbered_volume(axes, depth, np.int32, size=size) for depth in depths]
    for number, volume in enumerate(volumes):
        WRITERS[kind](folder / str(number), volume)
    return gd.open(folder, {"data": gd.Image(axes=axes)}), volumes


@pytest.mark.parametrize("axes", ["DHW", "CDHW", "DHWC"])
@pytest.mark.parametrize("kind", WRITERS)
def test_crops_of_volumes_of_varying_depth(tmp_path, kind, axes):
    dataset, volumes = written(tmp_path, kind, axes, (5, 8, 3))
    assert dataset.fields["data"].axes == axes
    np.testing.assert_array_equal(dataset[1]["data"], volumes[1])
    for crop, volume in zip(one_batch(dataset, OPS)["data"], volumes, strict=True):
        np.testing.assert_array_equal(crop, source_of(crop, volume, axes)[0])


@pytest.mark.parametrize("kind", ["npy", "fortran", "rice", "gzip"])
@pytest.mark.parametrize("axes", ["CDHW", "TDHW"])
def test_rows_of_a_file_are_volumes(tmp_path, kind, axes):
    WRITERS[kind](tmp_path / "0", volumes := np.stack([numbered_volume(axes, 6, "i4", n, (10, 24)) for n in (0, 9000)]))
    crops = one_batch(gd.open(tmp_path, {"data": gd.Image(axes=axes)}, rows=True), OPS)["data"]
    for crop, volume in zip(crops, volumes, strict=True):
        np.testing.assert_array_equal(crop, source_of(crop, volume, axes)[0])


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind not in ("deflated", "cubes")])
def test_a_crop_reads_only_the_planes_and_rows_under_it(tmp_path, kind):
    dataset, _ = written(tmp_path, kind, "DHW", [40], size=(40, 40))
    whole, crop = (bytes_read(dataset, ops) for ops in ([], [gd.RandomCrop((4, 4, 4)), gd.RandomDepthFlip()]))
    assert 0 < crop < 0.03 * whole  # 1% of the rows, and the table of their tiles


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_rows_of_whole_cache_lines_are_flipped_as_they_are_read(tmp_path, dtype):
    np.save(tmp_path / "0.npy", volume := noise((3, 7, 200), dtype))
    dataset, crop = gd.open(tmp_path, {"data": gd.Image(axes="DHW")}), volume[:, 1:6, 36:164]
    for down, across in ((0, 0), (0, 1), (1, 0), (1, 1)):
        ops = [gd.CenterCrop((3, 5, 128)), gd.RandomVerticalFlip(down), gd.RandomHorizontalFlip(across)]
        np.testing.assert_array_equal(one_batch(dataset, ops)["data"][0], crop[:, :: 1 - 2 * down, :: 1 - 2 * across])


def page_by_page(path, volume):
    with tifffile.TiffWriter(path) as tiff:
        for plane in volume:
            tiff.write(plane)


def by_pillow(path, volume):
    first, *rest = map(Image.fromarray, volume)
    first.save(path, save_all=True, append_images=rest, compression="tiff_lzw")


def swapped(path, volume, **options):
    tifffile.imwrite(path, volume.swapaxes(0, 1), metadata={"axes": "ZCYX"}, **options)


@pytest.mark.parametrize(
    ("axes", "write"),
    [
        ("DHW", partial(tifffile.imwrite, photometric="minisblack")),
        ("DHW", partial(tifffile.imwrite, photometric="minisblack", byteorder=">", compression="zlib", tile=(16, 16))),
        ("DHW", partial(tifffile.imwrite, imagej=True)),
        ("DHW", partial(tifffile.imwrite, imagej=True, truncate=True, metadata={"axes": "ZYX"})),
        ("DHW", page_by_page),
        ("DHW", by_pillow),
        ("CDHW", partial(tifffile.imwrite, photometric="minisblack")),
        ("CDHW", partial(swapped, imagej=True)),
        ("CDHW", partial(swapped, ome=True, photometric="minisblack", compression="zlib")),
        ("DHWC", partial(tifffile.imwrite, photometric="minisblack", planarconfig="contig", compression="zlib")),
        ("DHWC", partial(tifffile.imwrite, photometric="minisblack")),
    ],
)
def test_tiff_stacks(tmp_path, axes, write):
    volumes = [numbered_volume(axes, depth, np.uint16, size=(20, 24)) for depth in (3, 18, 7)]
    for number, volume in enumerate(volumes):
        write(tmp_path / f"{number}.tif", volume)
    dataset = gd.open(tmp_path, {"image": gd.Image(axes=axes)})
    np.testing.assert_array_equal(dataset[1]["image"], volumes[1], strict=True)
    for crop, volume in zip(one_batch(dataset, OPS)["image"], volumes, strict=True):
        np.testing.assert_array_equal(crop, source_of(crop, volume, axes)[0])


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_large_tiff_stack_is_read_in_part(tmp_path, compression):
    tifffile.imwrite(tmp_path / "0.tif", volume := noise((20, 256, 256)), compression=compression, rowsperstrip=4)
    dataset = gd.open(tmp_path, {"image": gd.Mask(axes="DHW")})
    assert 0 < bytes_read(dataset, [gd.CenterCrop((2, 8, 8))]) < 1.1 * volume[:2, :8].nbytes
    with pytest.raises(gd.DataError, match=r'0.tif.*gd.Image\(axes="DHW"\)'):
        one_batch(gd.open(tmp_path))


@pytest.mark.parametrize(
    ("odd", "message"),
    [(np.zeros((5, 8, 8), "f4"), "float32 of shape"), (np.zeros((2, 5, 8, 8), "u1"), "axes='DHW' does not describe")],
)
def test_an_odd_tiff_stack_is_named(tmp_path, odd, message):
    for number, volume in enumerate([np.zeros((5, 8, 8), "u1"), odd]):
        tifffile.imwrite(tmp_path / f"{number}.tif", volume)
    with pytest.raises(gd.DataError, match=f"1.tif.*{message}"):
        one_batch(gd.open(tmp_path, {"image": gd.Image(axes="DHW")}))


def test_raw_tensors_in_records(tmp_path):
    volumes = [numbered_volume("CDHW", depth, size=(10, 24)) for depth in (4, 6)]
    path = write_shard(tmp_path / "0.tfrecord", [example({"x": volume.tobytes()}) for volume in volumes])
    dataset = gd.open(path, {"x": gd.Image(axes="CDHW", dtype="float32", shape=(2, -1, 10, 24))})
    for crop, volume in zip(one_batch(dataset, OPS)["x"], volumes, strict=True):
        np.testing.assert_array_equal(crop, source_of(crop, volume, "CDHW")[0])


def test_a_rare_depth_is_no_odd_file_but_a_rare_channel_count_is(tmp_path):
    volumes = [np.zeros((2, 5, 8, 8), "i2")] * 3 + [np.zeros((2, 7, 9, 8), "i2"), np.zeros((3, 5, 8, 8), "i2")]
    for number, volume in enumerate(volumes):
        WRITERS["fits"](tmp_path / str(number), volume)
    dataset = gd.open(tmp_path, {"data": gd.Image(axes="CDHW")})
    assert dataset.fields["data"].shape == (2, None, None, 8)
    assert one_batch(dataset[3:4])["data"].shape == (1, 2, 7, 9, 8)
    with pytest.raises(gd.DataError, match=r"4.fits.*has shape \(3, 5, 8, 8\)"):
        one_batch(dataset[4:])
