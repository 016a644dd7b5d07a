import json
import pickle

import numpy as np
import pytest
from PIL import Image

import gpudata as gd
from gpudata.loader import engine_of
from tests.makers.batches import noise, one_batch
from tests.makers.sources import open_examples, png, read, write_npy


@pytest.fixture
def pictures(tmp_path):
    examples = [{"image": png(noise((20, 20 + at, 3), seed=at)), "id": at, "name": f"n{at}"} for at in range(10)]
    return open_examples(tmp_path, examples)


def epochs(data, count=3):
    """The batches of each, and the bytes that it read."""
    results = []
    for epoch in range(count):
        with gd.Loader(
            data, [gd.RandomCrop(3), gd.Map(lambda sample, rng: sample)], batch_size=4, shuffle=True
        ) as loader:
            loader.set_epoch(epoch)
            batches = [{name: array.tolist() for name, array in batch.items()} for batch in loader]
            results.append((batches, engine_of(loader).meter.counts["nbytes"]))
    return zip(*results, strict=True)


@pytest.mark.parametrize("decoded", [False, True])
@pytest.mark.parametrize("budget", ["1MB", 9000, 0])
def test_a_cache_changes_only_what_is_read(pictures, budget, decoded):
    cached = pictures.cache(budget, decoded=decoded)
    (batches, nbytes), (expected, uncached) = epochs(cached), epochs(pictures)
    assert batches == expected
    assert batches[1] != batches[2]
    assert cached.nbytes <= cached.budget
    assert cached.fields["image"].encoded != decoded
    share = nbytes[2] / uncached[2]
    assert {"1MB": share == 0, 9000: 0.2 < share < 0.8, 0: share == 1}[budget]


@pytest.mark.parametrize("budget", ["1 MiB", 1500])
def test_arrays_and_windows_are_cached(tmp_path, budget):
    write_npy(tmp_path, {f"{at}.npy": at for at in range(8)})
    windows = gd.windows(gd.open(tmp_path), 2)
    assert next(epochs(windows.cache(budget))) == next(epochs(windows))


def test_writing_to_a_batch_leaves_the_cache_alone():
    cached = gd.arrays(
        {"image": np.ones((2, 3, 3)), "x": [np.ones(1), np.ones(2)]}, {"image": gd.Image(), "x": "x"}
    ).cache()
    for _ in range(3):
        for array in (one for column in one_batch(cached, ragged=True).values() for one in column):
            assert array.all()
            array[:] = 0


def test_a_source_is_called_once_but_must_not_be_random():
    class Source(list):
        calls = 0

        def __getitem__(self, index):
            self.calls += 1
            return super().__getitem__(index)()

    steady = Source([int] * 4)
    cached = gd.source(steady).cache()
    one_batch(cached)
    calls = steady.calls
    assert (one_batch(cached)["data"].tolist(), steady.calls) == ([0] * 4, calls)
    with pytest.raises(ValueError, match="would freeze it"):
        gd.source(Source([np.random.default_rng(0).random])).cache()


def test_a_wrong_budget_is_refused(pictures):
    with pytest.raises(ValueError, match="budget is a size such as 256MB"):
        pictures.cache("plenty")


def test_a_copy_for_another_process_begins_empty():
    cached = gd.arrays({"k": range(4)}).cache()
    read(cached)
    copied = pickle.loads(pickle.dumps(cached))
    assert (copied.nbytes, [sample["k"] for sample in read(copied)]) == (0, [0, 1, 2, 3])
    assert copied.nbytes == cached.nbytes > 0


def test_each_picture_stays_turned_as_it_was_annotated(tmp_path):
    exif, pixels = Image.Exif(), noise((4, 6, 3))
    exif[0x0112] = 6
    expected = [pixels, np.rot90(pixels, -1), pixels]
    listed = [
        {"id": at, "file_name": f"{at}.png", "height": len(one), "width": len(one[0])}
        for at, one in enumerate(expected)
    ]
    for entry in listed:
        (tmp_path / entry["file_name"]).write_bytes(png(pixels, exif=exif))
    document = {"images": listed, "annotations": [], "categories": [{"id": 1, "name": "cat"}]}
    (tmp_path / "coco.json").write_text(json.dumps(document))
    annotated = gd.open(tmp_path / "*.png", "image", annotations=tmp_path / "coco.json")
    plain, upright = gd.open(tmp_path / "*.png"), {"image": gd.Image(exif=True)}
    mixed = gd.concat([plain[:1], plain[1:2].select(upright), plain[2:]])
    for dataset in (annotated.cache(), annotated.select(upright), annotated.cache().select(upright), mixed.cache()):
        for _ in range(2):
            assert [one.tolist() for one in one_batch(dataset, ragged=True)["image"]] == [
                one.tolist() for one in expected
            ]
    assert {one.shape for one in one_batch(plain.cache().select(upright))["image"]} == {(6, 4, 3)}
