"""`GroupBasedPartitioner`, without trying every pair of partitions.

Each partition in turn takes in the later ones with which it stays convex: no path may leave it and
come back. Sets of nodes are integers here, with a bit for each position in the graph. One refusal
rules out all that lies upstream of the node that caused it, so few pairs are ever tried.
"""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import Partition

from fastfx.analysis.users import Users
from fastfx.torch.dropin.passes.reachability import Ancestors, Descendants, viewed_graph
from fastfx.torch.dropin.passes.snapshots import snapshot
from fastfx.torch.upstream.originals import Guard, original

_MODULE = "executorch.exir.backend.canonical_partitioners.group_partitioner"
_VIEW = original(f"{_MODULE}:_DependencyViewer.__init__")
_PROPOSE = original(f"{_MODULE}:GroupBasedPartitioner.propose_partitions")
_PLAIN_VIEWER = Guard(f"{_MODULE}:_DependencyViewer.downstreams_of")
_PLAIN_STEPS = Guard(
    *(
        f"{_MODULE}:GroupBasedPartitioner._{step}"
        for step in (
            *("process_all_nodes", "merge_partitions"),
            *("can_merge_partitions", "perform_partition_merge"),
        )
    )
)


def view_dependencies(self: Any, graph_module: GraphModule) -> None:
    users = snapshot(graph_module)
    if users is not None and users.ordered and users.mirrors_inputs():
        self.downstreams, self.upstreams = Descendants(users), Ancestors(users)
    else:
        _VIEW.because("a malformed graph")(self, graph_module)


def propose_partitions(self: Any) -> list[Partition]:
    users = viewed_graph(self)
    if users is None or any(users.position(node) < 0 for node in self.all_nodes_in_groups):
        return _PROPOSE.because("the graph has changed")(self)
    if not (_PLAIN_STEPS.holds(self) and _PLAIN_VIEWER.holds(self.dependency_viewer)):
        return _PROPOSE.because("a step is overridden")(self)
    partitions = {each.id: each for each in _merge(users, _seed(self, users.nodes))}
    assignment = {node: key for key, each in partitions.items() for node in each.nodes}
    self._process_getitem_nodes(partitions, assignment)
    self._filter_single_node_partitions(partitions)
    return [each for each in partitions.values() if each.size() > 0]


def _seed(partitioner: Any, nodes: list[Node]) -> list[Partition]:
    """Return a partition for each group and each other supported node, from the graph's end."""
    partitions: list[Partition] = []
    placed: set[Node] = set()
    for node in reversed(nodes):
        if node in placed or not partitioner._is_node_supported(node):
            continue
        members = [node]
        if node in partitioner.all_nodes_in_groups:
            group = partitioner.node_groups[partitioner.node_to_group[node]]
            members = list(filter(partitioner._is_node_supported, group))
        placed.update(members)
        partitions.append(Partition(id=len(partitions), nodes=members))
    return partitions


@dataclass(frozen=True, slots=True)
class _Region:
    """A set of nodes, with their descendants and their ancestors."""

    members: int = 0
    below: int = 0
    above: int = 0

    def __or__(self, other: "_Region") -> "_Region":
        return _Region(
            self.members | other.members, self.below | other.below, self.above | other.above
        )

    def detours(self) -> int:
        """Return the nodes outside it that lie on a path from it back to it."""
        return self.below & self.above & ~self.members


def _closures(users: Users) -> tuple[list[int], list[int]]:
    """Return the descendants and the ancestors of each node."""
    edges = [list(map(users.position, users.of(index))) for index in range(len(users.nodes))]
    below, above = [0] * len(edges), [0] * len(edges)
    for node, ends in enumerate(edges):
        for user in ends:
            above[user] |= above[node] | 1 << node
    for node in reversed(range(len(edges))):
        for user in edges[node]:
            below[node] |= below[user] | 1 << user
    return below, above


def _merge(users: Users, seeds: list[Partition]) -> list[Partition]:
    below, above = _closures(users)
    # A seed goes by the position of its last node, and so later seeds have lower ones.
    seed_at = {max(map(users.position, seed.nodes)): seed for seed in seeds if seed.nodes}

    def region_at(last: int) -> _Region:
        places = map(users.position, seed_at[last].nodes)
        return reduce(or_, (_Region(1 << i, below[i], above[i]) for i in places))

    waiting = sum(1 << last for last in seed_at)
    unplaced = sum(1 << users.position(node) for seed in seeds for node in seed.nodes)
    merged = []
    while waiting:
        first = waiting.bit_length() - 1
        region, partition = region_at(first), seed_at[first]
        candidates = waiting = waiting ^ 1 << first
        may_join = unplaced = unplaced & ~region.members
        while candidates:
            last = candidates.bit_length() - 1
            candidate = region_at(last)
            candidates ^= 1 << last
            may_join &= ~candidate.members
            joined = region | candidate
            if not (detours := joined.detours()):
                region, waiting = joined, waiting ^ 1 << last
                unplaced &= ~candidate.members
                partition.nodes.update(seed_at[last].nodes)
            elif barriers := detours & region.above & ~may_join:
                candidates &= ~above[barriers.bit_length() - 1]
        merged.append(partition)
    return merged
