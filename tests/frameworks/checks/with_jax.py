import jax
import numpy as np
import pytest

from gpudata.runtime.tensors import from_numpy
from tests.frameworks.checks.tensors import check_tensors
from tests.makers.guides import run_page


def test_tensors():
    check_tensors("jax", jax.Array, lambda array: np.asarray(array, "float32"))


def test_integers_are_not_wrapped_to_32_bits():
    assert from_numpy(np.array([-5, 2**31 - 1]), "jax").tolist() == [-5, 2**31 - 1]
    with pytest.raises(ValueError, match="jax_enable_x64"):
        from_numpy(np.array([1, 2**31]), "jax")


def test_the_page():
    assert 0 < run_page("jax.md")["loss"] < np.log(10)
