"""Operators that rearrange, cut, join, repeat or pad tensors. Most give views and copy nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from fastfx.onnx.kernels.operands import (
    ANY,
    FLOAT,
    STRING,
    along,
    axis_index,
    axis_indices,
    dimensions,
    expect,
    integer,
    integers,
    leading,
    scalar,
)
from fastfx.onnx.kernels.registry import Array, Declined, kernel

_INT_MAX = (2**31 - 1, 2**63 - 1)


def _zero(like: Array) -> Array:
    return np.array(b"" if like.dtype.kind == STRING else 0, like.dtype)


@kernel("Transpose")
def _transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    if perm is not None and sorted(perm) != list(range(x.ndim)):
        raise Declined(f"perm is no permutation of {x.ndim} axes")
    return x.transpose(perm)


@kernel("Concat", size=lambda *parts, axis: sum(part.nbytes for part in parts))
def _concat(*parts: Array, axis: int) -> Array:
    expect(ANY, *parts)
    return np.concatenate(parts, axis_index(axis, parts[0].ndim))


@kernel("Split", counts_outputs=True)
def _split_7(
    x: Array, *, outputs: int, axis: int = 0, split: Sequence[int] | None = None
) -> tuple[Array, ...]:
    axis = axis_index(axis, x.ndim)
    length = x.shape[axis]
    sizes = split or [length // outputs] * outputs
    if len(sizes) != outputs or min(sizes) < 0 or sum(sizes) != length:
        raise Declined(f"the parts do not divide {length} among {outputs} outputs")
    ends = accumulate(sizes)
    return tuple(x[along(axis, slice(end - n, end))] for n, end in zip(sizes, ends, strict=True))


@kernel("Split", 13, counts_outputs=True)
def _split_13(
    x: Array, split: Array | None = None, /, *, outputs: int, axis: int = 0
) -> tuple[Array, ...]:
    return _split_7(x, outputs=outputs, axis=axis, split=None if split is None else integers(split))


@kernel("Split", 18, counts_outputs=True)
def _split(
    x: Array,
    split: Array | None = None,
    /,
    *,
    outputs: int,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Array, ...]:
    if split is not None and num_outputs is None:
        return _split_13(x, split, outputs=outputs, axis=axis)
    if split is not None or num_outputs != outputs:
        raise Declined("needs either split, or num_outputs equal to the number of outputs")
    length = x.shape[axis_index(axis, x.ndim)]
    sizes = [-(-length // outputs)] * (outputs - 1)
    if sum(sizes) >= length:
        raise Declined("nothing is left for the last output")
    return _split_7(x, outputs=outputs, axis=axis, split=[*sizes, length - sum(sizes)])


def _bounds(start: int, end: int, step: int, length: int) -> slice:
    if step >= 0:
        return slice(start, end, step)
    if end in _INT_MAX:
        raise Declined("runtimes differ on slicing backwards to INT_MAX")
    # A start before the first element is clamped onto it, where Python would select nothing.
    return slice(max(start, -length), end, step)


def _sliced(
    x: Array,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None,
    steps: Sequence[int] | None,
) -> Array:
    axes = axis_indices(range(len(starts)) if axes is None else axes, x.ndim)
    steps = [1] * len(starts) if steps is None else steps
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = _bounds(start, end, step, x.shape[axis])
    return x[leading(index)]


@kernel("Slice")
def _slice_7(
    x: Array, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Array:
    return _sliced(x, starts, ends, axes, None)


@kernel("Slice", 10)
def _slice(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None, /
) -> Array:
    optional = (None if operand is None else integers(operand) for operand in (axes, steps))
    return _sliced(x, integers(starts), integers(ends), *optional)


def _expanded_shape(x: Array, shape: Array) -> tuple[int, ...]:
    return np.broadcast_shapes(x.shape, dimensions(shape))


@kernel("Expand", 8, size=lambda x, shape: math.prod(_expanded_shape(x, shape)) * x.itemsize)
def _expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, _expanded_shape(x, shape))


@kernel("Tile", size=lambda x, repeats: math.prod(dimensions(repeats)) * x.nbytes)
def _tile(x: Array, repeats: Array) -> Array:
    counts = dimensions(repeats)
    shape = [count * length for count, length in zip(counts, x.shape, strict=True)]
    # NumPy repeats one axis at a time, which could be costly before it meets a zero.
    return np.tile(x, counts) if all(shape) else np.empty(shape, x.dtype)


def _margins(x: Array, pads: Sequence[int], axes: Sequence[int] | None) -> list[tuple[int, int]]:
    """Return how much to add before and after each axis of ``x``; negative amounts crop."""
    axes = range(x.ndim) if axes is None else axis_indices(axes, x.ndim)
    margins = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        margins[axis] = before, after
    return margins


def _padded_bytes(x: Array, margins: list[tuple[int, int]]) -> int:
    lengths = (max(length + sum(pair), 0) for length, pair in zip(x.shape, margins, strict=True))
    return math.prod(lengths) * x.itemsize


def _padded(x: Array, margins: list[tuple[int, int]], mode: Any, value: Array) -> Array:
    kept, added = [], []
    for length, (before, after) in zip(x.shape, margins, strict=True):
        start, stop = max(-before, 0), length - max(-after, 0)
        if start > stop:
            raise Declined("crops more than there is")
        # Runtimes differ on whether cropped elements are repeated, and on going round twice.
        reach = {"constant": math.inf, "edge": math.inf, "reflect": length - 1, "wrap": length}
        limit = reach[mode] if stop - start == length else 0
        if mode != "constant" and (max(before, after) > limit or start == stop):
            raise Declined(f"runtimes differ on these amounts of {mode} padding")
        kept.append(slice(start, stop))
        added.append((max(before, 0), max(after, 0)))
    x = x[leading(kept)]
    if mode != "constant":
        return np.pad(x, added, mode)
    sides = list(zip(x.shape, added, strict=True))
    result = np.full([length + sum(pair) for length, pair in sides], value, x.dtype)
    result[leading(slice(before, before + length) for length, (before, _) in sides)] = x
    return result


@kernel("Pad", size=lambda x, *, pads, **_: _padded_bytes(x, _margins(x, pads, None)))
def _pad_7(x: Array, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Array:
    expect(FLOAT, x)
    return _padded(x, _margins(x, pads, None), mode, np.array(value, x.dtype))


def _pad_margins(x: Array, pads: Array, axes: Array | None) -> list[tuple[int, int]]:
    return _margins(x, integers(pads), None if axes is None else integers(axes))


def _pad_bytes(
    x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, **_: object
) -> int:
    return _padded_bytes(x, _pad_margins(x, pads, axes))


@kernel("Pad", 11, size=_pad_bytes)
def _pad(
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    /,
    *,
    mode: str = "constant",
) -> Array:
    expect(ANY, x, value)
    fill = _zero(x) if value is None else scalar(value)
    return _padded(x, _pad_margins(x, pads, axes), mode, fill)


def _centering(x: Array, shape: Array, axes: Sequence[int] | None) -> list[tuple[int, int]]:
    margins = [(0, 0)] * x.ndim
    axes = range(x.ndim) if axes is None else axis_indices(axes, x.ndim)
    for axis, length in zip(axes, dimensions(shape), strict=True):
        change = length - x.shape[axis]
        before = change // 2 if change > 0 else -(-change // 2)  # an odd element goes to the end
        margins[axis] = before, change - before
    return margins


def _center_crop_pad_bytes(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> int:
    return _padded_bytes(x, _centering(x, shape, axes))


@kernel("CenterCropPad", 18, size=_center_crop_pad_bytes)
def _center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    return _padded(x, _centering(x, shape, axes), "constant", _zero(x))


@kernel("Trilu", 14)
def _trilu(x: Array, k: Array | None = None, /, *, upper: int = 1) -> Array:
    rows, columns = x.shape[-2:]
    if not x.size:
        return x
    diagonal = 0 if k is None else min(max(integer(k), -rows), columns)
    if upper:
        return np.where(np.tri(rows, columns, diagonal - 1, bool), _zero(x), x)
    return np.where(np.tri(rows, columns, diagonal, bool), x, _zero(x))


@kernel("DepthToSpace")
def _depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    blocks = {"DCR": (blocksize, blocksize, depth), "CRD": (depth, blocksize, blocksize)}[mode]
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    moved = x.reshape(batch, *blocks, height, width).transpose(order)
    return moved.reshape(batch, depth, height * blocksize, width * blocksize)


@kernel("SpaceToDepth")
def _space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    moved = x.reshape(batch, channels, rows, blocksize, columns, blocksize).transpose(order)
    return moved.reshape(batch, channels * blocksize**2, rows, columns)


@kernel("ReverseSequence", 10)
def _reverse_sequence(
    x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0
) -> Array:
    if {batch_axis, time_axis} != {0, 1}:
        raise Declined("the batch and time axes are not the first two")
    result = x.copy()
    for sequence, length in zip(result.swapaxes(0, batch_axis), integers(lengths), strict=True):
        if not 0 <= length <= len(sequence):
            raise Declined("a length is out of range")
        sequence[:length] = sequence[:length][::-1]
    return result
