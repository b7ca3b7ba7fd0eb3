"""Add nodes and constants to a model, in any of its scopes.

```python
builder = Builder(model, before=add)
gemm = builder.call("Gemm", [x, weight, builder.constant(bias)], {"transB": 1})
replace_value(model, add, gemm)
```
"""

cimport cython

from fastfx.onnx.model.origin cimport Origin, new_origin

from operator import getitem

from fastfx.errors import FastfxError
from fastfx.onnx.model.operators import Attribute, Operator
from fastfx.onnx.model.tensor import StoredTensor


@cython.final
cdef class Builder:
    """Adds nodes just before an existing one, in its scope. Their values are named after its own.

    To add a node at the end of a scope, build before `scope.end`.
    """

    cdef object model, before
    cdef readonly object scope
    cdef bytes stem

    def __cinit__(self, model, before):
        cdef Origin origin = origin_of(model, before)
        self.model, self.before, self.scope = model, before, origin.scope.home()
        self.stem = origin.name or next(filter(None, origin.outputs), b"value")

    def operator(self, op_type, attributes=None, *, domain="", outputs=1):
        """Return the scope's operator of a type, with attributes as `Attribute.of` takes them.

        An attribute that is None is left out. The domain must be one that the model imports.
        """
        if not self.model.import_domain(self.scope, domain):
            raise FastfxError(f"{op_type} is in domain {domain!r}, which the model does not import")
        given = [Attribute.of(*item) for item in (attributes or {}).items() if item[1] is not None]
        operator = Operator.new(op_type, self.scope.opset, *given, domain=domain, outputs=outputs)
        return self.scope.share_operator(operator)

    def call(self, op_type, inputs, attributes=None, *, domain=""):
        """Add a node with one output. None stands for an omitted input."""
        return self.apply(self.operator(op_type, attributes, domain=domain), inputs)[0]

    def apply(self, operator, inputs):
        """Add a node of an operator without subgraphs, and return the outputs that it has."""
        operator, arguments = self.scope.share_operator(operator), tuple(inputs)
        if operator.single:
            return [self.add("call_function", operator, arguments, self.name(operator.op_type), ())]
        names = [self.name(operator.op_type) if present else b"" for present in operator.present]
        node = self.add("call_function", operator, arguments, b"", names)
        return [
            self.add("call_function", getitem, (node, position), name, ())
            for position, name in enumerate(names)
            if name
        ]

    def constant(self, value):
        """Add a constant. It is written as an initializer where the scope can have one."""
        tensor = value if isinstance(value, StoredTensor) else StoredTensor.of(value)
        target = self.model.share_constant(tensor, self.scope)
        return self.add("get_attr", target, (), self.name("constant"), ())

    cdef bytes name(self, kind):
        return self.model.new_name(self.stem + b"_" + kind.encode())

    cdef object add(self, str op, target, tuple args, bytes name, outputs):
        graph = self.model.graph
        with graph.inserting_before(self.before):
            node = graph.create_node(op, target, args, None, "value")
        cdef Origin origin = new_origin(self.scope, name, b"", outputs)
        origin.is_new = True
        self.model.origins[node] = origin
        return node


def replace_value(model, old, new):
    """Make the users of one value read an equal one, and leave the old node to be erased.

    If a Builder made `new` in the same scope, it takes over the old value's name and declared type,
    and the old node's name and metadata.
    """
    cdef Origin was = origin_of(model, old), now = origin_of(model, new)
    old.replace_all_uses_with(new, lambda user: user is not new)
    if now.is_new and now.scope is was.scope.home():
        model.origins[old], model.origins[new] = now, was


cdef inline Origin origin_of(model, node):
    return <Origin?>model.origins[node]
