"""Judge an output against the original's, element by element."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastfx.errors import FastfxError
from fastfx.onnx.kernels.registry import Array

# An element passes within this many roundings of its own size plus the output's typical size.
_ROUNDINGS = {"float16": 16, "float32": 1024, "float64": 1024}
# Masks are written as -10,000 or less. Such elements say nothing of the others' rounding errors.
_LARGEST_TYPICAL = 4096.0


def largest_difference(name: str, got: Any, want: Any) -> float:
    """Return the largest absolute difference in a tensor, list or map, or raise if it is wrong."""
    failure = f"check failed: output {name!r}"
    if isinstance(want, dict):
        got, want = ([*side.keys(), *side.values()] for side in (got, want))
    if isinstance(want, list):
        if len(got) != len(want):
            raise FastfxError(f"{failure} has {len(got):,} items, not {len(want):,}")
        pairs = zip(got, want, strict=True)
        return max((largest_difference(name, *pair) for pair in pairs), default=0.0)
    got, want = np.asarray(got), np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise FastfxError(f"{failure} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}")
    difference, wrong = _compare_floats(got, want) if want.dtype.kind == "f" else (0.0, got != want)
    if np.any(wrong):
        first = np.unravel_index(np.argmax(wrong), want.shape)
        raise FastfxError(
            f"{failure} differs in {np.sum(wrong):,} of {want.size:,} elements: "
            f"at {[int(index) for index in first]} it is {got[first]!s}, not {want[first]!s}"
        )
    return difference


def _compare_floats(got: Array, want: Array) -> tuple[float, Array]:
    """Return the largest difference, and which elements are further off than rounding explains.

    An element near zero may be the difference of two ordinary ones, and then has their errors.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        error = np.where(same, 0, np.abs(got.astype(float) - want))
    size = np.where(np.isfinite(want), np.abs(want.astype(float)), 0)
    ordinary = size[(size > 0) & (size < _LARGEST_TYPICAL)]
    typical = ordinary.mean() if ordinary.size else 0.0
    rounding = _ROUNDINGS[want.dtype.name] * float(np.finfo(want.dtype).eps)
    return float(error.max(initial=0)), ~(error <= rounding * (size + typical))
