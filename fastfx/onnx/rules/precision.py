"""Decline the merges that would cost more than rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastfx.onnx.kernels import dtypes
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.rules.kinds import LAYOUTS
from fastfx.onnx.rules.reading import Op, op_type_of
from fastfx.rewrite import NoMatch, Value


def refuse_quantized(*values: Value) -> None:
    """Decline if a value comes from integers, whose kernel a runtime picks by the nodes around."""
    for value in values:
        node = value.node
        while op_type_of(node) in LAYOUTS or op_type_of(node) == "Cast":
            node = node.args[0]
        if getattr(node.target, "op_type", "").startswith("Dequantize"):
            raise NoMatch("an operand is quantized")


def refuse_before_step(op: Op) -> None:
    """Decline if the root is rounded or compared next, where one bit can change a whole step."""
    if op.root.node in op.language.rounded:
        raise NoMatch("the result is rounded or compared next")


def read(value: Value) -> Array:
    """Return a constant's elements in float32 or float64, or decline."""
    array = value.constant
    if array is None:
        raise NoMatch("a constant could not be computed")
    wide: Array = array.astype(np.promote_types(np.float32, array.dtype), copy=False)
    return wide


def refuse_overflow(array: Array, dtype: Any) -> None:
    """Decline unless a type holds every element as a finite number."""
    with np.errstate(over="ignore", invalid="ignore"):
        largest = np.abs(array).max(initial=0, keepdims=True).astype(dtype)
    if not np.isfinite(largest.astype(np.float64)).all():
        raise NoMatch(f"the merged constant would overflow {dtype}")


def refuse_underflow(merged: Array, original: Array, dtype: Any) -> None:
    """Decline if magnitudes that were normal numbers of a type no longer are."""
    smallest = np.finfo(np.float32 if dtypes.is_bfloat16(dtype) else dtype).tiny
    if ((merged < smallest) & (merged < original)).any():
        raise NoMatch(f"the merged constant would underflow {dtype}")
