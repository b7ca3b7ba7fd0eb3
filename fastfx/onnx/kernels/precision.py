"""Results that no standard fixes to the bit are computed in float64 and rounded at the end.

That is as near to the true value as the element type allows, so it is within any runtime's own
error of what that runtime gives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fastfx.onnx.kernels.dtypes import DType
from fastfx.onnx.kernels.operands import FLOAT, expect, is_float
from fastfx.onnx.kernels.registry import Array, Declined

_BLOCK = 1 << 14  # elements: the float64 temporaries stay in cache, whatever the tensor's size
_EXACT_IN_FLOAT64 = 2**53
_SAFE_FLOAT32, _SAFE_FLOAT64 = 2.0**48, 2.0**496  # a sum of 2**32 squares stays finite


def rounded(function: Callable[..., Array], first: Array, *others: Array) -> Array:
    """Apply an element-wise float64 ``function``, giving a result of the first operand's type."""
    expect(FLOAT, first)
    operands = (first, *others)
    result = np.empty(np.broadcast(*operands).shape, first.dtype)
    access: Any = [["readonly"]] * len(operands) + [["writeonly"]]
    with np.nditer(
        (*operands, result),
        flags=("buffered", "external_loop", "zerosize_ok"),
        op_flags=access,
        op_dtypes=[np.float64] * (len(operands) + 1),
        casting="unsafe",
        buffersize=_BLOCK,
    ) as blocks:
        for *block, out in blocks:
            out[...] = function(*block)
    return result


def working_type(x: Array) -> DType:
    """Return the type in which runtimes compute with ``x``: float32 for the 16-bit floats."""
    return np.dtype(np.float32) if is_float(x) and x.itemsize < 4 else x.dtype


def refuse_extremes(*operands: Array | None) -> None:
    """Decline to accumulate floats so large that a runtime's own intermediates could overflow."""
    for x in operands:
        if x is not None and is_float(x) and x.size:
            limit = _SAFE_FLOAT64 if x.itemsize == 8 else _SAFE_FLOAT32
            if not (-limit < float(x.min()) and float(x.max()) < limit):
                raise Declined("runtimes differ on accumulating NaN, infinite or huge values")


def refuse_large_integers(magnitude: Array, like: Array) -> None:
    """Decline integer work whose float64 ``magnitude`` overflows ``like``'s type, or 53 bits.

    Past either, runtimes wrap, saturate or round, since some do such work in floating point.
    """
    if not (magnitude <= min(np.iinfo(like.dtype).max, _EXACT_IN_FLOAT64 - 1)).all():
        raise Declined("runtimes differ on integers this large")
