"""`fuse_by_partitions`, with one search for cycles instead of one for each partition."""

import copy
from collections.abc import Collection
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.passes import tools_common
from torch.fx.passes.utils import fuser_utils as upstream

from fastfx.analysis.users import Users
from fastfx.ir.memory import Bulk
from fastfx.torch.dropin.passes.bulk import up_to_date
from fastfx.torch.dropin.passes.partitioning import can_fuse
from fastfx.torch.dropin.passes.snapshots import snapshot
from fastfx.torch.upstream.originals import Guard, original
from fastfx.torch.upstream.recognition import variant

_MODULE = "torch.fx.passes.utils.fuser_utils"
_FUSE = original(f"{_MODULE}:fuse_by_partitions")
_INLINED = ("erase_nodes", "fuse_as_graphmodule", "topo_sort", "validate_partition")
_PLAIN = Guard(*(f"{_MODULE}:{name}" for name in _INLINED))

# Before 2.14 a placeholder is made just before its first user.
_INPUTS_COME_FIRST = variant(f"{_MODULE}:fuse_as_graphmodule") >= (2, 14)


def fuse_by_partitions(
    gm: GraphModule, partitions: list[dict[Node, Any]], prefix: str, always_return_tuple: bool
) -> GraphModule:
    users = snapshot(gm)
    if not (
        users is not None
        and _PLAIN.holds(gm)
        and gm.graph.owning_module is gm
        and type(partitions) is list
        and all(type(partition) in (dict, list) and partition for partition in partitions)
        and users.mirrors_inputs()
        and can_fuse(users, partitions)
    ):
        return _FUSE(gm, partitions, prefix, always_return_tuple)
    with Bulk():
        submodules = [
            _fuse(gm, users, list(partition), prefix + str(number), always_return_tuple)
            for number, partition in enumerate(partitions)
        ]
        with up_to_date(submodules):
            tools_common.stable_topological_sort(gm)
    gm.graph.lint()
    return gm


def _fuse(
    gm: GraphModule, before: Users, nodes: list[Node], name: str, as_tuple: bool
) -> GraphModule:
    """Replace the nodes of one partition with a call to a new submodule, and return that."""
    members = set(nodes)
    sources = _read_before_made(nodes)
    if not members.isdisjoint(sources):
        nodes = upstream.topo_sort(nodes)
        sources = _read_before_made(nodes)

    graph = Graph()
    copies = _Copies(graph)
    if _INPUTS_COME_FIRST:
        if all(source.op == "placeholder" for source in sources):
            sources.sort(key=before.position)
        for source in sources:
            copies.add_input(source)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    inputs = tuple([node for node in copies if node not in members])
    outputs = tuple([node for node in nodes if not members.issuperset(node.users)])
    results = tuple([copies[node] for node in outputs])
    graph.output(results if as_tuple or len(results) != 1 else results[0])

    submodule, _ = upstream.lift_subgraph_as_module(gm, graph, comp_name="", class_name=name)
    upstream.insert_subgm(gm, submodule, inputs, outputs, nodes[-1])
    erase = gm.graph.erase_node
    for node in reversed(nodes):
        erase(node)
    return submodule


def _read_before_made(nodes: Collection[Node]) -> list[Node]:
    """Return what `nodes` use that is not among the earlier of them, in the order of first use."""
    made: set[Node] = set()
    sources: dict[Node, None] = {}
    for node in nodes:
        for source in node.all_input_nodes:
            if source not in made:
                sources[source] = None
        made.add(node)
    return list(sources)


class _Copies(dict[Node, Node]):
    """The nodes of a new graph, by their originals. One that was not copied becomes an input."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def add_input(self, source: Node) -> Node:
        self[source] = placeholder = self.graph.placeholder(source.name, type_expr=source.type)
        placeholder.meta = copy.copy(source.meta)
        return placeholder

    __missing__ = add_input
