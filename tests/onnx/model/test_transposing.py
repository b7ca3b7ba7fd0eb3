import numpy as np
import pytest

from fastfx.onnx.model.transposing import contiguous


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i4", "f8", object])
@pytest.mark.parametrize("shape", [(32, 48), (17, 35), (1, 40), (40, 1), (3, 2), (0, 5)])
def test_it_copies_as_numpy_does(dtype, shape):
    matrix = np.random.default_rng(0).integers(200, size=shape).astype(dtype)
    for view in (matrix, matrix.T, matrix.T[1:], matrix[::2].T, matrix[::-1].T, matrix.T[None]):
        copy = contiguous(view)
        assert copy.flags.c_contiguous
        np.testing.assert_array_equal(copy, view, strict=True)
