"""Operators that rearrange, cut, join, repeat, pad or resize tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from fastfx.onnx.kernels.operands import axis_index, axis_indices
from fastfx.onnx.shapes.facts import Facts, Shape, static
from fastfx.onnx.shapes.registry import (
    Disputed,
    Inferred,
    given,
    replaced,
    require,
    same,
    shape_rule,
)
from fastfx.onnx.shapes.sizes import Size, divide, floor_divide, high, low, maximum, minimum

# As the end of a Slice, runtimes take these for "all the way", whatever the direction.
_INT_MAX = (2**31 - 1, 2**63 - 1)
# Exporters also write numbers near those. No axis is that long.
_BEYOND = 2**62


@shape_rule("Transpose")
def _transpose(x: Facts, *, perm: Sequence[int] | None = None) -> Inferred:
    if perm is None:
        return x.dims[::-1]
    require(sorted(perm) == list(range(len(x.dims))))
    return tuple([x.dims[axis] for axis in perm])


@shape_rule("Concat")
def concat(*parts: Facts, axis: int) -> Inferred:
    """Join tensors along an axis."""
    columns = list(zip(*[part.dims for part in parts], strict=True))
    axis = axis_index(axis, len(columns))
    return tuple([sum(c) if i == axis else reduce(same, c) for i, c in enumerate(columns)])


@shape_rule("Split")
def _split(
    x: Facts,
    listed: Facts | None = None,
    /,
    *,
    outputs: int,
    axis: int = 0,
    split: Sequence[Size] = (),
    num_outputs: int | None = None,
) -> list[Inferred]:
    length = x.dims[axis_index(axis, len(x.dims))]
    parts = list(split if listed is None else listed.listed)
    if not parts and num_outputs is None:
        parts = [floor_divide(length, outputs)] * outputs
    elif not parts:
        require(num_outputs == outputs)
        parts = [floor_divide(length + outputs - 1, outputs)] * (outputs - 1)
        parts.append(length - sum(parts))
    require(len(parts) == outputs)
    same(sum(parts), length)
    return [replaced(x.dims, axis, part) for part in parts]


@shape_rule("Slice")
def _slice(x: Facts, *inputs: Facts | None, **attributes: Sequence[int]) -> Inferred:
    names = ("starts", "ends", "axes", "steps")
    lists: dict[str, Sequence[Size]] = {**attributes}
    lists.update((name, y.listed) for name, y in zip(names, inputs, strict=False) if y is not None)
    count = len(lists["starts"])
    axes = axis_indices(static(lists.get("axes", range(count))), len(x.dims))
    dims: list[Size | Disputed | None] = list(x.dims)
    for axis, *bounds in zip(
        axes, lists["starts"], lists["ends"], lists.get("steps", [1] * count), strict=True
    ):
        dims[axis] = _slice_length(x.dims[axis], *bounds)
    return tuple(dims)


def _slice_length(length: Size, start: Size, end: Size, step: Size) -> Size | None:
    require(step != 0)
    if not isinstance(step, int) or any(low(x) < 0 <= high(x) for x in (start, end)):
        return None
    if step < 0:
        return None if end in _INT_MAX else _backward_length(length, start, end, -step)
    if low(end) >= _BEYOND or end in _INT_MAX:
        stop = length
    else:
        stop = length + end if high(end) < 0 else minimum(end, length)
    if high(start) <= -_BEYOND:
        distance = stop
    else:
        distance = minimum(stop - (length + start), stop) if high(start) < 0 else stop - start
    return floor_divide(maximum(distance, 0) + step - 1, step)


def _backward_length(length: Size, start: Size, end: Size, stride: int) -> Size:
    first = maximum(length + start, 0) if high(start) < 0 else start
    first = length - 1 if start == -1 or low(start) >= _BEYOND else minimum(first, length - 1)
    stop = -1 if high(end) <= -_BEYOND else maximum(length + end, -1) if high(end) < 0 else end
    return floor_divide(maximum(first - stop, 0) + stride - 1, stride)


@shape_rule("Tile")
def _tile(x: Facts, repeats: Facts) -> Inferred:
    return tuple(size * count for size, count in zip(x.dims, repeats.listed, strict=True))


def _with_sizes(shape: Shape, axes: Sequence[int] | None, new: Sequence[Any]) -> Inferred:
    """Return a shape in which some axes, or else all, have new sizes."""
    dims = list(shape)
    for axis, size in zip(_axes(shape, axes), new, strict=True):
        dims[axis] = size
    return tuple(dims)


def _axes(shape: Shape, axes: Sequence[int] | None) -> Sequence[int]:
    return range(len(shape)) if axes is None else axis_indices(axes, len(shape))


@shape_rule("Pad")
def _pad(
    x: Facts,
    amounts: Facts | None = None,
    fill: Facts | None = None,
    listed: Facts | None = None,
    /,
    *,
    pads: Sequence[Size] = (),
    mode: str = "constant",
    value: float = 0,
) -> Inferred:
    axes = _axes(x.dims, given(listed, None))
    pads = pads if amounts is None else amounts.listed
    margins = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    return _with_sizes(x.dims, axes, [x.dims[i] + before + after for i, before, after in margins])


@shape_rule("CenterCropPad")
def _center_crop_pad(x: Facts, shape: Facts, *, axes: Sequence[int] | None = None) -> Inferred:
    return _with_sizes(x.dims, axes, shape.listed)


@shape_rule("DepthToSpace")
def _depth_to_space(x: Facts, *, blocksize: int, mode: str = "DCR") -> Inferred:
    batch, channels, height, width = x.dims
    return batch, divide(channels, blocksize**2), height * blocksize, width * blocksize


@shape_rule("SpaceToDepth")
def _space_to_depth(x: Facts, *, blocksize: int, mode: str = "DCR") -> Inferred:
    batch, channels, height, width = x.dims
    return batch, channels * blocksize**2, divide(height, blocksize), divide(width, blocksize)


@shape_rule("Resize Upsample")
def _resize(
    x: Facts,
    *inputs: Facts | None,
    scales: Sequence[float] | None = None,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "",
    keep_aspect_ratio_policy: str = "stretch",
    **interpolation: object,
) -> Inferred:
    count = len(_axes(x.dims, axes))
    # Before opset 11 the scales are an attribute or the second input. Then comes `roi` first.
    factors, wanted = (*inputs[len(inputs) > 1 :], None, None)[:2]
    if wanted is not None and wanted.shape != (0,):
        is_plain = keep_aspect_ratio_policy == "stretch" and wanted.shape == (count,)
        return _with_sizes(x.dims, axes, wanted.listed if is_plain else [None] * count)
    if factors is not None and factors.elements is not None:
        scales = factors.elements.tolist()
    if scales is None or coordinate_transformation_mode == "tf_crop_and_resize":
        return _with_sizes(x.dims, axes, [None] * count)
    scaled = zip(_axes(x.dims, axes), scales, strict=True)
    return _with_sizes(x.dims, axes, [_scaled(x.dims[axis], scale) for axis, scale in scaled])


def _scaled(length: Size, scale: object) -> Size | None:
    """Return a length times a scale, unless that depends on the precision of the product."""
    if not isinstance(scale, float) or not 0 < scale < 2**24:
        return None
    if isinstance(length, int):
        size = int(length * scale)
        return size if size == int(np.float32(length) * np.float32(scale)) else None
    numerator, denominator = scale.as_integer_ratio()
    return floor_divide(length * numerator, denominator) if denominator <= 16 else None
