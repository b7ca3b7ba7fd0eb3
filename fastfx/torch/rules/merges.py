"""Rules that merge batch norms, scales and biases into the layer beside them."""

from __future__ import annotations

from typing import Any

import torch

from fastfx.rewrite import ANY, NoMatch, Rule, Value, either
from fastfx.torch.rules.layers import Layer, example_of, finite, layer
from fastfx.torch.rules.rounding import refuse_before_step

# A batch norm before a layer is merged if no mean is more deviations than this from zero.
_LARGEST_MEAN = 16


def _batch_norm(op: Any, x: Any) -> Any:
    """Match a batch norm that uses its running statistics."""
    named = {"_outputs": ["norm"]}
    return either(
        op.batch_norm(x, training=False, **ANY, **named),
        op.native_batch_norm(x, training=False, **ANY, **named)[0],
        op._native_batch_norm_legit(x, training=False, **ANY, **named)[0],
        op._native_batch_norm_legit_no_training(x, **ANY, **named)[0],
        op._batch_norm_no_update(x, **ANY, **named)[0],
    )


def _scale_and_offset(op: Any, target: Layer, norm: Value, rank: int | None) -> Any:
    """Return what a batch norm multiplies and adds, or None if that is not constant."""
    given = op.value_of(op.language.arguments(norm.node))
    operands = [given.get(name) for name in ("running_mean", "running_var", "weight", "bias")]
    if None in operands[:2] or not all(x is None or x.is_constant for x in operands):
        return None
    if rank is None:
        raise NoMatch("the rank of the batch norm's input is unknown: give example inputs")
    if rank != target.spatial + 2:
        raise NoMatch("the batch norm works on another dimension than the layer")
    mean, variance, weight, bias = map(target.widened, operands)
    deviation = op.sqrt(variance + given["eps"])
    scale = op.reciprocal(deviation) if weight is None else weight / deviation
    offset = -(mean * scale) if bias is None else bias - mean * scale
    return scale, finite(offset, "the batch norm's offset"), mean / deviation


def _norm_after(op: Any, norm: Value, **match: Any) -> Any:
    target = Layer.of(op, match, "layer")
    affine = target and _scale_and_offset(op, target, norm, target.result.rank)
    if not target or not affine:
        return None
    target.scale(affine[0])
    target.shift(affine[1])
    return target.emit()


def _norm_before(op: Any, x: Value, norm: Value, **match: Any) -> Any:
    """Padding would come between a batch norm and a convolution, so only products take one."""
    target = Layer.of(op, match, "layer")
    if not target or target.is_convolution or target.name == "embedding" or x.dtype != target.dtype:
        return None
    if not (affine := _scale_and_offset(op, target, norm, x.rank)):
        return None
    scale, offset, distance = affine
    if target.dtype.itemsize < 4 or distance.constant.abs().max() > _LARGEST_MEAN:
        raise NoMatch("without the batch norm, the layer would lose precision to the input's mean")
    target.shift(op.mv(target.matrix(), offset))
    target.scale_input(scale)
    target.input = x
    return target.emit()


def _scaled(op: Any, x: Any, c: Any) -> Any:
    return either(op.mul(x, c), op.div(x, c, _outputs=["quotient"]))


def _factor(op: Any, operand: Any, quotient: Value | None) -> Any:
    if quotient is None or operand is None:
        return operand
    return (
        op.reciprocal(operand) if isinstance(operand, Value) else 1 / operand if operand else None
    )


def _scale_after(op: Any, c: Any, quotient: Value | None, **match: Any) -> Any:
    target = Layer.of(op, match, "layer")
    if not target or (factor := _factor(op, target.per_channel(c), quotient)) is None:
        return None
    target.scale(factor)
    return target.emit()


def _scale_before(op: Any, x: Any, c: Any, quotient: Value | None, **match: Any) -> Any:
    target = Layer.of(op, match, "layer")
    if not target or target.groups != 1 or target.name == "embedding" or not isinstance(x, Value):
        return None
    if (x.dtype, x.shape) != (target.dtype, target.input.shape) or x.shape is None:
        return None
    vector = target.along(c, target.features, x.rank)
    if (factor := _factor(op, vector, quotient)) is None:
        return None
    target.scale_input(factor)
    target.input = x
    return target.emit()


def _shifted(op: Any, c: Any) -> Any:
    result = layer(op, ANY, "layer")
    return either(op.add(result, c), op.sub(result, c, _outputs=["difference"]))


def _shift_after(op: Any, c: Any, difference: Value | None, **match: Any) -> Any:
    target = Layer.of(op, match, "layer")
    if not target or (offset := target.per_channel(c)) is None:
        return None
    if target.name == "bmm" and target.bias is None:  # It takes no bias, so this is its form.
        return None
    finite(offset, "the bias")
    size = offset.constant.abs().max() if isinstance(offset, Value) else abs(offset)
    if size * torch.finfo(target.dtype).eps >= 0.25:  # as when `x + big - big` rounds `x`
        raise NoMatch("the bias is so large that adding it rounds the result")
    target.shift(offset if difference is None else -offset)
    return target.emit()


def _is_constant(c: Any) -> bool:
    return not isinstance(c, Value) or c.is_constant


def _one_scale(op: Any, x: Any, first: Any, c: Any) -> Any:
    """Join two factors, if one is a number, so that their product is no larger than the other."""
    factors = [first, c]
    if not isinstance(x, Value) or x.is_constant or x.dtype not in (torch.float32, torch.float64):
        return None
    if not all(type(each) in (int, float) or example_of(each) is not None for each in factors):
        return None
    tensors = [each for each in factors if isinstance(each, Value)]
    if len(tensors) == 2 or any(each.dtype != x.dtype for each in tensors):
        return None
    # Beyond these, the product could leave the range of floats where the steps did not.
    if not all(2**-24 < abs(each) < 2**24 for each in factors if each not in tensors):
        return None
    refuse_before_step(op)
    product = first * c
    if tensors:
        op.language.expect_folded(finite(product, "the scale").node, op.root.node)
    return x * product


RULES = [
    Rule(
        lambda op: _batch_norm(op, layer(op, ANY, "layer")),
        _norm_after,
        name="batch_norm_after",
    ),
    Rule(
        lambda op, x: layer(op, _batch_norm(op, x), "layer"),
        _norm_before,
        name="batch_norm_before",
    ),
    Rule(
        lambda op, c: _scaled(op, layer(op, ANY, "layer"), c),
        _scale_after,
        _is_constant,
        name="scale_after",
    ),
    Rule(
        lambda op, x, c: layer(op, _scaled(op, x, c), "layer"),
        _scale_before,
        _is_constant,
        name="scale_before",
    ),
    Rule(_shifted, _shift_after, _is_constant, name="bias_after"),
    Rule(lambda op, x, first, c: op.mul(op.mul(x, first), c), _one_scale, name="scale_chain"),
]
