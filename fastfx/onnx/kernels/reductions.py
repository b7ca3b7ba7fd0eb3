"""Reductions and running totals. Floats accumulate in float64; integers must come out exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from fastfx.onnx.kernels.operands import (
    BOOL,
    FLOAT,
    NUMBER,
    along,
    axis_index,
    axis_indices,
    expect,
    integer,
    integers,
    is_float,
    refuse_mixed_zeros,
    refuse_nan,
)
from fastfx.onnx.kernels.precision import refuse_extremes, refuse_large_integers, working_type
from fastfx.onnx.kernels.registry import Array, Declined, kernel

_LARGEST_EXPONENT = 700  # about where exp() leaves the range of float64

Axes = tuple[int, ...]
Reducer = Callable[[Array, Axes], Array]  # its result lacks the axes, and may be of a wider type


def _reduction(
    op_type: str, kinds: str, axes_input_since: int = 18
) -> Callable[[Reducer], Reducer]:
    """Register both forms of a reduction: with its axes as an attribute, and as an input."""

    def register(reducer: Reducer) -> Reducer:
        def reduced(x: Array, axes: Axes, keepdims: int) -> Array:
            expect(kinds, x)
            result = np.asarray(reducer(x, axes)).astype(x.dtype, copy=False)
            return np.expand_dims(result, axes) if keepdims else result

        @kernel(op_type, size=lambda x, axes=(), **_: _reduced_bytes(x, axes))
        def with_attribute(x: Array, *, axes: Sequence[int] = (), keepdims: int = 1) -> Array:
            return reduced(x, axis_indices(axes or range(x.ndim), x.ndim), keepdims)

        @kernel(op_type, axes_input_since, size=_reduced_bytes_from_input)
        def with_input(
            x: Array,
            axes: Array | None = None,
            /,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Array:
            listed = [] if axes is None else integers(axes)
            if noop_with_empty_axes and not listed:
                return reduced(x, (), keepdims)
            return with_attribute(x, axes=listed, keepdims=keepdims)

        return reducer

    return register


def _reduced_bytes(x: Array, axes: Sequence[int]) -> int:
    """Estimate a reduction, which can grow only by reducing away an axis of length zero."""
    gone = axis_indices(axes or range(x.ndim), x.ndim)
    return math.prod(n for axis, n in enumerate(x.shape) if axis not in gone) * x.itemsize


def _reduced_bytes_from_input(
    x: Array, axes: Array | None = None, /, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> int:
    listed = [] if axes is None else integers(axes)
    return x.nbytes if noop_with_empty_axes and not listed else _reduced_bytes(x, listed)


def _accumulated(function: np.ufunc, x: Array, axes: Axes) -> Array:
    if not is_float(x):
        refuse_large_integers(function.reduce(np.abs(x, dtype=np.float64), axes), x)
    if not axes:
        return x
    refuse_extremes(x)
    return function.reduce(x, axes, np.float64)


@_reduction("ReduceSum", NUMBER, axes_input_since=13)
def _sum(x: Array, axes: Axes) -> Array:
    if is_float(x) and axes:
        # A runtime that keeps more bits between nodes, or fuses them, still sees the small terms.
        whole, largest = l1_norm(x, axes).astype(x.dtype), np.abs(x).max(axes, initial=0)
        if ((whole == largest) & (np.count_nonzero(x, axes) > 1)).any():
            raise Declined("rounding would lose every term of a sum but the largest")
    return _accumulated(np.add, x, axes)


@_reduction("ReduceProd", NUMBER)
def _product(x: Array, axes: Axes) -> Array:
    if is_float(x) and axes:
        limits, sizes = np.finfo(working_type(x)), np.abs(x, dtype=np.float64)
        most = sizes.prod(axes, where=sizes > 1)
        least = sizes.prod(axes, where=(sizes > 0) & (sizes < 1))
        if (most > limits.max).any() or (least < limits.tiny).any():
            raise Declined("a partial product may overflow or underflow, depending on the order")
    return _accumulated(np.multiply, x, axes)


@_reduction("ReduceMean", NUMBER)
def mean(x: Array, axes: Axes) -> Array:
    """Return the mean over ``axes``."""
    count = math.prod(x.shape[axis] for axis in axes)
    if not count:
        raise Declined("the mean of nothing is undefined")
    total = _accumulated(np.add, x, axes)
    return total / count if is_float(x) else (total - np.fmod(total, count)) // count


@_reduction("ReduceL1", NUMBER)
def l1_norm(x: Array, axes: Axes) -> Array:
    """Return the sum of magnitudes over ``axes``."""
    return _accumulated(np.add, np.abs(x), axes)


@_reduction("ReduceSumSquare", NUMBER)
def sum_of_squares(x: Array, axes: Axes) -> Array:
    """Return the float64 sum of squares over ``axes``, with no temporary as large as ``x``."""
    refuse_extremes(x)
    every = list(range(x.ndim))
    kept = [axis for axis in every if axis not in axes]
    total = np.einsum(x, every, x, every, kept, dtype=np.float64)
    if not is_float(x):
        refuse_large_integers(total, x)
    return total


@_reduction("ReduceL2", FLOAT)
def l2_norm(x: Array, axes: Axes) -> Array:
    """Return the Euclidean length over ``axes``."""
    total = sum_of_squares(x, axes)
    if ((total > 0) & (total < np.finfo(np.float32).tiny)).any():
        raise Declined("runtimes differ on squares that underflow")
    return np.sqrt(total)


@_reduction("ReduceLogSum", FLOAT)
def _log_sum(x: Array, axes: Axes) -> Array:
    return np.log(_accumulated(np.add, x, axes), dtype=np.float64)


@_reduction("ReduceLogSumExp", FLOAT)
def _log_sum_exp(x: Array, axes: Axes) -> Array:
    refuse_nan(x)
    result = np.logaddexp.reduce(x, axes, np.float64)
    if x.size and (abs(result) > _LARGEST_EXPONENT).any():
        raise Declined("runtimes differ on exponentials that are out of range")
    return result


def _extreme(function: np.ufunc, x: Array, axes: Axes, of_nothing: int) -> Array:
    """Reduce with ``function``. An empty set gives the type's lowest (0) or highest (1) value."""
    refuse_nan(x)
    if is_float(x):
        limits = (-math.inf, math.inf)
    else:
        limits = (0, 1) if x.dtype.kind == BOOL else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    result = function.reduce(x, axes, initial=limits[of_nothing])
    if not result.all():
        refuse_mixed_zeros(x)
    return result


