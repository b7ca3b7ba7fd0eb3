"""Operators that read or write the elements which another tensor selects."""

from __future__ import annotations

import math

import numpy as np

from fastfx.onnx.kernels.operands import (
    ANY,
    BOOL,
    NUMBER,
    STRING,
    along,
    axis_index,
    expect,
    leading,
    refuse_mixed_zeros,
    refuse_nan,
)
from fastfx.onnx.kernels.registry import Array, Declined, kernel

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _positions(indices: Array, length: int) -> Array:
    """Return ``indices`` into an axis of ``length``, counted from the front."""
    expect("i", indices)
    if indices.size and not (-length <= int(indices.min()) and int(indices.max()) < length):
        raise Declined(f"an index is out of range for a length of {length}")
    return np.where(indices < 0, indices.astype(np.intp) + length, indices)


def _gather_bytes(x: Array, indices: Array, *, axis: int = 0) -> int:
    return x.nbytes // max(x.shape[axis_index(axis, x.ndim)], 1) * indices.size


@kernel("Gather", size=_gather_bytes)
def _gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = axis_index(axis, x.ndim)
    if x.dtype.kind == STRING and math.prod(x.shape[axis + 1 :]) > 1:
        raise Declined("runtimes differ on gathering rows of strings")
    # Unlike take(), a subscript reads only the rows that it needs from a strided or mapped tensor.
    rows = x[along(axis, _positions(indices, x.shape[axis]).reshape(-1))]
    return rows.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _element_subscript(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """Address, for each index, its own place in ``x`` with the one coordinate replaced."""
    axis = axis_index(axis, x.ndim)
    for other, (needed, length) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis and needed > length:
            raise Declined("the indices are larger than the data")
    subscript: list[Array] = list(np.indices(indices.shape, sparse=True))
    subscript[axis] = _positions(indices, x.shape[axis])
    return tuple(subscript)


@kernel("GatherElements", 11, size=lambda x, indices, **_: indices.size * x.itemsize)
def _gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[_element_subscript(x, indices, axis)]


def _tuple_subscript(x: Array, indices: Array, batch_dims: int) -> tuple[Array, ...]:
    """Address the slices of ``x`` named by the tuples along the last axis of ``indices``."""
    if not 0 <= batch_dims < indices.ndim or not 0 < indices.shape[-1] <= x.ndim - batch_dims:
        raise Declined("the index tuples do not fit the data's rank")
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise Declined("the batch dimensions differ")
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    columns = range(indices.shape[-1])
    return (*batches, *(_positions(indices[..., i], x.shape[batch_dims + i]) for i in columns))


def _gather_nd_bytes(x: Array, indices: Array, *, batch_dims: int = 0) -> int:
    return math.prod(indices.shape[:-1] + x.shape[batch_dims + indices.shape[-1] :]) * x.itemsize


@kernel("GatherND", 11, size=_gather_nd_bytes)
def _gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return x[leading(_tuple_subscript(x, indices, batch_dims))]


def _scattered(x: Array, subscript: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    places = np.ravel_multi_index(subscript, x.shape[: len(subscript)])
    if updates.shape != places.shape + x.shape[len(subscript) :]:
        raise Declined("the updates do not match the indices in shape")
    result = x.copy()
    if reduction == "none":
        expect(ANY, x, updates)
        if np.unique(places).size != places.size:
            raise Declined("two updates go to one place, in no defined order")
        result[leading(subscript)] = updates
        return result
    expect(NUMBER, x, updates)
    if reduction not in _REDUCTIONS:
        raise Declined(f"reduction {reduction!r} is not evaluated")
    if reduction in ("max", "min"):
        refuse_nan(x, updates)
        refuse_mixed_zeros(x, updates)
    _REDUCTIONS[reduction].at(result, subscript, updates)
    return result


@kernel("Scatter", 9, removed=11)
@kernel("ScatterElements", 11)
def _scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scattered(x, _element_subscript(x, indices, axis), updates, reduction)


@kernel("ScatterND", 11)
def _scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scattered(x, _tuple_subscript(x, indices, 0), updates, reduction)


@kernel("Compress", 9)
def _compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    expect(BOOL, condition)
    return np.compress(condition, x, None if axis is None else axis_index(axis, x.ndim))


@kernel("NonZero", 9, size=lambda x: int(np.count_nonzero(x)) * x.ndim * 8)
def _non_zero(x: Array) -> Array:
    expect(NUMBER + BOOL, x)
    if not x.ndim:
        raise Declined("runtimes differ on the shape of a scalar's indices")
    return np.array(np.nonzero(x != 0), np.int64)
