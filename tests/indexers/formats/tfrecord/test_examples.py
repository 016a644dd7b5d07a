import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from indexers.base.errors import DataError, DataWarning
from indexers.contract import Blobs, Feature
from indexers.formats.tfrecord import records, scanning
from tests.makers.shards import column, table_of, values
from tests.makers.tfrecord import entry, example, feature, field, sequence_example, tensor, write_shard

NO_INTEGERS = np.zeros(0, np.int64)
ITEMS = [st.integers(-(2**63), 2**63 - 1), st.floats(width=32, allow_nan=False), st.binary(max_size=3)]


@pytest.fixture
def shard(tmp_path):
    """A table of payloads, or of dicts made into Examples."""

    def make(*records):
        payloads = [example(one) if isinstance(one, dict) else one for one in records]
        return table_of(write_shard(tmp_path / "shard", payloads))

    return make


@pytest.fixture
def ends_only(monkeypatch):
    """The index looks at a shard's first and last records alone."""
    monkeypatch.setattr(scanning, "SMALL_RECORD", 0)
    monkeypatch.setattr(scanning, "SAMPLE_BYTES", 0)


def png():
    out = io.BytesIO()
    Image.new("RGB", (3, 2)).save(out, "PNG")
    return out.getvalue()


@given(data=st.data(), names=st.lists(st.text(max_size=20), min_size=1, max_size=5, unique=True))
def test_any_examples_read_back(tmp_path_factory, data, names):
    lists = {name: st.lists(data.draw(st.sampled_from(ITEMS)), min_size=1, max_size=3) for name in names}
    records = data.draw(st.lists(st.fixed_dictionaries({}, optional=lists), min_size=1, max_size=5))
    shuffled = [dict(data.draw(st.permutations(list(one.items())))) for one in records]
    payloads = [example(one, packed=data.draw(st.booleans())) for one in shuffled]
    table = table_of(write_shard(tmp_path_factory.getbasetemp() / "shard", payloads))
    for name in set().union(*records):
        scalar = all(len(one[name]) == 1 for one in records if name in one)
        assert values(table, name) == [one[name][0] if scalar and name in one else one.get(name) for one in records]


def test_columns_are_as_dense_as_the_batch_allows(shard):
    table = shard(
        *({"n": n, "xy": [0.5, n], "some": [7] * max(n, 2), "text": "é", "words": ["a"] * n} for n in (1, 2, 3))
    )
    shapes = {name: found.shape for name, found in table.features.items()}
    assert shapes == {"n": (), "xy": (2,), "some": (None,), "text": (), "words": (None,)}
    assert (column(table, "n").shape, column(table, "n").dtype) == ((3,), np.int64)
    assert (column(table, "xy").shape, column(table, "xy").dtype) == ((3, 2), np.float32)
    assert column(table, "some", [0, 1]).shape == (2, 2)
    assert [value.shape for value in column(table, "some")] == [(2,), (2,), (3,)]
    assert isinstance(column(table, "text"), Blobs)
    assert column(table, "words") == [[b"a"], [b"a"] * 2, [b"a"] * 3]
    assert all(len(column(table, name, [])) == 0 for name in table.features)


@pytest.mark.parametrize(("number", "tag", "item"), [(3, b"\x08", b"\x05"), (2, b"\x0d", np.float32(5).tobytes())])
def test_packed_and_unpacked_runs_join(shard, number, tag, item):
    mixed = field(number, field(1, item * 2) + tag + item + field(1, item)) + field(number, tag + item)
    assert values(shard(field(1, entry("x", mixed))), "x") == [[5] * 5]


def test_the_last_key_and_the_last_kind_win(shard):
    twice = field(1, entry("x", feature([b"a", b"b"])) + entry("x", feature(2)))
    joined = example({"x": 0.5}) + example({"x": 3})
    rekinded = field(1, entry("x", feature([1.0, 2.0]) + feature(4)))
    assert column(shard(twice, joined, rekinded), "x").tolist() == [2, 3, 4]


def test_unknown_fields_are_skipped_and_a_value_may_precede_its_key(shard):
    unknown = b"\x78\x81\x01" + b"\x79" + bytes(8) + field(15, b"junk") + b"\x7d" + bytes(4)
    value = unknown + field(3, unknown + b"\x08\x09")
    payload = unknown + field(1, unknown + field(1, field(2, value) + unknown + field(1, b"x")))
    assert values(shard(payload), "x") == [9]


