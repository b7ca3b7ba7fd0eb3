"""Index a serialized ONNX model into a `Model`, leaving its weights where they lie."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from fastfx.ir.memory cimport begin_bulk, end_bulk
from fastfx.onnx cimport fields as F
from fastfx.onnx.origin cimport new_origin
from fastfx.onnx.tensor cimport Tensor, read_tensor
from fastfx.onnx.wire cimport VARINT, Cursor, Remainder, Source, scan

from operator import getitem

from fastfx.errors import FastfxError
from fastfx.onnx.effects import effect_of
from fastfx.onnx.model import Model, Port, Scope, scope_end
from fastfx.onnx.operators import Attribute, Operator, Sparse
from fastfx.onnx.pieces import join
from fastfx.onnx.wire import Malformed, Message, Overrun

# Protobuf's own parsers stop at 100 nested messages, and a subgraph takes three.
MAX_NESTING = 32

cdef enum:
    # Nodes are compared by their attributes' bytes, unless one is longer than this.
    LONGEST_COMPARED = 1024
    FIRST_IR_WITH_OPSETS = 3
    FIRST_IR_WITH_DEFAULTS = 4


def read_model(Source source not None, locate):
    """Return the model in `source`, and whether its nodes were in order.

    `locate(tensor, entries)` finds external data. With None, references to it are left unread.
    """
    cdef Reader reader = Reader.__new__(Reader)
    reader.source, reader.locate = source, locate
    cdef bint bulk = begin_bulk()
    try:
        reader.read()
    finally:
        end_bulk(bulk)
    return reader.model, not reader.unlinked


@cython.final
@cython.internal
cdef class Reader:
    """What all the scopes of one model share while it is read."""

    cdef Source source
    cdef object locate, model, create_node, counts
    cdef dict origins
    cdef dict functions  # (domain, name, overload) -> Scope
    cdef bytes training  # any name that occurs in here may be used or updated by training
    cdef list unlinked  # (body, node, input names) for nodes that read a value defined later

    cdef int read(self) except -1:
        cdef Cursor fields = scan(self.source, 0, self.source.size)
        cdef Remainder rest = Remainder.__new__(Remainder)
        cdef list graphs = [], functions = [], opsets = [], training = []
        ir_version = 0
        while fields.advance():
            if fields.holds(F.MODEL_GRAPH):
                graphs.append(fields.enter())
                continue
            if fields.holds(F.MODEL_FUNCTION):
                functions.append(fields.enter())
                continue
            rest.add(fields)
            if fields.holds(F.MODEL_OPSET):
                opsets.append(fields.content())
            elif fields.holds(F.MODEL_TRAINING):
                training.append(fields.content())
            elif fields.number == F.MODEL_IR_VERSION and fields.kind == VARINT:
                ir_version = <int64_t>fields.value
        if ir_version < 1:
            raise Malformed("it has no IR version")
        if len(graphs) > 1:
            raise Malformed(f"it has {len(graphs)} main graphs")
        if not graphs or (not opsets and ir_version >= FIRST_IR_WITH_OPSETS):
            raise Overrun(f"it has no {'opset imports' if graphs else 'graph'}")

        model = self.model = Model(ir_version, Scope(None, default_opset(opsets)))
        model.rest, model.opset_imports = rest.finish(), opsets
        self.create_node, self.origins = model.graph.create_node, model.origins
        self.counts, self.training, self.unlinked = model.counts, b"".join(training), []
        model.functions = [Scope(None, None, is_function=True) for _ in functions]
        self.functions = dict(zip([function_identity(f) for f in functions], model.functions))
        new_body(self, None, model.main).read_graph(graphs[0])
        for scope, function in zip(model.functions, functions):
            new_body(self, None, scope).read_function(function)
        model.graph.output(model.main.end)
        for body, node, names in self.unlinked:
            (<Body>body).link(node, names)
        return 0

    cdef object read_sparse(self, Cursor fields):
        cdef list rest = []
        values = indices = None
        while fields.advance():
            if fields.holds(F.SPARSE_VALUES):
                values = read_tensor(fields.enter(), self.locate)
            elif fields.holds(F.SPARSE_INDICES):
                indices = read_tensor(fields.enter(), self.locate)
            else:
                rest.append(fields.whole())
        if values is None:
            raise Malformed("a sparse tensor has no values")
        return Sparse(values, indices, b"".join(rest))


cdef object default_opset(list imports):
    """Return the default domain's version, or None if it is not imported."""
    versions = [
        entry.integer(F.OPSET_VERSION, 0)
        for entry in map(Message, imports)
        if not domain_name(entry.string(F.OPSET_DOMAIN))
    ]
    return max(versions, default=None)


