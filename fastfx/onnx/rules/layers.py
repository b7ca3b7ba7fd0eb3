"""Merge batch norms, scales and shifts into the layer before them.

A *layer* is linear in its weight and adds a bias, for each channel. The rules only emit the
arithmetic on weights. Folding does it, and so decides what is worth storing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastfx.onnx.kernels import dtypes
from fastfx.onnx.rules import precision
from fastfx.onnx.rules.arithmetic import as_scalar, is_moderate
from fastfx.onnx.rules.kinds import LAYOUTS
from fastfx.onnx.rules.reading import (
    MAX_READ,
    Call,
    Op,
    any_of,
    axis_of,
    broadcasts_into,
    has_one_use,
    is_float,
    is_half,
    is_scalar,
    op_type_of,
    producer,
    root_call,
    rule,
    static_size,
)
from fastfx.onnx.rules.storage import refuse_growth, refuse_second_copy
from fastfx.onnx.rules.transposes import permutation
from fastfx.onnx.shapes import sizes
from fastfx.rewrite import ANY, NoMatch, Value, constant, either

_WITH_BIAS = (
    "BatchNormalization",
    "Conv",
    "ConvTranspose",
    "Gemm",
    "InstanceNormalization",
    "LayerNormalization",
)
_MAX_HOIST = 8


@dataclass
class Layer:
    """A call whose weight and bias are constant.

    Attributes:
        weight_axis: The axis of the weight that runs over the channels of one group.
        trailing: How many axes of the result follow its channels.
    """

    call: Call
    weight: Value
    bias: Value | None
    dims: tuple[int, ...]
    weight_axis: int
    trailing: int
    groups: int = 1

    @staticmethod
    def of(op: Op, result: Value, bias: Value | None) -> Layer | None:
        """Describe the call that gives a value. A MatMul's bias is added by another node."""
        call = producer(op, result)
        if call is None or not result.node.target.single or call.get("training_mode"):
            return None
        x, weight = call.inputs[:2]
        precision.refuse_quantized(weight)
        dims: Any = weight.shape
        if not (weight.is_constant and is_float(weight) and static_size(dims)):
            return None
        if call.op_type == "Conv":
            layer = Layer(call, weight, bias, dims, 0, len(dims) - 2)
        elif call.op_type == "ConvTranspose":
            layer = Layer(call, weight, bias, dims, 1, len(dims) - 2, call.get("group"))
        elif call.op_type in ("Gemm", "MatMul"):
            if len(dims) != 2:
                return None
            layer = Layer(call, weight, bias, dims, 0 if call.get("transB") else 1, 0)
        elif len(dims) != 1 or x.rank is None or x.rank < 2:
            return None
        elif call.op_type != "LayerNormalization":
            layer = Layer(call, weight, bias, dims, 0, x.rank - 2)
        elif axis_of(call.get("axis"), x.rank) == x.rank - 1 and x.shape[-1] == dims[0]:
            layer = Layer(call, weight, bias, dims, 0, 0)
        else:
            return None
        if bias is not None and not (bias.is_constant and layer.is_per_channel(bias, 0)):
            return None
        return layer

    @property
    def channels(self) -> int:
        return self.dims[self.weight_axis] * self.groups

    @property
    def rank(self) -> int | None:
        """The rank of the result, if it is known."""
        return len(self.dims) if self.call.op_type.startswith("Conv") else self.call.value.rank

    def is_per_channel(self, value: Value, trailing: int) -> bool:
        """Tell whether a value varies only by channel, if so many of its axes follow that."""
        shape = value.shape
        if shape is None or len(shape) > (self.rank or 1):
            return False
        return all(
            size == 1 or (size == self.channels and after == trailing)
            for after, size in enumerate(reversed(shape))
        )

    def vector(self, op: Op, value: Value) -> Any:
        """Emit a per-channel constant with rank 1, in the type that merges are computed in."""
        wide = np.dtype(np.float32) if is_half(self.weight) else self.weight.dtype
        if value.dtype != wide:
            value = op.Cast(value, to=dtypes.to_onnx(wide))
        return value if value.rank == 1 else op.Reshape(value, [-1])

    def _each_channel(self, op: Op, vector: Value) -> Any:
        return vector if vector.shape == (self.channels,) else op.Expand(vector, [self.channels])

    def offset(self, op: Op) -> Any:
        """Emit what the layer adds to each channel, or return None."""
        if self.bias is None:
            return None
        beta = self.call.get("beta")
        bias = self.vector(op, self.bias)
        return bias if beta in (None, 1) else op.Mul(bias, beta)

    def scaled_weight(self, op: Op, scale: Value, by: str = "Mul") -> Any:
        """Emit the weight times a vector, or over it."""
        dims, axis, half = self.dims, self.weight_axis, is_half(self.weight)
        weight = op.Cast(self.weight, to=dtypes.to_onnx(scale.dtype)) if half else self.weight
        if self.groups > 1:
            weight = op.Reshape(weight, [self.groups, -1, *dims[1:]])
            shape = [self.groups, 1, -1] + [1] * (len(dims) - 2)
            column = op.Reshape(self._each_channel(op, scale), shape)
        else:
            shape = [-1] + [1] * (len(dims) - axis - 1)
            column = op.Reshape(scale, shape) if len(shape) > 1 else scale
        scaled = getattr(op, by)(weight, column)
        if half or math.prod(dims) <= MAX_READ or not is_moderate(scale):
            self._check(weight, scaled, column)
        return self._narrowed(op, op.Reshape(scaled, list(dims)) if self.groups > 1 else scaled)

    def _check(self, weight: Value, scaled: Value, column: Value) -> None:
        """Decline unless the weight's type holds each scaled channel as well as it held it."""
        before, after, factors = map(precision.read, (weight, scaled, column))
        precision.refuse_overflow(after, self.weight.dtype)
        padded = (1,) * (after.ndim - factors.ndim) + factors.shape
        axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
        largest, was = (np.abs(array).max(axes, keepdims=True) for array in (after, before))
        precision.refuse_underflow(largest, was * (factors != 0), self.weight.dtype)

    def _narrowed(self, op: Op, value: Value) -> Any:
        return (
            op.Cast(value, to=dtypes.to_onnx(self.weight.dtype)) if is_half(self.weight) else value
        )

    def rebuild(self, op: Op, weight: Value, bias: Value | None) -> Any:
        """Emit the layer with another weight, and with a bias that `vector` could have given."""
        call = self.call
        if bias is not None:
            precision.refuse_overflow(precision.read(bias), self.weight.dtype)
            bias = self._each_channel(op, self._narrowed(op, bias))
        if call.op_type == "MatMul":
            product = op.MatMul(call.inputs[0], weight)
            return product if bias is None else op.Add(product, bias)
        if call.get("beta") not in (None, 1):
            attributes = {**call.schema.attributes, "beta": None}
            return op.Gemm(call.inputs[0], weight, bias, **attributes)
        return call.repeat(op, call.inputs[0], weight, bias)


