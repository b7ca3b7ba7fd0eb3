"""An ONNX model as one flat fastfx Graph, with what it takes to write the file back.

The main graph, its subgraphs and the model's functions are *scopes*, and all their nodes stand in
the one Graph: a subgraph's before the node that owns it. A value that a body captures is then an
ordinary edge, and one sweep of a pass covers every depth and sees every use of a weight.

| In the file               | In the Graph                                                    |
|---------------------------|-----------------------------------------------------------------|
| an input                  | `placeholder`, even if an initializer gives it a default        |
| an initializer, Constant  | `get_attr`, whose target is a key of `Model.constants`          |
| a node                    | a call of an `Operator`, with None for an omitted input         |
| a node's several outputs  | `operator.getitem`                                              |
| a scope's outputs         | a call of `scope_end`, which its owner lists in `kwargs`        |
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NoReturn

from fastfx.ir.graph import Graph
from fastfx.ir.node import Node
from fastfx.onnx.kernels import Declined
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.operators import Attribute, Operator, Sparse
from fastfx.onnx.origin import Origin
from fastfx.onnx.pieces import Piece
from fastfx.onnx.tensor import Tensor
from fastfx.onnx.wire import SMALL


def scope_end(*values: object) -> NoReturn:
    """The target of the node that uses a scope's outputs, and then its pinned values."""
    raise TypeError("scope_end marks a place in an ONNX graph, and cannot be called")


@dataclass(eq=False)
class Port:
    """An input or output. `info` is its `ValueInfoProto` without the name.

    A weight that training updates is an input with no `info`: the graph does not list it.
    """

    name: bytes
    info: bytes | None = b""
    default: Tensor | Sparse | None = None


@dataclass(eq=False)
class Scope:
    """A graph or a function's body.

    Attributes:
        opset: The version of the default domain.
        rest: The fields that folding has no business with.
        value_info: `ValueInfoProto` without the name, by name.
        pinned: The names that other fields refer to. Their values follow the outputs in `end`.
        defaults: A function's attributes for calls that do not give them.
        shared: The targets that `Model.share_constant` gave out, by content.
        inlined: Its nodes now belong to its parent.
    """

    parent: Scope | None
    opset: int | None
    is_function: bool = False
    rest: list[Piece] = field(default_factory=list)
    inputs: dict[Node, Port] = field(default_factory=dict)
    outputs: list[Port] = field(default_factory=list)
    value_info: dict[bytes, bytes] = field(default_factory=dict)
    pinned: list[bytes] = field(default_factory=list)
    defaults: list[Attribute] = field(default_factory=list)
    end: Node = field(init=False)
    inlined: bool = False
    shared: dict[object, str] = field(default_factory=dict)

    def home(self) -> Scope:
        """Return the scope in which this one's nodes are written."""
        scope = self
        while scope.inlined and scope.parent is not None:
            scope = scope.parent
        return scope


@dataclass(eq=False)
class Model:
    """A model whose weights are still in their files.

    Attributes:
        rest: The model's fields other than its graph and functions.
        counts: How many nodes of each operator the file had.
        initializers, initializer_bytes: How many initializers it had, and their size.
    """

    ir_version: int
    main: Scope
    graph: Graph = field(default_factory=Graph)
    functions: list[Scope] = field(default_factory=list)
    origins: dict[Node, Origin] = field(default_factory=dict)
    constants: dict[str, Tensor | Sparse] = field(default_factory=dict)
    rest: list[Piece] = field(default_factory=list)
    opset_imports: list[bytes] = field(default_factory=list)
    counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    initializers: int = 0
    initializer_bytes: int = 0

    def add_constant(self, tensor: Tensor | Sparse) -> str:
        """Keep a tensor, and return the `get_attr` target for it."""
        target = f"constant_{len(self.constants)}"
        self.constants[target] = tensor
        return target

    def share_constant(self, tensor: Tensor, scope: Scope) -> str:
        """Like `add_constant`, but tensors with the same raw data get one target in a scope."""
        if tensor.raw is None:
            return self.add_constant(tensor)
        key = (tensor.element_type, tensor.dims, tensor.raw)
        target = scope.shared.get(key)
        if target is None:
            target = scope.shared[key] = self.add_constant(tensor)
        return target

    def members(self) -> dict[Scope, list[Node]]:
        """Return the nodes that are written in each scope, in order, but for inputs and ends."""
        members: dict[Scope, list[Node]] = defaultdict(list)
        scope, nodes = self.main, members[self.main]
        for node in self.graph.nodes:
            if node.op in ("call_function", "get_attr") and node.target is not scope_end:
                if self.origins[node].scope is not scope:
                    scope = self.origins[node].scope
                    nodes = members[scope.home()]
                nodes.append(node)
        return members

    def calls(self, *op_types: str) -> list[Node]:
        """Return the nodes of some standard operators, in order."""
        if not any(op_type in self.counts for op_type in op_types):
            return []
        return [
            node
            for node in self.graph.nodes
            if type(node.target) is Operator and node.target.standard in op_types
        ]

    def small_value(self, node: Node | None) -> Array | None:
        """Return the value of a small constant, or None if the node is anything else."""
        if node is None or node.op != "get_attr" or self.constants[node.target].nbytes >= SMALL:
            return None
        try:
            return self.constants[node.target].array()
        except Declined:
            return None

    def erase(self, nodes: set[Node], scopes: set[Scope]) -> None:
        """Erase some nodes, and all that lie in some scopes at any depth."""
        for node in reversed([node for node in self.graph.nodes if node.op != "output"]):
            scope: Scope | None = self.origins[node].scope
            while scope is not None and scope not in scopes:
                scope = scope.parent
            if node in nodes or scope is not None:
                self.graph.erase_node(node)

    def describe(self, node: Node) -> str:
        """Name a node for a message, by its first output."""
        origin = self.origins[node]
        return next(filter(None, origin.outputs), origin.name).decode(errors="replace")
