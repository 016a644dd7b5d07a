import io
import threading
import time

import numpy as np
import PIL.Image
import pytest

import gpudata as gd
from gpudata.datasets.sources import sources_in
from tests.makers.batches import coordinates, one_batch
from tests.makers.sources import png

PICTURE = coordinates(6, 8)


@pytest.mark.parametrize(
    ("sample", "fields", "expected"),
    [
        ({"x": 1, "more": {"y": 2}}, None, {"x": 1, "more/y": 2}),
        ((1, 2), None, {"0": 1, "1": 2}),
        ((1, 2), ["x", "y"], {"x": 1, "y": 2}),
        ([1, 2], ["x", "y"], {"x": 1, "y": 2}),
        ((1, 2), {"x": gd.Value(), "y": gd.Value(dtype="f4")}, {"x": 1, "y": 2}),
        ((1, 2), {"y": "1", "x": "0"}, {"x": 1, "y": 2}),
        (({"a": 1}, 2), None, {"0/a": 1, "1": 2}),
        ("text", None, {"data": "text"}),
    ],
)
def test_fields_are_named_after_the_samples(sample, fields, expected):
    assert gd.source([sample], fields)[0] == expected


@pytest.mark.parametrize(
    ("stored", "declared"), [(PICTURE, gd.Image()), (png(PICTURE), gd.Image()), (PIL.Image.fromarray(PICTURE), None)]
)
def test_arrays_encoded_pictures_and_pillow_feed_the_ops(stored, declared):
    data = gd.source([{"image": stored}] * 2, declared and {"image": declared})
    np.testing.assert_array_equal(one_batch(data, [gd.CenterCrop(4)])["image"], [PICTURE[1:5, 2:6]] * 2)


def test_a_buffer_that_the_source_reuses_is_safe():
    class Reusing:
        buffer = np.zeros((2, 2))

        def __len__(self):
            return 3

        def __getitem__(self, index):
            self.buffer[:] = index
            return self.buffer

    assert one_batch(gd.source(Reusing()))["data"][:, 0, 0].tolist() == [0, 1, 2]


def test_value_ops_take_arrays_of_any_rank():
    data = gd.source([{"label": np.array([[1, 2]])}] * 2)
    assert one_batch(data, [gd.LabelOffset(-1)])["label"].tolist() == [[[0, 1]]] * 2


def test_errors_name_the_sample():
    with pytest.raises(gd.DataError, match=r"sample 1 of the list: it has the fields \['y'\]"):
        one_batch(gd.source([{"x": 1}, {"y": 1}]))
    with pytest.raises(KeyError, match="while reading sample 1 of the dict"):
        one_batch(gd.source({0: 1, 2: 1}))


def test_a_wrong_call_names_its_cure():
    with pytest.raises(TypeError, match=r"gd\.stream"):
        gd.source(iter([1]))
    with pytest.raises(ValueError, match="no samples"):
        gd.source([])


def test_a_dict_of_arrays_is_pointed_to_its_own_function():
    with pytest.raises(TypeError, match=r"gd\.arrays"):
        gd.source({"x": np.arange(3)})


class Seeking:
    """Reads a file that it may share with others, and lets another thread in between the seek and the read."""

    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.0002)
        return {"index": index, "value": self.file.read(1)[0]}


def test_sources_that_share_a_file_give_their_own_values():
    file = io.BytesIO(bytes(range(32)))
    train, val = gd.source(Seeking(file)), gd.source(Seeking(file))
    loaders = [gd.Loader(data, batch_size=4, shuffle=True, threads=4) for data in (gd.concat([train]), val)]
    for step, batches in enumerate(zip(*loaders, strict=True)):
        assert [batch["value"].tolist() for batch in batches] == [batch["index"].tolist() for batch in batches]
        assert val[step]["value"] == step


def test_threads_call_a_source_at_once_if_it_says_so():
    class Meeting:
        both = threading.Barrier(2, timeout=60)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.both.wait() if threading.current_thread().name == "gpudata" else 0

    loader = gd.Loader(gd.source(Meeting(), thread_safe=True)[1:], batch_size=2, threads=2)
    assert sorted(next(iter(loader))["data"]) == [0, 1]


def test_only_plain_sequences_are_known_to_be_safe():
    class Own(list):
        pass

    objects = [[1], (1,), np.ones(1), Own([1])]
    assert [sources_in(gd.source(one))[0].thread_safe for one in objects] == [True, True, True, False]


def test_a_source_may_read_another_but_not_wait_for_its_loader():
    inner = gd.source(Seeking(io.BytesIO(bytes(range(32)))))

    class Outer:
        def __init__(self, read):
            self.read = read

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.read(index)

    assert one_batch(gd.source(Outer(inner.__getitem__)))["value"].tolist() == [0, 1, 2, 3]
    loading = Outer(lambda index: one_batch(inner)["value"][index])
    with pytest.raises(RuntimeError, match="thread_safe=True"):
        gd.source(loading)
    assert one_batch(gd.source(loading, thread_safe=True))["data"].tolist() == [0, 1, 2, 3]
