"""Each kind of dataset through a Loader."""

import numpy as np
import pytest

import gpudata as gd
from tests.makers.sources import write_fits, write_npy

RAMP = np.arange(16 * 16, dtype=np.float32).reshape(16, 16)


def epoch(loader):
    batches = list(loader)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def load(dataset, ops=(), **options):
    with gd.Loader(dataset, ops, batch_size=4, shuffle=True, threads=2, **options) as loader:
        return epoch(loader)


def test_joined_crops_match(tmp_path):
    for name, factor in (("low", 1), ("high", 4)):
        (tmp_path / name).mkdir()
        for k in range(6):
            np.save(tmp_path / name / f"{k}.npy", (RAMP + 1000 * k).repeat(factor, 0).repeat(factor, 1))
    joined = gd.join({name: tmp_path / name for name in ("low", "high")})
    found = load(joined, [gd.RandomCrop(5), gd.RandomHorizontalFlip()])
    np.testing.assert_array_equal(found["low"].repeat(4, 1).repeat(4, 2), found["high"])
    assert sorted(found["low"][:, 0, 0] // 1000) == list(range(6))


def test_random_pairs_change_with_the_epoch():
    joined = gd.join(dict.fromkeys("ab", gd.arrays({"k": range(9)})), on="random")
    with gd.Loader(joined, batch_size=4) as loader:
        first, second = (set(zip(*epoch(loader).values(), strict=True)) for _ in range(2))
    assert first != second
    assert sorted(b for _, b in second) == list(range(9))


@pytest.mark.parametrize("ops", [[], [gd.RandomCrop(5), gd.RandomHorizontalFlip()]])
def test_one_draw_moves_all_frames(ops):
    series = gd.arrays({"x": RAMP + 1000 * np.arange(9)[:, None, None], "k": range(9)}, {"x": gd.Image(), "k": "k"})
    found = load(gd.windows(series, 3), ops)
    views = found["x"] - 1000 * found["k"][..., None, None]
    assert views.shape[:2] == (7, 3)
    assert (views == views[:, :1]).all()
    assert 0 <= views.min() <= views.max() <= RAMP.max()


@pytest.mark.parametrize("ops", [[], [gd.RandomCrop(3)]])
def test_concat_keeps_images_with_their_values(tmp_path, ops):
    fits = gd.open(write_fits(tmp_path / "f", [{"K": k} for k in range(5)])).where("K != 2")
    npy = gd.open(write_npy(tmp_path / "n", {f"{k}.npy": k for k in range(5, 9)}))
    numbers = gd.arrays({"k": [0, 1, 3, 4, 5, 6, 7, 8]})
    found = load(gd.join({"x": gd.concat([fits, npy]), "k": numbers}, on="position"), ops)
    assert (found["x"] == found["k"][:, None, None]).all()


def test_batches_are_not_the_users_arrays():
    stored = {"image": np.zeros((4, 5, 6), np.float32), "value": np.zeros((4, 2))}
    with gd.Loader(gd.arrays(stored, {"image": gd.Image(), "value": "value"}), batch_size=4) as loader:
        for array in next(iter(loader)).values():
            array += 1
    assert not any(array.any() for array in stored.values())


def test_synthetic():
    dataset = gd.synthetic((8, 8, 3), count=6)
    assert sorted(map(bytes, load(dataset)["image"])) == sorted(bytes(sample["image"]) for sample in dataset)
