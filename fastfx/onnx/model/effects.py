"""What each ONNX operator may do, as the passes ask it."""

from __future__ import annotations

from functools import lru_cache

from fastfx.analysis.dialect import Effect
from fastfx.analysis.python_effects import words
from fastfx.onnx import kernels
from fastfx.onnx.model.operators import Operator

RANDOM = words("""
    Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
""")

# Back ends match these node by node to pick integer kernels, so they are not merged either.
QUANTIZATION = words("DequantizeLinear DequantizePacked DynamicQuantizeLinear QuantizeLinear")

CONTROL_FLOW = words("If Loop Scan SequenceMap")

# The standard operators that are pure but have no kernel: they are removed if unused, and merged.
PURE = words("""
    AffineGrid Attention BlackmanWindow CausalConvWithState Col2Im
    ConvInteger ConvTranspose DFT DeformConv GRU GlobalLpPool GridSample GroupNormalization
    GroupedMatMul HammingWindow HannWindow ImageDecoder LRN LSTM LinearAttention LpPool
    MatMulInteger MaxRoiPool MaxUnpool MeanVarianceNormalization MelWeightMatrix NonMaxSuppression
    Pack QLinearConv QLinearMatMul RNN RegexFullMatch Resize RoiAlign
    RotaryEmbedding STFT StringConcat StringNormalizer StringSplit
    TensorScatter TfIdfVectorizer Unpack Upsample
""")

TRAINING_DROPOUT = Effect(stays=True, unfoldable="it may be in training mode, which is random")


def effect_of(operator: Operator) -> Effect:
    """Return an operator's effect. The dialect knows better for Dropout and for functions."""
    if operator.function:
        return _stays("its function holds something that is not evaluated")
    if operator.domain:
        return _stays(f"domain {operator.domain!r} is unknown")
    return _standard_effect(operator.op_type, operator.opset, bool(operator.scopes))


@lru_cache(maxsize=1024)
def _standard_effect(op_type: str, opset: int | None, has_graphs: bool) -> Effect:
    if opset is None:
        return _stays("the model does not import the default opset")
    if not kernels.OLDEST_OPSET <= opset <= kernels.NEWEST_OPSET:
        known = f"{kernels.OLDEST_OPSET} to {kernels.NEWEST_OPSET}"
        return _stays(f"opset {opset} is outside {known}")
    if op_type in RANDOM:
        return _stays("it draws random numbers")
    if op_type in QUANTIZATION:
        return _stays("quantization is left to the runtime")
    if op_type in CONTROL_FLOW or has_graphs:
        return _stays("control flow is not evaluated")
    if (kernel := kernels.find(op_type, opset)) is not None:
        return Effect(grows=kernel.size is not None)
    if op_type == "Constant":  # The reader has turned all others into initializers.
        return Effect(unfoldable="its value is sparse, or comes from the function's caller")
    if op_type in PURE:
        return Effect(unfoldable="there is no kernel for it")
    return _stays(f"the operator is unknown in opset {opset}")


@lru_cache(maxsize=256)
def _stays(reason: str) -> Effect:
    return Effect(stays=True, unfoldable=reason)