def _with_own_bias(op: Op, b: Any) -> Any:
    return any_of(op, _WITH_BIAS, ANY, ANY, b, *ANY, _outputs=["result"], **ANY)


def _layer(op: Op, b: Any) -> Any:
    product = op.MatMul(ANY, ANY, _outputs=["result"])
    return either(_with_own_bias(op, b), product, op.Add(product, b))


def _batch_norm(op: Op, statistics: Any, b: Any = None) -> Any:
    layer = _layer(op, b)
    moved = any_of(op, LAYOUTS, layer, _outputs=["moved"], **ANY)
    return op.BatchNormalization(either(layer, moved), *statistics, **ANY)


@rule(_batch_norm, exact=False)
def merge_batch_norm(
    op: Op, result: Value, b: Value | None, moved: Value | None, statistics: list[Value]
) -> Any:
    """A view or a Transpose may lie between the two, to put the channels second."""
    norm, move = root_call(op), None if moved is None else producer(op, moved)
    if norm.get("training_mode") or norm.get("spatial") == 0 or not op.root.node.target.single:
        return None
    if len(statistics) != 4 or not all(v is not None and v.is_constant for v in statistics):
        return None
    layer = Layer.of(op, result, b)
    if layer is None or not _has_channels_second(layer, moved, move):
        return None
    if any(value.shape != (layer.channels,) for value in statistics):
        return None
    refuse_second_copy(op, result, layer.weight, *statistics)
    gamma, beta, mean, variance = (layer.vector(op, value) for value in statistics)
    scale = op.Div(gamma, op.Sqrt(op.Add(variance, norm.get("epsilon"))))
    offset = layer.offset(op)
    shift = op.Neg(mean) if offset is None else op.Sub(offset, mean)
    merged = layer.rebuild(op, layer.scaled_weight(op, scale), op.Add(op.Mul(shift, scale), beta))
    return move.repeat(op, merged) if move else merged


def _has_channels_second(layer: Layer, x: Value | None, move: Call | None) -> bool:
    """Tell whether a layer's channels are the second axis of its result, or of a move `x` of it."""
    if layer.rank is None:
        return False
    axis, shape = layer.rank - layer.trailing - 1, layer.call.value.shape
    if x is None or move is None:
        return x is None and axis == 1
    if move.op_type == "Transpose":
        return (permutation(move) or [])[1:2] == [axis]
    if shape is None or x.shape is None or x.shape[1:2] != (layer.channels,):
        return False
    return sizes.product(x.shape[2:]) == sizes.product(shape[axis + 1 :])


@rule(lambda op, c, b=None: any_of(op, ("Div", "Mul"), _layer(op, b), constant(c)), exact=False)
def merge_scale(op: Op, result: Value, b: Value | None, c: Value) -> Any:
    layer = Layer.of(op, result, b)
    if layer is None or not layer.is_per_channel(c, layer.trailing):
        return None
    precision.refuse_before_step(op)
    refuse_second_copy(op, result, layer.weight, c)
    if b is not None:
        refuse_growth(op, result, layer.channels, b, c)
    by, scale, offset = op_type_of(op.root.node), layer.vector(op, c), layer.offset(op)
    bias = None if offset is None else getattr(op, by)(offset, scale)
    return layer.rebuild(op, layer.scaled_weight(op, scale, by), bias)


