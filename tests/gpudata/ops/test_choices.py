"""`RandomApply` and `RandomChoice`: each sample gets what its branch alone would give it."""

import numpy as np
import pytest

import gpudata as gd
from gpudata.backends.base import Rendering
from gpudata.backends.program import Program
from gpudata.backends.stages import Stages
from gpudata.recipes.spelling import parse_op
from tests.makers.batches import dataset_of, noise, one_batch, through
from tests.makers.objects import SCENES, assert_objects_agree, scenes

PICTURES = [noise((20 + k % 3, 24 - k % 5, 3), seed=k) for k in range(24)]
BRANCHES = [
    [gd.RandomHorizontalFlip(1), gd.RandomRot90(1)],
    [gd.CenterCrop((9, 12)), gd.Resize((14, 7), "bicubic"), gd.RandomInvert(1)],
    [gd.Pad((0, 0, 2, 3), padding_mode="edge")],
    [gd.RandomRotation((30, 30), "bilinear", fill=(1, 2, 3)), gd.GaussianBlur(5, 1), gd.CenterCrop(11)],
    [gd.RandomEqualize(1), gd.Pad(2, padding_mode="reflect"), gd.RandomVerticalFlip(1)],
]


def labelled(count=8):
    return gd.arrays(
        {"image": noise((count, 6, 8, 3)), "label": np.arange(count)}, {"image": gd.Image(), "label": "label"}
    )


def picks_of(found, candidates, tolerance=0):
    """For each sample, the one candidate that it equals."""

    def equal(one, other):
        return one.shape == other.shape and np.abs(one.astype(float) - other).max() <= tolerance

    matches = np.array([list(map(equal, found, own)) for own in candidates])
    assert (matches.sum(axis=0) == 1).all()
    return matches.argmax(axis=0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], []),
        ([gd.RandomVerticalFlip(1), gd.CenterCrop(18)], [gd.RandomRot90(3), gd.Pad(1, fill=9)]),
        ([gd.RandomErasing(1, value=7)], [gd.Normalize(0, 1), gd.CenterCrop(6)]),
    ],
)
def test_each_sample_gets_one_branch_whole(before, after):
    found = through(PICTURES, [*before, gd.RandomChoice(BRANCHES), *after])
    candidates = [through(PICTURES, [*before, *branch, *after]) for branch in BRANCHES]
    assert set(picks_of(found, candidates, 1e-3)) == set(range(len(BRANCHES)))


def test_shares_follow_the_weights_and_nest():
    add = [gd.Normalize(-amount, 1) for amount in (1, 10, 100, 1000)]
    ops = [gd.RandomChoice([add[0], [add[1], gd.RandomApply(add[2], 0.25)], add[3]], p=[1, 3, 0])]
    found = one_batch(dataset_of([np.zeros((1, 1), np.uint8)] * 4000), ops)["image"]
    values, counts = np.unique(found, return_counts=True)
    assert values.tolist() == [1, 10, 110]
    np.testing.assert_allclose(counts / 4000, [0.25, 0.5625, 0.1875], atol=0.025)


def test_equal_ops_draw_apart():
    flips = [gd.RandomApply([gd.RandomHorizontalFlip(), gd.RandomVerticalFlip()], 0.99)]
    assert len({image.tobytes() for image in through([PICTURES[0]] * 64, flips)}) == 4


def test_flips_still_copy_bits():
    image = np.arange(2**62, 2**62 + 6).reshape(2, 3)
    found = through([image] * 16, [gd.RandomChoice([gd.RandomHorizontalFlip(1), gd.RandomVerticalFlip(1)])])
    assert {one.tobytes() for one in found} == {image[::-1].tobytes(), image[:, ::-1].tobytes()}


