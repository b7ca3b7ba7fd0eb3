"""The `com.microsoft` operators that onnxruntime's quantizers and optimizers write."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastfx.onnx.shapes.facts import FLOAT, INT32, UINT8, Facts, Shape, Unknown
from fastfx.onnx.shapes.operators.elementwise import unchanged
from fastfx.onnx.shapes.operators.indexing import gather, grid_sample
from fastfx.onnx.shapes.operators.movement import concat
from fastfx.onnx.shapes.operators.products import gemm, mat_mul, matrix_product, recurrent
from fastfx.onnx.shapes.operators.windows import conv, pool
from fastfx.onnx.shapes.registry import Inferred, broadcast, fixed, like, shape_rule
from fastfx.onnx.shapes.sizes import divide

_rule = partial(shape_rule, domain="com.microsoft")

_rule(
    """BiasGelu FastGelu Gelu QLinearLeakyRelu QLinearSigmoid QLinearSoftmax QuickGelu
    RotaryEmbedding"""
)(unchanged)
_rule("QuantizeLinear", like(2, UINT8))(unchanged)
_rule("DequantizeLinear", like(1))(unchanged)
_rule("DynamicQuantizeMatMul")(mat_mul)
_rule("MatMulIntegerToFloat", like(2))(mat_mul)
_rule("FusedGemm")(gemm)
_rule("DynamicQuantizeLSTM")(recurrent)
_rule("GridSample")(grid_sample)


@_rule("QLinearAdd QLinearMul")
def _quantized_binary(*inputs: Facts) -> Inferred:
    return broadcast(inputs[0].dims, inputs[3].dims)


@_rule("QLinearWhere", like(1))
def _quantized_where(*inputs: Facts) -> Inferred:
    return broadcast(inputs[0].dims, inputs[1].dims, inputs[4].dims)


@_rule("QLinearConcat", like(1))
def _quantized_concat(*inputs: Facts, axis: int) -> Inferred:
    return concat(*inputs[2::3], axis=axis)


@_rule("QGemm", like(8, FLOAT))
def _quantized_gemm(*inputs: Facts, **attributes: Any) -> Inferred:
    return gemm(inputs[0], inputs[3], **attributes)


@_rule("QLinearAveragePool")
def _quantized_pool(x: Facts, *_: Facts | None, channels_last: int = 0, **window: Any) -> Inferred:
    if not channels_last:
        return pool(x, **window)[0]
    batch, *lengths, channels = x.dims
    return batch, *pool(Facts(0, (batch, channels, *lengths)), **window)[0][2:], channels


@_rule("QLinearGlobalAveragePool")
def _quantized_global_pool(x: Facts, *_: Facts | None, channels_last: int = 0) -> Inferred:
    ones = (1,) * (len(x.dims) - 2)
    return (x.dims[0], *ones, x.dims[-1]) if channels_last else (*x.dims[:2], *ones)


@_rule("FusedConv")
def _fused_conv(
    *inputs: Facts, activation: str = "", activation_params: Sequence[float] = (), **window: Any
) -> Inferred:
    return conv(*inputs, **window)


@_rule("FusedMatMul")
def _fused_mat_mul(
    a: Facts, b: Facts, *, transA: int = 0, transB: int = 0, alpha: float = 1, **batches: int
) -> Inferred:
    if any(batches.values()):
        raise Unknown
    return matrix_product(_transposed(a.dims, transA), _transposed(b.dims, transB))


def _transposed(shape: Shape, transpose: int) -> Shape:
    return shape[:-2] + shape[-2:][::-1] if transpose else shape


@_rule("MatMulBnb4 MatMulNBits")
def _packed_mat_mul(a: Facts, *_: Facts | None, N: int, transB: int = 1, **packing: int) -> Shape:
    if not transB:
        raise Unknown
    return (*a.dims[:-1], N)


@_rule("GatherBlockQuantized", like(2))
def _packed_gather(
    x: Facts, indices: Facts, *_: Facts | None, gather_axis: int = 0, bits: int = 4, **blocks: int
) -> Inferred:
    if x.element_type != UINT8:
        raise Unknown
    return gather(Facts(0, (*x.dims[:-1], x.dims[-1] * (8 // bits))), indices, axis=gather_axis)


@_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", like(0), *[fixed(0)] * 2, like(0))
def _skip_normalization(x: Facts, *_: Facts | None, epsilon: float = 0) -> list[Shape | None]:
    return [x.dims, None, None, x.dims]


@_rule("EmbedLayerNormalization", like(2), fixed(INT32), like(2))
def _embed(
    ids: Facts, segments: Facts | None, words: Facts, *_: Facts | None, **options: object
) -> list[Shape]:
    embedded = (*ids.dims, words.dims[1])
    return [embedded, ids.dims[:1], embedded]


@_rule("Attention")
@_rule("QAttention", like(2))
def _attention(
    x: Facts,
    weights: Facts,
    *_: Facts | None,
    qkv_hidden_sizes: Sequence[int] = (),
    **weighting: object,
) -> Inferred:
    batch, length, _width = x.dims
    return batch, length, qkv_hidden_sizes[2] if qkv_hidden_sizes else divide(weights.dims[1], 3)


@_rule("MultiHeadAttention")
def _multi_head_attention(
    query: Facts, key: Facts, value: Facts, *_: Facts | None, **weighting: object
) -> Inferred:
    if len(query.dims) != 3 or len(value.dims) != 3:
        raise Unknown
    return *query.dims[:2], value.dims[2]


@_rule("GroupQueryAttention")
def _group_query_attention(
    query: Facts, key: Facts | None, *_: Facts | None, num_heads: int, kv_num_heads: int, **__: Any
) -> Inferred:
    batch, length, width = query.dims
    if key is None:  # The query holds the keys and values too.
        width = divide(width, num_heads + 2 * kv_num_heads) * num_heads
    return batch, length, width
