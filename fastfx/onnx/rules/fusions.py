"""Replace the expansion of a standard operator by the operator, if the model's opset has it."""

from __future__ import annotations

import math
from typing import Any

from fastfx.onnx.rules.reading import (
    Op,
    axes_of,
    fill_value,
    is_scalar,
    opset_of,
    rule,
    static_size,
)
from fastfx.rewrite import ANY, Value, constant, either


def _gelu(op: Op, x: Any) -> Any:
    gate = op.Add(op.Erf(either(op.Div(x, math.sqrt(2)), op.Mul(x, math.sqrt(0.5)))), 1)
    return either(
        op.Mul(op.Mul(x, gate), 0.5), op.Mul(op.Mul(x, 0.5), gate), op.Mul(x, op.Mul(gate, 0.5))
    )


@rule(_gelu, exact=False)
def gelu(op: Op, x: Value) -> Any:
    return op.Gelu(x) if opset_of(op) >= 20 and x.dtype == "float32" and x.rank else None


@rule(lambda op, x, alpha: op.Mul(x, op.HardSigmoid(x, alpha=alpha)), exact=False)
def hard_swish(op: Op, x: Value, alpha: float) -> Any:
    is_standard = math.isclose(alpha, 1 / 6, rel_tol=1e-7)
    return op.HardSwish(x) if opset_of(op) >= 14 and is_standard else None


def _over_root_mean_square(op: Op, x: Any, axes: Any, epsilon: Any, weight: Any) -> Any:
    mean = op.ReduceMean(either(op.Pow(x, 2), op.Mul(x, x)), axes=axes)
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean, epsilon))), weight)


def _epsilon(op: Op, x: Value, axes: Any, epsilon: Value, weight: Value) -> float | None:
    """Return the epsilon of a norm over the last axis of float32 values, with a weight for it."""
    if x.dtype != "float32" or not x.shape or axes_of(axes, x.rank) != [len(x.shape) - 1]:
        return None
    if weight.shape != x.shape[-1:] or not is_scalar(epsilon, x.rank):
        return None
    if not static_size(weight.shape):  # Runtimes refuse to normalize an empty axis.
        return None
    number = fill_value(op, epsilon)
    return None if number is None else float(number)


def _layer_norm(op: Op, x: Any, first: Any, axes: Any, epsilon: Any, weight: Any) -> Any:
    return _over_root_mean_square(
        op, op.Sub(x, op.ReduceMean(x, axes=first)), axes, epsilon, weight
    )


@rule(_layer_norm, exact=False)
def layer_norm(op: Op, x: Value, first: Any, axes: Any, epsilon: Value, weight: Value) -> Any:
    """`merge_shift` then takes in the bias."""
    if opset_of(op) < 17 or axes_of(first, x.rank) != axes_of(axes, x.rank):
        return None
    number = _epsilon(op, x, axes, epsilon, weight)
    return None if number is None else op.LayerNormalization(x, weight, epsilon=number)


@rule(_over_root_mean_square, exact=False)
def rms_norm(op: Op, x: Value, axes: Any, epsilon: Value, weight: Value) -> Any:
    number = _epsilon(op, x, axes, epsilon, weight) if opset_of(op) >= 23 else None
    return None if number is None else op.RMSNormalization(x, weight, epsilon=number)


def _training_norm(op: Op, x: Any, scale: Any, bias: Any, epsilon: Any) -> Any:
    settings = {"epsilon": epsilon, "momentum": ANY, "training_mode": 1}
    return op.BatchNormalization(constant(x), scale, bias, ANY, ANY, **settings)[0]


@rule(_training_norm, exact=False)
def standardized_weight(op: Op, x: Value, scale: Value, bias: Value, epsilon: float) -> Any:
    """Training on a batch of one is InstanceNormalization, which folds. BiT's weights do that."""
    if x.shape is None or not static_size(x.shape) or len(x.shape) < 3 or x.shape[0] != 1:
        return None
    if not x.dtype == scale.dtype == bias.dtype == "float32":
        return None
    return op.InstanceNormalization(x, scale, bias, epsilon=epsilon)


RULES = (gelu, hard_swish, layer_norm, rms_norm, standardized_weight)
