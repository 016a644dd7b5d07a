"""Views, repeats and two fields of one picture decode it once, on every device."""

import threading

import numpy as np
import pytest

import gpudata as gd
from gpudata.backends.reads import Reads
from indexers.codecs.pictures.column import Pictures
from tests.cuda.helpers import assert_alike, decoded, load, picture, shard_of

COUNT = 6
CROP = gd.RandomResizedCrop(12)
TWINS = {"a": gd.Image("image"), "b": gd.Image("image")}
TWO_PASSES = [gd.Resize(20), gd.Resize((8, 8))]
SHARING = {
    "views": ([gd.Views({"a": (2, [CROP, gd.ColorJitter(0.4, 0.4)]), "b": (3, [gd.RandomCrop(8)])})], None, 1),
    "views with two passes": ([gd.Views({"a": (2, TWO_PASSES), "b": (3, [CROP])})], None, 1),
    "ragged views": ([gd.Views({"a": (2, [gd.RandomHorizontalFlip()])})], None, 1),
    "repeats": ([CROP], None, 3),
    "repeated views": ([gd.Views({"a": (2, [CROP]), "b": (1, [CROP])}), gd.CutMix(labels=())], None, 2),
    "views around a function": ([gd.Views({"a": (2, [CROP])}), gd.MapBatch(dict), gd.RandomCrop(8)], None, 1),
    "two fields": ([gd.RandomCrop(8, fields="a"), gd.RandomCrop(9, fields="b")], TWINS, 1),
    "two fields and a function": ([CROP, gd.Map(lambda sample, rng: sample, fields="a")], TWINS, 1),
}


@pytest.fixture
def decodes(monkeypatch):
    """The regions that are asked of picture files, by whichever decoder."""
    regions, read = [], Pictures.read

    def counted(self, rows, wanted, arena):
        if threading.current_thread() is not threading.main_thread():  # where a new loader tries its ops
            regions.extend(wanted.tolist())
        return read(self, rows, wanted, arena)

    monkeypatch.setattr(Pictures, "read", counted)
    return regions


def one_epoch(dataset, ops, device, **options):
    """With a function, the loader does not run ahead into the next."""
    return load(dataset, [*ops, gd.MapBatch(dict)], device=device, decode="cpu", **options)[0]


@pytest.mark.parametrize("case", SHARING)
def test_each_picture_is_decoded_once(device, case, decodes, tmp_path):
    ops, fields, repeats = SHARING[case]
    shard = shard_of(tmp_path, [picture(number, "PNG" if number == 1 else "JPEG") for number in range(COUNT)])
    dataset, options = gd.concat([shard[:2], shard[2:]]).select(fields or ["image"]), {"ragged": "ragged" in case}
    found = one_epoch(dataset, ops, device, repeats=repeats, **options)
    assert len(decodes) == COUNT // repeats
    pixels = [decoded(picture(number, "PNG" if number == 1 else "JPEG")) for number in range(COUNT)]
    in_memory = gd.arrays(dict.fromkeys(dataset.fields, pixels), dict.fromkeys(dataset.fields, gd.Image()))
    assert_alike(found, one_epoch(in_memory, ops, "cpu", repeats=repeats, **options), tolerance=1e-5)


def test_two_fields_of_a_cached_picture_are_held_and_decoded_once(decodes, tmp_path):
    shard, crops = shard_of(tmp_path, [picture(0), picture(1)]), SHARING["two fields"][0]
    expected = one_epoch(shard.select(TWINS), crops, "cpu")
    both, one = shard.select(TWINS).cache(), shard.select(["image"]).cache()
    for _ in range(2):
        decodes.clear()
        assert_alike(one_epoch(both, crops, "cpu"), expected)
        assert len(decodes) == 2
    one_epoch(one, [CROP], "cpu")
    assert both.nbytes == one.nbytes > 0


def test_so_are_stacked_pictures_that_are_repeated_and_two_fields_that_give_patches(decodes, tmp_path):
    shard = shard_of(tmp_path, [picture(0)] * 2)
    pair = gd.join({"a": shard, "b": shard}, on="position").select({"a": "a/image", "b": "b/image"})
    stacked = one_epoch(pair, [gd.Stack(["a", "b"], into="x"), gd.CenterCrop(4)], "cpu", repeats=2)["x"]
    np.testing.assert_array_equal(stacked, [np.tile(decoded(picture(0))[18:22, 33:37], 2)] * 2)
    assert len(decodes) == 2
    one_epoch(shard.select(TWINS), [gd.RandomCrop(4, patches=2)], "cpu")
    assert len(decodes) == 2 + 1  # the first picture is still held from the loader's trial


@pytest.mark.parametrize("name", ["dino", "deit"])
def test_presets_agree_with_the_cpu(cuda, name, tmp_path):
    dataset, ops = gd.preset(name, shard_of(tmp_path, [picture(0), picture(1)]))
    found, expected = (load(dataset, ops, device=device, decode="cpu", repeats=2)[0] for device in (cuda, "cpu"))
    for field in found.keys() - {"label"}:  # a value that rounds the other way may cross a threshold
        assert np.isclose(found[field], expected[field], atol=0.04).mean() > 0.999


def test_only_the_union_of_the_regions_is_decoded(decodes, tmp_path):
    views = gd.Views({"wide": (2, [gd.CenterCrop((4, 20))]), "high": (1, [gd.CenterCrop((10, 2))])})
    one_epoch(shard_of(tmp_path, [picture(0)]), [views], "cpu")
    assert decodes == [[15, 25, 10, 20]]


def test_small_crops_of_a_large_array_are_read_one_by_one(device, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.arange(2**20, dtype=np.float32).reshape(1024, 1024))
    areas, chunks = [], Reads.chunks
    monkeypatch.setattr(
        Reads, "chunks", lambda self, n: areas.append(self.regions[:, 2:].prod(1).sum()) or chunks(self, n)
    )
    (views,) = one_epoch(gd.open(tmp_path), [gd.Views({"v": (8, [gd.RandomCrop(2)])})], device)["v"]
    assert areas == [8 * 4]
    assert (views - views[:, :1, :1] == [[0, 1], [1024, 1025]]).all()


def test_a_picture_is_reduced_as_far_as_all_its_views_allow(decodes, tmp_path):
    shard, views = shard_of(tmp_path, [picture(0)]), gd.Views({"a": (2, [gd.Resize(4)]), "b": (1, [gd.Resize(20)])})
    small, whole = (one_epoch(shard.select({"image": gd.Image(reduce=on)}), [views], "cpu") for on in (True, False))
    assert decodes == [[0, 0, 20, 35], [0, 0, 40, 70]]
    for name in "ab":
        assert np.abs(small[name].astype(int) - whole[name]).mean() < 3
