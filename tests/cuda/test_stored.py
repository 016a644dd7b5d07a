"""npy and FITS as the GPU decodes them, beside astropy and the CPU back end. ASan also runs this file."""

import io

import numpy as np
import pytest
from astropy.io import fits

import gpudata as gd
from gpudata.backends import program
from tests.cuda.helpers import assert_alike, assert_as_on_cpu, files_of, load
from tests.makers.fits import compressed, noise, plain, tile_spans

pytestmark = pytest.mark.filterwarnings("ignore:Invalid 'BLANK'")


@pytest.fixture(autouse=True)
def many_chunks(monkeypatch):
    """A launch takes the parts of all chunks, as it does for large images."""
    monkeypatch.setattr(program, "_CHUNK_BYTES", 1000)


def check(cuda, folder, files):
    dataset = files_of(folder, files)
    expected = [fits.getdata(io.BytesIO(file)) for file in files]
    (batch,) = load(dataset, device=cuda, ragged=True)
    assert_alike(batch["image"], [image.astype(image.dtype.newbyteorder("=")) for image in expected])
    assert_as_on_cpu(dataset, [gd.RandomCrop((5, 7))], device=cuda, threads=2)


@pytest.mark.parametrize("write", ["hdf5", "store"])
@pytest.mark.parametrize(("axes", "size"), [("HWC", 4), ("DHW", (3, 4, 4))])
def test_chunked_arrays_are_decoded_on_the_host(cuda, tmp_path, write, axes, size):
    from tests.makers import chunked  # here, since the kit for a GPU machine has neither h5py nor zarr

    path = getattr(chunked, write)(tmp_path / "a", {"x": noise((4, 9, 8, 6), "i2")}, chunks=(2, 4, 4, 4))
    assert_as_on_cpu(gd.open(path, {"x": gd.Image(axes=axes)}, rows=True), [gd.RandomCrop(size)], device=cuda)


def all_values(dtype, seed, shape=(13, 17)):
    if np.dtype(dtype).kind == "f":
        return noise(shape, dtype, seed=seed)
    return np.random.default_rng(seed).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "f4", "f8"])
@pytest.mark.parametrize("scaled", [False, True])
def test_swapping_and_scaling(cuda, tmp_path, dtype, scaled):
    images = [all_values(dtype, seed) for seed in range(3)]
    cards = [[("BSCALE", 0.3 + k), ("BZERO", -1e3 / 7)] * scaled for k in range(3)]
    if scaled and dtype[0] != "f":
        cards[1].append(("BLANK", int(images[1][4, 5])))
    check(cuda, tmp_path, [plain(image, *own) for image, own in zip(images, cards, strict=True)])


@pytest.mark.parametrize(("dtype", "zero"), [("u1", -128), ("i2", 2**15), ("i4", 2**31), ("i8", 2**63)])
def test_flipped_signs(cuda, tmp_path, dtype, zero):
    check(cuda, tmp_path, [plain(all_values(dtype, seed), ("BSCALE", 1), ("BZERO", zero)) for seed in range(2)])


def test_files_that_store_one_dtype_in_different_ways(cuda, tmp_path):
    floats, shorts = noise((13, 17), "f4"), noise((13, 17), "i2")
    check(cuda, tmp_path, [plain(floats), compressed(floats), plain(shorts, ("BSCALE", 0.5)), compressed(floats)])


def test_cubes_by_rows_and_by_columns(cuda, tmp_path):
    cube = noise((9, 8, 4), ">f4")
    np.save(tmp_path / "a.npy", cube)
    np.save(tmp_path / "b.npy", np.asfortranarray(cube, "<f4"))
    for axes in ("CHW", "HWC"):
        assert_as_on_cpu(gd.open(tmp_path, {"image": gd.Image("data", axes=axes)}), [gd.RandomCrop(3)], device=cuda)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4"])
@pytest.mark.parametrize("tile", [(1, 45), (4, 10), (13, 45)])
def test_rice_integers_in_every_kind_of_block(cuda, tmp_path, dtype, tile):
    flat, spikes = np.full((2, 13, 45), 7, dtype)
    spikes[::3, ::31] = np.iinfo(dtype).max // 2
    images = [flat, spikes, noise(flat.shape, dtype, spread=3), all_values(dtype, 0, flat.shape)]
    check(cuda, tmp_path, [compressed(image, tile_shape=tile) for image in images])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("method", [-1, 1, 2])
def test_rice_floats(cuda, tmp_path, dtype, method):
    image = noise((110, 100), dtype)  # as one tile, it outlasts the table of random numbers
    image[3, 4], image[5, 6:9] = np.nan, 0
    tiles = [(110, 100), (1, 100)]
    check(
        cuda, tmp_path, [compressed(image, quantize_method=method, dither_seed=9990, tile_shape=one) for one in tiles]
    )


def test_rice_cubes_with_scaling(cuda, tmp_path):
    cube, cards = noise((5, 12, 14), "i2"), [("BSCALE", 0.25), ("BZERO", 3)]
    check(cuda, tmp_path, [compressed(cube, *cards, tile_shape=tile) for tile in [(2, 5, 6), (1, 1, 14), (5, 12, 14)]])


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4"])
def test_damaged_tiles_give_the_cpus_error_or_its_pixels(cuda, tmp_path, dtype):
    rng, sound = np.random.default_rng(0), compressed(noise((4, 80), dtype, spread=20), tile_shape=(2, 80))
    (spans, table), files = tile_spans(sound), [bytearray(sound) for _ in range(60)]
    for number, file in enumerate(files):
        start, nbytes = spans[number % 2]
        at = start + int(rng.integers(nbytes))
        if number % 5 == 0:
            file[table + 8 * (number % 2) : table + 8 * (number % 2) + 4] = int(rng.integers(1, nbytes)).to_bytes(4)
        elif number % 5 == 1:
            file[at : start + nbytes] = bytes([255 * (number % 3 == 0)]) * (start + nbytes - at)
        else:
            file[at] ^= 1 << int(rng.integers(8))
    dataset = files_of(tmp_path, files)
    for ops in ([], [gd.RandomCrop((2, 50))]):
        outcomes = []
        for device in (cuda, "cpu"):
            with pytest.warns(gd.DataWarning) as caught:
                outcomes.append((load(dataset, ops, device=device, batch_size=4, on_error="skip"), caught))
        (found, errors), (expected, expected_errors) = outcomes
        assert [str(one.message) for one in errors] == [str(one.message) for one in expected_errors]
        assert 0 < len(errors) < len(files)
        assert_alike(found, expected)
