"""Which module has which operator. A model pays to import only the modules that it uses."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from fastfx.onnx.kernels.registry import KERNELS, NEWEST_OPSET, Kernel

_OPERATORS = {
    "activations": """Celu Elu GeGLU Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Relu Selu
        Shrink Sigmoid Softplus Softsign SwiGLU Swish ThresholdedRelu""",
    "arithmetic": """Abs Add Ceil Clip Div Floor Max Mean Min Mod Mul Neg Reciprocal Round Sign Sqrt
        Sub Sum""",
    "casts": "BitCast Cast CastLike",
    "containers": """ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt
        SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
        SplitToSequence""",
    "creation": "ConstantOfShape EyeLike OneHot Range",
    "indexing": """Compress Gather GatherElements GatherND NonZero Scatter ScatterElements
        ScatterND""",
    "logic": """And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Equal Greater GreaterOrEqual
        IsInf IsNaN Less LessOrEqual Not Or Where Xor""",
    "losses": "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
    "matrix": "Det Einsum Gemm MatMul",
    "movement": """CenterCropPad Concat DepthToSpace Expand Pad ReverseSequence Slice SpaceToDepth
        Split Tile Transpose Trilu""",
    "normalization": """BatchNormalization Hardmax InstanceNormalization LayerNormalization
        LogSoftmax LpNormalization RMSNormalization Softmax""",
    "ordering": "ArgMax ArgMin TopK Unique",
    "reductions": """CumProd CumSum GlobalAveragePool GlobalMaxPool LogCumSumExp ReduceL1 ReduceL2
        ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare""",
    "resize": "Resize",
    "shapes": "Dropout Flatten Identity Reshape Shape Size Squeeze Unsqueeze",
    "spatial": "AveragePool Conv MaxPool",
    "transcendental": """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Pow Sin
        Sinh Tan Tanh""",
}
MODULES = {op_type: module for module, names in _OPERATORS.items() for op_type in names.split()}


@cache
def find(op_type: str, opset: int) -> Kernel | None:
    """Return the kernel for an operator of the default domain as ``opset`` defines it, if any."""
    if op_type not in MODULES or opset > NEWEST_OPSET:
        return None
    import_module(f"{__package__}.{MODULES[op_type]}")  # which registers its kernels
    versions = KERNELS[op_type]
    since = max((version for version in versions if version <= opset), default=None)
    return None if since is None else versions[since]
