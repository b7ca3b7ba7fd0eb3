"""Folding inside the graphs that a graph calls: nested GraphModules, and `no_grad` regions.

Such a call is inlined, so that one fold sees all writes and sizes. Afterwards the call is restored,
with a new body of the nodes that are left, which takes its constants as arguments.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.wrap import wrap_with_set_grad_enabled

from fastfx.ir.graph import Graph
from fastfx.ir.node import Node, map_arg
from fastfx.torch.dialect.dialect import COMPUTED, runs_its_graph
from fastfx.torch.dialect.effects.functions import end_of_scope
from fastfx.torch.dialect.effects.modules import is_intercepted
from fastfx.torch.pipeline.bodies import FoldedBody
from fastfx.torch.pipeline.working import WorkingGraph

_NAMING = ("get_attr", "call_module")
_GRAD_SWITCHES = (wrap_with_set_grad_enabled, torch._C._set_grad_enabled)


@dataclass
class _NestedCall:
    """One call of a nested graph.

    Attributes:
        path: The target that names `module` on the root.
        operands: The call's argument for each placeholder of the body.
        inner: The calls in the body that are inlined too.
        end: The name of the node that stands for the call while it is inlined.
        members: The names that the body's own nodes have while it is inlined, in order.
    """

    call: fx.Node
    path: str
    module: fx.GraphModule
    operands: dict[fx.Node, fx.Node]
    inner: list[_NestedCall] = field(default_factory=list)
    end: str = ""
    members: list[str] = field(default_factory=list)

    @property
    def is_region(self) -> bool:
        """Whether it is a `no_grad` region, whose call has `False` and its body before operands."""
        return self.call.op == "call_function"


class InlinedCalls:
    """Inlines the calls that read both constants and inputs. One on constants alone folds whole."""

    def __init__(self, work: WorkingGraph, *, enabled: bool) -> None:
        self._work, self._dialect = work, work.dialect
        self._scopes: list[_NestedCall] = []
        self._without_grad: set[str] = set()
        graph = work.graph
        if enabled and isinstance(graph, fx.Graph) and self._may_nest(graph):
            inputs = set(graph.find_nodes(op="placeholder")).difference(work.dialect.lifted or ())
            self._scopes, _ = self._survey(graph, "", inputs)
        if self._scopes:
            work.make_editable()
            copies = dict(zip(graph.nodes, work.graph.nodes, strict=True))
            for scope in self._scopes:
                self._inline(scope, copies, without_grad=False)

    def is_without_grad(self, node: Any) -> bool:
        """Tell whether a node, or its copy in another graph, came from a `no_grad` region."""
        return node.name in self._without_grad

    def passes_gradients(self, source: Any) -> bool:
        """Tell whether anything outside a `no_grad` region reads a source of the working graph."""
        readers = [source] if source.op == "call_module" else source.users
        return not self._without_grad or any(n.name not in self._without_grad for n in readers)

    def rewrite_inside(self, *steps: Callable[[WorkingGraph], object]) -> None:
        """Run steps that add and remove nodes, but move none across a change of mode."""
        if not self._scopes:
            return
        graph, starts, open_scopes = self._work.graph, {}, []
        nodes = {node.name: node for node in graph.nodes}
        for scope, first in _first_members(self._scopes):
            with graph.inserting_before(nodes[first]):
                starts[graph.call_function(torch._C._set_grad_enabled, (False,))] = scope
        for step in steps:
            step(self._work)
        for node in graph.nodes:
            if node in starts:
                open_scopes.append(starts[node])
                starts[node].members = []
                starts[node].module = self._dialect.attribute(starts[node].path)
                graph.erase_node(node)
                continue
            if open_scopes and node.name == open_scopes[-1].end:
                open_scopes.pop()
            if open_scopes:
                open_scopes[-1].members.append(node.name)

    def restore(self, folded: Graph, stored: Collection[str]) -> dict[Node, FoldedBody]:
        """Restore the calls in the folded graph, whose constants are the `stored` nodes.

        Return the new bodies, by the node whose target should now lead to each.
        """
        if not self._scopes:
            return {}
        nodes = {node.name: node for node in folded.nodes}
        for name in stored:
            del nodes[name]
        return dict(_restore(scope, nodes) for scope in self._scopes)

    def _may_nest(self, graph: fx.Graph) -> bool:
        modules = [self._dialect.attribute(n.target) for n in graph.find_nodes(op="call_module")]
        return any(isinstance(module, fx.GraphModule) for module in modules) or bool(
            graph.find_nodes(op="call_function", target=wrap_with_set_grad_enabled)
        )

    def _survey(
        self, graph: fx.Graph, prefix: str, varying: set[fx.Node]
    ) -> tuple[list[_NestedCall], bool]:
        """Return the calls worth inlining, and whether the graph computes any constant."""
        scopes, has_constants, private = [], False, _private_targets(graph)
        for node in graph.nodes:
            if not node.op.startswith("call"):
                continue
            if varying.isdisjoint(node.all_input_nodes):
                has_constants = True
                continue
            varying.add(node)
            if scope := self._scope_of(node, prefix, private):
                inputs = {inside for inside, given in scope.operands.items() if given in varying}
                scope.inner, is_worthwhile = self._survey(
                    scope.module.graph, f"{scope.path}.", inputs
                )
                if is_worthwhile or self._work.options.rules:
                    self._dialect.rely_on_module(scope.module)
                    scopes.append(scope)
        return scopes, has_constants or bool(scopes)

    def _scope_of(self, call: Any, prefix: str, private: set[str]) -> _NestedCall | None:
        """Describe a node's call of a graph, or return None if no new graph can stand in for it."""
        holder, args = call, call.args
        if call.target is wrap_with_set_grad_enabled and len(args) > 1 and args[0] is False:
            holder, args = args[1], args[2:]
            if getattr(holder, "op", None) != "get_attr" or len(holder.users) > 1:
                return None
        elif call.op != "call_module":
            return None
        path = prefix + holder.target
        module = self._dialect.attribute(path)
        if holder.target not in private or not self._is_replaceable(module, path):
            return None
        operands = _bind(module.graph, args, call.kwargs)
        if operands is None or self._work.skips(call):
            return None
        return _NestedCall(call, path, module, operands)

    def _is_replaceable(self, module: Any, path: str) -> bool:
        return (
            isinstance(module, fx.GraphModule)
            and runs_its_graph(module)
            and not is_intercepted(module)
            and type(module.graph._codegen) is fx.graph.CodeGen
            and len(module.graph.find_nodes(op="output")) == 1
            and all(
                self._dialect.attribute(f"{path}.{target}") is not COMPUTED
                for target in _targets(module.graph)
            )
        )

    def _inline(self, scope: _NestedCall, outside: dict[Any, Any], *, without_grad: bool) -> None:
        """Copy a body into the working graph. `outside` maps the caller's nodes to their copies."""
        call = outside[scope.call]
        without_grad |= scope.is_region and not _switches_grad_mode(scope.module)
        copies = {inside: outside[given] for inside, given in scope.operands.items()}
        with self._work.graph.inserting_before(call):
            result = self._work.graph.graph_copy(scope.module.graph, copies)
        members = {copy: node for node, copy in copies.items() if node not in scope.operands}
        self._work.originals |= members
        for node in members:
            if node.op in _NAMING:
                node.target = f"{scope.path}.{node.target}"
        scope.end, scope.members = call.name, [node.name for node in members]
        if without_grad:
            self._without_grad.update(scope.members)
        call.args = (result, call.args[1]) if scope.is_region else (result,)
        call.op, call.target, call.kwargs = "call_function", end_of_scope, {}
        for inner in scope.inner:
            self._inline(inner, copies, without_grad=without_grad)


