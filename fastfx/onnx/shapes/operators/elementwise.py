"""Operators that keep their input's shape, broadcast their inputs, or reduce along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastfx.onnx.kernels.operands import axis_index, axis_indices
from fastfx.onnx.shapes.facts import BOOL, FLOAT, INT64, UINT8, Facts, Shape
from fastfx.onnx.shapes.registry import (
    Inferred,
    broadcast,
    fixed,
    given,
    like,
    named_by,
    shape_rule,
)


@shape_rule(
    """Abs Acos Acosh Asin Asinh Atan Atanh BatchNormalization BitwiseNot Ceil Celu Clip Cos Cosh
    CumProd CumSum Elu Erf Exp Floor Gelu GroupNormalization HardSigmoid HardSwish Hardmax
    InstanceNormalization LRN LeakyRelu Log LogSoftmax LpNormalization MeanVarianceNormalization
    Mish Neg Not Reciprocal Relu ReverseSequence RotaryEmbedding Round Scatter ScatterElements
    ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan Tanh
    TensorScatter ThresholdedRelu Trilu"""
)
@shape_rule("Dropout", like(0), fixed(0))
@shape_rule("IsInf IsNaN", fixed(BOOL))
@shape_rule("BitCast Cast", named_by("to", fixed(0)))
@shape_rule("CastLike", like(1))
@shape_rule("RMSNormalization SimplifiedLayerNormalization", like(1), fixed(0))
@shape_rule("Bernoulli EyeLike RandomNormalLike RandomUniformLike", named_by("dtype", like(0)))
@shape_rule("QuantizeLinear", named_by("output_dtype", like(2, UINT8)))
@shape_rule("DequantizeLinear", named_by("output_dtype", like(1)))
def unchanged(x: Facts, *_: Facts | None, **attributes: Any) -> Shape:
    """The first output has the first input's shape."""
    return x.dims


@shape_rule(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or PRelu Pow Sub
    Sum Xor"""
)
@shape_rule("Equal Greater GreaterOrEqual Less LessOrEqual", fixed(BOOL))
@shape_rule("Where", like(1))
def broadcasting(*operands: Facts, direction: str = "", fmod: int = 0) -> Shape:
    """The output has the shape that all inputs broadcast to."""
    return broadcast(*[operand.dims for operand in operands])


@shape_rule("DynamicQuantizeLinear", fixed(UINT8), fixed(FLOAT), fixed(UINT8))
def _dynamic_quantize(x: Facts) -> list[Shape]:
    return [x.dims, (), ()]


@shape_rule("LayerNormalization", like(0), named_by("stash_type", fixed(FLOAT)))
def _layer_normalization(
    x: Facts, *_: Facts | None, axis: int = -1, epsilon: float = 0, stash_type: int = 1
) -> list[Shape]:
    rank = len(x.dims)
    statistics = (x.dims[: axis_index(axis, rank)] + (1,) * rank)[:rank]
    return [x.dims, statistics, statistics]


def _reduced(shape: Shape, axes: Sequence[int], keepdims: int) -> Inferred:
    gone = axis_indices(axes, len(shape))
    if keepdims:
        return tuple(1 if axis in gone else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in gone)


@shape_rule(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
def _reduction(
    x: Facts,
    listed: Facts | None = None,
    /,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Inferred:
    every = () if noop_with_empty_axes else range(len(x.dims))
    return _reduced(x.dims, given(listed, axes) or every, keepdims)


@shape_rule("ArgMax ArgMin", fixed(INT64))
def _arg_extremum(
    x: Facts, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Inferred:
    return _reduced(x.dims, [axis], keepdims)


@shape_rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def _global_pool(x: Facts, *, p: int = 2) -> Inferred:
    return _reduced(x.dims, range(2, len(x.dims)), keepdims=True)


@shape_rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(
    x: Facts, labels: Facts, *_: Facts | None, reduction: str = "mean", ignore_index: int = 0
) -> list[Shape]:
    return [labels.dims if reduction == "none" else (), x.dims]
