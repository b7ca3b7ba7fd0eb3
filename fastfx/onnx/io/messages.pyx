"""Read the small messages that ONNX graphs are made of."""

from fastfx.onnx.proto cimport fields as F
from fastfx.onnx.model.tensor cimport read_tensor
from fastfx.onnx.proto.wire cimport scan

from fastfx.onnx.model.operators import Sparse
from fastfx.onnx.proto.wire import Malformed, Message


cdef dict read_imports(list entries):
    """Return the version of each imported domain: the highest, if it is listed twice."""
    return dict(sorted([
        (domain_name(entry.string(F.OPSET_DOMAIN)), entry.integer(F.OPSET_VERSION, 0))
        for entry in map(Message, entries)
    ]))


cdef tuple read_value_info(Cursor fields):
    """Split a `ValueInfoProto` into its name and its other fields."""
    cdef bytes name = b""
    cdef list rest = []
    while fields.advance():
        if fields.holds(F.VALUE_NAME):
            name = fields.content()
        else:
            rest.append(fields.whole())
    return name, b"".join(rest)


cdef list annotated_names(bytes annotation):
    """Return the tensors that a `TensorAnnotation` speaks of."""
    message = Message(annotation)
    parameters = map(Message, message.strings(F.ANNOTATION_PARAMETER))
    return [message.string(F.ANNOTATION_TENSOR)] + [
        entry.string(F.ENTRY_VALUE) for entry in parameters
    ]


cdef object read_sparse(Cursor fields, locate):
    """Index a `SparseTensorProto`."""
    cdef list rest = []
    values = indices = None
    while fields.advance():
        if fields.holds(F.SPARSE_VALUES):
            values = read_tensor(fields.enter(), locate)
        elif fields.holds(F.SPARSE_INDICES):
            indices = read_tensor(fields.enter(), locate)
        else:
            rest.append(fields.whole())
    if values is None:
        raise Malformed("a sparse tensor has no values")
    return Sparse(values, indices, b"".join(rest))


cdef bint names_operator(Cursor field) noexcept:
    """Tell whether a node's field is its type, domain or overload."""
    return (
        field.holds(F.NODE_OP_TYPE) or field.holds(F.NODE_DOMAIN) or field.holds(F.NODE_OVERLOAD)
    )


cdef tuple function_identity(Cursor function):
    """Return a function's domain, name and overload, and leave the cursor where it is."""
    return identity(function, F.FUNCTION_DOMAIN, F.FUNCTION_NAME, F.FUNCTION_OVERLOAD)


cdef tuple called_identity(Cursor node):
    """Return the identity of the function that a node would call."""
    return identity(node, F.NODE_DOMAIN, F.NODE_OP_TYPE, F.NODE_OVERLOAD)


cdef tuple identity(Cursor message, int domain_field, int name_field, int overload_field):
    cdef Cursor fields = scan(message.source, message.end, message.limit)
    domain = name = overload = ""
    while fields.advance():
        if fields.holds(name_field):
            name = text(fields.content())
        elif fields.holds(domain_field):
            domain = domain_name(fields.content())
        elif fields.holds(overload_field):
            overload = text(fields.content())
    return domain, name, overload


cdef str domain_name(bytes domain):
    return "" if domain == b"ai.onnx" else text(domain)


cdef str text(bytes data):
    return data.decode("utf-8", "replace")