cdef str text(bytes data):
    return data.decode("utf-8", "replace")


cdef str domain_name(bytes domain):
    return "" if domain == b"ai.onnx" else text(domain)


cdef tuple function_identity(Cursor function):
    cdef Cursor fields = scan(function.source, function.end, function.limit)
    domain = name = overload = ""
    while fields.advance():
        if fields.holds(F.FUNCTION_NAME):
            name = text(fields.content())
        elif fields.holds(F.FUNCTION_DOMAIN):
            domain = domain_name(fields.content())
        elif fields.holds(F.FUNCTION_OVERLOAD):
            overload = text(fields.content())
    return domain, name, overload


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


cdef Body new_body(Reader reader, Body parent, scope):
    cdef Body body = Body.__new__(Body)
    body.reader, body.parent, body.scope = reader, parent, scope
    body.values, body.operators = {}, {}
    body.depth = 0 if parent is None else parent.depth + 1
    if body.depth > MAX_NESTING:
        raise FastfxError(f"its subgraphs are nested more than {MAX_NESTING} deep")
    return body


@cython.final
@cython.internal
cdef class Body:
    """Reads one scope."""

    cdef Reader reader
    cdef Body parent
    cdef object scope
    cdef int depth
    cdef dict values  # name -> node
    cdef dict operators  # the bytes that tell an operator -> Operator

    cdef int read_graph(self, Cursor fields) except -1:
        cdef Remainder rest = Remainder.__new__(Remainder)
        cdef list nodes = [], inputs = [], initializers = [], pinned = []
        scope = self.scope
        while fields.advance():
            if fields.holds(F.GRAPH_NODE):
                nodes.append(fields.enter())
            elif fields.holds(F.GRAPH_INITIALIZER):
                initializers.append(read_tensor(fields.enter(), self.reader.locate))
            elif fields.holds(F.GRAPH_SPARSE_INITIALIZER):
                initializers.append(self.reader.read_sparse(fields.enter()))
            elif fields.holds(F.GRAPH_INPUT):
                inputs.append(Port(*read_value_info(fields.enter())))
            elif fields.holds(F.GRAPH_OUTPUT):
                scope.outputs.append(Port(*read_value_info(fields.enter())))
            elif fields.holds(F.GRAPH_VALUE_INFO):
                name, scope.value_info[name] = read_value_info(fields.enter())
            else:
                rest.add(fields)
                if fields.holds(F.GRAPH_ANNOTATION):
                    pinned.extend(annotated_names(fields.content()))
            PyErr_CheckSignals()
        scope.rest = rest.finish()
        self.add_sources(inputs, initializers)
        self.read_nodes(nodes)
        if self.reader.training and scope is self.reader.model.main:
            pinned.extend([name for name in self.values if name in self.reader.training])
        scope.pinned = [name for name in dict.fromkeys(pinned) if name in self.values]
        return self.close()

    cdef int read_function(self, Cursor fields) except -1:
        cdef Remainder rest = Remainder.__new__(Remainder)
        cdef list nodes = [], opsets = []
        scope = self.scope
        while fields.advance():
            if fields.holds(F.FUNCTION_NODE):
                nodes.append(fields.enter())
            elif fields.holds(F.FUNCTION_INPUT):
                self.add_input(Port(fields.content()))
            elif fields.holds(F.FUNCTION_OUTPUT):
                scope.outputs.append(Port(fields.content()))
            elif fields.holds(F.FUNCTION_VALUE_INFO):
                name, scope.value_info[name] = read_value_info(fields.enter())
            else:
                rest.add(fields)
                if fields.holds(F.FUNCTION_OPSET):
                    opsets.append(fields.content())
                elif fields.holds(F.FUNCTION_DEFAULT):
                    scope.defaults.append(Attribute(fields.content(), []))
        scope.rest, scope.opset = rest.finish(), default_opset(opsets)
        self.read_nodes(nodes)
        return self.close()

    # Values

    cdef int add_sources(self, list inputs, list initializers) except -1:
        """Add the inputs and initializers. One that is both is an input with a default."""
        model = self.reader.model
        cdef bint is_main = self.scope is model.main
        cdef dict stored = {}
        for tensor in initializers:
            if stored.setdefault(tensor.name, tensor) is not tensor:
                raise FastfxError(f"it defines {text(tensor.name)!r} twice")
        model.initializers += len(initializers)
        model.initializer_bytes += sum([tensor.nbytes for tensor in initializers])
        for port in inputs:
            if is_main and model.ir_version < FIRST_IR_WITH_DEFAULTS and port.name in stored:
                self.scope.value_info[port.name] = port.info  # Listed only because it must be.
            else:
                port.default = stored.pop(port.name, None)
                self.add_input(port)
        for name, tensor in stored.items():
            if is_main and self.reader.training and name in self.reader.training:
                self.add_input(Port(name, None, tensor))
            elif type(tensor) is Tensor and tensor.external:
                self.add_value("get_attr", model.share_constant(tensor, self.scope), (), name)
            else:
                self.add_value("get_attr", model.add_constant(tensor), (), name)
        return 0

    cdef int add_input(self, port) except -1:
        self.scope.inputs[self.add_value("placeholder", "input", (), port.name)] = port
        return 0

    cdef object add_value(self, str op, target, tuple args, bytes name):
        node = self.reader.create_node(op, target, args, None, "value")
        self.reader.origins[node] = new_origin(self.scope, name, b"", ())
        self.define(name, node)
        return node

    cdef int define(self, bytes name, node) except -1:
        if name in self.values:
            raise FastfxError(f"it defines {text(name)!r} twice")
        self.values[name] = node
        return 0

    cdef object find(self, bytes name):
        """Return the node that a name stands for here, or None if it is not defined yet."""
        cdef Body body = self
        while body is not None:
            node = body.values.get(name)
            if node is not None:
                return node
            body = body.parent
        return None

    cdef object add_call(self, target, list names, dict kwargs):
        """Add a call on named values. Names not defined yet are linked later."""
        cdef list args = []
        cdef bint complete = True
        for name in names:
            value = self.find(name) if name else None
            complete &= value is not None or not name
            args.append(value)
        node = self.reader.create_node("call_function", target, tuple(args), kwargs, "value")
        if not complete:
            self.reader.unlinked.append((self, node, names))
        return node

    cdef int link(self, node, list names) except -1:
        cdef list args = list(node.args)
        for position, name in enumerate(names):
            if name:
                args[position] = self.find(name)
                if args[position] is None:
                    raise FastfxError(f"it uses {text(name)!r}, which nothing defines")
        node.args = tuple(args)
        return 0

    cdef int close(self) except -1:
        scope = self.scope
        names = [port.name for port in scope.outputs] + scope.pinned
        if not all(names):
            raise FastfxError("one of its outputs has no name")
        scope.end = self.add_call(scope_end, names, None)
        self.reader.origins[scope.end] = new_origin(scope, b"", b"", ())
        return 0

    # Nodes

    cdef int read_nodes(self, list nodes) except -1:
        for fields in nodes:
            self.read_node(fields)
            PyErr_CheckSignals()
        return 0

    cdef int read_node(self, Cursor fields) except -1:
        cdef int64_t start = fields.end
        cdef list inputs = [], outputs = [], signature = [], rest = []
        cdef bint comparable = True
        while fields.advance():
            if fields.holds(F.NODE_INPUT):
                inputs.append(fields.content())
            elif fields.holds(F.NODE_OUTPUT):
                outputs.append(fields.content())
            elif not (fields.holds(F.NODE_ATTRIBUTE) or names_operator(fields)):
                rest.append(fields.whole())
            elif fields.end - fields.start > LONGEST_COMPARED:
                comparable = False
            else:
                signature.append(fields.whole())

        cdef bint single = len(outputs) == 1 and len(outputs[0]) > 0
        cdef tuple present = (True,) if single else tuple([len(name) > 0 for name in outputs])
        key = b"".join(signature) if single else (b"".join(signature), present)
        cdef dict kwargs = None
        operator = self.operators.get(key) if comparable else None
        if operator is None:
            operator = self.read_operator(scan(fields.source, start, fields.limit), present)
            if operator.scopes:
                kwargs = {"graphs": tuple([scope.end for scope in operator.scopes])}
            elif comparable:
                self.operators[key] = operator
        self.reader.counts[operator.label] += 1

        if single and self.add_as_constant(operator, inputs, outputs[0]):
            return 0
        node = self.add_call(operator, inputs, kwargs)
        if single:
            self.reader.origins[node] = new_origin(self.scope, outputs[0], b"".join(rest), ())
            return self.define(outputs[0], node)
        self.reader.origins[node] = new_origin(self.scope, b"", b"".join(rest), outputs)
        for position, name in enumerate(outputs):
            if name:
                self.add_value("call_function", getitem, (node, position), name)
        return 0

    cdef bint add_as_constant(self, operator, list inputs, bytes name) except -1:
        """Turn a Constant, or the Identity by which exporters tie weights, into its value."""
        cdef str kind = operator.standard
        if kind == "Constant" and not inputs:
            tensor = operator.constant_value()
            if tensor is not None:
                target = self.reader.model.share_constant(tensor, self.scope)
                self.add_value("get_attr", target, (), name)
                return True
        elif kind == "Identity" and len(inputs) == 1 and effect_of(operator).unfoldable is None:
            node = self.find(inputs[0])
            if node is not None and node.op == "get_attr":
                self.define(name, node)
                return True
        return False

    cdef object read_operator(self, Cursor fields, tuple present):
        cdef list header = [], attributes = []
        op_type = domain = overload = ""
        while fields.advance():
            if fields.holds(F.NODE_ATTRIBUTE):
                attributes.append(self.read_attribute(fields.enter()))
            elif names_operator(fields):
                header.append(fields.whole())
                if fields.number == F.NODE_OP_TYPE:
                    op_type = text(fields.content())
                elif fields.number == F.NODE_DOMAIN:
                    domain = domain_name(fields.content())
                else:
                    overload = text(fields.content())
        function = self.reader.functions.get((domain, op_type, overload))
        return Operator(
            op_type, domain, b"".join(header), self.scope.opset, present, function, attributes
        )

    cdef object read_attribute(self, Cursor fields):
        cdef Remainder plain = Remainder.__new__(Remainder)
        cdef list parts = []
        while fields.advance():
            if fields.holds(F.ATTRIBUTE_TENSOR) or fields.holds(F.ATTRIBUTE_TENSORS):
                parts.append((fields.number, read_tensor(fields.enter(), self.reader.locate)))
            elif fields.holds(F.ATTRIBUTE_SPARSE) or fields.holds(F.ATTRIBUTE_SPARSES):
                parts.append((fields.number, self.reader.read_sparse(fields.enter())))
            elif fields.holds(F.ATTRIBUTE_GRAPH) or fields.holds(F.ATTRIBUTE_GRAPHS):
                scope = Scope(self.scope, self.scope.opset)
                new_body(self.reader, self, scope).read_graph(fields.enter())
                parts.append((fields.number, scope))
            else:
                plain.add(fields)
        return Attribute(join(plain.finish()), parts)


cdef bint names_operator(Cursor field) noexcept:
    return (
        field.holds(F.NODE_OP_TYPE) or field.holds(F.NODE_DOMAIN) or field.holds(F.NODE_OVERLOAD)
    )
