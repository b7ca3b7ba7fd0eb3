"""Infer one node from the facts of its inputs: by its shape rule, and by its kernel if need be."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastfx.ir.node import Node
from fastfx.onnx import kernels
from fastfx.onnx.evaluation.calls import KernelCall
from fastfx.onnx.evaluation.lazy import LazyValue
from fastfx.onnx.kernels import Declined, dtypes
from fastfx.onnx.model.effects import effect_of
from fastfx.onnx.model.model import scope_end
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.model.weights import value_of
from fastfx.onnx.shapes import contents
from fastfx.onnx.shapes.facts import Facts, Shape, Unknown
from fastfx.onnx.shapes.operators.elementwise import broadcasting, unchanged
from fastfx.onnx.shapes.registry import SHAPE_RULES, Disputed, Inferred, require
from fastfx.onnx.shapes.sizes import Size, Symbolic, maximum, unknown

# What a rule raises for inputs of the wrong rank, and for a node that lacks an input or attribute.
_MISMATCHED = (Declined, IndexError, ValueError)
_NOT_COVERED = (Unknown, ArithmeticError, AttributeError, KeyError, TypeError)

_MAX_RANK = 64


class CallInference:
    """Infers the nodes of one operator that has no subgraph and calls no function."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._stored = operator.constant_value()
        self._folds = effect_of(operator).unfoldable is None
        is_known = kernels.OLDEST_OPSET <= (operator.opset or 0) <= kernels.NEWEST_OPSET
        self._rule = SHAPE_RULES.get(operator.label) if is_known or operator.domain else None
        self._attributes: dict[str, Any] = {}
        try:
            self._attributes = operator.values() if self._rule else {}
        except Declined:
            self._rule = None
        self._arguments = self._attributes
        #: The facts that some inputs' facts gave, where they hold for any node with such inputs.
        self.known: dict[tuple[Facts | None, ...], Facts] = {}
        if operator.standard == "Split":
            self._arguments = {**self._attributes, "outputs": len(operator.present)}

    def infer(self, node: Node, inputs: Sequence[Facts | None], invalid: list[Node]) -> Facts:
        """Return a node's facts. If its inputs do not fit it, add it to `invalid`."""
        if (tensor := self._stored) is not None:
            value = LazyValue(partial(value_of, tensor))
            return Facts(tensor.element_type, tensor.dims, value=value)
        if self._operator.standard == "CastLike" and len(inputs) == 2:
            inputs = [inputs[0], _constant_of_type(inputs[1])]
        outputs = self._outputs(node, inputs, invalid)
        is_constant = self._is_constant(inputs)
        kind = self._operator.standard
        carries_sizes = kind in (contents.MEASURES if is_constant else contents.CARRIERS)
        if carries_sizes and self._rule:
            with suppress(*_NOT_COVERED, *_MISMATCHED):
                self._follow_sizes(node, inputs, outputs)
        facts = outputs[0] if self._operator.single else Facts(items=tuple(outputs))
        if not is_constant:
            return self._shared(inputs, facts)
        if facts.constant:
            return facts
        value = LazyValue(self._evaluate, [None if x is None else x.value for x in inputs])
        if not all(y.is_static or y.items is not None for y in outputs):
            facts = _measured(facts, value.get())  # The data decides it, as for a NonZero.
        return facts.with_value(value)

    def _evaluate(self, *inputs: Any) -> Any:
        return self._kernel.evaluate_within_limit(*inputs)

    @cached_property
    def _kernel(self) -> KernelCall:
        return KernelCall(self._operator)

    def _shared(self, inputs: Sequence[Facts | None], facts: Facts) -> Facts:
        """Return an input's own facts if they say the same, so that a chain is inferred once."""
        if self._rule and self._rule.shapes in (unchanged, broadcasting) and facts.is_plain:
            for x in filter(None, inputs):
                if x.is_plain and (x.element_type, x.shape) == (facts.element_type, facts.shape):
                    return self.known.setdefault(tuple(inputs), x)
        return facts

    def _is_constant(self, inputs: Sequence[Facts | None]) -> bool:
        if not self._folds or not all(x is None or x.value is not None for x in inputs):
            return False
        return self._operator.standard != "Dropout" or len(inputs) < 3  # It may be training.

    def _outputs(
        self, node: Node, inputs: Sequence[Facts | None], invalid: list[Node]
    ) -> list[Facts]:
        count, rule = len(self._operator.present), self._rule
        if rule is None:
            return [Facts(cause=node) for _ in range(count)]
        cause = next((x.cause for x in inputs if x and x.cause), node)
        shapes: list[Shape | None] = []
        try:
            result = rule.shapes(*inputs, **self._arguments)
            if type(result) is Facts:
                return [result] * count
            for dims in result[:count] if type(result) is list else (result,):
                shapes.append(dims and _shape(dims, node, cause))
        except _MISMATCHED:
            invalid.append(node)
        except _NOT_COVERED:
            pass
        outputs = []
        for position in range(count):
            find_type = rule.types[min(position, len(rule.types) - 1)]
            shape = shapes[position] if position < len(shapes) else None
            element_type = find_type(inputs, self._attributes)
            outputs.append(Facts(element_type, shape, cause=cause if shape is None else None))
        return outputs

    def _follow_sizes(self, node: Node, inputs: Sequence[Any], outputs: Sequence[Facts]) -> None:
        found = contents.symbolic_outputs(node, self._operator, inputs, self._attributes, outputs)
        for output, elements in zip(outputs, found, strict=True):
            array = contents.constant_array(elements, output.element_type)
            if array is None:
                output.symbolic = elements
            else:
                output.value = LazyValue(array.view)


def _constant_of_type(x: Facts | None) -> Facts | None:
    """Stand in for an input of which only the element type is read."""
    if x is None or (dtype := dtypes.to_numpy(x.element_type)) is None:
        return x
    return Facts(x.element_type, (), value=LazyValue(partial(np.zeros, (), dtype)))


def _shape(dims: Inferred, node: Node, cause: Node) -> Shape | None:
    if len(dims) > _MAX_RANK:
        return None
    return tuple([_dimension(size, node, cause) for size in dims])


def _dimension(size: Size | Disputed | None, node: Node, cause: Node) -> Size:
    if isinstance(size, Disputed):
        size = size.size if _is_only_measured(node) else None
    if isinstance(size, Symbolic):
        return size if size.low >= 0 else maximum(size, 0)
    if type(size) is not int or size >= 2**63:
        return unknown(cause)
    require(size >= 0)
    return size


def _is_only_measured(node: Node) -> bool:
    return node.target.single and all(
        user.target is not scope_end and user.target.standard in contents.MEASURES
        for user in node.users
    )


def _measured(facts: Facts, value: Any) -> Facts:
    """Return the facts of a value that was computed, or the given ones if it has no shape."""
    if type(value) is tuple and facts.items is not None:
        return Facts(items=tuple(map(_measured, facts.items, value)))
    if type(value) is np.ndarray:
        return Facts(dtypes.to_onnx(value.dtype), value.shape)
    return facts
