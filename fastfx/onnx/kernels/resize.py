"""Resize, with which vision models fit their position tables to the image."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastfx.onnx.kernels.operands import FLOAT, along, axis_indices, dimensions, expect
from fastfx.onnx.kernels.precision import refuse_extremes
from fastfx.onnx.kernels.registry import Array, Declined, kernel

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _targets(
    x: Array, scales: Array | None, sizes: Array | None, axes: Sequence[int] | None
) -> list[tuple[int, int, float]]:
    """Return each axis that changes, with its new length and its scale. Shrinking comes first."""
    axes = range(x.ndim) if axes is None else axis_indices(axes, x.ndim)
    lengths = [x.shape[axis] for axis in axes]
    if sizes is not None and sizes.size:
        wanted = dimensions(sizes)
        factors = [new / old for new, old in zip(wanted, lengths, strict=True)]
    elif scales is not None:
        factors = scales.tolist()
        exact = [old * factor for old, factor in zip(lengths, factors, strict=True)]
        wanted = [int(length) for length in exact]
        if wanted != [int(np.float32(length)) for length in exact]:
            raise Declined("the new size depends on rounding")
    else:
        raise Declined("neither scales nor sizes")
    changes = [target for target in zip(axes, wanted, factors, strict=True) if target[2] != 1]
    if not x.size or any(new < 1 or new == x.shape[axis] for axis, new, _ in changes):
        raise Declined("runtimes differ on an empty tensor, and on a scale that keeps the size")
    return sorted(changes, key=lambda target: target[2])


def _coordinates(transformation: str, old: int, new: int, scale: np.floating[Any]) -> Array:
    """Return where each new element lies among the old ones, in the precision of ``scale``."""
    index = np.arange(new, dtype=scale.dtype)
    if transformation == "asymmetric":
        return index / scale
    if transformation == "half_pixel" or (transformation == "pytorch_half_pixel" and new > 1):
        return (index + 0.5) / scale - 0.5
    if transformation == "align_corners" and math.isclose(old * float(scale), new, rel_tol=1e-6):
        return index * (old - 1) / max(new - 1, 1)
    raise Declined(f"{transformation} coordinates are not evaluated for these sizes")


def _nearest(x: Array, axis: int, new: int, scale: float, transformation: str, rule: str) -> Array:
    old = x.shape[axis]
    single, double = (
        _NEAREST[rule](_coordinates(transformation, old, new, precision(scale))).clip(0, old - 1)
        for precision in (np.float32, np.float64)
    )
    if (single != double).any():
        raise Declined("the nearest element depends on rounding")
    return x[along(axis, double.astype(np.intp))]


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, a * (distance - 1) * (distance - 2) ** 2)


def _interpolated(x: Array, axis: int, at: Array, cubic: float | None, inside_only: int) -> Array:
    """Sample ``x`` linearly, or with the given cubic coefficient."""
    taps = np.add.outer((0, 1) if cubic is None else (-1, 0, 1, 2), np.floor(at))
    weights = 1 - abs(taps - at) if cubic is None else _cubic(abs(taps - at), cubic)
    inside = taps.clip(0, x.shape[axis] - 1)
    if inside_only:
        weights = weights * (taps == inside)
        weights /= weights.sum(0)
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    terms = zip(inside.astype(np.intp), weights, strict=True)
    return np.asarray(sum(x[along(axis, index)] * weight for index, weight in terms))


def _resized_bytes(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    axes: Sequence[int] | None = None,
    **_: object,
) -> int:
    size = x.nbytes
    for axis, new, _scale in _targets(x, scales, sizes, axes):
        size = size // x.shape[axis] * new
    return size


@kernel("Resize", 11, size=_resized_bytes)
def _resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    /,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    transformation = coordinate_transformation_mode
    if antialias or keep_aspect_ratio_policy != "stretch" or transformation == "tf_crop_and_resize":
        raise Declined("antialiasing, cropping and kept aspect ratios are not evaluated")
    if mode != "nearest":
        expect(FLOAT, x)
        refuse_extremes(x)
    result = x
    for axis, new, scale in _targets(x, scales, sizes, axes):
        if mode == "nearest":
            result = _nearest(result, axis, new, scale, transformation, nearest_mode)
        else:
            at = _coordinates(transformation, x.shape[axis], new, np.float64(scale))
            cubic = {"linear": None, "cubic": cubic_coeff_a}[mode]
            result = _interpolated(result, axis, at, cubic, exclude_outside)
    return result.astype(x.dtype, copy=False)
