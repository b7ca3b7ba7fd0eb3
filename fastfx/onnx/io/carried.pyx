"""Read the graphs that a model carries and folding leaves alone.

These are its training graphs, and the graphs that are defaults of a function's attributes. They
still call the model's functions, read its values by name, and may keep tensors in external data.
"""

cimport cython

from fastfx.onnx.proto cimport fields as F
from fastfx.onnx.io.messages cimport called_identity
from fastfx.onnx.model.tensor cimport read_tensor
from fastfx.onnx.proto.wire cimport Remainder

from fastfx.onnx.model.model import Carried
from fastfx.onnx.proto.wire import Malformed

cdef enum:
    MAX_DEPTH = 100  # of messages, as in protobuf's own parsers

# For each kind of message, the fields that lead to a tensor, a call or the name of a value.
cdef dict FIELD_KINDS = {
    "training": {
        F.TRAINING_INITIALIZATION: "graph",
        F.TRAINING_ALGORITHM: "graph",
        F.TRAINING_INITIALIZATION_BINDING: "binding",
        F.TRAINING_UPDATE_BINDING: "binding",
    },
    "binding": {F.ENTRY_KEY: "name", F.ENTRY_VALUE: "name"},
    "graph": {
        F.GRAPH_NODE: "node",
        F.GRAPH_INITIALIZER: "tensor",
        F.GRAPH_SPARSE_INITIALIZER: "sparse",
        F.GRAPH_INPUT: "value",
        F.GRAPH_OUTPUT: "value",
    },
    "value": {F.VALUE_NAME: "name"},
    "node": {F.NODE_INPUT: "name", F.NODE_OUTPUT: "name", F.NODE_ATTRIBUTE: "attribute"},
    "attribute": {
        F.ATTRIBUTE_TENSOR: "tensor",
        F.ATTRIBUTE_TENSORS: "tensor",
        F.ATTRIBUTE_GRAPH: "graph",
        F.ATTRIBUTE_GRAPHS: "graph",
        F.ATTRIBUTE_SPARSE: "sparse",
        F.ATTRIBUTE_SPARSES: "sparse",
    },
    "sparse": {F.SPARSE_VALUES: "tensor", F.SPARSE_INDICES: "tensor"},
}


cdef CarriedReader carried_reader(locate):
    cdef CarriedReader reader = CarriedReader.__new__(CarriedReader)
    reader.locate, reader.names, reader.calls = locate, set(), set()
    return reader


@cython.final
cdef class CarriedReader:
    """Reads messages, and gathers the `names` that they use and their `calls`."""

    cdef object read(self, Cursor fields, str kind, int depth):
        if kind == "tensor":
            return read_tensor(fields, self.locate)
        if depth > MAX_DEPTH:
            raise Malformed(f"its messages are nested more than {MAX_DEPTH} deep")
        if kind == "node":
            self.calls.add(called_identity(fields))
        cdef Remainder rest = Remainder.__new__(Remainder)
        cdef list parts = []
        cdef dict kinds = FIELD_KINDS[kind]
        while fields.advance():
            inner = kinds.get(fields.number) if fields.holds(fields.number) else None
            if inner == "name":
                self.names.add(fields.content())
            if inner is None or inner == "name":
                rest.add(fields)
            else:
                parts.append((fields.number, self.read(fields.enter(), inner, depth + 1)))
        return Carried(rest.finish(), parts)
