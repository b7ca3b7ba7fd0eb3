"""`split_module`: a submodule for each partition, and a module that calls them in turn."""

import inspect
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy, map_arg

from fastfx.ir.flow import Flow
from fastfx.ir.memory import Bulk
from fastfx.torch.dropin.passes.bulk import up_to_date
from fastfx.torch.dropin.passes.split_assignment import Assignment
from fastfx.torch.dropin.passes.splitting import Cut, Piece, dependency_order, flat_name
from fastfx.torch.upstream.originals import Guard, original

_MODULE = "torch.fx.passes.split_module"
upstream: Any = sys.modules[_MODULE]
_PLAIN = Guard(f"{_MODULE}:Partition")


@dataclass(frozen=True)
class _Options:
    """The parameters of `split_module` that follow the callback."""

    qualname_map: dict[str, str] | None
    keep_original_order: bool | None
    keep_original_node_name: bool | None
    keep_original_input_name: bool
    partition_affix: str | None
    tuple_return: bool
    read_pytree_specs_in_partition: bool = False


def stand_in_for(name: str) -> Callable[..., GraphModule]:
    """The replacement for the function of that name, which does the work in this release."""
    theirs = original(f"{_MODULE}:{name}")

    def split_module(m: Any, root_m: Any, callback: Any, *args: Any, **kwargs: Any) -> GraphModule:
        options = _Options(*args, **kwargs)
        if (
            isinstance(getattr(m, "graph", None), Graph)
            and isinstance(options.partition_affix, str | None)
            and _PLAIN.holds(m)
            and not upstream.log.isEnabledFor(logging.DEBUG)
        ):
            assignment = Assignment(callback, options.partition_affix)
            if assignment.assign(m.graph):
                try:
                    with Bulk():
                        return _Splitter(m, assignment, options).split()
                except Exception:
                    pass  # The graph is as it was, and PyTorch has its own words for what is wrong.
            callback = assignment.replay()
        return theirs(m, root_m, callback, *args, **kwargs)

    return split_module


def _sources_of(node: Node) -> list[Node]:
    sources: list[Node] = []
    map_arg(node.args[0] if node.op == "output" else (node.args, node.kwargs), sources.append)
    return sources


def _with_meta_of(source: Node, node: Node) -> Node:
    node.meta = source.meta.copy()
    return node


