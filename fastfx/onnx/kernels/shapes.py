"""Operators that read a tensor's shape, or give its elements a new one in the same order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fastfx.onnx.kernels.operands import BOOL, FLOAT, axis_indices, expect, integers, scalar
from fastfx.onnx.kernels.registry import Array, Declined, kernel

kernel("Identity")(lambda x: x.view())
kernel("Size")(lambda x: np.array(x.size, np.int64))


@kernel("Shape")
def _shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@kernel("Reshape")
def _reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = integers(shape)
    if min(sizes, default=0) < -1:
        raise Declined("a negative dimension")
    if not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@kernel("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    """Return ``x`` as a matrix whose columns span the axes from ``axis`` on."""
    if not -x.ndim <= axis <= x.ndim:
        raise Declined(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@kernel("Squeeze")
def _squeeze_7(x: Array, *, axes: Sequence[int] | None = None) -> Array:
    if axes is None:
        return x.squeeze()
    if not axes and 1 in x.shape:
        raise Declined("runtimes read an empty list of axes as all of them, or as none")
    return x.squeeze(axis_indices(axes, x.ndim))


@kernel("Squeeze", 13)
def _squeeze(x: Array, axes: Array | None = None, /) -> Array:
    return _squeeze_7(x, axes=None if axes is None else integers(axes))


@kernel("Unsqueeze")
def _unsqueeze_7(x: Array, *, axes: Sequence[int]) -> Array:
    shape = list(x.shape)
    for axis in sorted(axis_indices(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@kernel("Unsqueeze", 13)
def _unsqueeze(x: Array, axes: Array, /) -> Array:
    return _unsqueeze_7(x, axes=integers(axes))


@kernel("Dropout")
def _dropout_7(x: Array, *, ratio: float = 0.5) -> Array:
    """Give the data only: before opset 12 the mask's value is unspecified."""
    expect(FLOAT, x)
    return x


@kernel("Dropout", 12)
def _dropout(
    x: Array, ratio: Array | None = None, training: Array | None = None, /, *, seed: int = 0
) -> tuple[Array, Array]:
    expect(FLOAT, x)
    if training is not None:
        expect(BOOL, training)
        if scalar(training):
            raise Declined("draws random numbers in training mode")
    return x, np.broadcast_to(True, x.shape)
