"""Index a serialized ONNX model into a `Model`, leaving its weights where they lie."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from fastfx.ir.memory cimport begin_bulk, end_bulk
from fastfx.onnx.proto cimport fields as F
from fastfx.onnx.io.carried cimport CarriedReader, carried_reader
from fastfx.onnx.io.messages cimport (
    annotated_names, domain_name, function_identity, names_operator, read_imports, read_sparse,
    read_value_info, text,
)
from fastfx.onnx.model.origin cimport new_origin
from fastfx.onnx.model.tensor cimport StoredTensor, read_tensor
from fastfx.onnx.proto.wire cimport VARINT, Cursor, Remainder, Source, scan

from operator import getitem

from fastfx.errors import FastfxError
from fastfx.onnx.model.effects import effect_of
from fastfx.onnx.model.model import Model, Port, Scope, scope_end
from fastfx.onnx.model.operators import Attribute, Operator
from fastfx.onnx.proto.pieces import join
from fastfx.onnx.proto.wire import Malformed, Overrun

# Protobuf's own parsers stop at 100 nested messages, and a subgraph takes three.
MAX_NESTING = 32

cdef enum:
    # Nodes are compared by their attributes' bytes, unless one is longer than this.
    LONGEST_COMPARED = 1024
    FIRST_IR_WITH_OPSETS = 3
    FIRST_IR_WITH_DEFAULTS = 4


def read_model(Source source not None, locate, keep=(), bint constant_initializers=False):
    """Return the model in `source`, and whether its nodes were in order.

    `locate(tensor, entries)` finds external data. With None, references to it are left unread.
    A Constant or an Identity stays a node if `keep` names it. With `constant_initializers`, an
    input that has an initializer is read as that constant.
    """
    cdef Reader reader = Reader.__new__(Reader)
    reader.source, reader.locate, reader.keep = source, locate, keep
    reader.constant_initializers = constant_initializers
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
    cdef object locate, keep, model, create_node, counts
    cdef bint constant_initializers
    cdef dict origins
    cdef dict functions  # (domain, name, overload) -> Scope
    cdef set trained  # the names that training graphs read, update or define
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
            if fields.holds(F.MODEL_TRAINING):
                training.append(fields.enter())
                continue
            rest.add(fields)
            if fields.holds(F.MODEL_OPSET):
                opsets.append(fields.content())
            elif fields.number == F.MODEL_IR_VERSION and fields.kind == VARINT:
                ir_version = <int64_t>fields.value
        if ir_version < 1:
            raise Malformed("it has no IR version")
        if len(graphs) > 1:
            raise Malformed(f"it has {len(graphs)} main graphs")
        if not graphs or (not opsets and ir_version >= FIRST_IR_WITH_OPSETS):
            raise Overrun(f"it has no {'opset imports' if graphs else 'graph'}")

        model = self.model = Model(ir_version, Scope(None, read_imports(opsets)))
        model.rest, model.opset_imports = rest.finish(), opsets
        self.create_node, self.origins = model.graph.create_node, model.origins
        self.counts, self.unlinked = model.counts, []
        self.constant_initializers |= ir_version < FIRST_IR_WITH_DEFAULTS
        model.functions = [Scope(None, {}, is_function=True) for _ in functions]
        self.functions = dict(zip([function_identity(f) for f in functions], model.functions))
        self.trained = self.read_carried(model.main, training, "training")
        scope_reader(self, None, model.main).read_graph(graphs[0])
        for scope, function in zip(model.functions, functions):
            scope_reader(self, None, scope).read_function(function)
        model.graph.output(model.main.end)
        tensors = [tensor for tensor in model.constants.values() if type(tensor) is StoredTensor]
        model.file_bytes = self.source.size + sum([t.nbytes for t in tensors if t.external])
        for body, node, names in self.unlinked:
            (<ScopeReader>body).link(node, names)
        return 0

    cdef set read_carried(self, scope, list messages, str kind):
        """Read a scope's training graphs or default attributes. Return the names that they use."""
        cdef CarriedReader reader = carried_reader(self.locate)
        scope.carried = [reader.read(fields, kind, 0) for fields in messages]
        scope.carried_calls = [self.functions[key] for key in reader.calls & self.functions.keys()]
        return reader.names


