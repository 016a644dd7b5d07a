"""Exports to WebDataset, read back by us and by the webdataset package."""

import warnings

import numpy as np
import pytest
import webdataset

import gpudata as gd
from tests.makers.archives import fits_of, picture, same_samples, samples, saved, tar_of, unpacked
from tests.makers.batches import noise
from tests.makers.decoding import by_pillow, encode

PETS = {f"{name}/{name}.{n}.jpg": picture(n) for n, name in enumerate(["__cat__", "__cat__", "dog"])}


def by_webdataset(folder):
    with warnings.catch_warnings(action="ignore"):
        return list(webdataset.WebDataset(sorted(map(str, folder.glob("*.tar*"))), shardshuffle=False).decode())


@pytest.mark.parametrize("compress", [None, "gzip"])
def test_pictures_and_labels_become_jpg_and_cls(tmp_path, compress):
    source = gd.open(unpacked(tmp_path / "pets", PETS))
    gd.export(source, out := tmp_path / "out", to="webdataset", shard_size=2, compress=compress, verify=True)
    same_samples(gd.open(out), source)
    found = by_webdataset(out)
    assert [(sample["jpg"], sample["cls"]) for sample in found] == list(zip(PETS.values(), [0, 0, 1], strict=True))
    assert found[2]["__key__"] == "dog/dog%2E2"
    assert gd.open(out).paths()[0].endswith("/__cat__/__cat__.0")


def test_every_kind_of_value_comes_back(tmp_path):
    rows = [
        {
            "Flux": noise((4, n + 5), np.float16, n),
            "flux": np.float32(n / 3),
            "a/b": np.int8(-n),
            "big": np.uint64(2**64 - 1 - n),
            "least": np.int64(-(2**63)),
            "flag": np.bool_(n % 2),
            "caption": f"007 é {n}",
            "npy": b"no array",
            "tags": ["é", "007", ""][: n + 1],
            "mp3": bytes(range(n)),
            "words": [b"", b"\xff", b"a"][: n + 1],
        }
        for n in range(3)
    ]
    source = gd.source(rows)
    gd.export(source, out := tmp_path / "out", to="webdataset", verify=True)
    back = gd.open(out)
    for found, given in zip(back, source, strict=True):
        np.testing.assert_equal(found, given)
    assert [field.dtype for field in back.fields.values()] == [field.dtype for field in source.fields.values()]
    last = by_webdataset(out)[2]
    assert np.array_equal(last["flux.npy"], rows[2]["Flux"])
    assert (last["a_b.cls"], last["caption.txt"], last["mp3"], last["npy.bin"]) == (-2, "007 é 2", b"\0\1", b"no array")


def test_shards_keep_their_keys_suffixes_and_gaps(tmp_path):
    members = samples(range(4))
    del members["0001.cls"]
    saved(tmp_path / "in/a-0.tar", tar_of(members))
    saved(tmp_path / "in/a-1.tar", tar_of(samples([9])))
    gd.export(tmp_path / "in", out := tmp_path / "out", to="webdataset", verify=True, idx=tmp_path / "idx")
    same_samples(gd.open(out), gd.open(tmp_path / "in"))
    assert [sample["__key__"] for sample in by_webdataset(out)] == ["0000", "0001", "0002", "0003", "0009"]
    assert by_webdataset(out)[4]["json"] == {"number": 9}
    assert gd.open(out, ["json/number"])[4] == {"json/number": 9}
    assert (tmp_path / "idx/data-00000-of-00001.tar.idx").read_text().startswith("v1.2 5\njpg 512 ")
    gd.export(gd.open(out, ["cls"]), tmp_path / "labels", to="webdataset", verify=True)
    assert [sample["cls"] for sample in gd.open(tmp_path / "labels")] == [0, None, 2, 3, 9]
    gd.export(gd.open(tmp_path / "in", ["jpg"]), tmp_path / "pictures", to="images")
    assert (tmp_path / "pictures/0009.jpg").read_bytes() == picture(9)


def test_changed_pictures_are_named_for_what_they_become(tmp_path):
    source = saved(tmp_path / "a-0.tar", tar_of(samples([1])))
    gd.export(source, tmp_path / "out", [gd.CenterCrop(8)], to="webdataset", verify=True)
    assert np.array_equal(by_pillow(by_webdataset(tmp_path / "out")[0]["png"]), by_pillow(picture(1))[8:16, 12:20])


def test_headers_and_further_values_lie_beside_the_shards(tmp_path):
    source = saved(
        tmp_path / "a-0.tar", tar_of({"x.cls": b"1", "x.fits": fits_of(noise((4, 5), np.int16), EXPTIME=2.5)})
    )
    gd.export(source, tmp_path / "sun", to="webdataset", verify=True)
    assert gd.open(tmp_path / "sun", ["header/EXPTIME"])[0] == {"header/EXPTIME": 2.5}
    rgba = noise((4, 5, 4))
    pictures = unpacked(tmp_path / "pictures", {"a.png": encode(rgba, "PNG")})
    gd.export(pictures, tmp_path / "decoded", to="webdataset", decoded=True)
    assert np.array_equal(gd.open(tmp_path / "decoded", ["image/alpha"])[0]["image/alpha"].squeeze(), rgba[..., 3])


def test_a_lost_shard_is_noticed_and_written_again_alike(tmp_path):
    source = unpacked(tmp_path / "pets", PETS)
    gd.export(source, out := tmp_path / "out", to="webdataset", shard_size=2)
    data = (shard := out / "data-00001-of-00002.tar").read_bytes()
    shard.unlink()
    with pytest.raises(gd.DataError, match=shard.name):
        gd.open(out)
    gd.export(source, out, to="webdataset", shard_size=2)
    assert shard.read_bytes() == data
