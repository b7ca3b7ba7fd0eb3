"""Seeded random nodes for every kernel, valid in any version of the operator.

A sampler returns a node's leading inputs and its named options. Each option becomes an attribute or
an input, or is dropped, as that version's schema says; None omits it.
"""

import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx

from fastfx.onnx.kernels import OLDEST_OPSET, dtypes, find
from fastfx.onnx.kernels.catalog import MODULES

# The kernels of sequences and optionals are compared in whole models: see test_containers.py.
OPERATORS = sorted(name for name, module in MODULES.items() if module != "containers")
SAMPLERS = {}
_SCHEMAS = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]
FLOAT_EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 1e-7, 6e4, np.inf, -np.inf, np.nan]


@dataclass
class Sample:
    op_type: str
    opset: int
    inputs: list
    attributes: dict
    outputs: int


class Draw(random.Random):
    """Random operands for one element type. With ``edges``, extreme values are mixed in."""

    def __init__(self, seed, opset, dtype, edges):
        super().__init__(seed)
        self.opset, self.dtype, self.edges = opset, dtype, edges

    def __new__(cls, *_):  # Python 3.10's Random refuses extra arguments here
        return super().__new__(cls)

    def maybe(self, *values):
        return self.choice([None, *values])

    def shape(self, least=0, most=3, empty=True):
        lengths = [0] * empty + [1, 1, 2, 2, 3, 3, 4, 5, 9]
        return self.choices(lengths, k=self.randint(least, most))

    def tensor(self, shape=None, dtype=None):
        shape = self.shape() if shape is None else shape
        dtype = np.dtype(dtype or self.dtype)
        edges = self.sample(_edges(dtype), 2) if self.edges else []
        values = [
            self.choice(edges) if edges and self.random() < 0.3 else self._value(dtype)
            for _ in range(int(np.prod(shape)))
        ]
        with np.errstate(all="ignore"):
            return np.array(values, dtype).reshape(shape)

    def _value(self, dtype):
        if dtype.kind in "fV":
            return self.gauss(0, 2)
        if dtype.kind in "iu":
            return self.randint(-9 if dtype.kind == "i" else 1, 9) or 1
        return self.choice(_edges(dtype))

    def broadcastable(self, shape, dtype=None):
        tail = shape[self.randint(0, len(shape)) :]
        return self.tensor([self.choice([1, n, n]) for n in tail], dtype)

    def axis(self, rank):
        return self.randrange(-rank if self.opset >= 11 else 0, rank)

    def axes(self, rank, least=0):
        chosen = self.sample(range(rank), self.randint(least, rank))
        return [axis - rank * self.randint(0, self.opset >= 11) for axis in chosen]

    def indices(self, shape, length):
        low = -length if self.opset >= 11 else 0
        values = [self.randrange(low, length) for _ in range(int(np.prod(shape)))]
        return np.array(values, np.int64).reshape(shape)