def _first_members(scopes: list[_NestedCall]) -> Iterator[tuple[_NestedCall, str]]:
    """Yield each scope, outer ones first, with the name of the node at which it starts."""
    for scope in scopes:
        inner = list(_first_members(scope.inner))
        first = scope.members[0] if scope.members else scope.end
        yield scope, inner[0][1] if inner and inner[0][0].end == first else first
        yield from inner


def _restore(scope: _NestedCall, nodes: dict[str, Node]) -> tuple[Node, FoldedBody]:
    """Move a scope's nodes to a new body. Return the node that names the body, and the body."""
    replaced = [_restore(inner, nodes) for inner in scope.inner]
    call, members = nodes[scope.end], [nodes[name] for name in scope.members if name in nodes]
    result, holder = call.args[0], call.args[1] if scope.is_region else call
    inside = {*members, holder}
    read = (source for node in (*members, call) for source in node.all_input_nodes)
    operands = [node for node in dict.fromkeys(read) if node not in inside]

    graph, copies = Graph(), {}
    for node in operands:
        copies[node] = graph.placeholder(node.name)
        copies[node].target = copies[node].name
        copies[node].meta = {"val": node.meta["val"]} if "val" in node.meta else {}
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op in _NAMING:
            copies[node].target = node.target.removeprefix(f"{scope.path}.")
    graph.output(map_arg(result, copies.__getitem__))

    if scope.is_region:
        call.target, call.args = wrap_with_set_grad_enabled, (False, holder, *operands)
    else:
        call.op, call.target, call.args = "call_module", scope.path, tuple(operands)
    for node in reversed(members):
        node.graph.erase_node(node)
    return holder, FoldedBody(graph, scope.module, {copies[n].target: body for n, body in replaced})


def _switches_grad_mode(module: fx.GraphModule) -> bool:
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return any(g.find_nodes(op="call_function", target=f) for g in graphs for f in _GRAD_SWITCHES)


def _bind(body: fx.Graph, args: Any, kwargs: Any) -> dict[fx.Node, fx.Node] | None:
    """Return the node that a call passes for each placeholder, or None if one has no node."""
    placeholders = body.find_nodes(op="placeholder")
    given = [*args, *(kwargs.get(node.target) for node in placeholders[len(args) :])]
    if len(args) + len(kwargs) != len(placeholders) or any("*" in n.target for n in placeholders):
        return None
    if not all(isinstance(value, fx.Node) for value in given):
        return None
    return dict(zip(placeholders, given, strict=True))


def _targets(graph: fx.Graph) -> list[str]:
    return [node.target for op in _NAMING for node in graph.find_nodes(op=op, sort=False)]


def _private_targets(graph: fx.Graph) -> set[str]:
    """Return the targets that no other node reads, as a whole, in part or as part of a parent."""
    paths = [list(accumulate(target.split("."), "{}.{}".format)) for target in _targets(graph)]
    passing = Counter(step for path in paths for step in path)
    whole = {path[-1] for path in paths}
    return {path[-1] for path in paths if passing[path[-1]] == 1 and whole.isdisjoint(path[:-1])}
