"""Types and shapes of values, from the onnx package's inference on a copy without weights.

Shapes follow from the model's inputs alone. Those that the file declares for other values are not
believed: they go stale when someone makes an input dynamic, and a loop's body declares the shapes
of its first iteration.

Inference runs in a child process, so that a malformed node cannot crash or hang this one.
"""

from __future__ import annotations

import importlib.util
import marshal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from operator import getitem
from pathlib import Path

from fastfx.errors import require
from fastfx.ir.node import Node
from fastfx.onnx import fields as F
from fastfx.onnx.doubts import garbles_sizes, is_doubtful
from fastfx.onnx.model import Model, Scope
from fastfx.onnx.operators import Attribute, Operator, Sparse
from fastfx.onnx.pieces import Piece, join
from fastfx.onnx.tensor import Tensor
from fastfx.onnx.value_types import TensorType
from fastfx.onnx.wire import SMALL, Message, field, integer_field, nest

TIME_LIMIT = 60  # seconds

# From IR version 4 on, an initializer need not be an input.
_LEAST_IR_VERSION = 4

_IDENTITY = Operator.new("Identity")
# Inference passes any type and shape through this, and no values.
_BARRIER = Operator.new("Neg")


class InferenceFailed(Exception):
    """The onnx package could not infer a model's shapes. The message says why."""


def onnx_folder() -> str:
    """Return where the onnx package is without importing it, or say how to install it."""
    spec = importlib.util.find_spec("onnx")
    origin = spec.origin if spec is not None and spec.origin else require("onnx").__file__
    return str(Path(origin or "").parent)


def known_types(model: Model, values: list[Node]) -> dict[Node, TensorType]:
    """Return the types of those values that are constants or inputs of the model."""
    types = {}
    for value in values:
        if value.op == "get_attr" and isinstance(tensor := model.constants[value.target], Tensor):
            types[value] = TensorType(tensor.element_type, tensor.dims)
        elif value in model.main.inputs and (
            declared := TensorType.read(model.main.inputs[value].info or b"")
        ):
            types[value] = declared
    return types


class Inference:
    """The child process. It starts when it is first needed, and serves every round of a fold."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def types(self, model: Model, values: list[Node]) -> dict[Node, TensorType]:
        """Return the types of as many of the values as can be found, or raise InferenceFailed."""
        inferred = Message(self._ask(_Skeleton(model).encode()))
        wanted = {_name(value): value for value in values}
        types = {}
        for info in _value_infos(inferred.string(F.MODEL_GRAPH)):
            value = wanted.get(Message(info).string(F.VALUE_NAME))
            if value is not None and (found := TensorType.read(info)):
                types[value] = found
        return types

    def _ask(self, skeleton: bytes) -> bytes:
        if self._process is None:
            worker = str(Path(__file__).with_name("inference_worker.py"))
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", worker, onnx_folder()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        process = self._process
        assert process.stdin and process.stdout
        timer = threading.Timer(TIME_LIMIT, process.kill)
        try:
            timer.start()
            marshal.dump(skeleton, process.stdin)
            process.stdin.flush()
            answer: bytes | str = marshal.load(process.stdout)
        except (EOFError, OSError):
            answer = f"it crashed, or took more than {TIME_LIMIT} seconds"
        finally:
            timer.cancel()
        if isinstance(answer, str):
            raise InferenceFailed(" ".join(answer.split())[:200])
        return answer

    def close(self) -> None:
        """End the process."""
        if self._process is not None:
            with suppress(OSError), self._process:  # Leaving closes the pipes, which may be broken.
                self._process.kill()


def _value_infos(encoded: bytes) -> Iterator[bytes]:
    """Yield what a graph and its subgraphs say of their values."""
    graph = Message(encoded)
    yield from graph.strings(F.GRAPH_INPUT)
    yield from graph.strings(F.GRAPH_VALUE_INFO)
    for node in graph.strings(F.GRAPH_NODE):
        for attribute in Message(node).strings(F.NODE_ATTRIBUTE):
            for subgraph in Message(attribute).strings(F.ATTRIBUTE_GRAPH):
                yield from _value_infos(subgraph)


def _name(node: Node | None) -> bytes:
    """In the copy, values go by their nodes' names, which no two scopes share."""
    return b"" if node is None else node.name.encode()