def _edges(dtype):
    if dtype.kind in "fV":
        limits = ml_dtypes.finfo(dtype)
        return [*FLOAT_EDGES, limits.max, limits.min, limits.smallest_subnormal]
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return [0, 1, limits.min, limits.max, limits.max // 3, limits.max // 1001, limits.min // 2]
    return [False, True] if dtype.kind == "b" else [b"", b"a", "é".encode(), b"1.5"]


def versions(op_type):
    """Return the first opset, from 7 on, of each version of an operator that has a kernel."""
    firsts = {
        max(schema.since_version, OLDEST_OPSET) for schema in _SCHEMAS if schema.name == op_type
    }
    return [opset for opset in sorted(firsts) if find(op_type, opset)]


def element_types(op_type, opset):
    """Return the real dtypes that a version allows for its main operand."""
    schema = onnx.defs.get_schema(op_type, opset)
    main = (
        schema.outputs[0] if op_type in ("Where", "OneHot", "ConstantOfShape") else schema.inputs[0]
    )
    numbers = (onnx.TensorProto.DataType.Value(t[7:-1].upper()) for t in main.types if t[0] == "t")
    return [d for d in map(dtypes.to_numpy, sorted(numbers)) if d is not None and d.kind != "c"]


def sample(op_type, opset, dtype, seed, edges, sampler=None):
    """Return one random node, by default from the operator's own sampler."""
    draw = Draw(f"{op_type} {opset} {dtype} {seed}", opset, dtype, edges)
    inputs, options = (sampler or SAMPLERS[op_type])(draw)
    outputs = options.pop("outputs", 1)
    schema = onnx.defs.get_schema(op_type, opset)
    attributes = {k: v for k, v in options.items() if k in schema.attributes and v is not None}
    for formal in schema.inputs[len(inputs) :]:
        value = options.get(formal.name)
        inputs.append(np.array(value, np.int64) if isinstance(value, list | int) else value)
    while inputs and inputs[-1] is None:
        inputs.pop()
    return Sample(op_type, opset, inputs, attributes, outputs)


def sampler(names):
    def register(function):
        SAMPLERS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@sampler(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor
    Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg NonZero Not
    Reciprocal Relu Round Selu Shape Shrink Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Swish
    Tan Tanh ThresholdedRelu"""
)
def unary(d):
    options = {name: d.maybe(0.25, 1.5) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    options |= {name: d.maybe(0, 1) for name in ("detect_negative", "detect_positive")}
    options |= {name: d.maybe(-9, -1, 0, 1, 9) for name in ("start", "end")}
    return [d.tensor()], options | {"approximate": d.maybe("none", "tanh")}


@sampler(
    """Add And BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Mod
    Mul Or Sub Xor"""
)
def binary(d):
    shape = d.shape()
    return d.sample([d.tensor(shape), d.broadcastable(shape)], 2), {"fmod": d.maybe(0, 1, 1)}


@sampler("Max Mean Min Sum")
def variadic(d):
    shape = d.shape()
    operand = d.broadcastable if d.opset >= 8 else d.tensor
    return [operand(shape) for _ in range(d.randint(1, 4))], {}


@sampler("SwiGLU GeGLU")
def gated(d):
    (gate,), options = unary(d)
    return [gate, d.tensor(gate.shape)], options


@sampler("PRelu")
def prelu(d):
    shape = d.shape()
    return [d.tensor(shape), d.broadcastable(shape)], {}


@sampler("BitShift")
def bit_shift(d):
    return prelu(d)[0], {"direction": d.choice(["LEFT", "RIGHT"])}


@sampler("Pow")
def power(d):
    shape = d.shape()
    dtype = d.choice([d.dtype, np.float32, np.int64]) if d.opset >= 12 else d.dtype
    whole = np.array(d.randint(0, 4), dtype)
    return [d.tensor(shape), d.choice([whole, d.broadcastable(shape, dtype)])], {}


@sampler("Clip")
def clip(d):
    bounds = [d.maybe(d.tensor([]) if d.opset >= 11 else d.uniform(-2, 2)) for _ in range(2)]
    bounds = [float(np.float32(b)) if isinstance(b, float) else b for b in bounds]
    return [d.tensor()], dict(zip(("min", "max"), bounds, strict=True))


@sampler("Where")
def where(d):
    shape = d.shape()
    return [d.broadcastable(shape, bool), d.broadcastable(shape), d.broadcastable(shape)], {}


@sampler("Cast CastLike BitCast")
def cast(d):
    target = d.choice([d.dtype, *map(dtypes.to_numpy, (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13))])
    return [d.tensor()], {"to": dtypes.to_onnx(target), "target_type": d.tensor([1], target)}


@sampler("Dropout")
def dropout(d):
    if d.opset < 12:
        return [d.tensor()], {"ratio": d.maybe(0.25)}
    options = {"ratio": d.maybe(np.array(0.25, "f")), "training_mode": d.maybe(np.array(False))}
    return [d.tensor()], options | {"outputs": d.randint(1, 2)}


@sampler("Reshape")
def reshape(d):
    shape = d.shape()
    target = d.sample(shape, len(shape)) + [1] * d.randint(0, 1)
    if target and d.random() < 0.6:
        target[d.randrange(len(target))] = d.choice([-1, -1, 0])
    return [d.tensor(shape)], {"shape": target, "allowzero": d.maybe(0, 1)}


@sampler("Flatten Hardmax LogSoftmax Softmax LpNormalization ArgMax ArgMin LogCumSumExp")
def along_an_axis(d):
    x = d.tensor(d.shape(1))
    options = {name: d.maybe(0, 1) for name in ("keepdims", "select_last_index")}
    return [x], options | {"axis": d.maybe(d.axis(x.ndim)), "p": d.maybe(1, 2)}


@sampler("Squeeze")
def squeeze(d):
    shape = d.shape()
    axes = d.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    return [d.tensor(shape)], {"axes": d.maybe(axes) or None}


@sampler("Unsqueeze")
def unsqueeze(d):
    rank = d.randint(1, 4)
    axes = d.axes(rank, 1)
    return [d.tensor(d.shape(rank - len(axes), rank - len(axes)))], {"axes": axes}


@sampler("ConstantOfShape")
def constant_of_shape(d):
    return [np.array(d.shape(), np.int64)], {"value": d.maybe(*[d.tensor([1])] * 5)}


@sampler("EyeLike")
def eye_like(d):
    return [d.tensor(d.shape(2, 2))], {"dtype": d.maybe(1, 6, 7, 11), "k": d.maybe(-9, -1, 1, 2)}


@sampler("Range")
def range_(d):
    scale = d.choice([1, 0.25, 0.1]) if d.dtype.kind in "fV" else 1
    values = d.randint(-20, 20), d.randint(-20, 20), d.choice([-3, -1, 1, 2, 7])
    return [np.array(value * scale, d.dtype) for value in values], {}


@sampler("OneHot")
def one_hot(d):
    indices = d.indices(d.shape(1), 6).astype(d.choice([np.int64, np.int64, np.float32]))
    depth = np.array(d.randint(1, 6), indices.dtype)
    return [indices, depth, d.tensor([2])], {"axis": d.maybe(d.axis(indices.ndim + 1))}


@sampler("Transpose")
def transpose(d):
    x = d.tensor()
    return [x], {"perm": d.maybe(d.sample(range(x.ndim), x.ndim)) or None}


@sampler("Concat")
def concat(d):
    shape = d.shape(1)
    axis, parts = d.axis(len(shape)), []
    for _ in range(d.randint(1, 3)):
        shape[axis] = d.randint(0, 3)
        parts.append(d.tensor(shape))
    return parts, {"axis": axis}


@sampler("Split")
def split(d):
    shape, sizes = d.shape(1), d.shape(1)
    axis = d.maybe(d.axis(len(shape)))
    shape[axis or 0] = sum(sizes)
    options = d.choice([{"split": sizes}, {"num_outputs": len(sizes)}])
    return [d.tensor(shape)], options | {"axis": axis, "outputs": len(sizes)}


@sampler("Slice")
def slice_(d):
    x = d.tensor(d.shape(1))
    axes = d.axes(x.ndim, 1)
    bounds = [*range(-6, 7), -(2**63), 2**63 - 1, 2**31 - 1]
    options = {name: d.choices(bounds, k=len(axes)) for name in ("starts", "ends")}
    steps = d.choices([-2, -1, 1, 2, 3], k=len(axes))
    return [x], options | {"axes": d.maybe(axes), "steps": d.maybe(steps, steps)}


@sampler("Expand")
def expand(d):
    shape = d.shape()
    return [d.broadcastable(shape)], {"shape": list(d.broadcastable(shape).shape)}


@sampler("Tile")
def tile(d):
    x = d.tensor(d.shape(1))
    return [x], {"repeats": d.choices([0, 1, 1, 2, 2, 3], k=x.ndim)}


@sampler("Pad")
def pad(d):
    x = d.tensor(d.shape(1))
    axes = d.maybe(d.axes(x.ndim, 1)) if d.opset >= 18 else None
    return [x], {
        "axes": axes,
        "pads": d.choices([-1, 0, 0, 0, 1, 1, 2, 4], k=2 * len(axes or x.shape)),
        "mode": d.maybe("constant", "edge", "reflect", "wrap" if d.opset >= 19 else None),
        "value": d.maybe(1.5),
        "constant_value": d.maybe(d.tensor([])),
    }


@sampler("CenterCropPad")
def center_crop_pad(d):
    x = d.tensor(d.shape(1, empty=False))
    axes = d.maybe(d.axes(x.ndim, 1))
    return [x], {"axes": axes, "shape": d.choices(range(1, 7), k=len(axes or x.shape))}


@sampler("Trilu")
def trilu(d):
    return [d.tensor(d.shape(2))], {"k": d.maybe(-20, -2, -1, 0, 1, 20), "upper": d.maybe(0, 1)}


@sampler("DepthToSpace SpaceToDepth")
def blocks(d):
    x = d.tensor([d.randint(1, 2), d.choice([4, 8]), d.choice([2, 4]), d.choice([2, 6])])
    return [x], {"blocksize": d.choice([1, 2, 2]), "mode": d.maybe("DCR", "CRD")}


@sampler("ReverseSequence")
def reverse_sequence(d):
    x, batch = d.tensor(d.shape(2, empty=False)), d.randint(0, 1)
    lengths = [d.randint(0, x.shape[1 - batch]) for _ in range(x.shape[batch])]
    return [x], {"sequence_lens": lengths, "batch_axis": batch, "time_axis": 1 - batch}


@sampler("Gather")
def gather(d):
    x = d.tensor(d.shape(1, empty=False))
    axis = d.maybe(d.axis(x.ndim))
    indices = d.indices(d.shape(0, 2), x.shape[axis or 0]).astype(d.choice([np.int32, np.int64]))
    return [x, indices], {"axis": axis}


def _reduction(d):
    return d.maybe("none", "add", "mul", *["max", "min"] * (d.opset >= 18))


@sampler("GatherElements Scatter ScatterElements")
def elements(d):
    x = d.tensor(d.shape(1, empty=False))
    axis = d.maybe(d.axis(x.ndim))
    indices = d.indices([d.randint(1, n) for n in x.shape], x.shape[axis or 0])
    options = {"updates": d.tensor(indices.shape), "reduction": _reduction(d)}
    return [x, indices], options | {"axis": axis}


def _tuples(d, x, batch_dims):
    shape = [*x.shape[:batch_dims], *d.shape(0, 2)]
    lengths = x.shape[batch_dims : d.randint(batch_dims + 1, x.ndim)]
    return np.stack([d.indices(shape, length) for length in lengths], -1)


@sampler("GatherND")
def gather_nd(d):
    x = d.tensor(d.shape(1, empty=False))
    batch_dims = d.randrange(x.ndim) if d.opset >= 12 else 0
    return [x, _tuples(d, x, batch_dims)], {"batch_dims": batch_dims or None}


@sampler("ScatterND")
def scatter_nd(d):
    x = d.tensor(d.shape(1, empty=False))
    indices = _tuples(d, x, 0)
    updates = d.tensor(indices.shape[:-1] + x.shape[indices.shape[-1] :])
    return [x, indices, updates], {"reduction": _reduction(d)}


@sampler("Compress")
def compress(d):
    x = d.tensor(d.shape(1))
    axis = d.maybe(d.axis(x.ndim))
    length = d.randint(0, x.size if axis is None else x.shape[axis])
    return [x, d.tensor([length], bool)], {"axis": axis}


@sampler("TopK")
def top_k(d):
    x = d.tensor(d.shape(1, empty=False))
    axis = d.maybe(d.axis(x.ndim))
    k = d.randint(1, x.shape[-1 if axis is None else axis])
    return [x], {"axis": axis, "k": k, "K": [k], "largest": d.maybe(0, 1), "outputs": 2}


@sampler("Unique")
def unique(d):
    x = d.tensor(d.shape(1))
    x = np.concatenate([x, x[::-1]])
    return [x], {"axis": d.maybe(d.axis(x.ndim)), "sorted": d.maybe(0, 1), "outputs": 4}


@sampler(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
def reduction(d):
    x = d.tensor()
    options = {name: d.maybe(0, 1) for name in ("keepdims", "noop_with_empty_axes")}
    return [x], options | {
        "axes": d.maybe(*[d.axes(x.ndim)] * 2) or d.maybe(*[[]] * (d.opset >= 18))
    }


@sampler("CumSum CumProd")
def running(d):
    x = d.tensor(d.shape(1))
    return [x], {"axis": d.axis(x.ndim), "exclusive": d.maybe(0, 1), "reverse": d.maybe(0, 1)}


@sampler("LayerNormalization RMSNormalization")
def layer_normalization(d):
    x = d.tensor(d.shape(1, empty=False))
    axis = d.maybe(d.axis(x.ndim))
    shape = x.shape[-1 if axis is None else axis :]
    options = {"axis": axis, "B": d.maybe(d.tensor(shape)), "epsilon": d.maybe(0.25)}
    return [x, d.tensor(shape)], options


@sampler("BatchNormalization InstanceNormalization")
def channel_normalization(d):
    x = d.tensor(d.shape(3, 4, empty=False))
    scale, bias, mean, variance = (d.tensor(x.shape[1:2]) for _ in range(4))
    options = dict.fromkeys(("mean", "input_mean"), mean) | {"epsilon": d.maybe(0.25)}
    return [x, scale, bias], options | dict.fromkeys(("var", "input_var"), np.abs(variance))


@sampler("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d):
    x = d.tensor(d.shape(2, empty=False))
    labels = d.indices(x.shape[:1] + x.shape[2:], x.shape[1]) % x.shape[1]
    options = dict.fromkeys(("weight", "weights"), d.maybe(np.abs(d.tensor(x.shape[1:2]))))
    return [x, labels], options | {"ignore_index": d.maybe(1), "reduction": d.maybe("none", "sum")}


@sampler("MatMul")
def mat_mul(d):
    rows, inner, columns = d.shape(3, 3)
    a = d.choice([[inner], [rows, inner], [2, rows, inner], [3, 1, rows, inner]])
    b = d.choice([[inner], [inner, columns], [2, inner, columns]])
    return [d.tensor(a), d.tensor(b)], {}


@sampler("Gemm")
def gemm(d):
    rows, inner, columns = d.shape(3, 3)
    options = {name: d.maybe(0, 1) for name in ("transA", "transB")}
    a, b = d.tensor([rows, inner]), d.tensor([inner, columns])
    c = d.broadcastable([rows, columns])
    options |= {"alpha": d.maybe(0.5), "beta": d.maybe(0.0, 2.0)}
    inputs = [a.T if options["transA"] else a, b.T if options["transB"] else b]
    return inputs, options | {"C": d.maybe(c) if d.opset >= 11 else c}


@sampler("Einsum")
def einsum(d):
    equations = (
        "ij,jk;i,j->ij;ii->i;ii;ij->ji;ba;aB->Ba;ij->;...ij,...jk->...ik;b i, b i -> b;ij,jk,kl"
    )
    equation = d.choice(equations.split(";"))
    lengths = dict(zip("ijklabB.", d.shape(8, 8, empty=False), strict=True))
    terms = equation.replace(" ", "").replace("...", ".").split("->")[0].split(",")
    return [d.tensor([lengths[label] for label in term]) for term in terms], {"equation": equation}


@sampler("Det")
def det(d):
    return [d.tensor(d.shape(0, 1, empty=False) + [d.randint(1, 3)] * 2)], {}


def _window(d):
    rank = d.randint(1, 3)
    auto_pad = d.maybe(None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    taps = d.choices([1, 2, 3], k=rank)
    return d.choices(range(2, 7), k=rank), {
        "kernel_shape": taps,
        "auto_pad": auto_pad,
        "pads": None if auto_pad else d.maybe([d.randrange(n) for n in taps * 2]),
        "strides": d.maybe(d.choices([1, 2, 3], k=rank)),
        "dilations": d.maybe(d.choices([1, 2], k=rank)),
        "ceil_mode": d.maybe(0, 1),
        "count_include_pad": d.maybe(0, 1),
    }


@sampler("AveragePool MaxPool GlobalAveragePool GlobalMaxPool")
def pool(d):
    lengths, options = _window(d)
    return [d.tensor([d.randint(1, 2), 2, *lengths])], options


@sampler("Conv")
def conv(d):
    lengths, options = _window(d)
    group, inputs, outputs = (d.randint(1, 2) for _ in range(3))
    x = d.tensor([d.randint(1, 2), group * inputs, *lengths])
    weights = d.tensor([group * outputs, inputs, *options["kernel_shape"]])
    options |= {"kernel_shape": d.maybe(options["kernel_shape"]), "group": group}
    return [x, weights], options | {"B": d.maybe(d.tensor([group * outputs]))}


@sampler("Resize")
def resize(d):
    x, mode = d.tensor([1, 2, d.randint(1, 9), d.randint(1, 9)]), d.maybe("linear", "cubic")
    scales = np.array([1, 1, *d.choices([0.5, 0.6, 1, 1.5, 2, 7 / 3, 3], k=2)], np.float32)
    nothing = np.array([], np.float32) if d.opset < 13 else None
    sizes = [1, 2, d.randint(1, 14), d.randint(1, 14)]
    transformation = d.maybe("pytorch_half_pixel", "align_corners", "asymmetric")
    return [x, nothing], d.choice([{"scales": scales}, {"scales": nothing, "sizes": sizes}]) | {
        "mode": mode,
        "coordinate_transformation_mode": transformation,
        "nearest_mode": d.maybe("round_prefer_ceil", "floor", "ceil"),
        "cubic_coeff_a": d.maybe(-0.5),
        "exclude_outside": d.maybe(1) if mode == "cubic" else None,
    }
