"""Folding inside the graphs that a graph calls: nested GraphModules, and `no_grad` regions.

Such a call is *opened*. The nodes of its body join the caller's graph, so one fold sees all writes
and sizes. Closing the folded graph makes a new body of the nodes that are left, which takes its
constants as arguments.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.wrap import wrap_with_set_grad_enabled

from fastfx.ir.graph import Graph
from fastfx.ir.node import Node, map_arg
from fastfx.passes.folding import Folding
from fastfx.torch.bodies import Body
from fastfx.torch.convert import from_fx, to_fx
from fastfx.torch.dialect import COMPUTED, TorchDialect, runs_its_graph
from fastfx.torch.effects.functions import end_of_scope
from fastfx.torch.effects.modules import is_intercepted
from fastfx.torch.options import Options

_NAMING = ("get_attr", "call_module")
_GRAD_SWITCHES = (wrap_with_set_grad_enabled, torch._C._set_grad_enabled)


@dataclass
class _Scope:
    """One call of a nested graph.

    Attributes:
        path: The target that names `module` on the root.
        operands: The call's argument for each placeholder of the body.
        inner: The calls in the body that are opened too.
        end: The name of the node that stands for the call while it is open.
        members: The names that the body's own nodes have while it is open, in order.
    """

    call: fx.Node
    path: str
    module: fx.GraphModule
    operands: dict[fx.Node, fx.Node]
    inner: list[_Scope] = field(default_factory=list)
    end: str = ""
    members: list[str] = field(default_factory=list)

    @property
    def is_region(self) -> bool:
        """A region's call has `False` and the node that reads the body before its operands."""
        return self.call.op == "call_function"


class Scopes:
    """Opens the calls that read both constants and inputs. One on constants alone folds whole.

    `weights` are the placeholders that are no inputs.

    Attributes:
        graph: The graph to fold. It is the given one if no call is opened, and otherwise a copy.
        count: How many bodies `close` gives.
        skipped: The names of the original nodes for which `skip` has been true.
    """

    def __init__(
        self,
        graph: Any,
        dialect: TorchDialect,
        options: Options,
        weights: Collection[fx.Node] = (),
    ) -> None:
        self.graph = graph
        self.skipped: set[str] = set()
        self._dialect, self._options = dialect, options
        self._originals: dict[fx.Node, fx.Node] = {}
        self._scopes: list[_Scope] = []
        self._without_grad: set[str] = set()
        if isinstance(graph, fx.Graph) and self._may_nest(graph):
            inputs = set(graph.find_nodes(op="placeholder")).difference(weights)
            self._scopes, _ = self._survey(graph, "", inputs)
        self.count = len(self._scopes)
        if self._scopes:
            self.graph = to_fx(from_fx(graph))
            copies = dict(zip(graph.nodes, self.graph.nodes, strict=True))
            self._originals = {copy: node for node, copy in copies.items()}
            for scope in self._scopes:
                self._open(scope, copies, without_grad=False)

    def fold(self, **settings: Any) -> Folding:
        """Fold `graph`. The user's `skip` sees the nodes of the user's own graphs."""
        options = replace(self._options, skip=self._options.skip and self._skips)
        return options.fold(self.graph, self._dialect, **settings)

    def passes_gradients(self, source: Any) -> bool:
        """Tell whether anything outside a `no_grad` region reads a source of `graph`."""
        readers = [source] if source.op == "call_module" else source.users
        return not self._without_grad or any(n.name not in self._without_grad for n in readers)

    def close(self, folded: Graph, stored: Collection[str]) -> dict[Node, Body]:
        """Restore the calls in a folded copy of `graph`, whose constants are the `stored` nodes.

        Return the new bodies, by the node whose target should now lead to each.
        """
        if not self._scopes:
            return {}
        nodes = {node.name: node for node in folded.nodes}
        for name in stored:
            del nodes[name]
        return dict(_close(scope, nodes) for scope in self._scopes)

    def _skips(self, node: Any) -> bool:
        node = self._originals.get(node, node)
        if self._options.skip is None or not self._options.skip(node):
            return False
        self.skipped.add(node.name)
        return True

    def _may_nest(self, graph: fx.Graph) -> bool:
        modules = [self._dialect.attribute(n.target) for n in graph.find_nodes(op="call_module")]
        return any(isinstance(module, fx.GraphModule) for module in modules) or bool(
            graph.find_nodes(op="call_function", target=wrap_with_set_grad_enabled)
        )

    def _survey(
        self, graph: fx.Graph, prefix: str, varying: set[fx.Node]
    ) -> tuple[list[_Scope], bool]:
        """Return the calls worth opening, and whether the graph computes any constant."""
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
                if is_worthwhile:
                    self._dialect.rely_on_module(scope.module)
                    scopes.append(scope)
        return scopes, has_constants or bool(scopes)

    def _scope_of(self, call: Any, prefix: str, private: set[str]) -> _Scope | None:
        """Return None unless the node calls a graph for which a new one can stand in."""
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
        if operands is None or self._skips(call):
            return None
        return _Scope(call, path, module, operands)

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

    def _open(self, scope: _Scope, outside: dict[Any, Any], *, without_grad: bool) -> None:
        """`outside` maps the nodes of the calling graph to their copies in `graph`."""
        call = outside[scope.call]
        without_grad |= scope.is_region and not _switches_grad_mode(scope.module)
        copies = {inside: outside[given] for inside, given in scope.operands.items()}
        with self.graph.inserting_before(call):
            result = self.graph.graph_copy(scope.module.graph, copies)
        members = {copy: node for node, copy in copies.items() if node not in scope.operands}
        self._originals |= members
        for node in members:
            if node.op in _NAMING:
                node.target = f"{scope.path}.{node.target}"
        scope.end, scope.members = call.name, [node.name for node in members]
        if without_grad:
            self._without_grad.update(scope.members)
        call.args = (result, call.args[1]) if scope.is_region else (result,)
        call.op, call.target, call.kwargs = "call_function", end_of_scope, {}
        for inner in scope.inner:
            self._open(inner, copies, without_grad=without_grad)


def _close(scope: _Scope, nodes: dict[str, Node]) -> tuple[Node, Body]:
    """Move a scope's nodes to a new body. Return the node that names the body, and the body."""
    replaced = [_close(inner, nodes) for inner in scope.inner]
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
    return holder, Body(graph, scope.module, {copies[n].target: body for n, body in replaced})


def _switches_grad_mode(module: fx.GraphModule) -> bool:
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return any(g.find_nodes(op="call_function", target=f) for g in graphs for f in _GRAD_SWITCHES)


def _bind(body: fx.Graph, args: Any, kwargs: Any) -> dict[fx.Node, fx.Node] | None:
    """Return None unless the call passes one node for each placeholder."""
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
