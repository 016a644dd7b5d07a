"""Every public sample file through `gd.open`, against what astropy, NumPy, Pillow and TensorFlow make of it."""

import hashlib
import json

import numpy as np
import pytest
from astropy.io import fits

import gpudata as gd
from gpudata.datasets.files import opened_sources
from gpudata.inspecting.health import health

REFUSALS = {
    "fits/bt12.fits.fz": "compressed tables.*funpack",
    "fits/mq130812.084253.fits": r"HDU 0: cut short: expected [\d,]+ bytes, found 5,264",
    "fits/not_actually_fits.fits": "HTML page",
    "fits/random_groups.fits": "holds no image.*random groups",
    "images/cat-3449999_640_grayscale_12bit.jpg": "12-bit JPEG",
    "images/cat-3504008_640_grayscale_16bit.jpg": "empty",
    "npy/py2-objarr.npy": "pickled",
    "npy/py3-objarr.npz": "member 'x'.*pickled",
    "tfrecord/dali/small_coco.tfrecord": "Git LFS pointer",
    "tfrecord/dali/small_coco_index.idx": "in no format that gpudata reads",
}
# astropy lets this lossy image wrap around. The other file is what funpack makes of it.
CORRECTED = {"fits/tile_hcompress_clip16.fits": "fits/tile_hcompress_clip16_expected.fits"}
DTYPE_KINDS = {"bytes_list": "O", "float_list": "f", "int64_list": "biu"}


def assert_figures(array, figures):
    assert list(array.shape) == figures.get("shape", list(array.shape))
    if "fields" in figures:
        for name, field_figures in figures["fields"].items():
            assert_figures(array[name], field_figures)
    elif "sha256" in figures:
        assert hashlib.sha256(np.asarray(array, figures["dtype"]).tobytes()).hexdigest() == figures["sha256"]
    else:
        assert array.dtype == np.dtype(figures["dtype"])
        values = array.astype(np.float64).ravel()
        weighted = values * (np.arange(values.size) % 1009 + 1)
        assert np.isnan(values).sum() == figures["nan_count"]
        assert np.nansum(values) == pytest.approx(figures["nansum"], rel=1e-12, abs=0)
        assert np.nansum(weighted) == pytest.approx(figures["weighted_sum"], rel=1e-12, abs=0)
        if figures["nanmin"] is not None:
            assert (np.nanmin(values), np.nanmax(values)) == (figures["nanmin"], figures["nanmax"])


def check_arrays(dataset, wanted):
    [sample] = dataset
    assert sample.keys() == wanted.keys()
    for name, array in sample.items():
        field = dataset.fields[name]
        assert_figures(np.asarray(array), wanted[name])
        assert (field.dtype, field.shape) == (np.asarray(array, field.dtype).dtype, np.shape(array))
        if field.kind == "image" and field.axes is not None:
            check_crop(dataset.select(name), array, field)


def check_crop(dataset, whole, field):
    """A loader reads and decodes only this region."""
    [name], planar = dataset.fields, whole if field.channels_first else np.moveaxis(whole, -1, 0)
    top, left = (side // 3 for side in planar.shape[-2:])
    height, width = planar.shape[-2] - 2 * top, planar.shape[-1] - 2 * left
    with gd.Loader(dataset, [gd.CenterCrop((height, width))], batch_size=1, threads=1, prefetch=1) as loader:
        [crop] = next(iter(loader))[name]
    crop = crop if field.channels_first else np.moveaxis(crop, -1, 0)
    np.testing.assert_array_equal(crop, planar[..., top : top + height, left : left + width], strict=True)


def check_table(path):
    dataset, expected = gd.open(path), fits.getdata(path, 1)
    assert (list(dataset.fields), len(dataset)) == (expected.names, len(expected))
    for row, sample in enumerate(dataset):
        for name, value in sample.items():
            if value is not None:  # astropy has 0 for a null
                np.testing.assert_array_equal(value, expected[name][row])


def check_fits(path, answer):
    if not answer["image_hdus"]:
        check_table(path)
        return
    hdus = {str(image["hdu"]): image for image in answer["image_hdus"]}
    assert_figures(gd.open(path)[0]["data"], answer["image_hdus"][0])
    check_arrays(gd.open(path, hdu=[int(hdu) for hdu in hdus]), hdus)


def check_npy(path, answer):
    check_arrays(gd.open(path), answer.get("arrays", {"data": answer}))


def check_picture(path, answer):
    check_arrays(gd.open(path), {"image": answer | {"shape": [*answer["shape"], 1][:3]}})


def check_shard(path, answer):
    payloads = [sample["record"] for sample in gd.open(path, "record")]
    assert len(payloads) == answer["record_count"]
    assert hashlib.sha256(b"".join(payloads)).hexdigest() == answer["payload_sha256"]
    stored, dataset = dict(answer.get("features", {})), gd.open(path)
    for key, kinds in answer.get("feature_lists", {}).items():
        stored[f"feature_lists/{key}" if key in stored else key] = kinds
    assert dataset.fields.keys() == (stored.keys() or {"record"})
    found = health(dataset)["fields"]
    for key, kinds in stored.items():
        field = dataset.fields[key]
        assert ("O" if field.encoded else field.dtype.kind) in DTYPE_KINDS.get(kinds[0], "O"), key
        assert "none" not in kinds or "missing" in found[key]["odd"], key


CHECKS = {"fits": check_fits, "npy": check_npy, "images": check_picture, "tfrecord": check_shard}


@pytest.mark.parametrize("folder", CHECKS)
def test_every_sample_matches_or_is_refused_with_the_true_reason(samples, folder, subtests):
    answers = json.loads((samples / "expected.json").read_text())
    paths = [
        path for path in (samples / folder).rglob("*") if path.is_file() and path.suffix not in (".json", ".pbtxt")
    ]
    assert len(paths) > 15
    for path in sorted(paths):
        with subtests.test(name := path.relative_to(samples).as_posix()):
            if name in REFUSALS:
                with pytest.raises(gd.DataError, match=REFUSALS[name]):
                    gd.open(path)
                continue
            if name in CORRECTED:
                answers[name]["image_hdus"][0] |= answers[CORRECTED[name]]["image_hdus"][0] | {"hdu": 1}
            CHECKS[folder](path, answers[name])
            again = gd.open(path)
            assert opened_sources(again)[0].scanned == 0, "its stored index was not accepted"
            assert health(again)["damage"] == []


def test_a_tfds_folder_gives_declared_shapes(samples):
    dataset = gd.open(samples / "tfrecord/tfds/bridge_dataset/1.0.0", split="val")
    actions, frames, last = (dataset[3][f"steps/{key}"] for key in ("action", "observation/image_0", "is_last"))
    assert (len(dataset), actions.shape, last.shape, last.dtype) == (25, (len(frames), 7), (len(frames),), np.bool_)
