"""Seeded random nodes for every shape rule: the kernels' samples, and these for the rest.

Some are invalid. The test drops those that onnxruntime refuses.
"""

import numpy as np
import onnx

from tests.onnx.kernels import samples as kernel_samples
from tests.onnx.kernels.samples import Draw, Sample

SAMPLERS = {}
MICROSOFT = "com.microsoft::"
ONE = np.array(1, np.float32)
ZERO = np.array(0, np.uint8)
QUANTIZED = [ONE, ZERO]  # a scale and a zero point
_SCHEMAS = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain]


def versions(label):
    """Return the first opset, from 7 on, of each version of an operator."""
    firsts = {max(s.since_version, 7) for s in _SCHEMAS if s.name == label and not s.deprecated}
    return sorted(firsts) or [17]


def sample(label, opset, seed):
    """Return one random node. Where both files have a sampler, they take turns."""
    if not any(schema.name == label for schema in _SCHEMAS):
        draw = Draw(f"{label} {seed}", opset, np.dtype(np.float32), False)
        inputs, options = SAMPLERS[label](draw)
        outputs = options.pop("outputs", 1)
        attributes = {name: value for name, value in options.items() if value is not None}
        return Sample(label, opset, inputs, attributes, outputs)
    types = kernel_samples.element_types(label, opset) if onnx.defs.get_schema(label).inputs else []
    dtype = next(
        (t for t in (np.float32, np.int64, np.uint8, np.bool_) if np.dtype(t) in types), np.float32
    )
    choices = [table[label] for table in (SAMPLERS, kernel_samples.SAMPLERS) if label in table]
    sampler = choices[0 if label == "Unique" else seed % len(choices)]
    return kernel_samples.sample(label, opset, np.dtype(dtype), seed, False, sampler)


def sampler(names, domain=""):
    def register(function):
        SAMPLERS.update(dict.fromkeys([domain + name for name in names.split()], function))
        return function

    return register


def sizes(d, count, least=1, most=4):
    return [d.randint(least, most) for _ in range(count)]


def bytes_of(d, shape):
    return d.tensor(shape, np.uint8)


# Operators that have a kernel, in forms that it declines


@sampler("Reshape")
def reshape(d):
    shape = sizes(d, d.randint(1, 3), 0, 3)
    target = [d.choice([*shape, -1, 0, 1, int(np.prod(shape[1:]))]) for _ in range(d.randint(1, 4))]
    return [d.tensor(shape)], {"shape": target, "allowzero": d.maybe(0, 1)}


@sampler("Squeeze")
def squeeze(d):
    shape = d.choices([1, 1, 2], k=d.randint(0, 3))
    return [d.tensor(shape)], {"axes": d.axes(len(shape)) or ([] if d.opset >= 13 else None)}


@sampler("Unique")
def unique(d):
    """onnxruntime aborts on an empty tensor, so the kernels' sampler is not used."""
    x = d.tensor(d.shape(1, empty=False))
    return [x], {"axis": d.maybe(d.axis(x.ndim)), "outputs": 4}


@sampler("Expand")
def expand(d):
    return [d.tensor(sizes(d, d.randint(0, 2), 0, 2))], {"shape": sizes(d, d.randint(0, 2), -1, 2)}


@sampler("Range")
def range_(d):
    return [np.array(n) for n in (d.randint(0, 9), d.randint(0, 9), d.choice([-2, 1, 1, 3]))], {}


@sampler("Einsum")
def einsum(d):
    equation = d.choice(
        ["ij,ij->ij", "ij,jk", "bij,bjk->bik", "...i,...i->...", "i...,j...", "ii", "Ba", "i.j->j"]
    ).replace("i.j", "i...j")
    lengths = {label: [d.randint(1, 3)] for label in "ijkabB"} | {".": sizes(d, d.randint(0, 2))}
    terms = equation.replace("...", ".").split("->")[0].split(",")
    shapes = [[d.choice([n, n, 1]) for label in t for n in lengths[label]] for t in terms]
    return [d.tensor(shape) for shape in shapes], {"equation": equation}


