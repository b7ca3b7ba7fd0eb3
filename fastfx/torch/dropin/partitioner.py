"""`CapabilityBasedPartitioner`, without a set of descendants for each node."""

import copy
import logging
from collections import UserDict, defaultdict
from functools import cached_property
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes.infra import partitioner as upstream

from fastfx.passes.partitioning import ContestedItemError, propose
from fastfx.passes.users import Users
from fastfx.torch.dropin.originals import Guard, original
from fastfx.torch.dropin.snapshots import snapshot

_MODULE = "torch.fx.passes.infra.partitioner"
_VIEW = original(f"{_MODULE}:_DependencyViewer.__init__")
_PROPOSE = original(f"{_MODULE}:CapabilityBasedPartitioner.propose_partitions")
_PLAIN_VIEWER = Guard(f"{_MODULE}:_DependencyViewer.downstreams_of")
_PLAIN_SUPPORT = Guard(f"{_MODULE}:CapabilityBasedPartitioner._is_node_supported")

_GETITEM = "_operator.getitem"
_NEVER_COMPUTE = (_GETITEM, "torch.ops.aten.view")


class _Downstreams(UserDict[Node, set[Node]]):
    """Each node's descendants when the partitioner was made, worked out only if they are read."""

    def __init__(self, users: Users) -> None:
        self.users = users

    @cached_property
    def data(self) -> dict[Node, set[Node]]:  # type: ignore[override]
        below: dict[Node, set[Node]] = defaultdict(set)
        for index, node in reversed(list(enumerate(self.users.nodes))):
            if direct := self.users.of(index):
                below[node] = set(direct).union(*(below[user] for user in direct))
        return below

    def __missing__(self, node: Node) -> set[Node]:
        return self.data[node]

    def __reduce__(self) -> Any:
        return self.data.__reduce__()

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy


def view_dependencies(self: Any, graph_module: GraphModule) -> None:
    users = snapshot(graph_module)
    if users is not None and users.ordered:
        self.downstreams = _Downstreams(users)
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
            pass  # A target has no name, say. Whether that matters is for PyTorch to decide.
    return _hand_over(self, dict(zip(users.nodes, supported, strict=True)))


def _viewed_graph(partitioner: Any) -> Users | None:
    """The graph as the partitioner first saw it, if neither it nor that view may have changed."""
    viewer = getattr(partitioner, "dependency_viewer", None)
    view = getattr(viewer, "downstreams", None)
    if type(view) is not _Downstreams or "data" in vars(view) or not _PLAIN_VIEWER.holds(viewer):
        return None
    now = snapshot(partitioner.graph_module)
    return view.users if now is not None and now.same_as(view.users) else None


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

    twin = copy.copy(partitioner)
    twin._is_node_supported = is_supported
    return _PROPOSE(twin)
