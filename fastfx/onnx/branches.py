"""Replace each If whose condition is known by the branch that it takes."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count
from operator import getitem

from fastfx.ir.node import Node
from fastfx.onnx.model.model import Model, Scope
from fastfx.onnx.proto import fields as F
from fastfx.onnx.proto.wire import Message, field


def inline_branches(model: Model, taken: Mapping[Node, Scope]) -> None:
    """Put the given branch in place of each If, and erase the other."""
    gone: set[Node] = set()
    untaken: set[Scope] = set()
    for node, branch in taken.items():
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
    if taken:
        model.erase(gone, untaken)
        _rename_inlined_nodes(model)


def _rename_inlined_nodes(model: Model) -> None:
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
