"""Find the values in which one rounding error can change a result by a whole step.

`Cast<int>(log(x) / a * b)` picks a bucket, and merging `a` and `b` would move its edges.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from fastfx.analysis.python_effects import words
from fastfx.ir.node import Node
from fastfx.onnx.model.model import Model, Scope
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.shapes.inference import Inference

_STEPS = words("""
    Cast CastLike Ceil Equal Floor Greater GreaterOrEqual Less LessOrEqual Mod QuantizeLinear Range
    Round Sign
""")
# They round the product of a size and a scale.
_RESIZES = words("Resize Upsample")
# Their own rounding differs between runtimes, so a model cannot rely on their inputs' last bits.
_LAYERS = words("""
    Attention BatchNormalization Conv ConvTranspose Einsum GRU Gemm GroupNormalization
    InstanceNormalization LSTM LayerNormalization LogSoftmax MatMul RMSNormalization RNN Softmax
""")
_FLOAT_TYPES = (1, 10, 11, 16)


class StepInputs:
    """The floats that reach a step function with no layer in between."""

    def __init__(self, model: Model, inference: Inference) -> None:
        self._model, self._inference = model, inference
        self._found: set[Node] = set()
        self._callers: dict[Scope, list[Node]] = defaultdict(list)
        for node in model.graph.nodes if model.functions else ():
            if type(node.target) is Operator and node.target.function:
                self._callers[node.target.function].append(node)
        for node in model.calls(*_STEPS, *_RESIZES):
            op_type = node.target.op_type
            if op_type in _RESIZES:
                self.add(filter(None, node.args[1:]))
            elif not op_type.startswith("Cast") or inference[node].element_type not in _FLOAT_TYPES:
                self.add(node.all_input_nodes)

    def __contains__(self, value: Node) -> bool:
        return value in self._found

    def add(self, values: Iterable[Node]) -> None:
        """Add some values, and those whose rounding errors they pass on."""
        pending = list(values)
        while pending:
            node = pending.pop()
            if node not in self._found and self._inference[node].element_type in (0, *_FLOAT_TYPES):
                self._found.add(node)
                pending += self._sources(node)

    def _sources(self, node: Node) -> list[Node]:
        if node.op == "placeholder":
            scope = self._model.origins[node].scope
            owners = scope.end.users if scope.parent else self._callers[scope]
            return [value for owner in owners for value in owner.all_input_nodes]
        if type(node.target) is not Operator:
            return node.all_input_nodes
        if node.target.function:
            return [*node.all_input_nodes, node.target.function.end]
        return [] if node.target.domain or node.target.op_type in _LAYERS else node.all_input_nodes
