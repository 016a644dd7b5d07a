import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gpudata as gd
from tests.makers.batches import coordinates, noise, one_batch
from tests.makers.exports import assert_same, contents, exact, frames, pets, picture
from tests.makers.tfrecord import example, record, sequence_example, write_shard

TARGETS = {
    "tfrecord": {"to": "tfrecord", "shard_size": 2},
    "npy": {"to": "npy"},
    "stacks": {"to": "npy", "stack": True, "shard_size": 2},
    "fits": {"to": "fits"},
    "images": {"to": "images"},
}
EXTRA = {"gzip": {"to": "tfrecord", "compress": "gzip"}, "rice": {"to": "fits", "compress": "rice"}}
FITS_TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"]


def exported(dataset, out, target, ops=(), **options):
    assert gd.export(dataset, out, ops, verify=True, **(TARGETS | EXTRA)[target], **options).verified
    return gd.open(out)


@st.composite
def datasets(draw, pictures):
    """An image whose size may vary, and a label. Floats are any bits at all."""
    kinds = [("u1", ()), ("u1", (3,)), ("u2", ())] if pictures else itertools.product(FITS_TYPES, [(), (2,)])
    (code, channels), count = draw(st.sampled_from(list(kinds))), draw(st.integers(1, 4))
    first = draw(st.booleans())
    sizes = draw(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=count, max_size=count))
    shapes = [channels + size if first else size + channels for size in sizes]
    images = [draw(hnp.arrays(f"u{code[1]}", shape)).view(code) for shape in shapes]
    labels = draw(hnp.arrays(st.sampled_from(["i8", "u1", "i2"]), count))
    axes = "HW" if not channels else "CHW" if first else "HWC"
    return gd.arrays({"a/b": images, "label": labels}, {"a/b": gd.Image(axes=axes), "label": "label"})


@pytest.mark.parametrize(("first", "second"), list(itertools.product(TARGETS, TARGETS)))
@settings(max_examples=3)
@given(data=st.data())
def test_every_pair_of_formats_loses_nothing(tmp_path_factory, first, second, data):
    source, folder = data.draw(datasets("images" in (first, second))), tmp_path_factory.mktemp("pair")
    between = exported(source, folder / "first", first)
    assert_same(between, source)
    assert_same(exported(between, folder / "second", second), source)