def test_many_features_with_like_names_stay_apart(shard):
    stored = {f"{number}/a shared ending"[: 3 + number % 20] + "\0" * (number % 3): number for number in range(700)}
    table = shard(stored)
    assert {name: values(table, name)[0] for name in table.features} == stored


def test_the_four_ways_of_being_missing(shard):
    table = shard(
        {"n": 1, "list": [1, 2], "text": b"a", "picture": png()},
        {},
        {"n": None, "list": None, "text": None, "picture": None},
        {"n": NO_INTEGERS, "list": NO_INTEGERS, "text": [], "picture": []},
        {"text": b"", "picture": b""},
    )
    assert values(table, "n") == [1, None, None, None, None]
    assert values(table, "n", [3]) == [None]
    assert values(table, "list") == [[1, 2], None, None, [], None]
    assert values(table, "list", [1]) == [None]
    assert values(table, "text") == [b"a", None, None, None, b""]
    assert values(table, "picture") == [png(), None, None, None, None]


def test_an_empty_list_of_another_kind_is_just_empty(shard):
    assert values(shard({"x": []}, {"x": []}, {"x": [0.5, 1.5]}), "x") == [[], [], [0.5, 1.5]]


def test_a_feature_of_another_kind_is_named(shard):
    with pytest.raises(DataError, match="record 0: feature 'x' holds floats, not integers"):
        column(shard({"x": 0.5}, {"x": 1}, {"x": 2}), "x")


def test_pictures_are_known_by_content_even_if_one_is_damaged(shard):
    table = shard({"a": b"junk", "b": b"junk"}, *[{"a": png(), "b": b"text"}] * 2, {"a": png(), "b": png()})
    assert table.features["a"] == Feature("picture", np.dtype(np.uint8), (None, None, 3))
    assert table.features["b"].kind == "value"
    assert column(table, "a", [2, 0]).blame(1, "bad", "").place == "record 0"


def test_tensors_are_delivered_as_arrays(shard):
    arrays = [np.arange(2 * rows, dtype=np.int16).reshape(rows, 2) for rows in (1, 1, 3)]
    table = shard(*({"t": tensor(array), "maybe": tensor(array) if len(array) == 1 else b"no"} for array in arrays))
    assert table.features["t"] == Feature("value", np.dtype(np.int16), (None, 2))
    assert column(table, "t", [0, 1]).shape == (2, 1, 2)
    assert values(table, "t") == [array.tolist() for array in arrays]
    assert values(table, "maybe", [2]) == [b"no"]


@pytest.mark.usefixtures("ends_only")
@pytest.mark.parametrize(
    ("usual", "odd", "cause"),
    [
        (tensor(np.ones(2)), b"junk", "not a serialised tensor"),
        (tensor(np.ones(2)), tensor(np.ones(2, np.uint8)), "tensor of uint8, not float64"),
        (png(), [png(), png()], "2 byte strings, not one picture"),
    ],
)
def test_a_string_unlike_the_others_is_named(shard, usual, odd, cause):
    with pytest.raises(DataError, match=f"record 1: feature 'x' .*{cause}"):
        column(shard({"x": usual}, {"x": odd}, {"x": usual}), "x")


def test_object_features_are_lists_even_with_one_object_each(shard):
    table = shard({"image/object/bbox/xmin": 0.5, "image/object/class/text": "cat"})
    assert [values(table, name) for name in table.features] == [[[0.5]], [[b"cat"]]]


@pytest.mark.usefixtures("ends_only")
@pytest.mark.parametrize(("one", "several"), [(1, [2, 3]), (b"a", [b"b", b"c"])])
def test_a_list_that_the_sample_took_for_a_scalar_comes_whole_with_one_warning(shard, one, several):
    table = shard({"x": one}, {"x": several}, {"x": one})
    with pytest.warns(DataWarning, match="record 1: feature 'x' holds 2 values"):
        assert values(table, "x") == [one, several, one]
    assert values(table, "x", [1]) == [several]


@pytest.mark.usefixtures("ends_only")
def test_features_that_the_sample_missed_are_found_by_name(shard):
    table = shard({"x": 1, "blank": None}, {"rare": [0.5, 1.5], "blank": 4}, {"x": 1})
    assert list(table.features) == ["blank", "x"]
    assert values(table, "blank") == [None, 4, None]
    assert table.feature("rare") == Feature("value", np.dtype(np.float32), (2,))
    assert values(table, "rare") == [None, [0.5, 1.5], None]
    assert table.feature("absent") is None


