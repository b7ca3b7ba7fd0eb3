"""A linear layer, convolution or embedding in any of its forms, whose weights a merge changes.

A merge emits the arithmetic on the weights, in at least single precision, and the fold does it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fastfx.passes.fold.quantization import may_be_quantized
from fastfx.rewrite import ANY, NoMatch, Value, either
from fastfx.torch.rules.language import sources_of
from fastfx.torch.rules.no_ops import any_call, reshape_of
from fastfx.torch.rules.operators import name_of
from fastfx.torch.rules.rounding import refuse_before_step

_CONVOLUTIONS = (
    "conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d"
)
# The names of the input, the weight and the bias, where they are not just that.
_ROLES = {
    "mm": ("self", "mat2", None),
    "bmm": ("self", "mat2", None),
    "matmul": ("self", "other", None),
    "addmm": ("mat1", "mat2", "self"),
    "embedding": ("indices", "weight", None),
}
# How much of a low-rank update may be lost when the merged weight is rounded.
_UPDATE_TOLERANCE = 0.05
# How far back from a weight its dequantization is looked for.
_DEQUANTIZING_NODES = 32


def layer(op: Any, x: Any, label: str) -> Any:
    """Match a layer on `x`, and bind its parts to names that start with `label`.

    Decomposition puts a reshape after a product. On an input that is not contiguous, it also
    expands the weight for a `bmm`, and adds the bias afterwards.
    """
    products = either(
        any_call(op, "linear mm matmul", x, label),
        op.addmm(ANY, x, ANY, _outputs=[label]),
        op.embedding(ANY, x, **ANY, _outputs=[label]),
    )
    expanded = op.expand(ANY, ANY, _outputs=[f"{label}_expanded"])
    batched = op.bmm(x, either(expanded, reshape_of(op, expanded)), _outputs=[label])
    batched = either(batched, reshape_of(op, batched, f"{label}_reshaped"))
    return either(
        products,
        any_call(op, _CONVOLUTIONS, x, label),
        reshape_of(op, products, f"{label}_reshaped"),
        any_call(op, "flatten", products, f"{label}_reshaped"),
        batched,
        op.add(batched, ANY, _outputs=[f"{label}_biased"]),
    )


def finite(values: Any, what: str) -> Any:
    """Return a number or a constant, having seen that it holds no infinity and no NaN."""
    known = values.constant if isinstance(values, Value) else torch.tensor(float(values))
    if known is None or not known.isfinite().all():
        raise NoMatch(f"{what} is not finite")
    return values


class Layer:
    """A matched layer. Its methods change `weight` and `bias`, and `emit` makes the new call.

    Attributes:
        channels: The size of the result's channel dimension.
        features: That of the input, if there is one group.
        spatial: How many dimensions come after that one.
        result: The call, or the last node of the layer after it.
    """

    def __init__(self, op: Any, match: dict[str, Any], label: str) -> None:
        call, self.reshaped = match[label], match[f"{label}_reshaped"]
        self.op, self.name, self.result = op, name_of(call.node), self.reshaped or call
        self.options = self._arguments(call)
        roles: Any = _ROLES.get(self.name, ("input", "weight", "bias"))
        self.input, self.weight, self.bias = (self.options.pop(role, None) for role in roles)
        if expanded := match[f"{label}_expanded"]:
            matrix = self._arguments(expanded)["self"]
            shapes = [each.shape and each.shape[-2:] for each in (matrix, expanded, self.weight)]
            self.weight = matrix if shapes[0] and shapes[0] == shapes[1] == shapes[2] else None
        if biased := match[f"{label}_biased"]:
            first, second, *_ = self._arguments(biased).values()
            self.bias, self.result = second if first == self.result else first, biased
        self._given = self.weight, self.bias

    def _arguments(self, call: Value) -> dict[str, Any]:
        return dict(self.op.value_of(self.op.language.arguments(call.node)))

    @staticmethod
    def of(op: Any, match: dict[str, Any], label: str) -> Layer | None:
        """Return the layer that `layer(op, x, label)` matched, if a merge can change it."""
        found = Layer(op, match, label)
        return found if found._read_weights() else None

    def _read_weights(self) -> bool:
        if self.result.is_constant or not isinstance(self.weight, Value):
            return False
        _refuse_quantized(self.op, self.weight)
        weight, bias = example_of(self.weight), example_of(self.bias)
        if weight is None or not weight.is_floating_point() or weight.numel() == 0:
            return False
        self.dtype, self.device, self.shape = weight.dtype, weight.device, tuple(weight.shape)
        self.is_convolution = "conv" in self.name
        self.is_transposed = "transpose" in self.name or bool(self.options.get("transposed"))
        self.groups, self.spatial = self.options.get("groups", 1), weight.dim() - 2
        if self.spatial < 0 or bool(self.spatial) != self.is_convolution:
            return False
        #: The dimension of the weight that goes with the result's channels.
        self.axis = int(self.is_transposed or self.name in _ROLES)
        self.channels = self.shape[self.axis] * (self.groups if self.is_transposed else 1)
        self.features = self.shape[1 - self.axis]
        is_vector = bias is not None and (bias.shape, bias.dtype) == ((self.channels,), self.dtype)
        if self.bias is not None and not is_vector:
            return False
        return self.reshaped is None or self._reshape_keeps_channels(self.reshaped)

    def _reshape_keeps_channels(self, reshaped: Value) -> bool:
        is_typed = self.op.language.is_specialized(reshaped.node)
        return is_typed and (reshaped.shape or ())[-1:] == (self.channels,)

    def option(self, name: str, default: int) -> Any:
        """Return a convolution's stride, padding or dilation, for each spatial dimension."""
        given = self.options.get(name, [default])
        return given if isinstance(given, str) else list(given) * (self.spatial // len(given))

    # Operands

    def widened(self, value: Any) -> Any:
        """Return a constant in the dtype in which merges compute."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        if not isinstance(value, Value) or example_of(value).dtype == dtype:
            return value
        return self.op.to(value, dtype)

    def per_channel(self, operand: Any) -> Any:
        """Return what is broadcast against the result as a number or a vector, or else None."""
        return self.along(operand, self.channels, self.result.rank)

    def along(self, operand: Any, channels: int, rank: int | None) -> Any:
        """The same for the channels of any value, whose rank may be unknown."""
        if not isinstance(operand, Value):
            return operand if type(operand) in (int, float) else None
        example = example_of(operand)
        if example is None or example.is_complex() or example.device != self.device:
            return None
        if example.dim() and (
            example.dtype != self.dtype or example.dim() > (rank or self.spatial + 1)
        ):
            return None
        length = example.shape[-1 - self.spatial] if example.dim() > self.spatial else 1
        if example.numel() != length or length not in (1, channels):
            return None
        return self._reshaped(self.widened(operand), [length])

    # Changes

    def scale(self, factor: Any) -> None:
        """Multiply each channel of the result."""
        op, weight = self.op, self.widened(self.weight)
        finite(factor, "the scale")
        if not isinstance(factor, Value) or example_of(factor).numel() == 1:
            self.weight = weight * factor
        elif self.is_transposed and self.groups > 1:
            grouped = op.reshape(weight, [self.groups, -1, *self.shape[1:]])
            factors = op.reshape(factor, [self.groups, 1, -1] + [1] * self.spatial)
            self.weight = op.reshape(grouped * factors, self.shape)
        else:
            self.weight = weight * self._on_axis(factor, self.axis)
        if self.bias is not None:
            self.bias = self.widened(self.bias) * factor

    def shift(self, offset: Any) -> None:
        """Add to each channel of the result."""
        if self.name == "embedding":
            self.weight = self.widened(self.weight) + offset
        elif self.bias is not None:
            self.bias = self.widened(self.bias) + offset
        elif isinstance(offset, Value) and example_of(offset).shape == (self.channels,):
            self.bias = offset
        else:
            dtype = torch.promote_types(self.dtype, torch.float32)
            self.bias = self.op.zeros([self.channels], dtype=dtype, device=self.device) + offset

    def scale_input(self, factor: Any) -> None:
        """Multiply each channel of the input. The layer has one group, and is no embedding."""
        finite(factor, "the scale")
        factors = self._on_axis(factor, 1 - self.axis) if isinstance(factor, Value) else factor
        self.weight = self.widened(self.weight) * factors

    def matrix(self) -> Any:
        """Return the weight with a row for each channel of the result. It has one group."""
        weight = self.widened(self.weight)
        if self.axis:
            return self.op.t(weight)
        return self._reshaped(weight, [self.channels, math.prod(self.shape[1:])])

    def update(self, matrix: Value) -> None:
        """Add to the weight, which must keep the update once it is rounded."""
        change = self.op.t(matrix) if self.axis else self._reshaped(matrix, self.shape)
        self.weight = self.widened(self.weight) + self.widened(change)
        if self.dtype.itemsize < 4:
            exact, size = self.weight.constant, change.constant.norm()
            if size > 0 and (exact.to(self.dtype) - exact).norm() > _UPDATE_TOLERANCE * size:
                raise NoMatch(f"rounding to {self.dtype} would lose the update of the weight")

    def _on_axis(self, vector: Value, axis: int) -> Any:
        return self.op.reshape(vector, [-1 if dim == axis else 1 for dim in range(len(self.shape))])

    def _reshaped(self, value: Value, shape: Sequence[int]) -> Any:
        return value if value.shape == tuple(shape) else self.op.reshape(value, shape)

    def emit(self) -> Any:
        """Add the call with its new weights, and return it."""
        op, x, name = self.op, self.input, self.name
        refuse_before_step(op)
        weight, bias = (
            new if new is old else self._stored(new)
            for old, new in zip(self._given, (self.weight, self.bias), strict=True)
        )
        if name == "embedding":
            call = op.embedding(weight, x, **self.options)
        elif name == "bmm":
            call = op.bmm(x, op.expand(weight, [x.shape[0], *self.shape]))
        elif name not in _ROLES:
            call = getattr(op, name)(x, weight, bias, **self.options)
        elif bias is None:
            call = getattr(op, name)(x, weight)
        elif name == "matmul":
            call = op.linear(x, op.t(weight), bias)
        else:
            call = op.addmm(bias, x, weight)
        if self.reshaped is not None:
            _, *sizes = self._arguments(self.reshaped).values()
            is_flatten = name_of(self.reshaped.node) == "flatten"
            call = (op.flatten if is_flatten else op.view)(call, *sizes)
        return call + bias if name == "bmm" and bias is not None else call

    def _stored(self, value: Value) -> Value:
        """Return a new weight in the layer's dtype, unless it does not fit that."""
        if self.dtype.itemsize < 4:
            _check_range(value.constant, self.dtype, self.axis if value is self.weight else None)
            value = self.op.to(value, self.dtype)
        if value.node.op.startswith("call"):
            self.op.language.expect_folded(value.node, self.op.root.node)
        return value


def example_of(value: Any) -> Any:
    """Return a tensor with the dtype and shape of a constant, or None for anything else."""
    if not isinstance(value, Value) or not value.is_constant:
        return None
    example = value.constant if value.type is None else value.type
    is_plain = isinstance(example, torch.Tensor) and example.layout is torch.strided
    return example if is_plain and all(type(size) is int for size in example.shape) else None


def _check_range(exact: torch.Tensor, dtype: torch.dtype, axis: int | None) -> None:
    """Decline if values overflow a dtype, or if all those of a channel are subnormal in it."""
    limits, sizes = torch.finfo(dtype), exact.abs().nan_to_num(0, 0)
    if sizes.max() > limits.max:
        raise NoMatch(f"the merged weights would overflow {dtype}")
    if axis is not None:
        largest = sizes.movedim(axis, 0).flatten(1).amax(1)
        if ((largest > 0) & (largest < limits.smallest_normal * math.sqrt(limits.eps))).any():
            raise NoMatch(f"the merged weights would underflow {dtype}")


def _refuse_quantized(op: Any, weight: Value) -> None:
    """Decline a weight that is stored in few bits, or is rounded as if it were."""
    nodes = sources_of(weight.node, limit=_DEQUANTIZING_NODES)
    leaves = [node for node in nodes if not node.op.startswith("call")]
    lifted = op.language.dialect.lifted or ()
    if not all(op.language.is_constant(node) or node in lifted for node in leaves):
        return
    stored = [op.language.type_of(node) for node in leaves]
    is_small = any(x is not None and (x.is_quantized or may_be_quantized(x)) for x in stored)
    if is_small or any("quantize" in str(node.target) for node in nodes if node not in leaves):
        raise NoMatch("the layer's weights are quantized")
