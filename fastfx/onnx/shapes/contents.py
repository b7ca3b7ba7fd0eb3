"""Follow symbolic sizes through the small tensors in which a model computes its shapes.

Such a tensor is an array of dtype object, whose elements are numbers and `Symbolic`s.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fastfx.analysis.python_effects import words
from fastfx.ir.node import Node
from fastfx.onnx import kernels
from fastfx.onnx.kernels import dtypes
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.shapes import sizes
from fastfx.onnx.shapes.facts import (
    BOOL,
    DOUBLE,
    EXACT_IN_FLOAT,
    FLOAT,
    INT32,
    INT64,
    Facts,
    Unknown,
)
from fastfx.onnx.shapes.operators.sequences import items_of
from fastfx.onnx.shapes.sizes import Size, Symbolic, at_least, high, low

_INTEGERS = (INT32, INT64, BOOL)
_FOLLOWED = (*_INTEGERS, FLOAT, DOUBLE)

#: These read no element of their input.
MEASURES = words("SequenceLength Shape Size")
# These only move elements, so their kernels work on symbols too.
_MOVES = words("Concat Expand Flatten Gather Reshape Slice Split Squeeze Tile Transpose Unsqueeze")


def _decided(is_true: bool, is_false: bool) -> int | None:
    return 1 if is_true else 0 if is_false else None


def _less(a: Size, b: Size) -> int | None:
    return _decided(at_least(b, a + 1), at_least(a, b))


def _remainder(a: Size, b: Size) -> Size | None:
    if low(a) < 0 or low(b) <= 0:  # Only here do Mod's two forms agree.
        return None
    return sizes.remainder(a, b)


# Each takes integers or booleans, and gives None where the result is unknown.
_ELEMENTWISE: dict[str, Callable[..., Size | None]] = {
    "Abs": lambda a: sizes.maximum(a, -a),
    "Add": operator.add,
    "And": lambda a, b: b if a == 1 else a if b == 1 else _decided(False, 0 in (a, b)),
    "Div": lambda a, b: None if b == 0 else sizes.divide(a, b),
    "Equal": lambda a, b: _decided(a == b, 1 in (_less(a, b), _less(b, a))),
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
    "Less": _less,
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "Max": lambda *operands: reduce(sizes.maximum, operands),
    "Min": lambda *operands: reduce(sizes.minimum, operands),
    "Mod": _remainder,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": lambda a, b: b if a == 0 else a if b == 0 else _decided(1 in (a, b), False),
    "Sub": operator.sub,
    "Where": lambda test, a, b: a if test == 1 or a == b else b if test == 0 else None,
}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}

#: The operators through which sizes are followed.
CARRIERS = frozenset((*MEASURES, *_MOVES, *_ELEMENTWISE, *_REDUCTIONS, "Cast", "CastLike"))


def symbolic_outputs(
    node: Node,
    call: Operator,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    outputs: Sequence[Facts],
) -> list[Array]:
    """Return the elements of the outputs of one of the `CARRIERS`, or raise Unknown."""
    kind = call.standard
    # A Concat puts constant sizes beside one that the model is given.
    is_source = kind in MEASURES or (kind == "Concat" and outputs[0].element_type in _INTEGERS)
    if not (is_source or any(x is not None and x.symbolic is not None for x in inputs)):
        raise Unknown
    if not all(y.element_type in _FOLLOWED and y.is_small for y in outputs):
        raise Unknown
    if kind in _MOVES:
        return _moved(node, call, inputs, attributes)
    (output,) = outputs
    values = _computed(node, kind, inputs, attributes, output)
    checked = [_checked(node, value, output.element_type) for value in values]
    return [np.array(checked, object).reshape(output.static_dims)]


def _moved(
    node: Node, call: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> list[Array]:
    count = len(inputs) if call.standard == "Concat" else 1
    kernel = kernels.find(call.standard, call.opset or 0)
    if kernel is None or not all(x is None or x.constant for x in inputs[count:]):
        raise Unknown
    arrays = [_objects(node, x) for x in inputs[:count]]
    for x in inputs[count:]:
        if x is not None and x.elements is None:
            raise Unknown
        arrays.append(x and x.elements)
    return list(kernel.run(arrays, attributes, len(call.present)))


def _computed(
    node: Node, kind: str, inputs: Sequence[Any], attributes: Mapping[str, Any], output: Facts
) -> Sequence[Any]:
    first: Facts = inputs[0]
    if kind == "Shape":
        return first.dims[attributes.get("start") : attributes.get("end")]
    if kind in MEASURES:
        return [sizes.product(first.dims) if kind == "Size" else len(items_of(first))]
    if kind.startswith("Cast"):
        source, target = first.element_type, output.element_type
        return [_cast(x, source, target) for x in _objects(node, first).flat]
    if not all(x is None or x.element_type in _INTEGERS for x in inputs):
        raise Unknown
    if kind in _ELEMENTWISE:
        operands = np.broadcast_arrays(*[_objects(node, x) for x in inputs])
        return list(map(_ELEMENTWISE[kind], *[x.ravel().tolist() for x in operands]))
    if math.prod(output.static_dims) != 1:
        raise Unknown
    return [reduce(_ELEMENTWISE[_REDUCTIONS[kind]], _objects(node, first).ravel().tolist())]


def _objects(node: Node, x: Facts) -> Array:
    """Return a small tensor's elements as objects, with a new symbol for each unknown one."""
    if not x.is_small:
        raise Unknown
    if (elements := x.elements) is not None:
        return elements.astype(object)
    symbols = [_checked(node, None, x.element_type) for _ in range(math.prod(x.static_dims))]
    return np.array(symbols, object).reshape(x.static_dims)


def _cast(value: Any, source: int, target: int) -> Any:
    if source == target:
        return value
    if source not in _INTEGERS:
        return None
    if target == BOOL:
        return _decided(low(value) > 0 or high(value) < 0, value == 0)
    if target in _INTEGERS:
        return None if target == INT32 and low(value) < -(2**31) else value + 0
    if isinstance(value, Symbolic):  # An unknown float is a symbol with no lower bound.
        return value if value.low >= 0 else None
    return float(value) if abs(value) <= EXACT_IN_FLOAT else None


def _checked(node: Node, value: Any, element_type: int) -> Any:
    """Return a value, or a new symbol if it is unknown or may have overflowed its type."""
    if element_type == BOOL:
        return sizes.unknown(node, high=1) if value is None else value
    if value is not None and element_type in _INTEGERS:
        # Sizes are taken to be far from the type's limit, unless a huge constant went into them.
        limit = 2**31 if element_type == INT32 else 2**63
        if isinstance(value, Symbolic):
            fits = max(map(abs, value.terms.values())) < math.isqrt(limit)
        else:
            fits = -limit <= value < limit
        value = value if fits else None
    return sizes.unknown(node, low=-math.inf) if value is None else value


def constant_array(elements: Array, element_type: int) -> Array | None:
    """Return some elements as a tensor of their type, or None if they hold a symbol."""
    if any(isinstance(value, Symbolic) for value in elements.flat):
        return None
    return elements.astype(dtypes.to_numpy(element_type))
