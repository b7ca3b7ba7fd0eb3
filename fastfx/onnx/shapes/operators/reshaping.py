"""Operators that read a shape, give elements a new one, or make a tensor from its description."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastfx.onnx.kernels import Declined, dtypes
from fastfx.onnx.kernels.creation import range_length
from fastfx.onnx.kernels.operands import axis_indices
from fastfx.onnx.shapes import sizes
from fastfx.onnx.shapes.facts import EXACT_IN_FLOAT, FLOAT, INT32, INT64, Facts, Shape, Unknown
from fastfx.onnx.shapes.registry import (
    Inferred,
    broadcast,
    fixed,
    given,
    like,
    named_by,
    require,
    same,
    shape_rule,
)
from fastfx.onnx.shapes.sizes import Size, Symbolic, high, low, product


@shape_rule("Identity")
def _identity(x: Facts) -> Facts:
    return x


@shape_rule("Shape", fixed(INT64))
def _shape(x: Facts, *, start: int = 0, end: int | None = None) -> Inferred:
    return (None if x.shape is None else len(x.shape[start:end]),)


@shape_rule("Size", fixed(INT64))
def _size(x: Facts) -> Inferred:
    return ()


@shape_rule("Reshape")
def _reshape(x: Facts, shape: Facts, *, allowzero: int = 0) -> Inferred:
    target = shape.listed
    require(target.count(-1) <= 1 and all(high(size) >= -1 for size in target))
    dims = [
        None if low(size) < 0 else size if allowzero else _copied_if_zero(x, target, axis)
        for axis, size in enumerate(target)
    ]
    others = [size for size in dims if size is not None]
    if x.is_static and len(others) == len(dims):
        same(product(x.dims), product(others))
    elif x.shape is not None and len(others) == len(dims) - 1:
        known = product(others)
        if low(known) > 0 or (-1 in target and not (allowzero and _regroups(x.shape, others))):
            dims[dims.index(None)] = _remaining(product(x.shape), known)
    return tuple(dims)


def _copied_if_zero(x: Facts, target: list[Size], axis: int) -> Size | None:
    """Return a size of a Reshape's result, where a 0 in the target stands for the input's size."""
    size = target[axis]
    if low(size) > 0 or (x.shape is not None and axis >= len(x.shape)):
        require(size != 0)
        return size
    return None if x.shape is None else sizes.nonzero_or(size, x.shape[axis])


def _regroups(shape: Shape, others: list[Size]) -> bool:
    """Tell whether a target has a size that may be 0, and that is no dimension of the input.

    The spec forbids a 0 beside a -1 with `allowzero`. onnxruntime then divides the products of the
    other sizes, which gives the usual result as long as the same sizes are 0 on both sides.
    """
    may_be_zero = Counter(size for size in others if low(size) <= 0)
    return bool(may_be_zero - Counter(shape))


def _remaining(total: Size, known: Size) -> Size | None:
    """Return the size that -1 stands for in a Reshape."""
    if known == 0:
        return None
    if isinstance(total, int) and isinstance(known, int):
        require(total % known == 0)
    return sizes.divide(total, known)


@shape_rule("Flatten")
def _flatten(x: Facts, *, axis: int = 1) -> Inferred:
    if x.shape is None:
        return None, None
    require(abs(axis) <= len(x.shape))
    return product(x.shape[:axis]), product(x.shape[axis:])


@shape_rule("Squeeze")
def _squeeze(
    x: Facts, listed: Facts | None = None, /, *, axes: Sequence[int] | None = None
) -> Inferred:
    if axes and list(axes) != sorted(axes):  # Before opset 11, the checker overlooks some.
        raise Unknown
    axes = given(listed, axes)
    if not axes:
        may_be_one = [size for size in x.dims if low(size) <= 1 <= high(size)]
        # Runtimes differ on whether an empty list means every axis of size 1, or none.
        if any(size != 1 or axes is not None for size in may_be_one):
            raise Unknown
        return tuple(size for size in x.dims if size != 1)
    gone = axis_indices(set(axes), len(x.dims))
    for axis in gone:
        same(x.dims[axis], 1)
    return tuple(size for axis, size in enumerate(x.dims) if axis not in gone)


@shape_rule("Unsqueeze")
def unsqueeze(x: Facts, listed: Facts | None = None, /, *, axes: Sequence[int] = ()) -> Shape:
    """Insert axes of size 1."""
    dims, axes = list(x.dims), given(listed, axes) or ()
    for axis in sorted(axis_indices(axes, len(dims) + len(axes))):
        dims.insert(axis, 1)
    return tuple(dims)


def _described(shape: Facts) -> Shape:
    """Return the shape that a tensor holds. A runtime refuses a negative size."""
    dims = shape.listed
    require(all(high(size) >= 0 for size in dims))
    return tuple(sizes.maximum(size, 0) for size in dims)


@shape_rule("Expand")
def _expand(x: Facts, shape: Facts) -> Inferred:
    if any(low(size) < 0 for size in shape.listed):  # onnxruntime lets some of these through.
        rank = max(len(x.dims), len(shape.listed))
        dims = (1,) * (rank - len(x.dims)) + x.dims
        wanted = [1] * (rank - len(shape.listed)) + shape.listed
        return tuple(
            None if low(new) < 0 else broadcast((old,), (new,))[0]
            for old, new in zip(dims, wanted, strict=True)
        )
    return broadcast(x.dims, _described(shape))


def _type_of_value(inputs: object, attributes: Mapping[str, Any]) -> int:
    value = attributes.get("value")
    return dtypes.to_onnx(value.dtype) if isinstance(value, np.ndarray) else FLOAT


@shape_rule("ConstantOfShape", _type_of_value)
def _constant_of_shape(shape: Facts, *, value: object = None) -> Inferred:
    return _described(shape)


@shape_rule("RandomNormal RandomUniform", named_by("dtype", fixed(FLOAT)))
def _random(*, shape: Sequence[int], **_: object) -> Inferred:
    return tuple(shape)


@shape_rule("Range")
def _range(start: Facts, limit: Facts, delta: Facts, *, stash_type: int = 1) -> Inferred:
    bounds = [x.elements for x in (start, limit, delta) if x.constant]
    if len(known := [x for x in bounds if x is not None]) == 3:
        try:
            return (range_length(*known),)
        except Declined:
            return (None,)
    first, last, step = map(_whole_number, (start, limit, delta))
    if first is None or last is None or not isinstance(step, int):
        return (None,)
    require(step != 0)
    distance = last - first if step > 0 else first - last
    return (sizes.maximum(sizes.floor_divide(distance + abs(step) - 1, abs(step)), 0),)


def _whole_number(x: Facts) -> Size | None:
    """Return a scalar that is an integer, or a float that is a small whole number or a size."""
    value = None if x.elements is None else x.elements.item()
    if x.element_type in (INT32, INT64):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) <= EXACT_IN_FLOAT else None
    return value if isinstance(value, Symbolic) and value.low >= 0 else None


@shape_rule("OneHot", like(2))
def _one_hot(indices: Facts, depth: Facts, values: Facts, *, axis: int = -1) -> Inferred:
    (at,) = axis_indices([axis], len(indices.dims) + 1)
    return (*indices.dims[:at], _whole_number(depth), *indices.dims[at:])
