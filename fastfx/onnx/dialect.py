"""The ONNX dialect: what the shared passes ask about a `Model`'s graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from operator import getitem
from typing import Any

import numpy as np

from fastfx.ir.node import Node
from fastfx.onnx.effects import TRAINING_DROPOUT, effect_of
from fastfx.onnx.evaluation import Functions, KernelCall
from fastfx.onnx.kernels import Declined
from fastfx.onnx.model import Model, scope_end
from fastfx.onnx.operators import Operator
from fastfx.onnx.shapes import Dimensions
from fastfx.onnx.tensor import Tensor
from fastfx.onnx.value_types import TensorType
from fastfx.onnx.weights import Store, Weight, value_of
from fastfx.passes.dialect import PURE, Dialect, Effect

_SCOPE_END = Effect(stays=True, unfoldable="it marks the outputs of a graph")
_OUTPUT = Effect(infers=True)  # One of several: it may be a size split off a shape.


class OnnxDialect(Dialect):
    """Answers for one pass over a model, given the `types` that are known of its values.

    Values are arrays, `Weight`s, or the `Tensor`s that `hold` made. No node writes to one.
    """

    outputs_escape = False

    def __init__(self, model: Model, store: Store, types: Mapping[Node, TensorType]) -> None:
        self._model, self._store = model, store
        self._dimensions = Dimensions(model, types)
        self._functions = Functions(model)
        self._kernel_calls: dict[Operator, KernelCall] = {}

    def target_effect(self, op: str, target: Any) -> Effect | None:
        if type(target) is not Operator:
            return _SCOPE_END if target is scope_end else _OUTPUT if target is getitem else PURE
        if target.function and not target.scopes and self._functions.can_evaluate(target.function):
            return PURE
        return None if target.standard == "Dropout" else effect_of(target)

    def node_effect(self, node: Node) -> Effect:
        """Only a Dropout is asked about: its third input says whether it trains."""
        if len(node.args) > 2 and node.args[2] is not None:
            training = self._model.small_value(node.args[2])
            if training is None or training.any():
                return TRAINING_DROPOUT
        return effect_of(node.target)

    def load(self, node: Node) -> Any:
        tensor = self._model.constants[node.target]
        try:
            return value_of(tensor)
        except Declined:
            return tensor  # Each node that reads it fails again, and so has the reason.

    def function(self, op: str, target: Any) -> Callable[..., Any]:
        if target is getitem:
            return getitem
        if target.function:
            return partial(self._functions.evaluate, target)
        return self._kernel_call(target).evaluate

    def estimate(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        return self._kernel_call(node.target).estimate(args)

    def explain(self, error: Exception) -> str:
        return str(error) if isinstance(error, Declined) else super().explain(error)

    def infer(self, node: Node) -> Any:
        return self._dimensions.infer(node)

    def observe(self, node: Node, value: Any) -> None:
        self._dimensions.observe(node, value)

    def size(self, value: Any) -> int | None:
        if type(value) is np.ndarray:
            if value.dtype.hasobject:
                return sum(map(len, value.flat)) + 2 * value.size
            return value.nbytes
        return value.nbytes if type(value) in (Weight, Tensor) else None

    def source_size(self, node: Node) -> int:
        return self._model.constants[node.target].nbytes

    def hold(self, node: Node, value: Any) -> Tensor:
        return self._store.keep(value)

    def _kernel_call(self, operator: Operator) -> KernelCall:
        call = self._kernel_calls.get(operator)
        if call is None:
            call = self._kernel_calls[operator] = KernelCall(operator)
        return call
