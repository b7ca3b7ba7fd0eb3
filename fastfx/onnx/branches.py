"""Replace each If on a constant by the branch that it takes."""

from __future__ import annotations

from itertools import count
from operator import getitem

from fastfx.ir.node import Node
from fastfx.onnx import fields as F
from fastfx.onnx import kernels
from fastfx.onnx.model import Model, Scope
from fastfx.onnx.wire import Message, field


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
        if node.target.single:
            node.replace_all_uses_with(branch.end.args[0])
        else:
            for output in [user for user in node.users if user.target is getitem]:
                output.replace_all_uses_with(branch.end.args[output.args[1]])
                gone.add(output)
        inlined += 1
    if inlined:
        model.erase(gone, untaken)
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


def rename_inlined_nodes(model: Model) -> None:
    """Give a new name to each node from a branch whose own is taken in the graph that it joined."""
    suffixes = count(1)
    for scope, nodes in model.members().items():
        taken = set()
        origins = [model.origins[node] for node in nodes if node.op == "call_function"]
        for origin in sorted(origins, key=lambda origin: origin.scope is not scope):
            rest = Message(origin.rest)
            name = own = rest.string(F.NODE_NAME)
            while name and name in taken and origin.scope is not scope:
                name = b"%s_%d" % (own, next(suffixes))
            if name != own:
                origin.rest = rest.without(F.NODE_NAME) + field(F.NODE_NAME, name)
            taken.add(name)
