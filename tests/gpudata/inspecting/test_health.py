import errno
import threading
from unittest import mock

import numpy as np
import pytest
from astropy.io import fits
from PIL import Image

import gpudata as gd
from gpudata.inspecting import chunks
from gpudata.inspecting.health import health
from indexers.base.errors import Unavailable
from tests.makers.batches import dataset_of, noise
from tests.makers.decoding import encode
from tests.makers.faults import SOUND, flipped, records, write


@pytest.fixture(autouse=True, params=[1, 2**20], ids=["alone", "together"])
def chunk_bytes(request, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", request.param)


def odd_samples(found):
    return {trait: [one["sample"] for one in odd["examples"]] for trait, odd in found["odd"].items()}


def test_every_damaged_record_is_listed_in_order(tmp_path):
    bad = [0, 1, 7, 11]
    write(tmp_path, {"shard": b"".join(flipped(one, 99) if n in bad else one for n, one in enumerate(records()))})
    report = health(gd.open(tmp_path), threads=3)
    assert [(one["sample"], one["place"]) for one in report["damage"]] == [(n, f"record {n}") for n in bad]
    assert (report["readable"], report["unreadable"]) == (8, 4)
    assert list(report["fields"]["label"]["labels"]["counts"]) == [n for n in range(12) if n not in bad]


def test_a_vanished_shard_is_one_fault_of_many_samples(tmp_path):
    dataset = gd.open(write(tmp_path, SOUND["tfrecord"]()))
    (tmp_path / "train-1-of-3").unlink()
    [fault] = health(dataset)["damage"]
    assert (fault["sample"], fault["samples"]) == (4, 4)


def test_both_files_of_a_joined_sample_are_listed(tmp_path):
    files = SOUND["jpeg"]()
    parts = {name: write(tmp_path / name, files | {"03.jpg": files["03.jpg"][:-9]}) for name in "ab"}
    report = health(gd.join(parts))
    assert [one["path"] for one in report["damage"]] == [str(folder / "03.jpg") for folder in parts.values()]
    assert report["unreadable"] == 1


def test_an_outage_while_a_sum_is_checked_is_no_damage(tmp_path):
    fits.writeto(tmp_path / "a.fits", np.eye(99), checksum=True)
    dataset, outage = gd.open(tmp_path), OSError(errno.ETIMEDOUT, "timed out")
    with mock.patch("os.preadv", side_effect=outage), pytest.raises(Unavailable, match="timed out"):
        health(dataset)
    assert not health(dataset)["damage"]


def test_odd_pictures(tmp_path):
    usual, turned = Image.fromarray(noise((20, 20, 3))), Image.Exif()
    turned[0x0112] = 6
    pictures = [
        encode(usual, "JPEG"),
        encode(usual.convert("L"), "JPEG"),
        encode(usual.convert("CMYK"), "JPEG"),
        encode(usual, "JPEG", progressive=True),
        encode(usual, "JPEG", exif=turned),
        encode(usual.resize((4, 4)), "JPEG"),
        encode(usual.resize((100, 100)), "JPEG"),
        encode(usual.convert("RGBA"), "PNG", exif=turned),
        encode(usual.convert("P"), "PNG"),
    ]
    report = health(gd.open(write(tmp_path, {f"{n}.JPEG": data for n, data in enumerate(pictures)})))
    assert report["damage"] == []
    assert odd_samples(found := report["fields"]["image"]) == {
        "grey": [1],
        "CMYK": [2],
        "progressive": [3],
        "EXIF-rotated": [4, 7],
        "tiny": [5],
        "huge": [6],
        "alpha": [7],
        "palette": [8],
        "PNG named .JPEG": [7, 8],
        "PNG among JPEG": [7, 8],
    }
    assert [found["shapes"][key] for key in ("count", "smallest", "largest")] == [3, (4, 4, 3), (100, 100, 3)]


def test_nan_and_infinity():
    images = np.ones((4, 5, 5), np.float32)
    images[1, 0], images[2], images[3, 2, 2] = np.nan, np.nan, -np.inf
    for dataset in (dataset_of(images), gd.arrays({"image": images})):
        found = health(dataset)["fields"]["image"]
        assert found["nan_share"] == 0.3
        assert odd_samples(found) == {"some NaN": [1], "only NaN": [2], "infinite values": [3]}


def test_labels_and_masks_are_counted_and_other_integers_are_not():
    masks = np.array([[[0, 0], [0, 255]]] * 4, np.uint8)
    columns = {"label": np.array([1, 1, 1, 10**12]), "height": np.arange(4), "m": masks}
    found = health(gd.arrays(columns, {"label": "label", "height": "height", "m": gd.Mask()}))["fields"]
    labels = found["label"]["labels"]
    assert (labels["counts"], labels["unused"], labels["first_unused"]) == (
        {1: 3, 10**12: 1},
        10**12 - 2,
        [2, 3, 4, 5, 6],
    )
    assert (found["m"]["labels"]["counts"], found["height"]["labels"]) == ({0: 12, 255: 4}, None)


def test_boxes_and_their_labels():
    columns = {"b": [np.ones((n, 4)) for n in (0, 1, 3, 2)], "c": [np.arange(n) for n in (0, 1, 3, 1)]}
    report = health(gd.arrays(columns, {"b": gd.Boxes(normalized=False, labels="c", max_count=2), "c": "c"}))
    assert odd_samples(report["fields"]["b"]) == {"no boxes": [0], "over max_count=2": [2]}
    assert report["fields"]["c"]["labels"]["counts"] == {0: 2, 1: 1, 2: 1}
    assert [(one["sample"], one["cause"]) for one in report["damage"]] == [
        (3, "'c' has 1 entries for the 2 boxes of 'b'")
    ]


def test_few_chunks_are_under_way_at_once(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 80)
    begun, steps, dataset = [], [], gd.arrays({"n": np.arange(995)})

    def work(indices):
        begun.append(threading.current_thread().name)
        return indices

    done = []
    for indices in chunks.each_chunk(dataset, work, 2, lambda *step: steps.append(step)):
        done.append(indices)
        assert len(begun) <= len(done) + 4
    assert np.concatenate(done).tolist() == list(range(995))
    assert (len(done), steps[0], steps[-1]) == (100, (0, 995), (995, 995))
    assert threading.current_thread().name not in begun