def test_a_sample_does_not_depend_on_its_batch_or_on_threads():
    ops = [
        gd.Resize(16),
        gd.RandomApply([gd.RandomChoice(BRANCHES)], 0.7),
        gd.RandAugment(2, 20, interpolation="bilinear"),
    ]
    ops += [gd.RandomRotation(10, "bilinear"), gd.GaussianNoise()]
    with gd.Loader(dataset_of(PICTURES), ops, batch_size=1, threads=2, ragged=True) as loader:
        for batch, together in zip(loader, through(PICTURES, ops), strict=True):
            np.testing.assert_array_equal(batch["image"][0], together)


def test_padding_for_another_sample_changes_no_folding():
    ops = [gd.Resize(14), gd.RandomApply([gd.CenterCrop((13, 15))], 0.9), gd.RandomRotation(30, "bilinear")]
    wide, narrow = noise((20, 30, 3)), noise((20, 20, 3))
    np.testing.assert_array_equal(through([wide, narrow], ops)[0], through([wide], ops)[0])


def test_samples_that_did_not_draw_a_step_do_not_pay_for_it(monkeypatch):
    programs, begin = [], Program.__init__

    def noted(program, rendering: Rendering):
        begin(program, rendering)
        programs.append(program)

    monkeypatch.setattr(Program, "__init__", noted)
    images, crop = [PICTURES[0]] * 32, gd.CenterCrop(4)
    found = through(images, [gd.RandomChoice([[], gd.GaussianBlur(5, 2), gd.RandomAutocontrast(1)]), crop])
    (program,) = programs
    stage_counts, heights = np.diff(Stages(program).firsts), program.regions[:, 2]
    untouched = [np.array_equal(image, through(images[:1], [crop])[0]) for image in found[:8]]
    assert set(zip(stage_counts, heights, strict=True)) == {(1, 4), (2, 8), (2, 20)}
    assert np.array(untouched)[stage_counts[:8] == 1].all()


def test_boxes_masks_and_points_follow_their_own_sample():
    ops = [gd.RandomChoice([gd.RandomHorizontalFlip(1), gd.RandomCrop(20), [], gd.RandomApply([gd.Pad(3)])])]
    batch = one_batch(scenes(SCENES * 6), ops, ragged=True)
    assert len({image.shape for image in batch["image"]}) == 3
    assert_objects_agree(batch)


@pytest.mark.parametrize("resize", [gd.Resize((3, 4, 5), "nearest"), gd.Resize((3, 4, 5))], ids=repr)
def test_volumes(resize):
    volumes = gd.arrays({"image": noise((12, 4, 6, 6), np.float32)}, {"image": gd.Image(axes="DHW")})
    before, branches = [gd.CenterCrop((6, 6, 6))], [[gd.RandomDepthFlip(1)], [resize], [gd.CenterCrop((8, 2, 2))]]
    found, *candidates = (
        one_batch(volumes, before + ops, ragged=True)["image"] for ops in [[gd.RandomChoice(branches)], *branches]
    )
    assert set(picks_of(found, candidates, 1e-3)) == {0, 1, 2}


def test_values_are_chosen_with_their_image():
    dataset = labelled(16)
    batch = one_batch(dataset, [gd.RandomApply([gd.RandomInvert(1), gd.LabelOffset(100)])])
    inverted = (batch["image"] != one_batch(dataset)["image"]).any(axis=(1, 2, 3))
    assert 0 < inverted.sum() < 16
    np.testing.assert_array_equal(batch["label"], np.arange(16) + 100 * inverted)


def test_mixes_are_chosen_for_each_batch_and_all_batches_are_alike():
    dataset, mixes = labelled(96), [gd.MixUp(9, num_classes=96), gd.CutMix(9, num_classes=96)]
    kinds = set()
    with gd.Loader(dataset, [gd.RandomApply([gd.RandomChoice(mixes)], 0.7)], batch_size=4, threads=1) as loader:
        for batch in loader:
            assert (batch["image"].dtype, batch["label"].shape) == (np.float32, (4, 96))
            assert len(set(batch["label"].max(axis=1))) == 1
            kinds.add((bool(batch["label"].max() < 1), bool((batch["image"] % 1).any())))
    assert kinds == {(False, False), (True, False), (True, True)}


