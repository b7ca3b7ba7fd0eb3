"""The ONNX dialect: what the shared passes ask about a `Model`'s graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

import numpy as np

from fastfx.analysis.dialect import PURE, Dialect, Effect
from fastfx.analysis.python_effects import words
from fastfx.ir.node import Node
from fastfx.onnx.dialect.approximations import Approximations
from fastfx.onnx.evaluation.calls import Functions, KernelCall
from fastfx.onnx.evaluation.rounding import Approximate
from fastfx.onnx.kernels import Declined
from fastfx.onnx.kernels.registry import Container
from fastfx.onnx.model.effects import TRAINING_DROPOUT, effect_of
from fastfx.onnx.model.model import Model, scope_end
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.model.tensor import StoredTensor
from fastfx.onnx.model.weights import Store, value_of

#: Why a node is kept that the user named. It stays even if nothing uses it.
SKIPPED = "it is skipped on request"

_SCOPE_END = Effect(stays=True, unfoldable="it marks the outputs of a graph")

# Merging two outputs takes an Identity, which older opsets lack for sequences and optionals.
_CONTAINERS = words("""
    Optional OptionalGetElement SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
    SplitToSequence
""")
_IDENTITY_OF_CONTAINERS = 16


class OnnxDialect(Dialect):
    """Says what a model's nodes may do, for the passes that merge, prune and rewrite.

    Args:
        kept: The nodes that must stay as they are, each with its reason.
    """

    outputs_escape = False

    def __init__(self, model: Model, kept: Mapping[Node, str] | None = None) -> None:
        self._model, self._kept = model, kept or {}
        self._kept_targets = {node.target for node in self._kept}
        self._functions = Functions(model)

    def target_effect(self, op: str, target: Any) -> Effect | None:
        if type(target) is not Operator:
            return _SCOPE_END if target is scope_end else PURE
        if target in self._kept_targets or target.standard == "Dropout":
            return None
        return self._operator_effect(target)

    def node_effect(self, node: Node) -> Effect:
        if node in self._kept:
            return Effect(stays=True, unfoldable=self._kept[node])
        if node.target.standard == "Dropout" and node.args[2:] and node.args[2] is not None:
            training = self._model.small_value(node.args[2])
            if training is None or training.any():
                return TRAINING_DROPOUT
        return self._operator_effect(node.target)

    def _operator_effect(self, operator: Operator) -> Effect:
        if operator.standard in _CONTAINERS and (operator.opset or 0) < _IDENTITY_OF_CONTAINERS:
            return Effect(stays=True)
        return self._own_effect(operator)

    def _own_effect(self, operator: Operator) -> Effect:
        function = operator.function
        if function and not operator.scopes and self._functions.can_evaluate(function):
            return PURE
        return effect_of(operator)


class FoldingDialect(OnnxDialect):
    """Also evaluates nodes and stores their values, for one `FoldPlan`.

    A value is an array, a `Weight`, an `Approximate` or a `Container`. No node writes to one.
    """

    def __init__(self, model: Model, kept: Mapping[Node, str], store: Store) -> None:
        super().__init__(model, kept)
        self.approximations = Approximations(model)
        self._store = store
        self._kernel_calls: dict[Operator, KernelCall] = {}

    # A fold merges nothing, so what only must not be merged may go if it is unused.

    def node_effect(self, node: Node) -> Effect:
        effect = super().node_effect(node)
        if self._kept.get(node, SKIPPED) == SKIPPED or node.target.standard == "Dropout":
            return effect
        return replace(effect, stays=self._own_effect(node.target).stays)

    def _operator_effect(self, operator: Operator) -> Effect:
        return self._own_effect(operator)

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

    def observe(self, node: Node, value: Any) -> None:
        self.approximations.observe(node, value)

    def size(self, value: Any) -> int | None:
        if type(value) is np.ndarray:
            if value.dtype.hasobject:
                return sum(map(len, value.flat)) + 2 * value.size
            return value.nbytes
        return None if type(value) in (tuple, Container) else value.nbytes

    def source_size(self, node: Node) -> int:
        return self._model.constants[node.target].nbytes

    def hold(self, node: Node, value: Any) -> StoredTensor:
        if type(value) is Approximate:
            self.approximations.hold(node, value)
            value = value.array()
        return value if type(value) is StoredTensor else self._store.keep(value)

    def _kernel_call(self, operator: Operator) -> KernelCall:
        call = self._kernel_calls.get(operator)
        if call is None:
            call = self._kernel_calls[operator] = KernelCall(operator)
        return call