cdef ScopeReader scope_reader(Reader reader, ScopeReader parent, scope):
    cdef ScopeReader body = ScopeReader.__new__(ScopeReader)
    body.reader, body.parent, body.scope = reader, parent, scope
    body.values, body.operators = {}, {}
    body.depth = 0 if parent is None else parent.depth + 1
    if body.depth > MAX_NESTING:
        raise FastfxError(f"its subgraphs are nested more than {MAX_NESTING} deep")
    return body


@cython.final
@cython.internal
cdef class ScopeReader:
    """Reads one scope."""

    cdef Reader reader
    cdef ScopeReader parent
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
                initializers.append(read_sparse(fields.enter(), self.reader.locate))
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
        if scope is self.reader.model.main:
            pinned.extend(sorted(self.reader.trained))
            self.reader.model.reserved = self.reader.trained - self.values.keys()
        scope.pinned = [name for name in dict.fromkeys(pinned) if name in self.values]
        return self.close()

    cdef int read_function(self, Cursor fields) except -1:
        cdef Remainder rest = Remainder.__new__(Remainder)
        cdef list nodes = [], opsets = [], defaults = []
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
            elif fields.holds(F.FUNCTION_DEFAULT):
                scope.defaults.append(Attribute(fields.content(), []))
                defaults.append(fields.enter())
            else:
                rest.add(fields)
                if fields.holds(F.FUNCTION_OPSET):
                    opsets.append(fields.content())
        scope.rest, scope.imports = rest.finish(), read_imports(opsets)
        self.read_nodes(nodes)
        scope.pinned = sorted(
            self.reader.read_carried(scope, defaults, "attribute") & self.values.keys()
        )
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
            if is_main and self.reader.constant_initializers and port.name in stored:
                self.scope.value_info[port.name] = port.info
            else:
                port.default = stored.pop(port.name, None)
                self.add_input(port)
        for name, tensor in stored.items():
            if is_main and name in self.reader.trained:
                self.add_input(Port(name, None, tensor))
            elif type(tensor) is StoredTensor and tensor.external:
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
        cdef ScopeReader body = self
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
        cdef bint comparable = True, sharded = False
        while fields.advance():
            if fields.holds(F.NODE_INPUT):
                inputs.append(fields.content())
            elif fields.holds(F.NODE_OUTPUT):
                outputs.append(fields.content())
            elif not (fields.holds(F.NODE_ATTRIBUTE) or names_operator(fields)):
                rest.append(fields.whole())
                sharded |= fields.holds(F.NODE_DEVICES)
            elif fields.end - fields.start > LONGEST_COMPARED:
                comparable = False
            else:
                signature.append(fields.whole())

        comparable &= not sharded  # Equal nodes may be meant for different devices.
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
                operator = self.operators[key] = self.scope.share_operator(operator)
        self.reader.counts[operator.label] += 1

        cdef bytes own = b"".join(rest)
        kept = self.reader.keep and operator.is_named(self.reader.keep, own, outputs)
        if single and not kept and self.add_as_constant(operator, inputs, outputs[0]):
            return 0
        node = self.add_call(operator, inputs, kwargs)
        if sharded:
            self.reader.model.sharded[node] = (inputs, outputs)
        if single:
            self.reader.origins[node] = new_origin(self.scope, outputs[0], own, ())
            return self.define(outputs[0], node)
        self.reader.origins[node] = new_origin(self.scope, b"", own, outputs)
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
            if node is None or node.op != "get_attr":
                return False
            # The Identity of a sparse initializer is dense.
            if type(self.reader.model.constants[node.target]) is StoredTensor:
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
                parts.append((fields.number, read_sparse(fields.enter(), self.reader.locate)))
            elif fields.holds(F.ATTRIBUTE_GRAPH) or fields.holds(F.ATTRIBUTE_GRAPHS):
                scope = Scope(self.scope, self.scope.imports)
                scope_reader(self.reader, self, scope).read_graph(fields.enter())
                parts.append((fields.number, scope))
            else:
                plain.add(fields)
        return Attribute(join(plain.finish()), parts)