class _Skeleton:
    """Encodes the copy: the nodes, the small constants, and only the types of the large ones."""

    def __init__(self, model: Model) -> None:
        self._model, self._members = model, model.members()

    def encode(self) -> bytes:
        model = self._model
        pieces: list[Piece] = [
            integer_field(F.MODEL_IR_VERSION, max(model.ir_version, _LEAST_IR_VERSION)),
            *(field(F.MODEL_OPSET, entry) for entry in model.opset_imports),
            *nest(F.MODEL_GRAPH, self._scope(model.main)),
        ]
        for function in model.functions:
            pieces += nest(F.MODEL_FUNCTION, [*function.rest, *self._scope(function)])
        return join(pieces)

    def _scope(self, scope: Scope) -> list[Piece]:
        pieces: list[Piece] = []
        node_field = F.FUNCTION_NODE if scope.is_function else F.GRAPH_NODE
        for node, port in scope.inputs.items():
            if scope.is_function:
                pieces.append(field(F.FUNCTION_INPUT, _name(node)))
            else:
                info = _declared(port.info, with_shape=scope is self._model.main)
                pieces.append(field(F.GRAPH_INPUT, field(F.VALUE_NAME, _name(node)) + info))
        for node in self._members[scope]:
            for call in self._calls(node):
                pieces += nest(node_field, call)
            if not scope.is_function and (info := self._info(node)):
                pieces.append(field(F.GRAPH_VALUE_INFO, field(F.VALUE_NAME, _name(node)) + info))
        for index, (port, value) in enumerate(zip(scope.outputs, scope.end.args, strict=False)):
            name = b"%s.%d" % (_name(scope.end), index)
            pieces += nest(node_field, self._node(_IDENTITY, [_name(value)], [name]))
            if scope.is_function:
                pieces.append(field(F.FUNCTION_OUTPUT, name))
            else:
                info = _declared(port.info, with_shape=False)
                pieces.append(field(F.GRAPH_OUTPUT, field(F.VALUE_NAME, name) + info))
        return pieces

    def _info(self, node: Node) -> bytes:
        """Declare what inference cannot find out: a large constant's type, or a foreign node's."""
        if node.op == "get_attr":
            tensor = self._model.constants[node.target]
            if isinstance(tensor, Sparse) or _is_small(tensor):
                return b""
            return TensorType(tensor.element_type, tensor.dims).encode()
        call = node.args[0] if node.target is getitem else node
        if not (call.target.domain or is_doubtful(self._model, call)):
            return b""
        origin = self._model.origins[node]
        return _declared(origin.scope.value_info.get(origin.name), with_shape=False)

    def _calls(self, node: Node) -> Iterator[list[Piece]]:
        """Yield the nodes that stand for one in the copy. Without any, its shapes are unknown."""
        model, name = self._model, _name(node)
        if node.op == "get_attr":
            if isinstance(tensor := model.constants[node.target], Tensor) and _is_small(tensor):
                yield self._node(Operator.constant(tensor), [], [name])
        elif node.target is not getitem and not is_doubtful(model, node):
            inputs = [_name(value) for value in node.args]
            if garbles_sizes(model, node):
                yield self._node(node.target, inputs, [name + b".garbled"])
                yield self._node(_BARRIER, [name + b".garbled"], [name])
            else:
                yield self._node(node.target, inputs, _output_names(node))

    def _node(self, operator: Operator, inputs: list[bytes], outputs: list[bytes]) -> list[Piece]:
        pieces: list[Piece] = [field(F.NODE_INPUT, name) for name in inputs]
        pieces += [field(F.NODE_OUTPUT, name) for name in outputs]
        pieces.append(operator.header)
        for attribute in operator.attributes:
            pieces += nest(F.NODE_ATTRIBUTE, self._attribute(attribute))
        return pieces

    def _attribute(self, attribute: Attribute) -> list[Piece]:
        pieces: list[Piece] = [attribute.plain]
        for number, part in attribute.parts:
            if isinstance(part, Scope):
                pieces += nest(number, self._scope(part))
            elif isinstance(part, Tensor) and _is_small(part):
                pieces += nest(number, part.encode(b"", None))
        return pieces


def _is_small(tensor: Tensor) -> bool:
    return tensor.nbytes < SMALL and not (tensor.external and tensor.raw is None)


def _declared(info: bytes | None, with_shape: bool) -> bytes:
    declared = TensorType.read(info) if info else None
    if declared is None:
        return b""
    return (declared if with_shape else declared._replace(dims=None)).encode()


def _output_names(node: Node) -> list[bytes]:
    if node.target.single:
        return [_name(node)]
    used = {user.args[1]: _name(user) for user in node.users if user.target is getitem}
    return [
        used.get(index, b"%s.%d" % (_name(node), index)) if present else b""
        for index, present in enumerate(node.target.present)
    ]
