"""What the built-in rules share: declaring a rule, and reading values and the calls behind them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from fastfx.ir.node import Node
from fastfx.onnx.kernels import dtypes
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.rules.kinds import LAYOUTS
from fastfx.onnx.shapes.sizes import Size
from fastfx.rewrite import Rule, Value, either
from fastfx.rewrite.language import Schema

#: The `op` of a pattern or a replacement, whose attributes are the operators.
Op = Any
Shape = tuple[Size, ...]

#: The most elements that a rule reads of a constant, to decide whether it applies.
MAX_READ = 1 << 16

_KEEP_FILL = LAYOUTS | {"Expand", "Gather", "Slice", "Split", "Tile"}
_MAX_DEPTH = 8


def rule(
    pattern: Callable[..., Any], *, exact: bool, shared: bool = False
) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of the decorated replacement, under its name. Returning None changes nothing."""
    return lambda function: Rule(
        pattern, function, name=function.__name__, exact=exact, shared=shared
    )


def any_of(op: Op, op_types: Iterable[str], *inputs: Any, **attributes: Any) -> Any:
    """Return a pattern for a call of any of some operators."""
    return either(*(getattr(op, name)(*inputs, **attributes) for name in sorted(op_types)))


class Call(NamedTuple):
    """The node that computes a value, for rules that follow a chain of any length."""

    value: Value
    op_type: str
    inputs: Sequence[Any]
    schema: Schema

    def get(self, name: str) -> Any:
        """Return an input or an attribute, whichever it is in this opset, or else its default."""
        schema = self.schema
        if name in schema.inputs[: len(self.inputs)]:
            return self.inputs[schema.inputs.index(name)]
        return schema.attributes.get(name, schema.defaults.get(name))

    def repeat(self, op: Op, *inputs: Any) -> Any:
        """Emit the same operator, with other values for its first inputs."""
        return op[self.value.node.target](*inputs, *self.inputs[len(inputs) :])


def producer(op: Op, value: Value, op_types: Collection[str] | None = None) -> Call | None:
    """Return the call that gives a value, if a rule may replace it along with the root."""
    node, language = value.node, op.language
    target = node.target
    if type(target) is not Operator or (op_types is not None and target.standard not in op_types):
        return None
    schema = language.schema(node.op, target)
    if schema is None or language.is_pinned(node):
        return None
    if language.scope(node) is not language.scope(op.root.node):
        return None
    return Call(value, target.standard, op.value_of(node.args), schema)


def root_call(op: Op) -> Call:
    """Return the call that a pattern's result has matched."""
    call = producer(op, op.root)
    assert call is not None
    return call


def op_type_of(node: Node) -> str:
    """Return the standard operator that a node calls, or ""."""
    return node.target.standard if type(node.target) is Operator else ""


def has_one_use(value: Value) -> bool:
    """Tell whether exactly one node reads a value."""
    return len(value.node.users) == 1


def opset_of(op: Op) -> int:
    """Return the opset that is in force at the root."""
    return int(op.language.model.origins[op.root.node].scope.opset)


def integers(argument: Value | Sequence[int] | None) -> list[int] | None:
    """Return the integers of an attribute or a small input, if all are known."""
    if isinstance(argument, Value):
        known: list[int] | None = argument.type.facts.integers()
        return known
    return None if argument is None else list(argument)


def axes_of(argument: Value | Sequence[int] | None, rank: int | None) -> list[int] | None:
    """Return some axes as counted from the front, if they are known and distinct."""
    axes = integers(argument)
    if axes is None or not all(a >= 0 if rank is None else -rank <= a < rank for a in axes):
        return None
    axes = [axis + rank if rank and axis < 0 else axis for axis in axes]
    return axes if len(set(axes)) == len(axes) else None


def axis_of(axis: int | None, rank: int | None) -> int | None:
    """Return one axis as counted from the front, if that is known."""
    axes = None if axis is None else axes_of([axis], rank)
    return axes[0] if axes else None


def static_size(shape: Sequence[Size] | None) -> int | None:
    """Return the number of elements, if it is fixed."""
    known = [size for size in shape or () if isinstance(size, int)]
    return math.prod(known) if shape is not None and len(known) == len(shape) else None


def small_array(value: Value) -> Array | None:
    """Return a constant that is cheap to read."""
    size = static_size(value.shape) if value.is_constant else None
    array: Array | None = value.constant if size is not None and size <= MAX_READ else None
    return array


def fill_value(op: Op, value: Value) -> Array | None:
    """Return the number that all of a value's elements equal to the bit, as an array of rank 0."""
    node = value.node
    for _ in range(_MAX_DEPTH):
        if node.target is not getitem and op_type_of(node) not in _KEEP_FILL:
            break
        node = node.args[0]
    if node.op != "get_attr" and op_type_of(node) != "ConstantOfShape":
        node = value.node
    value = op.value_of(node)
    call = producer(op, value, ("ConstantOfShape",))
    if call is None:
        array = small_array(value)
    else:
        array = np.zeros((), np.float32) if call.get("value") is None else call.get("value")
    if array is None or not array.size or array.dtype.hasobject:
        return None
    first = array.reshape(-1)[:1]
    return first.reshape(()) if array.tobytes() == first.tobytes() * array.size else None


def is_scalar(value: Value, rank: int | None) -> bool:
    """Tell whether a value is one constant number, which adds no axis to a tensor of some rank."""
    return (
        value.is_constant
        and static_size(value.shape) == 1
        and len(value.shape or ()) <= (rank or 0)
    )


def broadcasts_into(small: Shape | None, shape: Shape | None) -> bool:
    """Tell whether broadcasting `shape` with `small` is known to leave it as it is."""
    if small is None or len(small) > len(shape or ()):
        return False
    return all(a == 1 or a == b for a, b in zip(small[::-1], (shape or ())[::-1], strict=False))


def is_float(value: Value) -> bool:
    """Tell whether a value is known to hold floats of 16 bits or more."""
    dtype = value.dtype
    return dtype is not None and (dtype.kind == "f" or dtypes.is_bfloat16(dtype))


def is_half(value: Value) -> bool:
    """Tell whether a value holds float16 or bfloat16."""
    return is_float(value) and value.dtype.itemsize == 2