def window(d, rank):
    auto_pad = d.maybe(None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    taps = sizes(d, rank)
    return {
        "kernel_shape": taps,
        "auto_pad": auto_pad,
        "pads": None if auto_pad else d.maybe([d.randrange(n) for n in taps * 2]),
        "strides": d.maybe(*[sizes(d, rank)] * 3),
        "dilations": d.maybe(None, sizes(d, rank, 1, 2)),
    }


@sampler("AveragePool LpPool MaxPool GlobalLpPool")
def pool(d):
    rank = d.randint(1, 2)
    x = d.tensor([d.randint(0, 2), 2, *sizes(d, rank, 1, 9)])
    return [x], window(d, rank) | {"ceil_mode": d.maybe(0, 1, 1)}


def convolution(d, dtype=np.float32):
    rank, (group, inputs, outputs) = d.randint(1, 2), sizes(d, 3, 1, 2)
    options = window(d, rank)
    x = d.tensor([d.randint(1, 2), group * inputs, *sizes(d, rank, 1, 9)], dtype)
    weights = d.tensor([group * outputs, inputs, *options["kernel_shape"]], dtype)
    return [x, weights], options | {
        "group": group,
        "kernel_shape": d.maybe(options["kernel_shape"]),
    }


sampler("Conv")(convolution)
sampler("ConvInteger")(lambda d: convolution(d, np.uint8))


@sampler("Resize Upsample")
def resize(d):
    x = d.tensor([1, 2, *sizes(d, 2, 1, 12)])
    choices = [1, 1.5, 2, 7 / 3] + [0.1, 0.25, 0.5, 0.7] * (d.opset >= 10)
    scales = np.array([1, 1, *d.choices(choices, k=2)], np.float32)
    if d.opset < 11:
        return [x], {"scales": scales.tolist() if d.opset < 9 else scales}
    axes = d.maybe([2, 3], [-1, 2]) if d.opset >= 18 else None
    first, nothing = 2 if axes else 0, np.array([], np.float32)
    wanted = {
        "scales": nothing if d.opset < 13 else None,
        "sizes": [1, 2, *sizes(d, 2, 1, 9)][first:],
    }
    options = d.choice([{"scales": scales[first:]}, wanted])
    options["keep_aspect_ratio_policy"] = d.maybe(None, "stretch", "not_larger") if axes else None
    return [x, nothing if d.opset < 13 else None], options | {"axes": axes}


# Operators with no kernel


@sampler("Bernoulli RandomNormalLike RandomUniformLike")
def random_like(d):
    return [d.tensor()], {"dtype": d.maybe(1, 11)}


@sampler("RandomNormal RandomUniform")
def random_(d):
    return [], {"shape": d.shape(1), "dtype": d.maybe(1, 11)}


@sampler("LRN MeanVarianceNormalization")
def image(d):
    return [d.tensor(sizes(d, 4))], {"size": 3}


@sampler("GroupNormalization")
def group_normalization(d):
    channels = d.tensor([4 if d.opset >= 21 else 2])
    return [d.tensor([d.randint(1, 2), 4, *sizes(d, 2)]), channels, channels], {"num_groups": 2}


@sampler("SimplifiedLayerNormalization")
def simplified_normalization(d):
    x = d.tensor(sizes(d, 3))
    return [x, d.tensor(x.shape[-1:])], {}


@sampler("TensorScatter")
def tensor_scatter(d):
    batch, length, width = sizes(d, 3)
    return [d.tensor([batch, length + 1, width]), d.tensor([batch, length, width])], {}


@sampler("QuantizeLinear")
@sampler("QuantizeLinear", MICROSOFT)
def quantize(d):
    return [d.tensor(), ONE, *d.choice([[], [ZERO], [np.array(0, np.int8)]])], {}


@sampler("DequantizeLinear")
@sampler("DequantizeLinear", MICROSOFT)
def dequantize(d):
    return [bytes_of(d, d.shape()), *QUANTIZED], {}


@sampler("DynamicQuantizeLinear")
def dynamic_quantize(d):
    return [d.tensor(d.shape(empty=False))], {"outputs": 3}


def matrices(d, a_type=np.uint8, b_type=np.uint8):
    rows, inner, columns = sizes(d, 3)
    return d.tensor([*sizes(d, d.randint(0, 2)), rows, inner], a_type), d.tensor(
        [inner, columns], b_type
    )


def quantized_pair(a, b):
    return [a, *QUANTIZED, b, *QUANTIZED, *QUANTIZED]


sampler("MatMulInteger")(lambda d: (list(matrices(d)), {}))
sampler("QLinearMatMul")(lambda d: (quantized_pair(*matrices(d)), {}))


@sampler("QLinearConv")
def quantized_conv(d):
    inputs, options = convolution(d, np.uint8)
    return quantized_pair(*inputs), options


@sampler("ConvTranspose")
def conv_transpose(d):
    rank, (group, inputs, outputs) = d.randint(1, 2), sizes(d, 3, 1, 2)
    options = window(d, rank)
    x = d.tensor([d.randint(1, 2), group * inputs, *sizes(d, rank, 1, 5)])
    weights = d.tensor([group * inputs, outputs, *options["kernel_shape"]])
    extra = [d.randrange(stride) for stride in options["strides"] or [1] * rank]
    wanted = d.maybe(None, None, sizes(d, rank, 1, 12))
    return [x, weights], options | {
        "group": group,
        "output_padding": d.maybe(extra),
        "output_shape": wanted,
    }


@sampler("Col2Im")
def col2im(d):
    block, places = sizes(d, 2, 1, 2), sizes(d, 2)
    x = d.tensor([d.randint(1, 2), d.randint(1, 2) * block[0] * block[1], places[0] * places[1]])
    image = [b + n - 1 for b, n in zip(block, places, strict=True)]
    return [x], {"image_shape": image, "block_shape": block}


@sampler("STFT")
def stft(d):
    length = d.randint(2, 6)
    signal = d.tensor([d.randint(1, 2), length + d.randint(0, 9), 1])
    frame = d.choice([{"window": d.tensor([length])}, {"frame_length": length}])
    return [signal], frame | {"frame_step": d.randint(1, 3), "onesided": d.maybe(0, 1, 1)}


@sampler("GridSample")
@sampler("GridSample", MICROSOFT)
def grid_sample(d):
    batch = d.randint(1, 2)
    return [d.tensor([batch, *sizes(d, 3)]), d.tensor([batch, *sizes(d, 2), 2])], {}


@sampler("AffineGrid")
def affine_grid(d):
    batch, rank = d.randint(1, 2), d.randint(2, 3)
    return [d.tensor([batch, rank, rank + 1])], {"size": [batch, *sizes(d, rank + 1)]}


@sampler("RoiAlign")
def roi_align(d):
    count = d.randint(0, 3)
    inputs = [d.tensor(sizes(d, 4)), np.ones((count, 4), np.float32), np.zeros(count, np.int64)]
    return inputs, {"output_height": d.maybe(2, 3), "output_width": d.maybe(2, 4)}


@sampler("NonMaxSuppression")
def non_max_suppression(d):
    count = d.randint(1, 4)
    return [d.tensor([1, count, 4]), d.tensor([1, 2, count])], {"max_output_boxes_per_class": [2]}


def recurrent(d, gates):
    steps, batch, width, hidden = sizes(d, 4)
    direction = d.maybe("reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    weights = [d.tensor([ways, gates * hidden, n]) for n in (width, hidden)]
    options = {"direction": direction, "hidden_size": hidden, "outputs": 2 + (gates == 4)}
    return [d.tensor([steps, batch, width]), *weights], options


sampler("RNN")(lambda d: recurrent(d, 1))
sampler("GRU")(lambda d: recurrent(d, 3))
sampler("LSTM")(lambda d: recurrent(d, 4))


@sampler("Attention")
def attention(d):
    (batch, queries, keys, width, values), shared = sizes(d, 5), d.randint(1, 2)
    shapes = [
        [batch, 2, queries, width],
        [batch, shared, keys, width],
        [batch, shared, keys, values],
    ]
    if d.random() < 0.5:
        return [d.tensor(shape) for shape in shapes], {}
    flat = [d.tensor([b, length, heads * size]) for b, heads, length, size in shapes]
    return flat, {"q_num_heads": 2, "kv_num_heads": shared}


@sampler("RotaryEmbedding")
def rotary(d):
    batch, heads, length = sizes(d, 3)
    angles = d.tensor([batch, length, 2])
    return [d.tensor([batch, heads, length, 4]), angles, angles], {}


# com.microsoft


sampler("FastGelu Gelu QuickGelu", MICROSOFT)(lambda d: ([d.tensor(d.shape(1))], {}))
sampler("BiasGelu", MICROSOFT)(simplified_normalization)
sampler("FusedConv", MICROSOFT)(
    lambda d: (lambda x, o: (x, o | {"activation": "Relu"}))(*convolution(d))
)


@sampler("QLinearLeakyRelu QLinearSigmoid", MICROSOFT)
def quantized_unary(d):
    return [bytes_of(d, d.shape(1, empty=False)), *QUANTIZED, *QUANTIZED], {}


sampler("QLinearSoftmax", MICROSOFT)(lambda d: (quantized_unary(d)[0], {"opset": 13}))


@sampler("QLinearAdd QLinearMul", MICROSOFT)
def quantized_binary(d):
    shape = d.shape()
    return quantized_pair(*[d.broadcastable(shape, np.uint8) for _ in range(2)]), {}


@sampler("QLinearWhere", MICROSOFT)
def quantized_where(d):
    shape = d.shape(1, empty=False)  # onnxruntime crashes on some operands that broadcast.
    operands = [bytes_of(d, shape) for _ in range(2)]
    return [d.tensor(shape, bool), *quantized_pair(*operands)], {}


@sampler("QLinearConcat", MICROSOFT)
def quantized_concat(d):
    parts, options = kernel_samples.concat(d)
    return [*QUANTIZED, *[x for p in parts for x in (p.astype(np.uint8), *QUANTIZED)]], options


@sampler("QLinearGlobalAveragePool", MICROSOFT)
def quantized_global_pool(d):
    return [bytes_of(d, sizes(d, 4)), *QUANTIZED, *QUANTIZED], {"channels_last": d.maybe(0, 1)}


@sampler("QLinearAveragePool", MICROSOFT)
def quantized_pool(d):
    options = window(d, 2) | {"dilations": None, "ceil_mode": d.maybe(0, 1)}
    x = bytes_of(d, [d.randint(1, 2), *sizes(d, 3, 4, 8)])
    return [x, *QUANTIZED, *QUANTIZED], options | {"channels_last": d.maybe(0, 1)}


def transposed(d, *batch):
    rows, inner, columns = sizes(d, 3)
    options = {name: d.maybe(0, 1) for name in ("transA", "transB")}
    a = d.tensor([*batch, *([inner, rows] if options["transA"] else [rows, inner])])
    return [a, d.tensor([columns, inner] if options["transB"] else [inner, columns])], options


sampler("FusedMatMul", MICROSOFT)(lambda d: transposed(d, *sizes(d, d.randint(0, 2))))


@sampler("FusedGemm", MICROSOFT)
def fused_gemm(d):
    inputs, options = transposed(d)
    return inputs, options | {"activation": "Relu"}


@sampler("QGemm", MICROSOFT)
def quantized_gemm(d):
    inputs, options = transposed(d)
    a, b = (np.abs(x).astype(np.uint8) for x in inputs)
    return [a, *QUANTIZED, b, *QUANTIZED, *d.choice([[], [None, *QUANTIZED]])], options


sampler("DynamicQuantizeMatMul", MICROSOFT)(lambda d: ([*matrices(d, np.float32), ONE], {}))
sampler("MatMulIntegerToFloat", MICROSOFT)(lambda d: ([*matrices(d), ONE, ONE], {}))


@sampler("MatMulNBits", MICROSOFT)
def packed_mat_mul(d):
    columns = d.randint(1, 4)
    a = d.tensor([*sizes(d, d.randint(1, 2)), 16])
    options = {"K": 16, "N": columns, "bits": 4, "block_size": 16}
    return [a, bytes_of(d, [columns, 1, 8]), d.tensor([columns, 1])], options


@sampler("MatMulBnb4", MICROSOFT)
def bnb_mat_mul(d):
    (a, packed, scales), options = packed_mat_mul(d)
    return [a, packed.ravel(), scales.ravel()], options | {"bits": None, "quant_type": 1}


@sampler("GatherBlockQuantized", MICROSOFT)
def packed_gather(d):
    rows, bits = d.randint(1, 4), d.choice([4, 8])
    inputs = [bytes_of(d, [rows, 2 * bits]), d.indices(sizes(d, 2), rows), d.tensor([rows, 1])]
    return inputs, {"bits": bits, "block_size": 16}


@sampler("DynamicQuantizeLSTM", MICROSOFT)
def quantized_lstm(d):
    (x, *weights), options = recurrent(d, 4)
    packed = [np.abs(w).transpose(0, 2, 1).astype(np.uint8) for w in weights]
    ways = len(packed[0])
    scaling = [np.ones(ways, np.float32), np.zeros(ways, np.uint8)]
    return [x, *packed, *[None] * 5, *scaling, *scaling], options


@sampler("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_normalization(d):
    x = d.tensor(sizes(d, 3))
    return [x, x, d.tensor(x.shape[-1:])], {"outputs": d.choice([1, 4])}


@sampler("EmbedLayerNormalization", MICROSOFT)
def embed(d):
    batch, length, width = sizes(d, 3)
    ids, table, vector = (
        np.zeros((batch, length), np.int32),
        d.tensor([5, width]),
        d.tensor([width]),
    )
    return [ids, None, table, table, None, vector, vector, ids], {"outputs": d.randint(2, 3)}


@sampler("Attention", MICROSOFT)
def fused_attention(d):
    batch, length, width = sizes(d, 3)
    parts = d.maybe([2, 2, 4])
    total = sum(parts or [2 * d.randint(1, 2)] * 3)
    inputs = [d.tensor([batch, length, width]), d.tensor([width, total]), d.tensor([total])]
    return inputs, {"num_heads": 2, "qkv_hidden_sizes": parts}


@sampler("QAttention", MICROSOFT)
def quantized_attention(d):
    batch, length, width = sizes(d, 3)
    x, weights = bytes_of(d, [batch, length, width]), bytes_of(d, [width, 12])
    return [x, weights, d.tensor([12]), ONE, ONE], {"num_heads": 2}


@sampler("MultiHeadAttention", MICROSOFT)
def multi_head_attention(d):
    batch, queries, keys, width, values = sizes(d, 5)
    shapes = [batch, queries, 2 * width], [batch, keys, 2 * width], [batch, keys, 2 * values]
    return [d.tensor(shape) for shape in shapes], {"num_heads": 2}


@sampler("GroupQueryAttention", MICROSOFT)
def group_query_attention(d):
    batch, length = sizes(d, 2)
    parts = [d.tensor([batch, length, 8 * heads]) for heads in (2, 1, 1)]
    inputs = d.choice([parts, [np.concatenate(parts, -1), None, None]])
    lengths = [np.full(batch, length - 1, np.int32), np.array(length, np.int32)]
    return [*inputs, None, None, *lengths], {"num_heads": 2, "kv_num_heads": 1, "outputs": 3}


@sampler("RotaryEmbedding", MICROSOFT)
def fused_rotary(d):
    batch, length, heads = sizes(d, 3)
    angles = d.tensor([5, 2])
    return [d.tensor([batch, length, 4 * heads]), np.zeros(1, np.int64), angles, angles], {}
