"""Find what folds on types and shapes alone: sizes, the conditions of Ifs, the types of CastLikes.

One `Inference` answers all of it. It follows a decided If into its branch and evaluates constants
as it needs them, so each node is visited once, however the three depend on each other.
"""

from __future__ import annotations

from collections.abc import Iterator
from operator import getitem

from fastfx.analysis.python_effects import words
from fastfx.ir.node import Node
from fastfx.onnx import kernels
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model.effects import CONTROL_FLOW
from fastfx.onnx.model.model import Model, Scope
from fastfx.onnx.model.operators import Attribute, Operator
from fastfx.onnx.shapes.contents import CARRIERS, MEASURES
from fastfx.onnx.shapes.inference import Inference
from fastfx.onnx.shapes.sizes import blame

# The contents of an input decide the shapes of their results.
_SHAPED_BY_DATA = words("""
    CenterCropPad ConstantOfShape Expand OneHot Pad Range Reshape Resize Slice Split SplitToSequence
    Squeeze Tile TopK Unsqueeze Upsample
""")


class ShapePlan:
    """What the shapes of a model decide. The graph is left as it is.

    Attributes:
        branches: The branch that each decided If takes.
        values: The value of each node that is constant because of static sizes.
        casts: The Cast that each CastLike of a known type comes down to.
        kept: The nodes that must not fold, each with its reason.
    """

    def __init__(self, model: Model, inference: Inference) -> None:
        self._model, self._inference = model, inference
        self.branches: dict[Node, Scope] = {}
        self.values: dict[Node, Array] = {}
        self.casts: dict[Node, Operator] = {}
        self.kept: dict[Node, str] = {}
        self._untaken: set[Scope] = set()

        candidates = model.calls(*CONTROL_FLOW, *MEASURES, *_SHAPED_BY_DATA, "CastLike")
        nodes = list(self._reachable(candidates))[::-1]
        self._find_values([node for node in nodes if node.target.standard in MEASURES])
        for node in nodes:
            if node.target.standard == "CastLike" and not inference.stays(node):
                self._find_cast(node)
        if any(map(_may_reveal_shapes, nodes)):
            self._find_invalid_nodes()
        self._keep_inputs_of_invalid_nodes()

    def _reachable(self, nodes: list[Node]) -> Iterator[Node]:
        """Decide the Ifs, and yield the nodes that lie in no untaken branch, last first."""
        untaken = self._untaken
        for node in reversed(nodes):  # An If comes after the nodes of its branches.
            operator = node.target
            if self._model.origins[node].scope.home() in untaken:
                untaken.update(operator.scopes)
                continue
            if operator.standard == "If" and (branch := self._inference.taken_branch(node)):
                self.branches[node] = branch
                untaken.update(scope for scope in operator.scopes if scope is not branch)
            yield node

    def _find_values(self, pending: list[Node]) -> None:
        """Follow partly known sizes from the nodes that measure to those that pick known ones."""
        seen = set(pending)
        while pending:
            node = pending.pop()
            facts = self._inference[node]
            if facts.constant and (elements := facts.elements) is not None:
                if not node.kwargs:  # An If gives way to its branch instead.
                    self.values[node] = elements
            elif facts.symbolic is not None or facts.items is not None:
                users = [user for user in self._readers(node) if user not in seen]
                seen.update(users)
                pending += users

    def _readers(self, node: Node) -> Iterator[Node]:
        """Yield the nodes that may run and pass a node's elements on."""
        for user in node.users:
            scope, target = self._model.origins[user].scope.home(), user.target
            if scope in self._untaken:
                continue
            if type(target) is Operator:
                if target.standard in CARRIERS or target.standard == "Identity":
                    yield user
            elif target is getitem:
                yield user
            else:  # The end of a scope, whose outputs are those of the If that takes it.
                yield from (owner for owner in user.users if owner in self.branches)

    def _find_cast(self, node: Node) -> None:
        operator = node.target
        if len(node.args) != 2 or None in node.args or not operator.single:
            return
        element_type = self._inference[node.args[1]].element_type
        if element_type and kernels.find("CastLike", operator.opset or 0):
            to = Attribute.of("to", element_type)
            self.casts[node] = Operator.new("Cast", operator.opset, *operator.attributes, to)

    def _find_invalid_nodes(self) -> None:
        origins = self._model.origins
        for node in self._model.graph.nodes:
            if type(node.target) is Operator and origins[node].scope.home() not in self._untaken:
                self._inference[node]  # which adds it to `invalid` if it cannot run

    def _keep_inputs_of_invalid_nodes(self) -> None:
        """Fold nothing that would show a loader that a node cannot run.

        Such a node does no harm in a branch that is never taken, until its shapes become static:
        onnxruntime and the checker then refuse the whole model.
        """
        model, seen = self._model, set()
        for invalid in self._inference.invalid:
            name = f"{invalid.target.label} {model.describe(invalid)!r}"
            reason = f"{name} cannot run on these shapes, and a loader would refuse the model"
            pending = invalid.all_input_nodes
            while pending:
                node = pending.pop()
                if node not in seen:
                    seen.add(node)
                    pending += node.all_input_nodes
                    if node.op == "placeholder" and model.origins[node].scope.parent:
                        pending += model.origins[node].scope.end.users  # which feed a body
                    if type(node.target) is Operator and self._tells_shapes(node):
                        self.kept[node] = reason
                    self.values.pop(node, None)
                    self.branches.pop(node, None)

    def _tells_shapes(self, node: Node) -> bool:
        if node in self.branches or node in self.values:
            return True
        facts = self._inference[node]
        return facts.constant and (facts.is_small or facts.items is not None)


def _may_reveal_shapes(node: Node) -> bool:
    """Tell whether folding a node's inputs can tell a loader a shape that it did not know."""
    if node.target.standard not in _SHAPED_BY_DATA:
        return bool(node.target.scopes)
    operands = node.args[node.target.standard not in ("ConstantOfShape", "Range") :]
    return any(value is not None and value.op == "call_function" for value in operands)


def explain_unknown_size(model: Model, inference: Inference, node: Node) -> dict[str, str] | None:
    """Say where knowledge of the shape that a node measures ended, and which option would help."""
    if not node.args or node.args[0] is None:
        return None
    measured, sizes = inference[node.args[0]], inference[node].sizes()
    symbol = blame(sizes or measured.shape or ())
    origin = symbol.origin if symbol is not None else measured.cause
    if origin is None:
        return None
    name = model.describe(origin)
    if symbol is not None and symbol.name is not None:
        reason = f"dimension {symbol.name!r} of input {name!r} is not fixed"
        return {"reason": reason, "option": f"--dim {symbol.name}=SIZE"}
    if origin in model.main.inputs:
        reason = f"the shape of input {name!r} is not fixed"
        return {"reason": reason, "option": f"--input-shape {name}:SIZES"}
    if type(origin.target) is Operator:
        return {"reason": f"the shape is unknown past {origin.target.label} {name!r}"}
    return {"reason": f"the shape of {name!r} may differ from one call or iteration to the next"}