class _Splitter:
    """Builds the submodules and the outer module, once each node has its piece."""

    def __init__(self, module: GraphModule, assignment: Assignment, options: _Options) -> None:
        self.module = module
        self.assignment = assignment
        self.options = options
        self.cut = Cut(Flow(module.graph), assignment.owners)
        self.symbol_sources: dict[Node, list[Node]] = {}
        self.outer = Graph()
        self.outer_nodes: dict[Node, Node] = {}
        self.outer_attributes: dict[str, Any] = {}

    def split(self) -> GraphModule:
        assignment, in_order = self.assignment, self.options.keep_original_order
        self.cut.connect(assignment.mode_switches, _sources_of, self.symbols_of)
        pieces = list(assignment.pieces.values())
        runnable = dependency_order(pieces)
        called = self.find_called_modules(pieces)
        entries, exits = self.find_borrowed_switches()

        for node in assignment.outside:
            if not in_order or (pieces and node.op == "placeholder"):
                self.add_outer_source(node)
        submodules = []
        for piece in pieces if in_order else runnable:
            submodule, inputs = self.build(piece, called[piece], entries[piece], exits[piece])
            self.call(piece, submodule, inputs)
            submodules.append(submodule)
        if in_order and not self.outer_nodes:
            for node in assignment.outside:
                self.add_outer_source(node)
        for node in assignment.outside:
            if node.op == "output":
                self.outer.output(map_arg(node.args[0], self.outer_nodes.__getitem__))

        with up_to_date(submodules):
            result = upstream._make_graph_module(self.outer_attributes, self.outer)
        result.meta["partition_names"] = {f"submod_{piece.name}" for piece in pieces}
        return result

    def attribute(self, node: Node) -> Any:
        return upstream._get_attr_from_qualname(self.module, node.target)

    def symbols_of(self, node: Node) -> list[Node]:
        """The nodes that define the symbols in the shape of a node's value."""
        value = node.meta.get("example_value")
        if value is None:
            return []
        if node not in self.symbol_sources:
            from torch.fx.experimental.symbolic_shapes import free_symbols

            symbols = sorted(free_symbols(value), key=str)
            self.symbol_sources[node] = [self.assignment.symbols[symbol] for symbol in symbols]
        return self.symbol_sources[node]

    def find_called_modules(self, pieces: list[Piece]) -> dict[Piece, dict[str, Any]]:
        called: dict[Piece, dict[str, Any]] = {piece: {} for piece in pieces}
        for node, piece in self.assignment.module_calls:
            name = flat_name(node.target)
            called[piece][name] = self.attribute(node)
            if self.options.qualname_map is not None:
                self.options.qualname_map[f"submod_{piece.name}.{name}"] = node.target
        return called

    def find_borrowed_switches(self) -> tuple[dict[Piece, list[Node]], dict[Piece, list[Node]]]:
        """Return the modes that each piece must enter first, and those that it must leave last."""
        assignment = self.assignment
        entries: dict[Piece, list[Node]] = {piece: [] for piece in assignment.pieces.values()}
        exits: dict[Piece, list[Node]] = {piece: [] for piece in entries}
        for regions in (assignment.autocast_regions, assignment.grad_regions):
            for switch, numbers in regions.items():
                spanned = [assignment.pieces[str(number)] for number in sorted(numbers)]
                for piece in spanned[1:]:
                    entries[piece].append(switch)
                if regions is assignment.autocast_regions:
                    for piece in spanned[:-1]:
                        exits[piece].insert(0, switch)
        return entries, exits

    def is_read_inside(self, node: Node) -> bool:
        """Whether a piece reads this attribute itself, instead of being passed its value."""
        if node.op != "get_attr":
            return False
        if self.options.read_pytree_specs_in_partition:
            return upstream._is_read_in_partition(self.attribute(node), True)
        return isinstance(self.attribute(node), torch.nn.Module)

    def build(
        self, piece: Piece, called: dict[str, Any], entries: list[Node], exits: list[Node]
    ) -> tuple[GraphModule, list[Node]]:
        """A piece as a module, and the nodes whose values it takes."""
        options, graph = self.options, Graph()
        given: dict[Node, Node] = {}
        for node in entries:
            entry = graph.create_node(node.op, node.target, node.args, type_expr=node.type)
            given[node] = _with_meta_of(node, entry)
        read = {node: self.attribute(node) for node in piece.inputs if self.is_read_inside(node)}
        inputs = [node for node in piece.inputs if node not in read]
        for number, node in enumerate(inputs):
            name = node.name if options.keep_original_input_name else f"arg_{number}"
            given[node] = _with_meta_of(node, graph.placeholder(name, node.type))
        for node in read:
            given[node] = _with_meta_of(node, graph.create_node("get_attr", node.target))

        wanted = [*exits, *piece.outputs]
        copies = self.cut.copy(piece, graph, given, bool(options.keep_original_node_name), wanted)
        for entry, copy in zip(exits, copies, strict=False):
            node = self.assignment.autocast_exits[entry]
            _with_meta_of(
                node, graph.create_node(node.op, node.target, (copy,), None, None, node.type)
            )
        results = copies[len(exits) :]
        graph.output(results if options.tuple_return or len(results) != 1 else results[0])
        attributes = {node.target: value for node, value in read.items()} | called
        return upstream._make_graph_module(attributes, graph), inputs

    def add_outer_source(self, node: Any) -> None:
        """Repeat a placeholder or a get_attr in the outer graph. Other nodes come from pieces."""
        if node.op == "get_attr":
            copy = self.outer.get_attr(node.target)
            self.outer_attributes[node.target] = self.attribute(node)
        elif node.op == "placeholder":
            name = node.name if self.options.keep_original_node_name else node.target
            default = node.args[0] if node.args else inspect.Signature.empty
            copy = self.outer.placeholder(name, node.type, default)
        else:
            return
        self.outer_nodes[node] = _with_meta_of(node, copy)

    def call(self, piece: Piece, submodule: GraphModule, inputs: list[Node]) -> None:
        for node in inputs:
            if node not in self.outer_nodes:
                self.add_outer_source(node)
        name = f"submod_{piece.name}"
        self.outer_attributes[name] = submodule
        result = self.outer.call_module(name, tuple([self.outer_nodes[node] for node in inputs]))
        if len(piece.outputs) == 1 and not self.options.tuple_return:
            self.outer_nodes[next(iter(piece.outputs))] = result
        elif piece.outputs:
            # A proxy gives the new nodes the meta of whatever tracing is in progress.
            proxy: Any = Proxy(result)
            for index, node in enumerate(piece.outputs):
                self.outer_nodes[node] = proxy[index].node
