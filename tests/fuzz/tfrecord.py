"""Fuzz targets for TFRecord framing, Examples, serialised tensors and TFDS descriptions."""

import contextlib
import functools
import io
import json
import os
import zlib
from unittest import mock

import numpy as np
from PIL import Image

from indexers.base.errors import DataError
from indexers.contract import Options
from indexers.formats import tfrecord
from indexers.formats.tfrecord import wire
from indexers.formats.tfrecord.examples import Examples, read_lists
from indexers.formats.tfrecord.scanning import Survey
from indexers.formats.tfrecord.tensor import parse_tensor
from tests.fuzz.driver import Target
from tests.makers.shards import catalog_of, dict_node, sequence_node, table_of, tensor_node, values
from tests.makers.tfrecord import (
    entry,
    example,
    feature,
    field,
    masked_crc,
    record,
    sequence_example,
    tensor,
    write_shard,
)

os.environ["GPUDATA_MAX_RECORD_BYTES"] = "1e6"  # a tensor may fill a large shape from one value


def read_everything(table):
    """Each feature by itself, since an error in one would hide the others."""
    errors = []
    for name in [*list(table.features)[:8], "record"]:
        try:
            assert len(values(table, name)) == len(table)
        except DataError as error:
            errors.append(error)
    assert table.feature("no such feature") is None
    if errors:
        raise errors[0]


def shards():
    payloads = [[b"", b"a", example({"n": 1})], [record(b"inside") * 2, bytes(40)], [bytes(8200), b"y", b"z"]]
    return [b"".join(map(record, shard)) for shard in payloads]


def mend_checksums(data):
    data, at = bytearray(data), 0
    while at + 12 <= len(data):
        data[at + 8 : at + 12] = masked_crc(data[at : at + 8])
        end = at + 12 + int.from_bytes(data[at : at + 8], "little")
        if end + 4 <= len(data):
            data[end : end + 4] = masked_crc(data[at + 12 : end])
        at = end + 4
    return bytes(data)


def read_shard(data, folder):
    (folder / "shard").write_bytes(data)
    catalog, damage = catalog_of(folder / "shard", salvage=True)
    table = tfrecord.FORMAT.table(catalog, Options())
    for index in range(len(table)):
        with contextlib.suppress(DataError):
            assert record(values(table, "record", [index])[0]) in data
    payloads = values(table_of(folder / "shard"), "record")
    assert not damage
    assert b"".join(map(record, payloads)) == data


@functools.cache
def examples():
    picture = io.BytesIO()
    Image.new("L", (2, 2)).save(picture, "PNG")
    numbers = {"i": [1, -2, 300], "f": [0.5, 2.0], "one": 7, "none": None, "empty": np.zeros(0)}
    return [
        example(numbers),
        example(numbers, packed=False) + example({"one": 8}) + b"\x19" + bytes(8),
        example({"a long name of a feature": "text", "words": ["a", "", "bc"], "picture": picture.getvalue()}),
        example({"t": tensor(np.ones((2, 1), np.int16)), "image/object/x": 0.5}),
        example({f"k{number}": number for number in range(70)}),
        field(1, entry("twice", feature(1.0) + feature([1, 2]) + feature(3, packed=False))),
        sequence_example({"c": 1}, {"c": [1, 2], "pairs": [[1.0, 2.0]], "ragged": [[1], [], [2, 3]], "s": ["a", None]}),
    ]


def read_example(data, folder):
    """Alone, and then among sound records that the index takes for the rule."""
    with contextlib.suppress(DataError):
        read_everything(table_of(write_shard(folder / "alone", [data])))
    sibling = min(examples(), key=lambda seed: len(set(seed) ^ set(data)))
    catalog, _ = catalog_of(write_shard(folder / "sound", [sibling] * 2), write_shard(folder / "both", [sibling, data]))
    catalog.layouts[1] = catalog.layouts[0] | {"sampled": True}
    read_everything(tfrecord.FORMAT.table(catalog, Options()))


def parse_in_memory(data, _folder):
    """The compiled parsers alone, which takes far more inputs a second than going through files."""
    framed = np.frombuffer(bytearray(record(data)), np.uint8)
    parsed = Examples(framed, np.array([0, len(framed)]), 8)
    steps = read_lists(framed, parsed.spans, wire.BYTES, steps=True).values
    for kind in (wire.BYTES, wire.FLOATS, wire.INTEGERS):
        lists = read_lists(framed, np.hstack([parsed.spans, steps.T]), kind, expected=2)
        assert len(lists.values) == lists.counts.sum()


def survey_both_ways(data, _folder):
    """The parser in Python learns what the compiled one does, alone and among other records."""
    for payloads in ([data], [data, examples()[0], examples()[-1], data]):
        records = [record(payload) for payload in payloads]
        framed, bounds = np.frombuffer(bytearray().join(records), np.uint8), np.cumsum([0, *map(len, records)])
        plain, compiled = Survey(), Survey()
        with mock.patch.object(wire, "ALLOWANCE", wire.Allowance()):
            plain.add_large(framed, bounds)
        compiled.add(framed, bounds)
        assert plain.schema() == compiled.schema()


def tensors():
    arrays = [np.float32(1), np.arange(6).reshape(2, 3), np.zeros((0, 2), np.uint8), np.ones(2, np.complex64)]
    two = field(2, field(2, b"\x08\x02"))
    listed = [(1, b"\x2d" + bytes(4)), (3, field(7, b"\x01\x02")), (7, field(8, b"ab")), (14, field(13, b"\x80\x7f"))]
    return [*map(tensor, arrays), *(bytes([8, code]) + two + listing for code, listing in listed)]


def descriptions():
    steps = dict_node(x=tensor_node("uint8", 2), z=tensor_node("int16", 2, encoding="zlib"), s={"text": {}})
    members = dict_node(
        steps=sequence_node(steps), label={"classLabel": {}}, r=tensor_node("uint8", -1, encoding="bytes")
    )
    return [json.dumps(members).encode()]


def read_described(data, folder):
    stored = {"steps/x": [1, 2, 3, 200], "steps/z": [zlib.compress(bytes(4))], "steps/s": "a", "label": 1, "r": b"abc"}
    (folder / "dataset_info.json").write_text("{}")
    (folder / "features.json").write_bytes(data)
    read_everything(table_of(write_shard(folder / "shard", [example(stored), example({"label": 0})])))


TARGETS = {
    "framing": Target(shards, read_shard, mend_checksums),
    "example": Target(examples, read_example),
    "wire": Target(examples, parse_in_memory),
    "survey": Target(examples, survey_both_ways),
    "tensor": Target(tensors, lambda data, _folder: parse_tensor(data)),
    "tfds": Target(descriptions, read_described),
}
