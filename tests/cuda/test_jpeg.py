"""decode="gpu". On the emulation, nvImageCodec itself decodes, on its CPU back end."""

import io
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpudata as gd
from tests import reference
from tests.cuda.emulation.machine import Machine
from tests.cuda.helpers import assert_as_on_cpu, decoded, load, picture, shard_of

pytestmark = pytest.mark.usefixtures("libraries")

CROP = [gd.RandomCrop((19, 27))]


def assert_decoded(batch, files, ops=CROP):
    """A GPU's decoder rounds and upsamples in its own way."""
    for position, (found, file) in enumerate(zip(batch["image"], files, strict=True)):
        difference = np.abs(found - reference.run(decoded(file), ops, position=position))
        assert difference.mean() < 1.5
        assert difference.max() < 16


def test_regions_of_every_common_kind(cuda, tmp_path):
    kinds = [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"mode": "L"}, {"progressive": True}]
    files = [picture(number, **kind) for number, kind in enumerate(kinds)]
    (batch,) = load(shard_of(tmp_path, files), CROP, device=cuda, decode="gpu")
    assert_decoded(batch, files)


@pytest.mark.parametrize("size", [(1, 1), (3, 30), (30, 3)])
def test_regions_whose_sides_could_be_taken_for_channels(cuda, tmp_path, size):
    files, ops = [picture(0), picture(1)], [gd.RandomCrop(size)]
    (batch,) = load(shard_of(tmp_path, files), ops, device=cuda, decode="gpu")
    assert (
        np.abs(batch["image"] - np.array([reference.run(decoded(files[k]), ops, position=k) for k in (0, 1)])).max()
        < 16
    )


@pytest.mark.parametrize("subsampling", ["4:2:0", "4:2:2"])
def test_the_edges_of_subsampled_regions_wherever_they_lie(cuda: str, tmp_path: Path, subsampling: str) -> None:
    """Crops nearly as large as the picture start at each parity, and on and beside each border."""
    files, ops = [picture(1, subsampling=subsampling)] * 48, [gd.RandomCrop((39, 63))]
    (batch,) = load(shard_of(tmp_path, files), ops, device=cuda, decode="gpu")
    assert_decoded(batch, files, ops)


def test_the_decoder_has_room_for_batches_like_the_first(machine: Machine, tmp_path: Path) -> None:
    dataset = shard_of(tmp_path, [picture(number) for number in range(12)])
    with gd.Loader(dataset, CROP, batch_size=3, threads=1, prefetch=1, device="cuda", decode="gpu") as loader:
        assert sum(1 for _ in loader) == 4
        assert not machine.calls["free"]


def test_two_batches_are_decoded_at_once(machine: Machine, tmp_path: Path) -> None:
    """So one that waits for the GIL does not leave the GPU idle."""
    files, both = [picture(0), picture(1)], threading.Barrier(2, timeout=30)
    machine.codec.during_decode = both.wait
    options = {"batch_size": 1, "threads": 2, "prefetch": 2, "device": "cuda", "decode": "gpu"}
    batches = load(shard_of(tmp_path, files), [*CROP, gd.MapBatch(dict)], **options)  # which makes no batch ahead
    assert_decoded({"image": [batch["image"][0] for batch in batches]}, files)


def test_exif_turns_a_picture_only_if_asked_and_then_on_the_cpu(cuda, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = [picture(0, exif=exif)]
    dataset = shard_of(tmp_path, files)
    assert_decoded(load(dataset, CROP, device=cuda, decode="gpu")[0], files)
    turned = dataset.select({"image": gd.Image(exif=True)})
    assert_as_on_cpu(turned, CROP, device=cuda, decode="gpu", fallbacks=["jpeg_on_cpu"])


def test_what_the_gpu_is_not_given_or_refuses_is_decoded_on_the_cpu_and_counted(machine, tmp_path):
    files = [picture(0), picture(1, mode="CMYK"), picture(2, "PNG"), picture(3), picture(4) + b"tail", picture(5)]
    machine.codec.refuses = lambda shape: shape == decoded(files[3]).shape
    options = {"batch_size": 6, "ragged": True, "device": "cuda", "decode": "gpu"}
    with gd.Loader(shard_of(tmp_path, files), [gd.MapBatch(dict)], **options) as loader:  # which makes no batch ahead
        (batch,) = loader
        assert loader.stats()["fallbacks"] == {"jpeg_on_cpu": 3, "jpeg_by_libjpeg": 1}
    for found, file in zip(batch["image"], files, strict=True):
        np.testing.assert_array_equal(found.get(), decoded(file))


def test_a_truncated_picture_is_the_same_error_as_on_the_cpu(cuda, tmp_path):
    dataset, errors = shard_of(tmp_path, [picture(0), picture(1)[:-300], picture(2)]), []
    for options in ({"device": cuda, "decode": "gpu"}, {"device": "cpu"}):
        with pytest.raises(gd.DataError, match="truncated") as error:
            load(dataset, CROP, **options)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_masks_stay_exact(cuda, tmp_path):
    file = picture(0, mode="L")
    dataset = shard_of(tmp_path, [file]).select({"image": gd.Mask()})
    (batch,) = load(dataset, device=cuda, decode="gpu", fallbacks=["jpeg_on_cpu"])
    np.testing.assert_array_equal(batch["image"].squeeze(), Image.open(io.BytesIO(file)))


def test_photographs_in_several_threads(cuda, photos):
    dataset = gd.open(sorted(photos.rglob("*.[jJ][pP]*[gG]"))[:24])
    options = {"batch_size": 6, "threads": 3, "prefetch": 3}
    ops = [gd.RandomCrop(40, pad_if_needed=True)]
    found, expected = (
        load(dataset, ops, device=cuda, decode="gpu", **options),
        load(dataset, ops, device="cpu", **options),
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert np.abs(ours["image"] - theirs["image"].astype(int)).mean() < 1.5
