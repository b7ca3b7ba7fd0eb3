"""Encode a `Model` as pieces: what did not change is copied, and weights stay in their files."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastfx.onnx.proto cimport fields as F
from fastfx.onnx.model.origin cimport Origin
from fastfx.onnx.model.tensor cimport StoredTensor
from fastfx.onnx.proto.wire cimport field, nest

from collections import defaultdict
from operator import getitem

from fastfx.onnx.io.naming import Names
from fastfx.onnx.io.sharding import rename_sharded
from fastfx.onnx.model.model import Scope
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.model.value_types import TensorType
from fastfx.onnx.proto.wire import SMALL

cdef object IDENTITY = Operator.new("Identity")


@cython.final
cdef class Encoding:
    """A model's bytes, with a count of what they hold.

    Tensors that `layout` takes are referred to, and all others are inline.
    """

    cdef readonly list pieces
    cdef readonly object counts, initializers, initializer_bytes
    cdef object model, layout, names, members
    cdef dict origins, constants, sharded, name_of
    cdef bint lists_initializers

    def __cinit__(self, model, layout):
        self.counts, self.initializers, self.initializer_bytes = defaultdict(int), 0, 0
        self.model, self.layout, self.members = model, layout, model.members()
        self.origins, self.constants, self.sharded = model.origins, model.constants, model.sharded
        self.names = Names(model.origins, model.reserved)
        self.name_of = self.names.of
        # Before IR version 4, every initializer is also an input, which a subgraph cannot afford.
        self.lists_initializers = model.ir_version < 4

        # Encoding a scope may add an opset import to its own fields, so those are taken after it.
        self.pieces = nest(F.MODEL_GRAPH, self.scope(model.main))
        self.layout = None  # `onnx.load` does not look for external data everywhere else.
        self.pieces += self.carried(F.MODEL_TRAINING, model.main)
        for function in model.functions:
            body = self.scope(function) + self.carried(F.FUNCTION_DEFAULT, function)
            self.pieces += nest(F.MODEL_FUNCTION, body)
        self.pieces = model.rest + self.pieces

    cdef Origin origin(self, node):
        return <Origin?>self.origins[node]

    cdef list scope(self, scope):
        cdef list nodes = self.members[scope]
        outputs, copies = self.names.enter(scope, nodes)
        cdef list pieces = self.ports(scope, outputs)
        for node in nodes:
            PyErr_CheckSignals()
            if node.op == "get_attr":
                pieces += self.constant(scope, node, self.name_of[node])
            elif node.target is not getitem:
                pieces += self.call(scope, node)
        for name, value in copies.items():
            tensor = self.constants[value.target] if value.op == "get_attr" else None
            if type(tensor) is StoredTensor and tensor.nbytes < SMALL:
                pieces += self.constant(scope, value, name)
            else:
                pieces += self.added_node(scope, IDENTITY, [self.name_of[value]], name)
        pieces.append(self.value_infos(scope, nodes, set(outputs)))
        self.names.leave()
        return scope.rest + pieces

    cdef list carried(self, int number, scope):
        return [piece for message in scope.carried for piece in nest(number, self.message(message))]

    cdef list message(self, message):
        if type(message) is StoredTensor:
            return self.tensor(message, message.name)
        cdef list pieces = list(message.rest)
        for number, part in message.parts:
            pieces += nest(number, self.message(part))
        return pieces

    cdef list ports(self, scope, list outputs):
        cdef list pieces = [], inputs = [self.name_of[node] for node in scope.inputs]
        if scope.is_function:
            pieces += [field(F.FUNCTION_INPUT, name) for name in inputs]
            return pieces + [field(F.FUNCTION_OUTPUT, name) for name in outputs]
        for name, port in zip(inputs, scope.inputs.values()):
            if port.info is not None:
                pieces.append(value_info(F.GRAPH_INPUT, name, port.info))
            if port.default is not None:
                pieces += self.initializer(port.default, name)
        for name, port in zip(outputs, scope.outputs):
            pieces.append(value_info(F.GRAPH_OUTPUT, name, port.info))
        return pieces

    cdef bytes value_infos(self, scope, list nodes, set outputs):
        """Declare the values that are still there, and whose types are on record."""
        cdef int number = F.FUNCTION_VALUE_INFO if scope.is_function else F.GRAPH_VALUE_INFO
        cdef bint skips_constants = self.lists_initializers and scope is self.model.main
        cdef list infos = []
        for node in (*scope.inputs, *nodes):
            origin = self.origin(node)
            info = origin.scope.value_info.get(origin.name)
            if info is None or (skips_constants and node.op == "get_attr"):
                continue
            name = self.name_of.get(node)
            if name == origin.name or name not in outputs:
                infos.append(value_info(number, name, info))
        return b"".join(infos)

    cdef list constant(self, scope, node, bytes name):
        tensor = self.constants[node.target]
        if scope.is_function or (self.lists_initializers and scope is not self.model.main):
            return self.added_node(scope, Operator.constant(tensor), [], name)
        cdef list pieces = self.initializer(tensor, name)
        if self.lists_initializers and type(tensor) is StoredTensor:
            declared = TensorType(tensor.element_type, tensor.dims).encode()
            pieces.append(value_info(F.GRAPH_INPUT, name, scope.value_info.get(name, declared)))
        return pieces

    cdef list initializer(self, tensor, bytes name):
        self.initializers += 1
        self.initializer_bytes += tensor.nbytes
        number = F.GRAPH_INITIALIZER if type(tensor) is StoredTensor else F.GRAPH_SPARSE_INITIALIZER
        return nest(number, self.tensor(tensor, name))

    cdef list tensor(self, tensor, bytes name):
        if type(tensor) is StoredTensor:
            reference = None if self.layout is None else self.layout.place(tensor)
            return (<StoredTensor>tensor).encode(name, reference)
        cdef list pieces = nest(F.SPARSE_VALUES, tensor.values.encode(name, None))
        if tensor.indices is not None:
            pieces += nest(F.SPARSE_INDICES, tensor.indices.encode(tensor.indices.name, None))
        return pieces + [tensor.rest]

    cdef list call(self, scope, node):
        cdef Origin origin = self.origin(node)
        outputs = [self.name_of[node]] if origin.name else self.names.several(node)
        inputs = [self.name_of[value] for value in node.args]
        cdef bytes rest = origin.rest
        if self.sharded:
            old_inputs, old_outputs = self.sharded.get(node, ((), ()))
            renamed = dict([*zip(old_inputs, inputs), *zip(old_outputs, outputs)])
            rest = rename_sharded(rest, renamed)
        return self.node(scope, node.target, inputs, outputs, rest)

    cdef list added_node(self, scope, operator, list inputs, bytes name):
        """Encode a standard node that is not in the graph, in a scope that may have had none."""
        self.model.import_domain(scope, "")
        return self.node(scope, operator, inputs, [name], b"")

    cdef list node(self, scope, operator, list inputs, list outputs, bytes rest):
        self.counts[operator.label] += 1
        cdef list pieces = [field(F.NODE_INPUT, name) for name in inputs]
        pieces += [field(F.NODE_OUTPUT, name) for name in outputs]
        pieces += (operator.header, rest)
        for attribute in operator.attributes:
            pieces += nest(F.NODE_ATTRIBUTE, self.attribute(attribute))
        return nest(F.FUNCTION_NODE if scope.is_function else F.GRAPH_NODE, pieces)

    cdef list attribute(self, attribute):
        cdef list pieces = [attribute.plain]
        for number, part in attribute.parts:
            inner = self.scope(part) if type(part) is Scope else self.tensor(part, part.name)
            pieces += nest(number, inner)
        return pieces


cdef bytes value_info(int number, bytes name, bytes info):
    return field(number, field(F.VALUE_NAME, name) + info)
