"""The public sample files, against what astropy and NumPy make of them."""

import hashlib
import json

import numpy as np
import pytest

from indexers.errors import DataError
from indexers.indexing import open_table
from indexers.table import Options
from tests.indexers.arrays.reading import assert_crop, column

REFUSALS = {
    "fits/ascii.fits": "holds no image.*table",
    "fits/bt12.fits.fz": "holds no image.*table",
    "fits/gbm.fits": "holds no image.*table",
    "fits/mq130812.084253.fits": r"HDU 0: cut short: expected [\d,]+ bytes, found",
    "fits/not_actually_fits.fits": "HTML|web page",
    "fits/random_groups.fits": "holds no image.*random groups",
    "fits/variable_length_table.fits": "holds no image.*table",
    "fits/zerowidth.fits": "holds no image.*table",
    "npy/py2-objarr.npy": "pickled",
    "npy/py3-objarr.npz": "member 'x'.*pickled",
}
# astropy lets this lossy image wrap around. The other file is what funpack makes of it.
CORRECTED = {"fits/tile_hcompress_clip16.fits": "fits/tile_hcompress_clip16_expected.fits"}


def assert_figures(array, figures):
    assert list(array.shape) == figures.get("shape", list(array.shape))
    if "fields" in figures:
        for name, field_figures in figures["fields"].items():
            assert_figures(array[name], field_figures)
    elif "sha256" in figures:
        assert hashlib.sha256(array.tobytes()).hexdigest() == figures["sha256"]
    else:
        assert array.dtype == np.dtype(figures["dtype"])
        values = array.astype(np.float64).ravel()
        weighted = values * (np.arange(values.size) % 1009 + 1)
        assert np.isnan(values).sum() == figures["nan_count"]
        assert np.nansum(values) == pytest.approx(figures["nansum"], rel=1e-12, abs=0)
        assert np.nansum(weighted) == pytest.approx(figures["weighted_sum"], rel=1e-12, abs=0)
        if figures["nanmin"] is not None:
            assert (np.nanmin(values), np.nanmax(values)) == (figures["nanmin"], figures["nanmax"])


def check(path, answer, hdus):
    if path.parent.name == "fits":
        table = open_table(str(path), Options(hdu=tuple(hdus))).table
        wanted = {str(hdu): figures for hdu, figures in zip(hdus, answer["image_hdus"], strict=True)}
    else:
        table, wanted = open_table(str(path), Options()).table, answer.get("arrays", {"data": answer})
    assert table.features.keys() == wanted.keys()
    for name, figures in wanted.items():
        array = column(table, name).load()[0, ...]
        assert_figures(array, figures)
        assert (table.features[name].dtype, table.features[name].shape) == (array.dtype, array.shape)
        if table.features[name].kind == "image":
            height, width = array.shape[-2:]
            assert_crop(table, 0, array, (height // 3, width // 4, (height + 1) // 2, (width + 1) // 2), name=name)
    table.check_sums(0)


@pytest.mark.parametrize("folder", ["fits", "npy"])
def test_every_sample_matches_or_is_refused_with_the_true_reason(samples, folder, subtests):
    answers = json.loads((samples / "expected.json").read_text())
    names = [name for name in answers if name.startswith(f"{folder}/")]
    assert len(names) > 20
    for name in names:
        with subtests.test(name):
            if name in REFUSALS:
                with pytest.raises(DataError, match=REFUSALS[name]):
                    open_table(str(samples / name), Options())
            else:
                hdus = [image["hdu"] for image in answers[name].get("image_hdus", ())]
                check(samples / name, answers[CORRECTED.get(name, name)], hdus)
