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
from collections.abc import Collection, Hashable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple, NoReturn

from fastfx.ir.graph import Graph
from fastfx.ir.node import Node
from fastfx.onnx.kernels import Declined
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model.operators import Attribute, Operator, Sparse
from fastfx.onnx.model.origin import Origin
from fastfx.onnx.model.tensor import StoredTensor
from fastfx.onnx.model.value_types import TensorType
from fastfx.onnx.proto import fields as F
from fastfx.onnx.proto import wire
from fastfx.onnx.proto.pieces import Piece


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
    default: StoredTensor | Sparse | None = None

    @property
    def label(self) -> str:
        """Its name as text."""
        return self.name.decode(errors="replace")


class Carried(NamedTuple):
    """A message that is written back as it is, except that its tensors may move to a new file.

    `parts` are its messages and tensors by field number, and `rest` its other fields.
    """

    rest: list[Piece]
    parts: list[tuple[int, Carried | StoredTensor]]


@dataclass(eq=False)
class Scope:
    """A graph or a function's body.

    Attributes:
        imports: The version of each domain that it may use. A subgraph shares its parent's.
        rest: The fields that folding does not look at.
        value_info: `ValueInfoProto` without the name, by name.
        pinned: The names that other fields refer to. Their values follow the outputs in `end`.
        defaults: A function's attributes for calls that do not give them.
        carried: A function's defaults as they are written, or the main graph's training graphs.
        carried_calls: The functions that those call.
        shared: The targets that `Model.share_constant` gave out, by content.
        operators: The operators that `share_operator` gave out, by their keys.
        inlined: Its nodes now belong to its parent.
    """

    parent: Scope | None
    imports: dict[str, int]
    is_function: bool = False
    rest: list[Piece] = field(default_factory=list)
    inputs: dict[Node, Port] = field(default_factory=dict)
    outputs: list[Port] = field(default_factory=list)
    value_info: dict[bytes, bytes] = field(default_factory=dict)
    pinned: list[bytes] = field(default_factory=list)
    defaults: list[Attribute] = field(default_factory=list)
    carried: list[Carried] = field(default_factory=list)
    carried_calls: list[Scope] = field(default_factory=list)
    end: Node = field(init=False)
    inlined: bool = False
    shared: dict[object, str] = field(default_factory=dict)
    operators: dict[Hashable, Operator] = field(default_factory=dict)
    _given_out: set[Operator] = field(default_factory=set)

    @property
    def opset(self) -> int | None:
        """The version of the default domain, if it is imported."""
        return self.imports.get("")

    def share_operator(self, operator: Operator) -> Operator:
        """Return the operator that this scope's nodes use for ones equal to the given one."""
        if operator in self._given_out or (key := operator.key()) is None:
            return operator
        if key not in self.operators:
            # A copy, as another scope may use the given one.
            self.operators[key] = copy(operator)
            self._given_out.add(self.operators[key])
        return self.operators[key]

    def root(self) -> Scope:
        """Return the main graph or the function in which it lies."""
        return self if self.parent is None else self.parent.root()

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
        sharded: The file's input and output names, for each node with a device configuration.
        reserved: The names that training graphs define, which the main graph must not take.
        counts: How many nodes of each operator the file had. Edits do not change it.
        initializers, initializer_bytes: How many initializers it had, and their size.
        file_bytes: The size of the file, and of the external data of its constants.
    """

    ir_version: int
    main: Scope
    graph: Graph = field(default_factory=Graph)
    functions: list[Scope] = field(default_factory=list)
    origins: dict[Node, Origin] = field(default_factory=dict)
    constants: dict[str, StoredTensor | Sparse] = field(default_factory=dict)
    rest: list[Piece] = field(default_factory=list)
    opset_imports: list[bytes] = field(default_factory=list)
    sharded: dict[Node, tuple[list[bytes], list[bytes]]] = field(default_factory=dict)
    reserved: set[bytes] = field(default_factory=set)
    counts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    initializers: int = 0
    initializer_bytes: int = 0
    file_bytes: int = 0
    _suffixes: Iterator[int] = field(default_factory=lambda: count(1))

    def add_constant(self, tensor: StoredTensor | Sparse) -> str:
        """Keep a tensor, and return the `get_attr` target for it."""
        target = f"constant_{len(self.constants)}"
        self.constants[target] = tensor
        return target

    def share_constant(self, tensor: StoredTensor, scope: Scope) -> str:
        """Like `add_constant`, but tensors with the same raw data get one target in a scope."""
        if tensor.raw is None:
            return self.add_constant(tensor)
        key = (tensor.element_type, tensor.dims, tensor.raw)
        target = scope.shared.get(key)
        if target is None:
            target = scope.shared[key] = self.add_constant(tensor)
        return target

    def import_domain(self, scope: Scope, domain: str, version: int | None = None) -> bool:
        """Let a scope use a domain, and tell whether it now can.

        It gets the version that any part of the model imports, or else the given one.
        """
        if domain in scope.imports:
            return True
        roots = (self.main, *self.functions)
        version = next((root.imports[domain] for root in roots if domain in root.imports), version)
        if version is None:
            return False
        entry = wire.field(F.OPSET_DOMAIN, domain.encode())
        entry += wire.integer_field(F.OPSET_VERSION, version)
        scope.imports[domain] = version
        if scope.root() is self.main:
            self.opset_imports.append(entry)
            self.rest.append(wire.field(F.MODEL_OPSET, entry))
        else:
            scope.root().rest.append(wire.field(F.FUNCTION_OPSET, entry))
        return True

    def new_name(self, stem: bytes) -> bytes:
        """Return a name like `stem` that no value of any scope has or had."""
        names = self._names
        name = stem
        while name in names:
            name = b"%s_%d" % (stem, next(self._suffixes))
        names.add(name)
        return name

    @cached_property
    def _names(self) -> set[bytes]:
        names = {origin.name for origin in self.origins.values()}
        for scope in self.scopes():
            names.update(scope.value_info, scope.pinned, (port.name for port in scope.outputs))
        return names

    def declared_type(self, node: Node) -> TensorType | None:
        """Return the tensor type that the file declares for a value. It may be stale."""
        origin = self.origins[node]
        port = origin.scope.inputs.get(node)
        info = port.info if port and port.info else origin.scope.value_info.get(origin.name)
        return TensorType.read(info) if info else None

    def scopes(self) -> list[Scope]:
        """Return every scope that the file had, those that were inlined or erased too."""
        return list(dict.fromkeys(origin.scope for origin in self.origins.values()))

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
        return [
            node
            for node in self.graph.nodes
            if type(node.target) is Operator and node.target.standard in op_types
        ]

    def small_value(self, node: Node | None) -> Array | None:
        """Return the value of a small constant, or None if the node is anything else."""
        if (
            node is None
            or node.op != "get_attr"
            or self.constants[node.target].nbytes >= wire.SMALL
        ):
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

    def is_named(self, node: Node, names: Collection[str]) -> bool:
        """Tell whether `names` has an operator node's type, its own name or that of an output."""
        origin = self.origins[node]
        return node.target.is_named(names, origin.rest, origin.outputs or [origin.name])

    def strip_metadata(self) -> None:
        """Drop every node's doc string and metadata."""
        for origin in self.origins.values():
            if origin.rest:
                origin.rest = wire.Message(origin.rest).without(F.NODE_DOC_STRING, F.NODE_METADATA)

    def describe(self, node: Node) -> str:
        """Name a node for a message, by its first output."""
        origin = self.origins[node]
        return next(filter(None, origin.outputs), origin.name).decode(errors="replace")