@pytest.mark.usefixtures("ends_only")
def test_every_record_is_searched_for_a_feature_and_counted_in_a_census(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDATA_MAX_SEARCH_BYTES", "100")
    monkeypatch.setattr(records, "_SEARCH_STEP", 200)
    payloads = [example({"x": 1} | ({"rare": 5} if number == 37 else {})) for number in range(90)]
    path = write_shard(tmp_path / "a", payloads)
    content = bytearray(path.read_bytes())
    content[len(content) * 2 // 3] ^= 1
    path.write_bytes(content)
    assert table_of(path, salvage=True).further_features() == {"rare": True}
    table = table_of(path, salvage=True)
    assert values(table, "rare", [36, 37]) == [None, 5]
    assert list(table.features) == ["x"]


def test_a_long_shard_of_small_records_is_sampled(shard, monkeypatch):
    monkeypatch.setattr(scanning, "WINDOW", 40)
    table = shard(*({chr(ord("A") + number): 1} for number in range(56)))
    assert len(table.features) == scanning.FIRST_WINDOWS + 3
    assert all(table.feature(chr(ord("A") + number)) for number in range(56))


def test_shards_pool_their_features(tmp_path):
    first = write_shard(tmp_path / "a", [example({"x": 1, "y": None})])
    table = table_of(first, write_shard(tmp_path / "b", [example({"x": [1, 2], "y": 0.5, "z": b"z"})]))
    assert [values(table, name) for name in table.features] == [[[1], [1, 2]], [None, 0.5], [None, b"z"]]


def test_sequence_examples(shard):
    lists = {"n": [1, 2], "xy": [[1.0, 2.0]] * 2, "ragged": [[1], NO_INTEGERS], "frames": ["a", "b"], "id": [5, None]}
    table = shard(
        sequence_example({"id": 7}, lists),
        sequence_example({}, {"n": [3], "xy": [[3.0, 4.0]] * 2, "frames": []}),
    )
    assert {name: (found.shape, values(table, name)) for name, found in table.features.items()} == {
        "id": ((), [7, None]),
        "feature_lists/id": ((2,), [[5, None], None]),
        "n": ((None,), [[1, 2], [3]]),
        "xy": ((2, 2), [[[1, 2]] * 2, [[3, 4]] * 2]),
        "ragged": ((2, None), [[[1], []], None]),
        "frames": ((None,), [[b"a", b"b"], []]),
    }
    assert column(table, "xy").shape == (2, 2, 2)


@pytest.mark.usefixtures("ends_only")
def test_an_unforeseen_count_of_steps_comes_whole_with_a_warning(shard):
    table = shard(*(sequence_example({}, {"x": steps}) for steps in ([1], [2, 3], [4])))
    with pytest.warns(DataWarning, match="record 1: feature 'x' has 2 steps"):
        assert values(table, "x") == [[1], [2, 3], [4]]


def test_a_bad_step_is_blamed_on_its_record(shard):
    with pytest.raises(DataError, match="record 1: feature 'x' holds floats"):
        column(shard(sequence_example({}, {"x": [1, 2, 3]}), sequence_example({}, {"x": [0.5]})), "x")


@pytest.mark.parametrize("payload", [b"plain text", b"", b"\x30\x05", field(1, b"read 1"), field(1, b"\x10\x01")])
def test_other_payloads_are_the_feature_record(shard, payload):
    table = shard(payload, payload)
    assert (list(table.features), values(table, "record")) == (["record"], [payload] * 2)


def test_examples_give_their_payloads_on_request(shard):
    table = shard({"x": 1})
    assert table.feature("record").dtype == object
    assert (list(table.features), values(table, "record")) == (["x"], [example({"x": 1})])


@pytest.mark.parametrize(
    "payload",
    [
        b"plain text",
        b"\x30\x05",
        example({"x": 1})[:-1],
        field(1, entry("x", field(3, field(1, b"\x80")))),
        field(1, entry("x", field(3, field(1, b"\x80" * 10 + b"\0")))),
        field(1, entry("x", field(2, field(1, b"abc")))),
        field(1, entry("x", b"\x1a\x7f")),
        field(1, field(1, field(1, b"x") + field(2, feature(1)) * 2)),
    ],
)
def test_a_malformed_record_among_examples_is_named(shard, payload):
    table = shard({"x": 1}, payload, {"x": 2})
    assert values(table, "x", [0, 2]) == [1, 2]
    with pytest.raises(DataError, match=r"shard, record 1: .* not (an Example|a valid Feature)"):
        column(table, "x")
