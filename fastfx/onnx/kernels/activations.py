"""Activation functions."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from fastfx.onnx.kernels.arithmetic import extremum
from fastfx.onnx.kernels.operands import FLOAT, NUMBER, SIGNED, expect, is_float, refuse_nan
from fastfx.onnx.kernels.precision import refuse_extremes, rounded
from fastfx.onnx.kernels.registry import Array, Declined, kernel
from fastfx.onnx.kernels.transcendental import each


def _float32(value: float) -> float:
    """Return a default as the spec has it: float attributes are stored in 32 bits."""
    return float(np.float32(value))


_LEAKY_ALPHA = _float32(0.01)
_HARD_SIGMOID_ALPHA = _float32(0.2)
_SELU_ALPHA = _float32(1.6732632423543772)
_SELU_GAMMA = _float32(1.0507009873554805)


def _logistic(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


def _swish(x: Array, alpha: float) -> Array:
    return x * _logistic(alpha * x)


def _gelu(x: Array, approximate: str) -> Array:
    # Both are written so that nothing cancels for negative x, as 1 + erf and 1 + tanh would.
    if approximate == "none":
        return x / 2 * each(math.erfc, -x / math.sqrt(2))
    if approximate == "tanh":
        return x * _logistic(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    raise Declined(f"unknown approximation {approximate!r}")


def _with_finite_exponential(x: Array) -> Array:
    if x.dtype == np.float16 and np.isinf(np.exp(x[np.isfinite(x)])).any():
        raise Declined("onnxruntime's exponential overflows on the way, in float16")
    return x


kernel("Sigmoid")(lambda x: rounded(_logistic, x))
kernel("Softplus")(lambda x: rounded(_softplus, _with_finite_exponential(x)))
kernel("Softsign")(lambda x: rounded(lambda v: v / (1 + np.abs(v)), x))
kernel("Mish", 18)(lambda x: rounded(lambda v: v * np.tanh(_softplus(v)), x))
kernel("HardSwish", 14)(lambda x: rounded(lambda v: v * np.clip(v / 6 + 0.5, 0, 1), x))


@kernel("Relu")
def _relu(x: Array) -> Array:
    expect(SIGNED, x)
    return extremum(np.maximum, x, np.zeros((), x.dtype))


@kernel("LeakyRelu")
def _leaky_relu(x: Array, *, alpha: float = _LEAKY_ALPHA) -> Array:
    return rounded(lambda v: np.where(v < 0, alpha * v, v), x)


@kernel("PRelu")
def _prelu(x: Array, slope: Array) -> Array:
    expect(NUMBER, x, slope)
    if is_float(x) and ((x == 0) & (np.signbit(slope) | ~np.isfinite(slope))).any():
        raise Declined("runtimes differ on whether the slope applies to zero")
    return np.where(x < 0, x * np.broadcast_to(slope, x.shape), x)


@kernel("ThresholdedRelu", 10)
def _thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    refuse_nan(x)
    return rounded(lambda v: np.where(v > alpha, v, 0), x)


@kernel("Shrink", 9)
def _shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    refuse_extremes(x)
    return rounded(lambda v: np.select([v < -lambd, v > lambd], [v + bias, v - bias]), x)


@kernel("HardSigmoid")
def _hard_sigmoid(x: Array, *, alpha: float = _HARD_SIGMOID_ALPHA, beta: float = 0.5) -> Array:
    refuse_nan(x)
    return rounded(lambda v: np.clip(alpha * v + beta, 0, 1), x)


@kernel("Selu")
def _selu(x: Array, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Array:
    return rounded(lambda v: gamma * np.where(v < 0, alpha * np.expm1(v), v), x)


@kernel("Elu")
def _elu(x: Array, *, alpha: float = 1.0) -> Array:
    return _selu(x, alpha=alpha, gamma=1.0)


@kernel("Celu", 12)
def _celu(x: Array, *, alpha: float = 1.0) -> Array:
    return rounded(lambda v: np.maximum(v, 0) + np.minimum(alpha * np.expm1(v / alpha), 0), x)


@kernel("Gelu", 20)
def _gelu_operator(x: Array, *, approximate: str = "none") -> Array:
    return rounded(partial(_gelu, approximate=approximate), x)


@kernel("Swish", 24)
def _swish_operator(x: Array, *, alpha: float = 1.0) -> Array:
    return rounded(partial(_swish, alpha=alpha), x)


def _expect_gated(gate: Array, value: Array) -> None:
    expect(FLOAT, gate, value)
    if gate.shape != value.shape:
        raise Declined("the gate and the value differ in shape")


@kernel("SwiGLU", 28)
def _swiglu(gate: Array, value: Array, *, alpha: float = 1.0) -> Array:
    _expect_gated(gate, value)
    return rounded(lambda a, b: _swish(a, alpha) * b, gate, value)


@kernel("GeGLU", 29)
def _geglu(gate: Array, value: Array, *, approximate: str = "none") -> Array:
    _expect_gated(gate, value)
    return rounded(lambda a, b: _gelu(a, approximate) * b, gate, value)
