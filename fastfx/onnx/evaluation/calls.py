"""Run an operator on constants: by its kernel, or by the body of the function that it calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from operator import getitem
from typing import Any

import numpy as np

from fastfx.ir.node import Node
from fastfx.onnx import kernels
from fastfx.onnx.evaluation.lazy import bytes_of
from fastfx.onnx.evaluation.rounding import Approximate, rounding_test, with_errors
from fastfx.onnx.io.reader import MAX_NESTING
from fastfx.onnx.kernels import Declined
from fastfx.onnx.kernels.registry import Container
from fastfx.onnx.model.effects import effect_of
from fastfx.onnx.model.model import Model, Scope
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.model.weights import LARGE, Weight, value_of

#: The bytes by which a value that is only passed on may exceed the weights.
WORK_LIMIT = 1 << 26
MAX_MULTIPLY_ADDS = 1 << 35
#: The most nodes that one call of a function may run, those of the functions it calls included.
MAX_FUNCTION_NODES = 10_000

# These move their first input's elements about, and can fail only on its shape.
_REARRANGE = frozenset(("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"))
_MEASURE = frozenset(("Shape", "Size"))
_READY = (np.ndarray, type(None), Container)


class KernelCall:
    """A standard operator's kernel, bound to its attributes."""

    def __init__(self, operator: Operator) -> None:
        kernel = kernels.find(operator.op_type, operator.opset or 0)
        if kernel is None:
            raise Declined(f"there is no kernel for {operator.op_type}")
        if not operator.present:
            raise Declined("it has no outputs")
        self._kernel, self._attributes = kernel, operator.values()
        self._op_type, self._outputs = operator.op_type, len(operator.present)
        self._single = operator.single
        self._rounds = rounding_test(operator.op_type)

    def estimate(self, inputs: Sequence[Any]) -> int:
        """Return the bytes that evaluating would allocate, or 0 if it cannot blow up."""
        if self._kernel.size is None or self._scales_weight(inputs):
            return 0
        size, work = self._kernel.estimate(_arrays(inputs), self._attributes)
        if work > MAX_MULTIPLY_ADDS:
            raise Declined(f"it takes more than {MAX_MULTIPLY_ADDS:,} multiply-adds")
        return size

    def evaluate(self, *inputs: Any) -> Any:
        """Return the output, or a tuple of them if the node has several."""
        if self._single and inputs and type(inputs[0]) is Weight:
            if self._op_type in _REARRANGE:
                others = _arrays(inputs[1:])
                return inputs[0].rearranged(lambda array: self.evaluate(array, *others))
            if self._scales_weight(inputs):
                return inputs[0].scaled(self.evaluate, inputs[1])
            if self._op_type in _MEASURE:
                inputs = (inputs[0].outline, *inputs[1:])
        arrays = _arrays(inputs)
        results = self._run(arrays)
        if (arrays is not inputs and Approximate in map(type, inputs)) or self._rounds(results[0]):
            results = with_errors(self._op_type, self._run, inputs, arrays, results)
        return results[0] if self._single else results

    def evaluate_within_limit(self, *inputs: Any) -> Any:
        """Evaluate on values that the fold does not size up itself, or raise Declined."""
        size = self.estimate(inputs)
        if size > WORK_LIMIT and size > WORK_LIMIT + 4 * bytes_of(inputs):
            raise Declined(f"it would take {size:,} bytes")
        return self.evaluate(*inputs)

    def _scales_weight(self, inputs: Sequence[Any]) -> bool:
        """Tell whether this multiplies or divides a float weight by a few numbers."""
        if self._op_type not in ("Div", "Mul") or tuple(map(type, inputs)) != (Weight, np.ndarray):
            return False
        outline, factors = inputs[0].outline, inputs[1]
        sizes = zip(factors.shape[::-1], outline.shape[::-1], strict=False)
        fits = factors.ndim <= outline.ndim and all(size in (1, whole) for size, whole in sizes)
        is_float = factors.dtype == outline.dtype and factors.dtype in (np.float32, np.float64)
        is_plain = self._single and not self._attributes
        return is_plain and fits and is_float and factors.nbytes < LARGE

    def _run(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return self._kernel.run(arrays, self._attributes, self._outputs)


def _arrays(values: Sequence[Any]) -> Sequence[Any]:
    """Return values as kernels take them: the same sequence, if they all are arrays."""
    for value in values:
        if type(value) is not np.ndarray:
            return [x if type(x) in _READY else x.array() for x in values]
    return values


class Functions:
    """Evaluates calls of a model's functions, for as long as its graph does not change."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._lengths: dict[Scope, int | None] = {}

    @cached_property
    def _members(self) -> dict[Scope, list[Node]]:
        return self._model.members()

    def can_evaluate(self, function: Scope) -> bool:
        """Tell whether a function comes down to a bounded number of pure kernels."""
        return self._length(function, 0) is not None

    def _length(self, function: Scope, depth: int) -> int | None:
        if function not in self._lengths and depth < MAX_NESTING:
            self._lengths[function] = None  # This is what a recursive call finds.
            total = 0
            for node in self._members[function]:
                steps = self._steps(node, depth)
                if steps is None or (total := total + steps) > MAX_FUNCTION_NODES:
                    return None
            self._lengths[function] = total + 1
        return self._lengths.get(function)

    def _steps(self, node: Node, depth: int) -> int | None:
        operator = node.target
        if type(operator) is not Operator or operator.standard == "Constant":
            return 1
        if operator.function is not None:
            return None if operator.scopes else self._length(operator.function, depth + 1)
        return None if operator.standard == "Dropout" or effect_of(operator).unfoldable else 1

    def evaluate(self, call: Operator, *inputs: Any) -> Any:
        """Return what a call of a function that `can_evaluate` gives."""
        function = call.function
        assert function is not None
        if len(inputs) > len(function.inputs) or len(call.present) > len(function.outputs):
            raise Declined("it has more inputs or outputs than its function")
        attributes = {item.name: item for item in (*function.defaults, *call.attributes)}
        room = WORK_LIMIT + 4 * bytes_of(inputs)
        values: dict[Node | None, Any] = dict.fromkeys((None, *function.inputs))
        values.update(zip(function.inputs, inputs, strict=False))
        for node in self._members[function]:
            if node.op == "get_attr":
                values[node] = value_of(self._model.constants[node.target])
            elif node.target is getitem:
                values[node] = values[node.args[0]][node.args[1]]
            else:
                arguments = [values[value] for value in node.args]
                values[node] = self._run(node.target.bound(attributes), arguments, room)
        results = tuple(values[value] for value in function.end.args)
        return results[0] if call.single else results[: len(call.present)]

    def _run(self, operator: Operator, inputs: list[Any], room: int) -> Any:
        if operator.function is not None:
            return self.evaluate(operator, *inputs)
        if (constant := operator.constant_value()) is not None:
            return value_of(constant)
        call = KernelCall(operator)
        if (size := call.estimate(inputs)) > room:
            raise Declined(f"a value inside its function would take {size:,} bytes")
        return call.evaluate(*inputs)
