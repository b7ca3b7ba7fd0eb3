"""Element-wise operators whose results IEEE 754 or integer arithmetic fixes exactly."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from fastfx.onnx.kernels.operands import (
    FLOAT,
    NUMBER,
    SIGNED,
    broadcast_bytes,
    expect,
    is_float,
    refuse_mixed_zeros,
    refuse_nan,
    scalar,
)
from fastfx.onnx.kernels.precision import working_type
from fastfx.onnx.kernels.registry import OLDEST_OPSET, Array, Declined, kernel

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def unary(op_type: str, kinds: str, function: np.ufunc, since: int = OLDEST_OPSET) -> None:
    """Register an operator that is a NumPy function of one operand."""

    @kernel(op_type, since)
    def run(x: Array) -> Array:
        expect(kinds, x)
        return function(x)


def binary(op_type: str, kinds: str, function: np.ufunc, since: int = OLDEST_OPSET) -> None:
    """Register an operator that is a NumPy function of two operands of one type."""

    @kernel(op_type, since, size=broadcast_bytes)
    def run(a: Array, b: Array) -> Array:
        expect(kinds, a, b)
        return function(a, b)


unary("Abs", NUMBER, np.absolute)
unary("Ceil", FLOAT, np.ceil)
unary("Floor", FLOAT, np.floor)
unary("Neg", SIGNED, np.negative)
unary("Reciprocal", FLOAT, np.reciprocal)
unary("Round", FLOAT, np.rint, since=11)
unary("Sqrt", FLOAT, np.sqrt)
binary("Add", NUMBER, np.add)
binary("Mul", NUMBER, np.multiply)
binary("Sub", NUMBER, np.subtract)


@kernel("Sign", 9)
def _sign(x: Array) -> Array:
    expect(NUMBER, x)
    refuse_nan(x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _refuse_undefined_quotients(a: Array, b: Array) -> None:
    if not b.all():
        raise Declined("integer division by zero")
    if a.dtype.kind == "i" and ((a == np.iinfo(a.dtype).min) & (b == -1)).any():
        raise Declined("integer division overflows")


@kernel("Div", size=broadcast_bytes)
def _div(a: Array, b: Array) -> Array:
    expect(NUMBER, a, b)
    if is_float(a):
        return np.divide(a, b)
    _refuse_undefined_quotients(a, b)
    return (a - np.fmod(a, b)) // b  # truncates, where // alone would round down


@kernel("Mod", 28, size=broadcast_bytes)
def _mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    expect(NUMBER, a, b)
    if not is_float(a):
        _refuse_undefined_quotients(a, b)
    return np.fmod(a, b) if fmod else np.remainder(a, b)


@kernel("Mod", 10, size=broadcast_bytes)
def _mod_10(a: Array, b: Array, *, fmod: int = 0) -> Array:
    if is_float(a) and not fmod:
        raise Declined("floats need fmod=1 before opset 28")
    return _mod(a, b, fmod=fmod)


def _total(operands: tuple[Array, ...]) -> Array:
    """Add from left to right, in float32 at least, as runtimes do."""
    expect(FLOAT, *operands)
    return reduce(partial(np.add, dtype=working_type(operands[0])), operands)


@kernel("Sum", size=broadcast_bytes)
def _sum(*operands: Array) -> Array:
    return _total(operands).astype(operands[0].dtype, copy=False)


@kernel("Mean", size=broadcast_bytes)
def _mean(*operands: Array) -> Array:
    total = _total(operands)
    share = np.reciprocal(np.array(len(operands), total.dtype))  # onnxruntime multiplies too
    return (total * share).astype(operands[0].dtype, copy=False)


def extremum(function: np.ufunc, *operands: Array) -> Array:
    """Combine operands with ``np.maximum`` or ``np.minimum``, where the outcome is certain."""
    expect(NUMBER, *operands)
    refuse_nan(*operands)
    if len(operands) > 1 and sum(not x.all() for x in operands) > 1:
        refuse_mixed_zeros(*operands)
    return reduce(function, operands)


kernel("Max", size=broadcast_bytes)(partial(extremum, np.maximum))
kernel("Min", size=broadcast_bytes)(partial(extremum, np.minimum))


@kernel("Clip", 11)
def _clip(x: Array, low: Array | None = None, high: Array | None = None, /) -> Array:
    expect(NUMBER, x)
    for function, bound, unbounded in ((np.maximum, low, -np.inf), (np.minimum, high, np.inf)):
        if bound is not None:
            x = extremum(function, np.asarray(x), scalar(bound))
        elif is_float(x) and (x == unbounded).any():
            raise Declined("runtimes differ on clipping infinity to a default bound")
    return x


@kernel("Clip")
def _clip_7(x: Array, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Array:
    expect(FLOAT, x)
    if min > max:
        raise Declined("crossed bounds are undefined before opset 11")
    return _clip(x, np.array(min, x.dtype), np.array(max, x.dtype))