def _shift(op: Op, c: Any, b: Any = None) -> Any:
    return any_of(op, ("Add", "Sub"), _with_own_bias(op, b), constant(c))


@rule(_shift, exact=False)
def merge_shift(op: Op, result: Value, b: Value | None, c: Value) -> Any:
    layer = Layer.of(op, result, b)
    if layer is None or not layer.is_per_channel(c, layer.trailing):
        return None
    precision.refuse_before_step(op)
    refuse_growth(op, result, layer.channels, b, c)
    shift, offset = layer.vector(op, c), layer.offset(op)
    if op_type_of(op.root.node) == "Sub":
        shift = op.Neg(shift)
    return layer.rebuild(op, layer.weight, shift if offset is None else op.Add(offset, shift))


def _scaled_input(op: Op, x: Any, c: Any) -> Any:
    scaled = any_of(op, ("Div", "Mul"), x, constant(c), _outputs=["scaled"])
    return op.Conv(scaled, *ANY, **ANY)


@rule(_scaled_input, exact=False)
def merge_input_scale(op: Op, x: Value, c: Value, scaled: Value) -> Any:
    """A factor for each input channel goes into the convolution after it."""
    if x.is_constant or is_half(c) or _is_gated(x) or not (layer := Layer.of(op, op.root, None)):
        return None
    groups, (filters, width, *_) = layer.call.get("group"), layer.dims
    channels = (groups * width, *[1] * layer.trailing)
    if x.shape is None or x.rank != layer.rank or x.shape[1] != channels[0]:
        return None
    if not broadcasts_into(c.shape, (1, *channels)) or not is_moderate(c):
        return None
    if static_size(c.shape) != 1 and groups != 1 and (filters, width) != (groups, 1):
        return None
    precision.refuse_quantized(x)
    precision.refuse_before_step(op)
    refuse_second_copy(op, op.root, layer.weight, c)
    if width > 1:  # Otherwise each filter reads one channel, and its axis takes the factors.
        layer.weight_axis = 1
    weight = layer.scaled_weight(op, layer.vector(op, c), op_type_of(scaled.node))
    return layer.call.repeat(op, x, weight)


def _is_gated(x: Value) -> bool:
    """Tell whether a value is an expanded Gelu but for its half. Runtimes fuse only the whole."""
    factors = x.node.args if op_type_of(x.node) == "Mul" else ()
    terms = (term for gate in factors if op_type_of(gate) == "Add" for term in gate.args)
    return any(op_type_of(term) in ("Erf", "Tanh") for term in terms)


def _hoisted(op: Op, c: Any) -> Any:
    moved = any_of(op, {*LAYOUTS, "MatMul"}, _outputs=["y"], **ANY)
    return any_of(op, ("Div", "Mul"), moved, constant(c))


@rule(_hoisted, exact=False)
def hoist_scale(op: Op, y: Value, c: Value) -> Any:
    """Move a scalar factor back through views and products to a layer, as in attention."""
    if not is_scalar(c, y.rank) or not is_float(c) or is_half(c):
        return None
    path = _path_to_layer(op, y, _MAX_HOIST)
    if not path or not is_moderate(c):
        return None
    precision.refuse_before_step(op)
    first, position = path[0]
    value = root_call(op).repeat(op, first.inputs[position], as_scalar(op, c))
    for call, position in path:
        value = call.repeat(op, *call.inputs[:position], value)
    return value


def _path_to_layer(op: Op, value: Value, depth: int) -> list[tuple[Call, int]] | None:
    """Return the calls from a layer's result to a value, each with the input that leads back."""
    call = producer(op, value) if depth and has_one_use(value) else None
    if call is None:
        return None
    if _takes_scale(op, call):
        return []
    for position in range(2 if call.op_type == "MatMul" else call.op_type in LAYOUTS):
        is_single = call.inputs.count(call.inputs[position]) == 1
        if is_single and (path := _path_to_layer(op, call.inputs[position], depth - 1)) is not None:
            return [*path, (call, position)]
    return None


def _takes_scale(op: Op, call: Call) -> bool:
    if call.op_type == "Add":
        for product, bias in (call.inputs, call.inputs[::-1]):
            if op_type_of(product.node) == "MatMul" and has_one_use(product):
                return _is_layer(op, product, bias)
    bias = call.inputs[2] if len(call.inputs) > 2 else None
    return call.op_type in ("Conv", "Gemm", "MatMul") and _is_layer(op, call.value, bias)


def _is_layer(op: Op, result: Value, bias: Value | None) -> bool:
    try:
        return Layer.of(op, result, bias) is not None
    except NoMatch:
        return False


RULES = (merge_batch_norm, merge_scale, merge_shift, merge_input_scale, hoist_scale)
