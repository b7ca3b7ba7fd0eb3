"""Choose the names under which a model's values are written.

A value keeps its name wherever it can. It cannot when it has become an output that had another,
or when its name now clashes: an inlined branch brings its names along, and a new initializer is
visible to subgraphs that came before its node.
"""

from __future__ import annotations

from itertools import count
from operator import getitem

from fastfx.ir.node import Node
from fastfx.onnx.model.model import Scope
from fastfx.onnx.model.origin import Origin


class Names:
    """Gives names scope by scope, from the outside in."""

    def __init__(self, origins: dict[Node, Origin], reserved: set[bytes]) -> None:
        #: The name of each value of the scopes entered so far.
        self.of: dict[Node | None, bytes] = {None: b""}
        self._origins = origins
        self._visible = set(reserved)
        self._taken: list[list[bytes]] = []
        self._suffixes = count(1)

    def enter(self, scope: Scope, nodes: list[Node]) -> tuple[list[bytes], dict[bytes, Node]]:
        """Name a scope's values. Return its outputs' names, and those that need a copy made."""
        self._taken.append([])
        of, origins, take = self.of, self._origins, self.take
        for node, port in scope.inputs.items():
            of[node] = take(port.name)

        wanted = [port.name for port in scope.outputs] + scope.pinned
        values = dict(zip(wanted, scope.end.args, strict=False))
        given: dict[bytes, bytes] = {}
        copies: dict[bytes, Node] = {}
        # A value that serves under several names prefers its own.
        for name in sorted(values, key=lambda name: origins[values[name]].name != name):
            value = values[name]
            if value in scope.inputs and scope.inputs[value].name == name:
                given[name] = of[value]
            elif value in of:
                given[name] = take(name)
                copies[given[name]] = value
            else:
                given[name] = of[value] = take(name)

        for node in nodes:
            own = origins[node].name
            if own and node not in of:
                of[node] = take(own)
        return [given[port.name] for port in scope.outputs], copies

    def leave(self) -> None:
        """Let sibling scopes use the innermost scope's names again."""
        self._visible.difference_update(self._taken.pop())

    def several(self, node: Node) -> list[bytes]:
        """Return the output names of a node that has several, some perhaps unused by now."""
        own = self._origins[node].outputs
        used = {user.args[1]: self.of[user] for user in node.users if user.target is getitem}
        return [used.get(index) or (name and self.take(name)) for index, name in enumerate(own)]

    def take(self, wanted: bytes) -> bytes:
        """Return `wanted` if it is free, or else a name like it."""
        name = wanted
        while name in self._visible:
            name = b"%s_%d" % (wanted, next(self._suffixes))
        self._visible.add(name)
        self._taken[-1].append(name)
        return name
