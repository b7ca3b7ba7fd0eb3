"""Exponentials, logarithms, powers and trigonometry."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fastfx.onnx.kernels.operands import NUMBER, broadcast_bytes, expect, is_float
from fastfx.onnx.kernels.precision import refuse_large_integers, rounded
from fastfx.onnx.kernels.registry import OLDEST_OPSET, Array, Declined, kernel


def each(function: Callable[[float], float], block: Array) -> Array:
    """Apply a function of ``math`` that NumPy lacks to a float64 vector."""
    return np.fromiter(map(function, block.tolist()), np.float64, block.size)


def _register(op_type: str, function: Callable[[Array], Array], since: int = OLDEST_OPSET) -> None:
    kernel(op_type, since)(lambda x: rounded(function, x))


_register("Acos", np.arccos)
_register("Acosh", np.arccosh, since=9)
_register("Asin", np.arcsin)
_register("Asinh", np.arcsinh, since=9)
_register("Atan", np.arctan)
_register("Atanh", np.arctanh, since=9)
_register("Cos", np.cos)
_register("Cosh", np.cosh, since=9)
_register("Erf", lambda x: each(math.erf, x), since=9)
_register("Exp", np.exp)
_register("Expm1", np.expm1, since=29)
_register("Log", np.log)
_register("Log1p", np.log1p, since=29)
_register("Sin", np.sin)
_register("Sinh", np.sinh, since=9)
_register("Tan", np.tan)
_register("Tanh", np.tanh)


@kernel("Pow", size=broadcast_bytes)
def _pow(base: Array, exponent: Array) -> Array:
    expect(NUMBER, base)
    expect(NUMBER, exponent)
    if is_float(base):
        return rounded(np.power, base, exponent)
    power = exponent.astype(np.float64)
    if not ((power >= 0) & (power == np.trunc(power))).all():
        raise Declined("an integer raised to a negative or fractional power")
    refuse_large_integers(np.maximum(power, np.abs(base.astype(np.float64)) ** power), base)
    return np.power(base, power.astype(base.dtype))
