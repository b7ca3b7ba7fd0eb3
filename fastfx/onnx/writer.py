"""Encode a `Model` as pieces: what did not change is copied, and weights stay in their files."""

from __future__ import annotations

from collections import Counter
from operator import getitem

from fastfx.ir.node import Node
from fastfx.onnx import fields as F
from fastfx.onnx.external import DataLayout
from fastfx.onnx.model import Model, Scope
from fastfx.onnx.naming import Names
from fastfx.onnx.operators import Operator, Sparse
from fastfx.onnx.pieces import Piece
from fastfx.onnx.tensor import Tensor
from fastfx.onnx.value_types import TensorType
from fastfx.onnx.wire import SMALL, field, nest

_IDENTITY = Operator.new("Identity")


class Encoding:
    """A model's bytes, as `pieces`, with a count of what they hold.

    Tensors that `layout` takes are referred to, and all others are inline.
    """

    def __init__(self, model: Model, layout: DataLayout | None) -> None:
        self.counts: Counter[str] = Counter()
        self.initializers = self.initializer_bytes = 0
        self._model, self._layout = model, layout
        self._members = model.members()
        self._names = Names(model.origins)
        # Before IR version 4, every initializer is also an input, which a subgraph cannot afford.
        self._lists_initializers = model.ir_version < 4

        self.pieces = model.rest + nest(F.MODEL_GRAPH, self._scope(model.main))
        for function in model.functions:
            self.pieces += nest(F.MODEL_FUNCTION, self._scope(function))

    def _scope(self, scope: Scope) -> list[Piece]:
        nodes, names = self._members[scope], self._names
        outputs, copies = names.enter(scope, nodes)
        pieces = scope.rest + self._ports(scope, outputs)
        for node in nodes:
            if node.op == "get_attr":
                pieces += self._constant(scope, node, names.of[node])
            elif node.target is not getitem:
                pieces += self._call(scope, node)
        for name, value in copies.items():
            if value.op == "get_attr" and self._model.constants[value.target].nbytes < SMALL:
                pieces += self._constant(scope, value, name)
            else:
                pieces += self._node(scope, _IDENTITY, [names.of[value]], [name])
        pieces.append(self._value_infos(scope, nodes))
        names.leave()
        return pieces

    def _ports(self, scope: Scope, outputs: list[bytes]) -> list[Piece]:
        inputs = [self._names.of[node] for node in scope.inputs]
        if scope.is_function:
            return [
                *(field(F.FUNCTION_INPUT, name) for name in inputs),
                *(field(F.FUNCTION_OUTPUT, name) for name in outputs),
            ]
        pieces: list[Piece] = []
        for name, port in zip(inputs, scope.inputs.values(), strict=True):
            if port.info is not None:
                pieces.append(_value_info(F.GRAPH_INPUT, name, port.info))
            if port.default is not None:
                pieces += self._initializer(port.default, name)
        for name, port in zip(outputs, scope.outputs, strict=True):
            pieces.append(_value_info(F.GRAPH_OUTPUT, name, port.info or b""))
        return pieces

    def _value_infos(self, scope: Scope, nodes: list[Node]) -> bytes:
        """Keep what the file declared of the values that are still there under their own names."""
        number = F.FUNCTION_VALUE_INFO if scope.is_function else F.GRAPH_VALUE_INFO
        skips_constants = self._lists_initializers and scope is self._model.main
        infos = []
        for node in (*scope.inputs, *nodes):
            origin = self._model.origins[node]
            info = origin.scope.value_info.get(origin.name)
            if info is None or (skips_constants and node.op == "get_attr"):
                continue
            if self._names.of.get(node) == origin.name:
                infos.append(_value_info(number, self._names.of[node], info))
        return b"".join(infos)

    def _constant(self, scope: Scope, node: Node, name: bytes) -> list[Piece]:
        tensor = self._model.constants[node.target]
        if scope.is_function or (self._lists_initializers and scope is not self._model.main):
            return self._node(scope, Operator.constant(tensor), [], [name])
        pieces = self._initializer(tensor, name)
        if self._lists_initializers and isinstance(tensor, Tensor):
            declared = TensorType(tensor.element_type, tensor.dims).encode()
            pieces.append(_value_info(F.GRAPH_INPUT, name, scope.value_info.get(name, declared)))
        return pieces

    def _initializer(self, tensor: Tensor | Sparse, name: bytes) -> list[Piece]:
        self.initializers += 1
        self.initializer_bytes += tensor.nbytes
        number = F.GRAPH_INITIALIZER if type(tensor) is Tensor else F.GRAPH_SPARSE_INITIALIZER
        return nest(number, self._tensor(tensor, name))

    def _tensor(self, tensor: Tensor | Sparse, name: bytes) -> list[Piece]:
        if isinstance(tensor, Tensor):
            return tensor.encode(name, self._layout.place(tensor) if self._layout else None)
        pieces = [*nest(F.SPARSE_VALUES, self._tensor(tensor.values, name)), tensor.rest]
        if tensor.indices is not None:
            pieces += nest(F.SPARSE_INDICES, self._tensor(tensor.indices, tensor.indices.name))
        return pieces

    def _call(self, scope: Scope, node: Node) -> list[Piece]:
        origin, name_of = self._model.origins[node], self._names.of
        outputs = [name_of[node]] if origin.name else self._names.several(node)
        inputs = [name_of[value] for value in node.args]
        return self._node(scope, node.target, inputs, outputs, origin.rest)

    def _node(
        self,
        scope: Scope,
        operator: Operator,
        inputs: list[bytes],
        outputs: list[bytes],
        rest: bytes = b"",
    ) -> list[Piece]:
        self.counts[operator.label] += 1
        head = [field(F.NODE_INPUT, name) for name in inputs]
        head += [field(F.NODE_OUTPUT, name) for name in outputs]
        pieces: list[Piece] = [b"".join(head) + operator.header + rest]
        for attribute in operator.attributes:
            inner: list[Piece] = [attribute.plain]
            for number, part in attribute.parts:
                if isinstance(part, Scope):
                    inner += nest(number, self._scope(part))
                else:
                    inner += nest(number, self._tensor(part, part.name))
            pieces += nest(F.NODE_ATTRIBUTE, inner)
        return nest(F.FUNCTION_NODE if scope.is_function else F.GRAPH_NODE, pieces)


def _value_info(number: int, name: bytes, info: bytes) -> bytes:
    return field(number, field(F.VALUE_NAME, name) + info)