def test_a_function_is_called_only_for_the_samples_that_drew_it():
    called = []

    def blacken(sample, rng):
        called.append(sample["label"])
        return sample | {"image": sample["image"] * 0}

    inner = gd.RandomApply([gd.Map(blacken), gd.RandomInvert(1)], 0.6)
    dataset = labelled(32)
    found = one_batch(dataset, [gd.RandomChoice([inner, gd.RandomVerticalFlip(1)])])["image"]
    stored = one_batch(dataset)["image"]
    picks = picks_of(found, [np.full_like(stored, 255), stored, stored[:, ::-1]])
    assert set(picks) == {0, 1, 2}
    assert sorted(called) == np.flatnonzero(picks == 0).tolist()


def test_fields_reach_the_ops_within():
    dataset = gd.arrays({"a": noise((8, 4, 4)), "b": noise((8, 4, 4))}, {"a": gd.Image(), "b": gd.Image()})
    batch = one_batch(dataset, [gd.RandomApply([gd.RandomChoice([gd.RandomInvert(1)])], 1, fields="b")])
    np.testing.assert_array_equal(batch["a"], 255 - batch["b"])


def test_they_print_as_they_are_spelled():
    op = gd.RandomApply([gd.RandomChoice([[gd.Resize(3), gd.RandAugment(3)], gd.AutoAugment("svhn")], [1, 2])], 0.1)
    assert parse_op(repr(op)) == op


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (gd.Grayscale(), "RandomGrayscale keeps three"),
        (gd.OneHot(8), "'label' as it is, and others with another shape"),
        (gd.FillNaN(mask=True), "'image_valid'.*no such field"),
        (gd.Reshape(-1), "before or after RandomApply"),
        (gd.Map(lambda sample, rng: sample | {"image": sample["image"] / 2}), "makes 'image' float64"),
        (gd.Map(lambda sample, rng: sample | {"new": 1}), "adds or drops 'new'"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_samples_must_still_fit_in_one_batch(op, message):
    with pytest.raises(ValueError, match=message):
        one_batch(labelled(), [gd.RandomApply([op])])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gd.RandomApply([]), "at least one"),
        (lambda: gd.RandomApply([gd.Resize]), "Call it"),
        (lambda: gd.RandomApply([abs]), "gd.Map"),
        (lambda: gd.RandomApply([gd.Resize(2)], 2), "p must be"),
        (lambda: gd.RandomChoice([gd.Resize(2)], [1, 2]), "a weight for each"),
        (lambda: gd.RandomChoice([gd.Resize(2)], [0]), "not all 0"),
        (lambda: gd.RandomChoice([gd.Views({"a": (2, [])})]), "among the ops of Views"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    "op",
    [
        gd.RandomApply([gd.RandomHorizontalFlip(1)]),
        gd.RandomChoice([gd.RandomRot90(0), gd.RandomApply([gd.RandomRot90(1)], 1)]),
        gd.RandomApply([gd.RandomRotation((180, 180))]),
        gd.RandomCrop(4, padding=1),
        gd.RandomZoomOut(side_range=(2, 2), p=1),
    ],
)
def test_tiles_are_not_stitched_after_a_drawn_turn_or_shift(op):
    tiles = gd.tiles(gd.arrays({"x": noise((1, 8, 8), np.float32)}, {"x": gd.Image()}), 4)

    def stitched(op):
        with gd.Loader(tiles, [op], batch_size=4) as loader:
            return list(tiles.stitch(batch["x"] for batch in loader))

    with pytest.raises(ValueError, match=f"{op.name} moves or crops"):
        stitched(op)
    assert stitched(gd.RandomApply([gd.RandomHorizontalFlip(1)], 1))[0]["data"].shape == (8, 8)
