"""What a shape rule is, the table of them, and what several rules share.

A rule is written like a kernel: it takes the `Facts` of the node's inputs by position, and the
node's attributes by keyword, so that an attribute which it does not list makes the shape unknown.
It returns the output's dimensions as a tuple, with None for one that is unknown, or a list of such
tuples for several outputs. It raises `Unknown` if it cannot tell, and `Invalid` if no runtime could
run the node.

Every rule is compared with onnxruntime in tests/onnx/shapes, and an operator without one ends what
is known.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from fastfx.onnx.kernels import Declined
from fastfx.onnx.shapes import sizes
from fastfx.onnx.shapes.facts import Facts, Shape, static
from fastfx.onnx.shapes.sizes import Size

Function = TypeVar("Function", bound=Callable[..., Any])
#: Finds an output's element type from the node's inputs and attributes.
TypeRule: TypeAlias = Callable[[Sequence[Facts | None], Mapping[str, Any]], int]


class Invalid(Declined):
    """A node's inputs do not fit its operator. Kernels' checks of axes raise the base class."""


class Disputed(NamedTuple):
    """A dimension that runtimes compute, and for which the onnx package infers another number.

    The checker and onnxruntime's loader go by that number, and would refuse a model in which the
    true one has been folded into a node that also reads the tensor.
    """

    size: Size


#: What a rule returns for one output.
Inferred: TypeAlias = tuple[Size | Disputed | None, ...]


class ShapeRule(NamedTuple):
    """`types` has a rule for each output. The last one serves all that follow."""

    shapes: Callable[..., Any]
    types: tuple[TypeRule, ...]


#: By `Operator.label`.
SHAPE_RULES: dict[str, ShapeRule] = {}


def like(position: int, default: int = 0) -> TypeRule:
    """The element type of an input, or `default` if that is omitted."""

    def find(inputs: Sequence[Facts | None], attributes: Mapping[str, Any]) -> int:
        given = inputs[position] if position < len(inputs) else None
        return default if given is None else given.element_type

    return find


def fixed(element_type: int) -> TypeRule:
    """An element type that the operator prescribes."""
    return lambda inputs, attributes: element_type


def named_by(attribute: str, otherwise: TypeRule) -> TypeRule:
    """The element type that an attribute names, if the node has it."""

    def find(inputs: Sequence[Facts | None], attributes: Mapping[str, Any]) -> int:
        named = attributes.get(attribute)
        return named if type(named) is int and named > 0 else otherwise(inputs, attributes)

    return find


def shape_rule(names: str, *types: TypeRule, domain: str = "") -> Callable[[Function], Function]:
    """Register a function for some operators. By default, outputs have the first input's type."""

    def register(function: Function) -> Function:
        for name in names.split():
            SHAPE_RULES[f"{domain}::{name}" if domain else name] = ShapeRule(
                function, types or (like(0),)
            )
        return function

    return register


def require(condition: object) -> None:
    """Raise Invalid unless a condition holds."""
    if not condition:
        raise Invalid


def same(a: Size, b: Size) -> Size:
    """Return the better known of two sizes that an operator needs to be equal."""
    if isinstance(b, int):
        require(a == b or not isinstance(a, int))
        return b
    return a


def broadcast(first: Shape, *others: Shape) -> Shape:
    """Return the shape to which some shapes broadcast."""
    for other in others:
        if other != first and other:
            rank = max(len(first), len(other))
            left, right = ((1,) * (rank - len(shape)) + shape for shape in (first, other))
            first = tuple(map(_broadcast_sizes, left, right))
    return first


def _broadcast_sizes(a: Size, b: Size) -> Size:
    require(a == b or 1 in (a, b) or not (isinstance(a, int) and isinstance(b, int)))
    return sizes.broadcast(a, b)


def given(tensor: Facts | None, attribute: Sequence[int] | None) -> Sequence[int] | None:
    """Return a list that is an input in later opsets and an attribute in earlier ones."""
    return attribute if tensor is None else static(tensor.listed)


def replaced(shape: Sequence[Size], axis: int, *new: Size | None) -> Inferred:
    """Return a shape with one axis replaced by any number of others."""
    require(-len(shape) <= axis < len(shape))
    axis %= len(shape)
    return (*shape[:axis], *new, *shape[axis + 1 :])
