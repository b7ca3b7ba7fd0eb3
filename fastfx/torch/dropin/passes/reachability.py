"""The tables of descendants and ancestors that partitioners keep, built only if they are read."""

from collections import UserDict, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch.fx import Node

from fastfx.analysis.users import Users
from fastfx.torch.dropin.passes.snapshots import snapshot


class Descendants(UserDict[Node, set[Node]]):
    """Each node's descendants in a snapshot of a graph."""

    def __init__(self, users: Users) -> None:
        self.users = users

    def _neighbours(self) -> Iterator[tuple[Node, list[Node]]]:
        """Yield each node with its direct neighbours, after those neighbours."""
        for index, node in reversed(list(enumerate(self.users.nodes))):
            yield node, self.users.of(index)

    @cached_property
    def data(self) -> dict[Node, set[Node]]:  # type: ignore[override]
        reached: dict[Node, set[Node]] = defaultdict(set)
        for node, direct in self._neighbours():
            if direct:
                reached[node] = set(direct).union(*(reached[each] for each in direct))
        return reached

    def __missing__(self, node: Node) -> set[Node]:
        return self.data[node]

    def __reduce__(self) -> Any:
        return self.data.__reduce__()

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy


class Ancestors(Descendants):
    """Each node's ancestors in a snapshot of a graph."""

    def _neighbours(self) -> Iterator[tuple[Node, list[Node]]]:
        inputs: dict[Node, list[Node]] = defaultdict(list)
        for index, node in enumerate(self.users.nodes):
            yield node, inputs[node]
            for user in self.users.of(index):
                inputs[user].append(node)


def viewed_graph(partitioner: Any) -> Users | None:
    """Return the graph as a partitioner first saw it, if neither it nor that view has changed."""
    view = getattr(getattr(partitioner, "dependency_viewer", None), "downstreams", None)
    if type(view) is not Descendants or "data" in vars(view):
        return None
    now = snapshot(partitioner.graph_module)
    return view.users if now is not None and now.same_as(view.users) else None