@pytest.mark.parametrize("target", ["tfrecord", "npy", "stacks"])
@settings(max_examples=15)
@given(data=st.data())
def test_values_of_any_type_and_shape_come_back(tmp_path_factory, target, data):
    codes = [*FITS_TYPES, "?", "f2", "c8", "c16"] + ["M8[s]", "U3", "S2", "u1,f8"] * (target != "tfrecord")
    arrays = hnp.arrays(data.draw(st.sampled_from(codes)), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
    values = data.draw(
        st.one_of(*(st.lists(kind, min_size=1, max_size=4) for kind in (arrays, st.binary(), st.text())))
    )
    source = gd.arrays({data.draw(st.text(min_size=1, max_size=3)): values, "n": np.arange(len(values))})
    assert_same(exported(source, tmp_path_factory.mktemp("values") / "out", target), source)


@pytest.mark.parametrize("code", FITS_TYPES)
@pytest.mark.parametrize(("shape", "axes"), [((9, 700), "HW"), ((2, 3, 1), "CHW"), ((4, 5, 3), "HWC")])
def test_compressed_fits_is_lossless_unless_asked(tmp_path, code, shape, axes):
    images = noise((2, *shape, np.dtype(code).itemsize)).view(code)[..., 0]
    source = gd.arrays({"data": images}, {"data": gd.Image(axes=axes)})
    assert_same(exported(source, tmp_path / "out", "rice"), source)


@pytest.mark.parametrize("target", [*TARGETS, "gzip"])
def test_pictures_and_their_classes_come_back(tmp_path, target):
    source = pets(tmp_path / "pets")
    found = exported(source, tmp_path / "out", target)
    assert_same(found, source)
    assert found.fields["image"].encoded == (target in ("tfrecord", "images", "gzip"))
    ops = [gd.RandomCrop(9), gd.RandomHorizontalFlip()]
    assert np.array_equal(one_batch(found, ops)["image"], one_batch(source, ops)["image"])


def test_pictures_are_copied_byte_for_byte_through_records(tmp_path):
    source = pets(tmp_path / "pets")
    exported(source, tmp_path / "copy", "images")
    exported(exported(source, tmp_path / "records", "tfrecord"), tmp_path / "back", "images")
    originals = contents(tmp_path / "pets")
    assert originals.items() < contents(tmp_path / "copy").items()
    back = [data for name, data in sorted(contents(tmp_path / "back").items()) if "/" in name]
    assert back == [data for _, data in sorted(originals.items())]


@pytest.mark.parametrize(
    "payloads",
    [
        [b"", b"no Example", b"\xff" * 300],
        [example({"z": [n, 2], "record": b"x" * n, "a": [0.5] * n}, packed=False) for n in range(3)],
        [sequence_example({"n": n}, {"n": [[1, 2]] * n, "words": [b"a"] * n}) for n in range(1, 4)],
    ],
)
def test_records_are_copied_byte_for_byte(tmp_path, payloads):
    source = gd.open(write_shard(tmp_path / "shard", payloads))[[2, 0, 1, 0]][1:]
    once = exported(source, tmp_path / "once", "tfrecord")
    assert_same(exported(once, tmp_path / "twice", "tfrecord"), source)
    for folder in ("once", "twice"):
        shards = sorted((tmp_path / folder).glob("*.tfrecord"))
        assert [shard.name for shard in shards] == ["data-00000-of-00002.tfrecord", "data-00001-of-00002.tfrecord"]
        assert b"".join(shard.read_bytes() for shard in shards) == b"".join(record(payloads[n]) for n in (0, 1, 0))


def test_records_are_made_anew_if_their_fields_are_changed(tmp_path):
    rows = [{"a": 1, "b": 2, "words": [b"x", b""]}, {"a": 3, "words": [b"y"]}]
    shard = write_shard(tmp_path / "shard", map(example, rows))
    for number, fields in enumerate([{"a": "b", "b": "a"}, {"a": "a", "b": gd.Value(default=7)}, {"a": "a", "b": "b"}]):
        source = gd.open(shard, fields | {"words": "words"} if number < 2 else fields)
        assert_same(exported(source, tmp_path / str(number), "tfrecord"), source)


@pytest.mark.parametrize("target", ["tfrecord", "npy", "stacks"])
def test_masks_boxes_and_frames_keep_their_kinds(tmp_path, target):
    columns = {
        "image": [picture(coordinates(8, 9))] * 3,
        "mask": [picture(noise((8, 9), seed=n), "PNG") for n in range(3)],
        "clip": noise((3, 2, 8, 9, 3)),
        "boxes": [np.float32([[1, 2, 5, 6]] * n).reshape(-1, 4) for n in range(3)],
        "kinds": [np.arange(n) for n in range(3)],
    }
    fields = {"image": gd.Image(), "mask": gd.Mask(), "clip": gd.Image(axes="THWC"), "kinds": "kinds"}
    source = gd.arrays(columns, fields | {"boxes": gd.Boxes(normalized=False, labels="kinds", max_count=3)})
    found = exported(source, tmp_path / "out", target)
    assert_same(found, source)
    flipped = exported(source, tmp_path / "flipped", target, [gd.RandomHorizontalFlip(1)])
    for name, array in one_batch(flipped, [gd.RandomHorizontalFlip(1)]).items():
        assert exact(array) == exact(one_batch(found)[name])


def test_a_turn_by_exif_is_applied_since_no_reader_would_know_of_it(tmp_path):
    from PIL import Image

    (exif := Image.Exif())[0x112] = 6
    source = gd.arrays({"image": [picture(coordinates(8, 16), exif=exif)]}, {"image": gd.Image(exif=True)})
    assert exported(source, tmp_path / "out", "images")[0]["image"].shape == (16, 8, 3)


def test_a_join_gets_a_folder_for_each_field_and_the_source_names(tmp_path):
    source = gd.join({"low": frames(tmp_path / "low", shape=(4, 4)), "high": frames(tmp_path / "high", shape=(8, 8))})
    assert_same(exported(source, tmp_path / "out", "npy"), source)
    for name, number in itertools.product(["low", "high"], range(3)):
        assert exact(np.load(tmp_path / "out" / name / f"sun-{number}.npy")) == exact(source[number][name])


def test_numpy_reads_stacks(tmp_path):
    ragged = [np.arange(6).reshape(2, 3), np.arange(4), np.arange(2).reshape(2, 1)]
    gd.export(gd.arrays({"even": np.eye(3), "odd": ragged}), tmp_path, to="npy", stack=True, name="x")
    assert exact(np.load(tmp_path / "even/x-00000-of-00001.npy")) == exact(np.eye(3))
    assert np.load(tmp_path / "odd/x-00000-of-00001.npy").tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 0, 1]
    assert np.load(tmp_path / "odd/x-00000-of-00001.shapes.npy").tolist() == [[2, 3], [4, -1], [2, 1]]