@_reduction("ReduceMax", NUMBER + BOOL)
def _maximum(x: Array, axes: Axes) -> Array:
    return _extreme(np.maximum, x, axes, of_nothing=0)


@_reduction("ReduceMin", NUMBER + BOOL)
def _minimum(x: Array, axes: Axes) -> Array:
    return _extreme(np.minimum, x, axes, of_nothing=1)


def _register_global_pool(op_type: str, reducer: Reducer) -> None:
    @kernel(op_type)
    def run(x: Array) -> Array:
        expect(FLOAT, x)
        refuse_extremes(x)
        if x.ndim < 3 or not x.size:
            raise Declined("there is nothing to pool")
        axes = tuple(range(2, x.ndim))
        return np.expand_dims(reducer(x, axes), axes).astype(x.dtype)


_register_global_pool("GlobalAveragePool", mean)
_register_global_pool("GlobalMaxPool", _maximum)


def _running(op_type: str, function: np.ufunc, since: int) -> None:
    @kernel(op_type, since)
    def run(x: Array, axis: Array, /, *, exclusive: int = 0, reverse: int = 0) -> Array:
        expect(NUMBER, x)
        at = axis_index(integer(axis), x.ndim)
        terms = np.flip(x, at) if reverse else x
        if exclusive:
            terms = np.roll(terms, 1, at)
            terms[along(at, slice(1))] = function.identity
        # The order is given here, so rounding at each step is what runtimes do, to the bit.
        totals = function.accumulate(terms, at, working_type(x)).astype(x.dtype, copy=False)
        return np.flip(totals, at) if reverse else totals


_running("CumSum", np.add, since=11)
_running("CumProd", np.multiply, since=26)


@kernel("LogCumSumExp", 29)
def _log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    expect(FLOAT, x)
    return np.logaddexp.accumulate(x, axis_index(axis, x.ndim), np.float64).astype(x.dtype)
