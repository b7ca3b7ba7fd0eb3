"""`CapabilityBasedPartitioner`, without a set of descendants for each node."""

import copy
import logging
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes.infra import partitioner as upstream

from fastfx.analysis.users import Users
from fastfx.torch.dropin.passes.partitioning import ContestedItemError, propose
from fastfx.torch.dropin.passes.reachability import Descendants, viewed_graph
from fastfx.torch.dropin.passes.snapshots import snapshot
from fastfx.torch.upstream.originals import Guard, original

_MODULE = "torch.fx.passes.infra.partitioner"
_VIEW = original(f"{_MODULE}:_DependencyViewer.__init__")
_PROPOSE = original(f"{_MODULE}:CapabilityBasedPartitioner.propose_partitions")
_PLAIN_VIEWER = Guard(f"{_MODULE}:_DependencyViewer.downstreams_of")
_PLAIN_SUPPORT = Guard(f"{_MODULE}:CapabilityBasedPartitioner._is_node_supported")

_GETITEM = "_operator.getitem"
_NEVER_COMPUTE = (_GETITEM, "torch.ops.aten.view")


def view_dependencies(self: Any, graph_module: GraphModule) -> None:
    users = snapshot(graph_module)
    if users is not None and users.ordered:
        self.downstreams = Descendants(users)
    else:
        _VIEW(self, graph_module)


def propose_partitions(self: Any) -> list[upstream.Partition]:
    users = _viewed_graph(self)
    if users is None or upstream.logger.isEnabledFor(logging.DEBUG):
        return _PROPOSE(self)
    supported = _ask_support(self, users.nodes)
    if _viewed_graph(self) is users:
        try:
            return _partitions(self, users, supported)
        except ContestedItemError:
            raise  # PyTorch would move the node to and fro for ever.
        except Exception:
            pass  # PyTorch may overlook a cycle, say, or a target has no name.
    return _hand_over(self, dict(zip(users.nodes, supported, strict=True)))


def _viewed_graph(partitioner: Any) -> Users | None:
    users = viewed_graph(partitioner)
    return (
        users if users is not None and _PLAIN_VIEWER.holds(partitioner.dependency_viewer) else None
    )


def _ask_support(partitioner: Any, nodes: list[Node]) -> bytes:
    """Ask about each node, from the last to the first. The answers are in graph order."""
    if not _PLAIN_SUPPORT.holds(partitioner):
        return bytes([bool(partitioner._is_node_supported(node)) for node in nodes[::-1]])[::-1]
    answers = bytearray()
    children = getattr(partitioner.graph_module, "_modules", ())
    submodules: dict[str, Any] = {}
    sizes = None
    for node in nodes[::-1]:
        # Listing the submodules for each node would be quadratic, so one list serves until the
        # callback adds or removes an entry.
        if sizes != (len(submodules), len(children)):
            submodules = dict(partitioner.graph_module.named_modules())
            sizes = (len(submodules), len(children))
        answers.append(bool(partitioner.operator_support.is_node_supported(submodules, node)))
    return bytes(answers)[::-1]


def _function_names(nodes: list[Any]) -> list[str | None]:
    """The qualified name of what each node calls, or None if it does not call a function."""
    targets = {id(node.target): node.target for node in nodes if node.op == "call_function"}
    names = {key: upstream._get_qualified_name(target) for key, target in targets.items()}
    return [names[id(node.target)] if node.op == "call_function" else None for node in nodes]


def _partitions(partitioner: Any, users: Users, supported: bytes) -> list[upstream.Partition]:
    names = _function_names(users.nodes)
    is_item = bytes([name == _GETITEM for name in names])
    proposed = propose(users, supported, is_item, not partitioner.skip_horizontal_fusion)
    if not partitioner.allows_single_node_partition:
        idle = {*_NEVER_COMPUTE, *partitioner.non_compute_ops}
        favoured = partitioner.allowed_single_node_partition_ops
        weights = {name: (name not in idle) + (name in favoured) for name in set(names) if name}
        weight = {
            node: weights[name] if name else 0
            for node, name in zip(users.nodes, names, strict=True)
        }
        proposed = {
            key: nodes for key, nodes in proposed.items() if sum(map(weight.__getitem__, nodes)) > 1
        }
    partitions = [upstream.Partition(id=key) for key in proposed]
    for partition, nodes in zip(partitions, proposed.values(), strict=True):
        partition.nodes = nodes
    return partitions


def _hand_over(partitioner: Any, answers: dict[Node, int]) -> list[upstream.Partition]:
    """Run PyTorch's own method without asking about any node a second time."""

    def is_supported(node: Node) -> Any:
        return answers[node] if node in answers else partitioner._is_node_supported(node)

    stock = copy.copy(partitioner)
    stock._is_node_supported = is_supported
    return _PROPOSE(stock)
