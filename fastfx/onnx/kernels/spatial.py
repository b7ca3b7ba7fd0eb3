"""Convolution and pooling, as applied to weights and position tables."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastfx.onnx.kernels.operands import FLOAT, expect, refuse_mixed_zeros
from fastfx.onnx.kernels.precision import refuse_extremes
from fastfx.onnx.kernels.registry import Array, Declined, kernel

_TAP_WORK = 10_000  # one turn of a Python loop over a window's taps, in multiply-adds


@dataclass(frozen=True)
class _Axis:
    """How a window slides along one spatial axis."""

    length: int
    taps: int
    stride: int
    dilation: int
    before: int
    positions: int

    def reach(self, tap: int) -> tuple[slice, slice]:
        """Return the positions at which ``tap`` lies inside the input, and what it reads there."""
        offset = tap * self.dilation - self.before
        first = max(-(offset // self.stride), 0)
        count = max(min(-((offset - self.length) // self.stride), self.positions) - first, 0)
        start = offset + first * self.stride
        return slice(first, first + count), slice(start, start + count * self.stride, self.stride)


def _axes(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    ceil_mode: int = 0,
) -> list[_Axis]:
    rank = len(kernel_shape)
    if not x.size or (auto_pad != "NOTSET" and any(pads)):
        raise Declined("an empty input, or two kinds of padding at once")
    pads, strides, dilations = (
        pads or [0] * 2 * rank,
        strides or [1] * rank,
        dilations or [1] * rank,
    )
    axes = []
    for length, taps, stride, dilation, before, after in zip(
        x.shape[2:], kernel_shape, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        span = (taps - 1) * dilation + 1
        if auto_pad not in ("NOTSET", "VALID"):
            total = (length - 1) // stride * stride + span - length
            if dilation > 1 or total < 0:
                raise Declined("runtimes differ on this automatic padding")
            before = {"SAME_UPPER": total // 2, "SAME_LOWER": total - total // 2}[auto_pad]
            after = total - before
        room = length + before + after - span
        if min(taps, stride, dilation) < 1 or min(before, after, room) < 0:
            raise Declined("the window does not fit the input")
        if ceil_mode and room % stride:
            raise Declined("runtimes differ on a window that overhangs the padding")
        axes.append(_Axis(length, taps, stride, dilation, before, room // stride + 1))
    return axes


def _taps(axes: list[_Axis]) -> Iterator[tuple[tuple[Any, ...], ...]]:
    """Yield each tap's subscript into the weights, the output and the input."""
    for tap in np.ndindex(*(axis.taps for axis in axes)):
        targets, sources = zip(*map(_Axis.reach, axes, tap), strict=True)
        yield (..., *tap), (..., *targets), (..., *sources)


def _output_shape(x: Array, channels: int, axes: list[_Axis]) -> tuple[int, ...]:
    return (len(x), channels, *(axis.positions for axis in axes))


def _conv_axes(x: Array, weights: Array, window: dict[str, Any]) -> list[_Axis]:
    if tuple(window.setdefault("kernel_shape", weights.shape[2:])) != weights.shape[2:]:
        raise Declined("kernel_shape is not the shape of the weights")
    return _axes(x, **window)


def _conv_bytes(x: Array, weights: Array, *_: Array | None, group: int = 1, **window: Any) -> int:
    return math.prod(_output_shape(x, len(weights), _conv_axes(x, weights, window))) * x.itemsize


def _conv_work(x: Array, weights: Array, *_: Array | None, **attributes: Any) -> int:
    each_tap = _conv_bytes(x, weights, **attributes) // x.itemsize * weights.shape[1] + _TAP_WORK
    return each_tap * math.prod(weights.shape[2:])


@kernel("Conv", size=_conv_bytes, work=_conv_work)
def _conv(
    x: Array, weights: Array, bias: Array | None = None, /, *, group: int = 1, **window: Any
) -> Array:
    expect(FLOAT, x, weights, bias)
    axes = _conv_axes(x, weights, window)
    refuse_extremes(x, weights, bias)
    total = np.zeros(_output_shape(x, len(weights), axes))
    for tap, target, source in _taps(axes):
        part = x[source].astype(np.float64)
        columns = part.reshape(len(x), group, weights.shape[1], math.prod(part.shape[2:]))
        rows = weights[tap].astype(np.float64).reshape(group, -1, weights.shape[1])
        total[target] += (rows @ columns).reshape(total[target].shape)
    if bias is not None:
        total += bias.reshape(len(weights), *[1] * len(axes))
    return total.astype(x.dtype)


def _pool_bytes(x: Array, count_include_pad: int = 0, storage_order: int = 0, **window: Any) -> int:
    return math.prod(_output_shape(x, x.shape[1], _axes(x, **window))) * x.itemsize


def _pool_work(x: Array, **attributes: Any) -> int:
    each_tap = _pool_bytes(x, **attributes) // x.itemsize + _TAP_WORK
    return each_tap * math.prod(attributes["kernel_shape"])


def _pooled(
    function: np.ufunc, initial: float, x: Array, window: dict[str, Any]
) -> tuple[Array, Array]:
    """Combine each window's elements in float64, and count those that are not padding."""
    expect(FLOAT, x)
    refuse_extremes(x)
    axes = _axes(x, **window)
    result = np.full(_output_shape(x, x.shape[1], axes), initial)
    counts = np.zeros(result.shape[2:])
    for _, target, source in _taps(axes):
        function(result[target], x[source], out=result[target])
        counts[target] += 1
    if not counts.all():
        raise Declined("a window holds only padding")
    return result, counts


@kernel("AveragePool", size=_pool_bytes, work=_pool_work)
def _average_pool(x: Array, *, count_include_pad: int = 0, **window: Any) -> Array:
    total, counts = _pooled(np.add, 0.0, x, window)
    divisor = math.prod(window["kernel_shape"]) if count_include_pad else counts
    return (total / divisor).astype(x.dtype)


@kernel("MaxPool", size=_pool_bytes, work=_pool_work)
def _max_pool(x: Array, *, storage_order: int = 0, **window: Any) -> Array:
    """Give the values only, not their indices."""
    peaks, _ = _pooled(np.maximum, -math.inf, x, window)
    refuse_mixed_zeros(x)
    return peaks.astype(x.dtype)