@pytest.mark.parametrize(
    ("value", "to", "cure"),
    [
        (np.ones((1, 4, 4), np.float32), "images", "npy or tfrecord"),
        ([b"text"], "images", "npy or tfrecord"),
        (np.ones(1, np.int64), "images", "npy or tfrecord"),
        ([b"text"], "fits", "npy or tfrecord"),
        (np.ones((1, 2), np.float16), "fits", "npy or tfrecord"),
        ([[b"a", b"b"]], "npy", "tfrecord"),
        (np.zeros((1, 2, 2), "M8[s]"), "tfrecord", "npy"),
    ],
)
def test_what_a_target_cannot_hold_is_refused_before_anything_is_written(tmp_path, value, to, cure):
    columns = {"image": noise((1, 4, 4)), "label": [1], "odd": value}
    source = gd.arrays(columns, {"image": gd.Image(), "label": "label", "odd": "odd"})
    with pytest.raises(ValueError, match=rf"{to} cannot hold the field 'odd'.*Export to {cure},"):
        gd.export(source, tmp_path / "out", to=to)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("second", "to", "cause"), [(None, "npy", "is missing"), (np.ones(0), "fits", "has shape")])
def test_a_sample_that_a_target_cannot_hold_is_never_skipped(tmp_path, second, to, cause):
    with pytest.raises(gd.DataError, match=rf"sample 1 .*'x' {cause}.*tfrecord"):
        gd.export(gd.arrays({"x": [np.ones(2), second]}), tmp_path, to=to, on_error="skip")


@pytest.mark.parametrize("target", ["tfrecord", "npy", "stacks"])
def test_any_kind_of_dataset_is_exported_and_known_again(tmp_path, target):
    sun, pictures = frames(tmp_path / "sun"), pets(tmp_path / "pets")
    sources = [
        gd.concat([pictures, pictures[::2]]),
        gd.concat([sun, sun]),
        gd.windows(sun, 2),
        gd.join({"a": sun, "b": pictures}, on="random"),
        gd.source([{"x": np.full(2, n), "name": f"é{n}"} for n in range(3)]),
    ]
    for number, source in enumerate(sources):
        assert_same(exported(source, tmp_path / str(number), target), source)
        assert gd.export(source, tmp_path / str(number), **TARGETS[target]).resumed == len(source)


def test_a_list_of_bytes_that_few_records_have(tmp_path):
    write_shard(tmp_path / "a", [example({"n": [n]} | ({} if n else {"tags": [b"x", b"y"]})) for n in range(200)])
    gd.export(source := gd.open(tmp_path / "a"), tmp_path / "out", to="tfrecord", decoded=True, verify=True)
    assert_same(gd.open(tmp_path / "out"), source)
