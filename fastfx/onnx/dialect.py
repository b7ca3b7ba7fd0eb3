"""The ONNX dialect: what the shared passes ask about a `Model`'s graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import numpy as np

from fastfx.ir.node import Node
from fastfx.onnx import kernels
from fastfx.onnx.effects import MEASURES, TRAINING_DROPOUT, effect_of
from fastfx.onnx.kernels import Declined
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model import Model, scope_end
from fastfx.onnx.operators import Operator
from fastfx.onnx.shapes import Dimensions
from fastfx.onnx.tensor import Tensor
from fastfx.onnx.weights import Store, Weight
from fastfx.passes.dialect import PURE, Dialect, Effect

#: The most multiply-adds that one node may take.
MAX_MULTIPLY_ADDS = 1 << 35

# These move their first input's elements about, and can fail only on its shape.
_REARRANGE = frozenset(("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"))

_SCOPE_END = Effect(stays=True, unfoldable="it marks the outputs of a graph")


class OnnxDialect(Dialect):
    """Values are arrays, `Weight`s, or the `Tensor`s that `hold` made. No node writes."""

    outputs_escape = False

    def __init__(self, model: Model, store: Store) -> None:
        self.model = model
        self.dimensions = Dimensions(model, {})
        self._store = store
        self._evaluators: dict[Operator, _Evaluator] = {}

    def target_effect(self, op: str, target: Any) -> Effect | None:
        if type(target) is Operator:
            return None if target.standard == "Dropout" else effect_of(target)
        return _SCOPE_END if target is scope_end else PURE

    def node_effect(self, node: Node) -> Effect:
        """Only a Dropout is asked about: its third input says whether it trains."""
        if len(node.args) > 2 and node.args[2] is not None:
            training = self.model.small_value(node.args[2])
            if training is None or training.any():
                return TRAINING_DROPOUT
        return effect_of(node.target)

    def load(self, node: Node) -> Any:
        tensor = self.model.constants[node.target]
        weight = Weight.of(tensor) if isinstance(tensor, Tensor) else None
        try:
            return tensor.array() if weight is None else weight
        except Declined:
            return tensor  # Each node that reads it fails again, and so has the reason.

    def function(self, op: str, target: Any) -> Callable[..., Any]:
        return getitem if target is getitem else self._evaluator(target).evaluate

    def estimate(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        return self._evaluator(node.target).estimate(args)

    def explain(self, error: Exception) -> str:
        return str(error) if isinstance(error, Declined) else super().explain(error)

    def infer(self, node: Node) -> Any:
        return self.dimensions.infer(node)

    def observe(self, node: Node, value: Any) -> None:
        self.dimensions.observe(node, value)

    def size(self, value: Any) -> int | None:
        if type(value) is np.ndarray:
            if value.dtype.hasobject:
                return sum(map(len, value.flat)) + 2 * value.size
            return value.nbytes
        if type(value) is Weight:
            return len(value)
        return value.nbytes if type(value) is Tensor else None

    def source_size(self, node: Node) -> int:
        return self.model.constants[node.target].nbytes

    def hold(self, node: Node, value: Any) -> Tensor:
        return self._store.keep(value)

    def _evaluator(self, operator: Operator) -> _Evaluator:
        evaluator = self._evaluators.get(operator)
        if evaluator is None:
            evaluator = self._evaluators[operator] = _Evaluator(operator)
        return evaluator


class _Evaluator:
    """An operator's kernel, bound to its attributes."""

    def __init__(self, operator: Operator) -> None:
        kernel = kernels.find(operator.op_type, operator.opset or 0)
        assert kernel is not None, "an operator without a kernel is unfoldable"
        self._kernel, self._attributes = kernel, operator.values()
        self._op_type, self._outputs = operator.op_type, len(operator.present)
        self._single = operator.present == (True,)

    def estimate(self, inputs: Sequence[Any]) -> int:
        size, work = self._kernel.estimate(_arrays(inputs), self._attributes)
        if work > MAX_MULTIPLY_ADDS:
            raise Declined(f"it takes more than {MAX_MULTIPLY_ADDS:,} multiply-adds")
        return size

    def evaluate(self, *inputs: Any) -> Any:
        if self._single and inputs and type(inputs[0]) is Weight:
            if self._op_type in _REARRANGE:
                others = _arrays(inputs[1:])
                return inputs[0].rearranged(lambda array: self.evaluate(array, *others))
            if self._op_type in MEASURES:
                inputs = (inputs[0].outline, *inputs[1:])
        results = self._kernel.run(_arrays(inputs), self._attributes, self._outputs)
        return results[0] if self._single else results


def _arrays(values: Sequence[Any]) -> Sequence[Array | None]:
    for value in values:
        if type(value) is not np.ndarray:
            return [v if v is None or type(v) is np.ndarray else v.array() for v in values]
    return values
