"""What must hold for the arrays of every framework."""

import ml_dtypes
import numpy as np

import gpudata as gd
from gpudata.runtime.tensors import from_numpy
from indexers.base.arena import aligned_bytes
from tests.makers.batches import dataset_of, noise, one_batch


def check_tensors(framework, kind, to_float):
    for dtype in ("uint8", "int32", "float16", "float32", ml_dtypes.bfloat16):
        array = aligned_bytes(256).view(dtype)
        array[:] = 1
        tensor = from_numpy(array, framework)
        assert isinstance(tensor, kind)
        assert np.dtype(dtype).name in str(tensor.dtype)
        array[:] = 2
        assert (to_float(tensor) == 2).all(), f"{dtype} was copied"

    awkward = [np.arange(9, dtype="u1")[1:], np.arange(4.0)[::-1], np.arange(3, dtype=">i2"), np.empty((0, 2), "f4")]
    for array in [*awkward, np.frombuffer(b"ab", "u1"), np.array([True, False]), np.float32(3)]:
        np.testing.assert_array_equal(to_float(from_numpy(array, framework)), array)

    batch = one_batch(gd.arrays({"text": ["a", "b"], "x": [[1], [2, 3]]}), ragged="x", framework=framework)
    assert (batch["text"].tolist(), [to_float(one).tolist() for one in batch["x"]]) == (["a", "b"], [[1], [2, 3]])

    images = noise((40, 128, 128, 3))
    loader = gd.Loader(dataset_of(images), [gd.Cast("float32")], batch_size=1, output="image", framework=framework)
    kept = [tensor for step, tensor in enumerate(loader) if step % 4 == 0]
    np.testing.assert_array_equal(np.concatenate([to_float(tensor) for tensor in kept]), images[::4])
