"""Replace each If on a constant by the branch that it takes."""

from __future__ import annotations

from operator import getitem

from fastfx.ir.node import Node
from fastfx.onnx import kernels
from fastfx.onnx.model import Model, Scope


def inline_branches(model: Model) -> int:
    """Return how many If nodes went."""
    inlined = 0
    gone: set[Node] = set()
    untaken: set[Scope] = set()
    for node in model.calls("If"):
        branch = _taken_branch(model, node)
        if branch is None:
            continue
        # The branch's nodes already stand before the If: they only change scope.
        branch.inlined = True
        untaken.update(scope for scope in node.target.scopes if scope is not branch)
        gone.update((node, branch.end))
        if node.target.present == (True,):
            node.replace_all_uses_with(branch.end.args[0])
        else:
            for output in [user for user in node.users if user.target is getitem]:
                output.replace_all_uses_with(branch.end.args[output.args[1]])
                gone.add(output)
        inlined += 1
    if inlined:
        _erase(model, gone, untaken)
    return inlined


def _taken_branch(model: Model, node: Node) -> Scope | None:
    """Return the branch that a well-formed If is sure to take."""
    operator = node.target
    if len(node.args) != 1 or (operator.opset or 0) > kernels.NEWEST_OPSET:
        return None
    condition = model.small_value(node.args[0])
    if condition is None or condition.dtype != bool or condition.size != 1:
        return None
    attribute = operator.attribute("then_branch" if condition.item() else "else_branch")
    branch = attribute.parts[0][1] if attribute and len(attribute.parts) == 1 else None
    if not isinstance(branch, Scope) or branch.inputs or branch.pinned:
        return None
    return branch if len(branch.outputs) == len(operator.present) else None


def _erase(model: Model, gone: set[Node], untaken: set[Scope]) -> None:
    """Erase some nodes, and all that lie in some scopes at any depth."""
    for node in reversed(list(model.graph.nodes)[:-1]):
        scope: Scope | None = model.origins[node].scope
        while scope is not None and scope not in untaken:
            scope = scope.parent
        if node in gone or scope is not None:
            model.graph.erase_node(node)
