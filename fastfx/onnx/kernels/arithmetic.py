"""Element-wise operators whose results IEEE 754 or integer arithmetic fixes exactly."""

import numpy as np

from fastfx.onnx.kernels.registry import Array, Declined, kernel


def _size(a: Array, b: Array) -> int:
    return a.nbytes if a.shape == b.shape else np.broadcast(a, b).size * a.itemsize


def _binary(op_type: str, function: np.ufunc) -> None:
    @kernel(op_type, size=_size)
    def run(a: Array, b: Array) -> Array:
        if a.dtype != b.dtype:
            raise Declined("inputs of different types")
        return function(a, b)


_binary("Add", np.add)
_binary("Sub", np.subtract)
_binary("Mul", np.multiply)
kernel("Neg")(lambda x: np.negative(x))
kernel("Sqrt")(lambda x: np.sqrt(x))
