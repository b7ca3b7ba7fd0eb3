"""Softmax and the normalizations that models apply to learned tables and queries."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastfx.onnx.kernels.operands import FLOAT, axis_index, expect
from fastfx.onnx.kernels.ordering import hardmax
from fastfx.onnx.kernels.precision import refuse_extremes, rounded
from fastfx.onnx.kernels.reductions import l1_norm, l2_norm, mean, sum_of_squares
from fastfx.onnx.kernels.registry import Array, Declined, kernel
from fastfx.onnx.kernels.shapes import flatten

_EPSILON = float(np.float32(1e-5))


def _peak_and_rest(x: Array, axis: int) -> tuple[Array, Array]:
    """Return the maximum along ``axis``, and the sum of ``exp(x - maximum)`` less its own 1."""
    expect(FLOAT, x)
    if x.itemsize < 4:
        raise Declined("runtimes differ on the precision of a 16-bit softmax")
    where = x.argmax(axis, keepdims=True)
    peak = np.take_along_axis(x, where, axis)
    if not np.isfinite(peak).all():
        raise Declined("runtimes differ on a row with no finite maximum")
    shifted = np.subtract(x, peak, dtype=np.float64)
    np.put_along_axis(shifted, where, -np.inf, axis)
    return peak, np.exp(shifted, out=shifted).sum(axis, keepdims=True)


def _softmax(x: Array, axis: int) -> Array:
    return rounded(lambda v, peak, rest: np.exp(v - peak) / (1 + rest), x, *_peak_and_rest(x, axis))


def log_softmax(x: Array, axis: int) -> Array:
    """Return the logarithm of the softmax along ``axis``."""
    return rounded(lambda v, peak, rest: v - peak - np.log1p(rest), x, *_peak_and_rest(x, axis))


def _register_softmax(op_type: str, function: Callable[[Array, int], Array]) -> None:
    @kernel(op_type, 13)
    def along_one_axis(x: Array, *, axis: int = -1) -> Array:
        expect(FLOAT, x)
        axis = axis_index(axis, x.ndim)
        return function(x, axis) if x.size else x

    @kernel(op_type)
    def along_trailing_axes(x: Array, *, axis: int = 1) -> Array:
        return along_one_axis(flatten(x, axis=axis_index(axis, x.ndim))).reshape(x.shape)


_register_softmax("Softmax", _softmax)
_register_softmax("LogSoftmax", log_softmax)
_register_softmax("Hardmax", hardmax)


@kernel("LpNormalization")
def _lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    expect(FLOAT, x)
    axis = axis_index(axis, x.ndim)
    if not x.size:
        return x
    norm = np.expand_dims({1: l1_norm, 2: l2_norm}[p](x, (axis,)), axis)
    if not norm.all():
        raise Declined("runtimes give 0 or NaN for a vector of zeros")
    return rounded(np.divide, x, norm)


def _normalized_axes(x: Array, axis: int, stash_type: int) -> tuple[int, ...]:
    if stash_type != 1:
        raise Declined(f"stash type {stash_type} is not float")
    if not x.size:
        raise Declined("the statistics of nothing are undefined")
    return tuple(range(axis_index(axis, x.ndim), x.ndim))


def _inverse_root_mean_square(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    total = np.expand_dims(sum_of_squares(x, axes), axes)
    return 1 / np.sqrt(total * total.size / x.size + epsilon)


@kernel("LayerNormalization", 17)
def _layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    expect(FLOAT, x, scale, bias)
    refuse_extremes(scale, bias)
    axes = _normalized_axes(x, axis, stash_type)
    center = np.expand_dims(mean(x, axes), axes)
    inverse = _inverse_root_mean_square(np.subtract(x, center, dtype=np.float64), axes, epsilon)
    affine = (np.broadcast_to(part, x.shape) for part in (scale, 0.0 if bias is None else bias))
    y = rounded(lambda v, m, r, s, b: (v - m) * r * s + b, x, center, inverse, *affine)
    return y, center.astype(np.float32), inverse.astype(np.float32)


@kernel("RMSNormalization", 23)
def _rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Array:
    expect(FLOAT, x, scale)
    refuse_extremes(scale)
    inverse = _inverse_root_mean_square(x, _normalized_axes(x, axis, stash_type), epsilon)
    return rounded(lambda v, r, s: v * r * s, x, inverse, np.broadcast_to(scale, x.shape))


@kernel("BatchNormalization")
def _batch_normalization(
    x: Array,
    *parameters: Array,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Array:
    """Give the inference form only, which is the one with a single output."""
    if training_mode:
        raise Declined("updates its statistics in training mode")
    if not spatial:
        raise Declined("has statistics for each element, not for each channel")
    refuse_extremes(x, *parameters)
    columns = (part.reshape(x.shape[1], *[1] * (x.ndim - 2)) for part in parameters)
    return rounded(lambda v, s, b, m, var: (v - m) / np.sqrt(var + epsilon) * s + b, x, *columns)


@kernel("InstanceNormalization")
def _instance_normalization(
    x: Array, scale: Array, bias: Array, *, epsilon: float = _EPSILON
) -> Array:
    columns = (part.reshape(x.shape[1], *[1] * (x.ndim - 2)) for part in (scale, bias))
    return _layer_normalization(x, *columns, axis=2, epsilon=epsilon)[0]
