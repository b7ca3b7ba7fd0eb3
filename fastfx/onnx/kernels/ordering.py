"""Operators that rank elements."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from fastfx.onnx.kernels.operands import (
    BOOL,
    FLOAT,
    NUMBER,
    along,
    axis_index,
    expect,
    integer,
    is_float,
    refuse_mixed_zeros,
    refuse_nan,
)
from fastfx.onnx.kernels.precision import working_type
from fastfx.onnx.kernels.registry import Array, Declined, kernel


def _sortable(x: Array, kinds: str = NUMBER) -> Array:
    """Return ``x`` in a type that NumPy sorts natively."""
    expect(kinds, x)
    refuse_nan(x)
    return x.astype(working_type(x), copy=False)


def _arg_extremum(
    search: Callable[..., Array],
    x: Array,
    /,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Array:
    keys, axis = _sortable(x), axis_index(axis, x.ndim)
    found = search(
        np.flip(keys, axis) if select_last_index else keys, axis, keepdims=bool(keepdims)
    )
    return np.asarray(x.shape[axis] - 1 - found if select_last_index else found, np.int64)


kernel("ArgMax")(partial(_arg_extremum, np.argmax))
kernel("ArgMin")(partial(_arg_extremum, np.argmin))


def hardmax(x: Array, axis: int) -> Array:
    """Return ones at the first maximum along ``axis``, and zeros elsewhere."""
    result = np.zeros_like(x)
    np.put_along_axis(result, np.argmax(_sortable(x, FLOAT), axis, keepdims=True), 1, axis)
    return result


def _top(x: Array, k: int, axis: int, largest: int) -> tuple[Array, Array]:
    keys, axis = _sortable(x), axis_index(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise Declined(f"k={k} is out of range for a length of {x.shape[axis]}")
    if largest:
        keys = -keys if is_float(x) else ~keys  # reverses the order, and cannot overflow
    indices = np.argsort(keys, axis, kind="stable")[along(axis, slice(k))].astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


@kernel("TopK")
def _top_k_9(x: Array, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    return _top(x, k, axis, largest=1)


@kernel("TopK", 10)
def _top_k(
    x: Array, k: Array, /, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    if not sorted and integer(k) > 1:
        raise Declined("the order of unsorted results is undefined")
    return _top(x, integer(k), axis, largest)


@kernel("Unique", 11)
def _unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    keys = _sortable(x, NUMBER + BOOL)
    refuse_mixed_zeros(x)
    if not x.size:
        raise Declined("runtimes differ on an empty input")
    axis = None if axis is None else axis_index(axis, x.ndim)
    _, first, inverse, counts = np.unique(keys, True, True, True, axis)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    indices = (part.reshape(-1).astype(np.int64) for part in (first, inverse, counts))
    return np.take(x, first, axis), *indices
