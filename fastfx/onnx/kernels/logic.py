"""Comparisons, and boolean and bitwise operators."""

from __future__ import annotations

import numpy as np

from fastfx.onnx.kernels.arithmetic import binary, unary
from fastfx.onnx.kernels.operands import (
    ANY,
    BOOL,
    FLOAT,
    INTEGER,
    NUMBER,
    STRING,
    broadcast_bytes,
    expect,
    is_float,
)
from fastfx.onnx.kernels.registry import OLDEST_OPSET, Array, Declined, kernel


def _comparison(op_type: str, kinds: str, function: np.ufunc, since: int = OLDEST_OPSET) -> None:
    @kernel(op_type, since, size=lambda a, b: broadcast_bytes(a, b) // a.itemsize)
    def run(a: Array, b: Array) -> Array:
        expect(kinds, a, b)
        return function(a, b)


_comparison("Equal", NUMBER + BOOL + STRING, np.equal)
_comparison("Greater", NUMBER, np.greater)
_comparison("GreaterOrEqual", NUMBER, np.greater_equal, since=12)
_comparison("Less", NUMBER, np.less)
_comparison("LessOrEqual", NUMBER, np.less_equal, since=12)

unary("IsNaN", FLOAT, np.isnan, since=9)
unary("Not", BOOL, np.logical_not)
binary("And", BOOL, np.logical_and)
binary("Or", BOOL, np.logical_or)
binary("Xor", BOOL, np.logical_xor)
unary("BitwiseNot", INTEGER, np.invert, since=18)
binary("BitwiseAnd", INTEGER, np.bitwise_and, since=18)
binary("BitwiseOr", INTEGER, np.bitwise_or, since=18)
binary("BitwiseXor", INTEGER, np.bitwise_xor, since=18)


@kernel("IsInf", 10)
def _is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    expect(FLOAT, x)
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@kernel("BitShift", 28, size=broadcast_bytes)
def _bit_shift(x: Array, amount: Array, *, direction: str) -> Array:
    expect(INTEGER, x, amount)
    # For an amount outside the type's width NumPy leaves only the sign, as the spec asks.
    return {"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction](x, amount)


@kernel("BitShift", 11, size=broadcast_bytes)
def _bit_shift_11(x: Array, amount: Array, *, direction: str) -> Array:
    expect("u", x, amount)
    if (amount >= 8 * x.itemsize).any():
        raise Declined("a shift past the type's width is undefined before opset 28")
    return _bit_shift(x, amount, direction=direction)


@kernel("Where", 9, size=lambda condition, x, y: broadcast_bytes(x, y, condition))
def _where(condition: Array, x: Array, y: Array) -> Array:
    expect(BOOL, condition)
    expect(ANY, x, y)
    result = np.where(condition, x, y)
    if is_float(result) and (np.signbit(result) & (result == 0)).any():
        raise Declined("runtimes differ on selecting -0.0")
    return result
