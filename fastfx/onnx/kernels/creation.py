"""Operators that make a tensor from a description of it."""

from __future__ import annotations

import math

import numpy as np

from fastfx.onnx.kernels.casts import convert
from fastfx.onnx.kernels.operands import (
    BOOL,
    NUMBER,
    SIGNED,
    axis_index,
    dimensions,
    element_type,
    expect,
    is_float,
    scalar,
)
from fastfx.onnx.kernels.precision import working_type
from fastfx.onnx.kernels.registry import Array, Declined, kernel

_ZERO = np.zeros((), np.float32)
_INT64 = np.dtype(np.int64)


def _constant_of_shape_bytes(shape: Array, *, value: Array = _ZERO) -> int:
    return math.prod(dimensions(shape)) * value.itemsize


@kernel("ConstantOfShape", 9, size=_constant_of_shape_bytes)
def _constant_of_shape(shape: Array, *, value: Array = _ZERO) -> Array:
    expect(NUMBER + BOOL, value)
    return np.broadcast_to(value.reshape(()), dimensions(shape))


def _eye_like_bytes(x: Array, *, dtype: int | None = None, k: int = 0) -> int:
    return x.size * (x.dtype if dtype is None else element_type(dtype)).itemsize


@kernel("EyeLike", 9, size=_eye_like_bytes)
def _eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return convert(
        np.eye(rows, columns, k, bool), x.dtype if dtype is None else element_type(dtype)
    )


def range_length(start: Array, limit: Array, delta: Array) -> int:
    """Return the number of elements of a Range, or decline if it depends on rounding."""
    expect(SIGNED, start, limit, delta)
    first, last, step = (scalar(x).item() for x in (start, limit, delta))
    if not step:
        raise Declined("a step of zero")
    length = math.ceil((float(last) - float(first)) / step)
    # The spec does not say in which precision to divide.
    if is_float(start):
        wide = working_type(start).type
        with np.errstate(all="ignore"):
            distance = wide(last) - wide(first)
            others = [math.ceil(distance / wide(step)), math.ceil(float(distance) / step)]
    else:
        others = [-((first - last) // step)]
    if any(max(length, 0) != max(other, 0) for other in others):
        raise Declined("the length depends on rounding")
    return max(length, 0)


def _range_bytes(start: Array, limit: Array, delta: Array, **_: object) -> int:
    return range_length(start, limit, delta) * start.itemsize


@kernel("Range", 11, size=_range_bytes)
def _range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    length = range_length(start, limit, delta)
    if stash_type != 1 and start.itemsize == 2:
        raise Declined(f"stash type {stash_type} is not float")
    wide = working_type(start) if is_float(start) else _INT64
    first, step = scalar(start).astype(wide), scalar(delta).astype(wide)
    values = first + np.arange(length, dtype=wide) * step
    values[:1] = first  # keeps -0.0
    # The spec multiplies the step, and onnxruntime adds it again and again.
    if (values[:-1] + step != values[1:]).any():
        raise Declined("runtimes round these steps differently")
    return values.astype(start.dtype, copy=False)


def _depth(depth: Array) -> int:
    expect(NUMBER, depth)
    classes = int(convert(scalar(depth), _INT64))
    if classes <= 0:
        raise Declined("a depth that is not positive")
    return classes


def _one_hot_bytes(indices: Array, depth: Array, values: Array, **_: object) -> int:
    return indices.size * _depth(depth) * values.itemsize


@kernel("OneHot", 11, size=_one_hot_bytes)
def _one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    expect(NUMBER, indices)
    if values.shape != (2,):
        raise Declined("values is not a pair")
    classes, hot = _depth(depth), convert(indices, _INT64).reshape(-1)
    if (hot != indices.reshape(-1)).any():
        raise Declined("runtimes differ on an index that is not whole")
    (rows,) = np.nonzero((hot >= -classes) & (hot < classes))
    result = np.full((hot.size, classes), values[:1], values.dtype)
    result[rows, hot[rows]] = values[1:]
    result = result.reshape(*indices.shape, classes)
    return np.moveaxis(result, -1, axis_index(axis, result.ndim))


@kernel("OneHot", 9, size=_one_hot_bytes)
def _one_hot_9(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    if (indices < 0).any():
        raise Declined("a negative index is undefined before opset 11")
    return _one_hot(indices, depth, values, axis=axis)
