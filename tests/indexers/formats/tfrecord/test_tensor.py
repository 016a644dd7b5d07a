import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

from indexers.base.errors import DataError
from indexers.formats.tfrecord.tensor import parse_tensor
from tests.makers.tfrecord import field, tensor, varint


def proto(code, shape, rest=b""):
    return bytes([8, code]) + field(2, b"".join(field(2, b"\x08" + varint(size)) for size in shape)) + rest


@pytest.mark.parametrize("dtype", ["f2", "f8", "u1", "i8", "?", "c8"])
@given(shape=arrays.array_shapes(min_dims=0, min_side=0))
def test_serialised_arrays_read_back(dtype, shape):
    array = np.asarray(np.random.default_rng(0).integers(0, 200, shape)).astype(dtype)
    parsed = parse_tensor(tensor(array))
    np.testing.assert_array_equal(parsed, array, strict=True)
    assert parsed.flags.writeable


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (proto(1, [2], b"\x2d" + np.float32(1.5).tobytes()), np.float32([1.5, 1.5])),
        (proto(5, [3], field(7, varint(1) + varint(-2))), np.int16([1, -2, -2])),
        (proto(10, [], b"\x58\x01"), np.array(True)),
        (proto(19, [1], field(13, varint(0x3C00))), np.float16([1])),
        (proto(14, [1], field(4, b"\xc0\x3f")), np.float32([1.5])),
        (proto(9, [2]), np.int64([0, 0])),
        (proto(7, [3], field(8, b"a") + field(8, b"b\0")), np.array([b"a", b"b\0", b"b\0"], object)),
    ],
)
def test_listed_values_fill_the_shape(data, expected):
    np.testing.assert_array_equal(parse_tensor(data), expected, strict=True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "type code 0"),
        (b"\x08\x01", "fields are not a tensor's"),
        (proto(1, [2], field(4, bytes(7))), "7 bytes do not make float32"),
        (proto(3, [1], field(7, b"\x01\x02")), "2 values for 1"),
        (proto(1, [2**40]), "over the limit"),
        (proto(1, [0, -1]), "over the limit"),
        (tensor(np.ones(3))[:-1], "ends inside"),
    ],
)
def test_anything_else_is_refused(data, cause):
    with pytest.raises(DataError, match=cause):
        parse_tensor(data)
