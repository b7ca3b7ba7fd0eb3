"""The calls that run nested graphs: which graphs, and on which operands."""

from __future__ import annotations

import operator
from typing import Any, Final

from torch import fx
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch._higher_order_ops.wrap import wrap_with_set_grad_enabled

from fastfx.torch.rules.language import TorchLanguage

#: The number of positional arguments of each. Its graphs are followed by lists of operands, and
#: the last list holds those that are the same each time that a graph runs.
CONTROL_FLOW: Final[dict[Any, int]] = {cond_op: 4, while_loop_op: 4, map_impl: 3, scan_op: 4}
#: These give a graph's results back to it.
LOOPS: Final = (while_loop_op, scan_op)
#: These pass their last list but one a row at a time.
BY_ROWS: Final = (map_impl, scan_op)


def control_flow_in(graph: Any) -> list[Any]:
    """Return the calls of `cond`, `while_loop`, `map` and `scan`."""
    return [
        call
        for target, count in CONTROL_FLOW.items()
        for call in graph.find_nodes(op="call_function", target=target)
        if len(call.args) == count and isinstance(call.args[-1], tuple | list)
    ]


def regions_in(graph: Any) -> list[Any]:
    """Return the calls that export makes of `no_grad` regions."""
    calls = graph.find_nodes(op="call_function", target=wrap_with_set_grad_enabled)
    return [call for call in calls if call.args[0] is False]


def bodies_of(call: Any, language: TorchLanguage) -> dict[Any, fx.GraphModule]:
    """Return the graphs that a call runs, by the node that names each."""
    named = [call] if call.op == "call_module" else call.all_input_nodes
    modules = {
        node: language.dialect.attribute(node.target)
        for node in named
        if node is call or node.op == "get_attr"
    }
    return {node: module for node, module in modules.items() if isinstance(module, fx.GraphModule)}


def operands_of(call: Any) -> list[Any]:
    """Return what a call passes for each placeholder of its graphs, whole or a row at a time."""
    if call.target is wrap_with_set_grad_enabled:
        return list(call.args[2:])
    return [operand for each in call.args if isinstance(each, tuple | list) for operand in each]


def invariants_of(call: Any) -> list[Any]:
    """Return the last operands, which its graphs get whole each time."""
    return list(call.args[2:] if call.target is wrap_with_set_grad_enabled else call.args[-1])


def set_invariants(call: Any, operands: list[Any]) -> None:
    """Replace what `invariants_of` returns."""
    if call.target is wrap_with_set_grad_enabled:
        call.args = (*call.args[:2], *operands)
    else:
        call.args = (*call.args[:-1], type(call.args[-1])(operands))


def separate_operands(language: TorchLanguage) -> None:
    """Copy each operand of control flow that has come to share memory with another.

    Merging equal nodes and removing copies can cause that, and PyTorch cannot trace such a call.
    """
    for call in control_flow_in(language.graph):
        effect = language.dialect.node_effect(call)
        if not effect.unknown and not effect.writes:
            seen: set[Any] = set()
            call.args = tuple(
                type(each)([_separated(operand, seen, call, language) for operand in each])
                if isinstance(each, tuple | list)
                else each
                for each in call.args
            )


def _separated(operand: Any, seen: set[Any], call: Any, language: TorchLanguage) -> Any:
    if type(operand) is not type(call) or language.type_of(operand) is None:
        return operand
    if (owner := _owner(operand, language)) not in seen:
        seen.add(owner)
        return operand
    with language.graph.inserting_before(call):
        return language.emit("clone", (operand,), {}, call)


def _owner(node: Any, language: TorchLanguage) -> Any:
    """Return the node that made the memory which a chain of views shows."""
    dialect = language.dialect
    while True:
        view = node.args[0] if node.target is operator.getitem else node
        if not view.op.startswith("call") or not view.args or type(view.args[0]) is not type(view):
            return node
        effect = dialect.target_effect(view.op, view.target) or dialect.node_effect(view)
        if effect.unknown or effect.joins or 0 not in effect.aliases or language.is_copy(view):
            return node
        node = view.args[0]
