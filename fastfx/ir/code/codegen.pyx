"""Python source for a graph: one line a node, which also drops the values last used on it."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from libc.math cimport isnan, signbit

from fastfx.ir.arguments cimport check_depth
from fastfx.ir.edit cimport check_target
from fastfx.ir.flow cimport Flow, position, prefetch_step
from fastfx.ir.layout cimport (
    CALL_FUNCTION, CALL_METHOD, CALL_MODULE, OUTPUT, PLACEHOLDER, Host, NodeBase, Op, as_node,
    lacks_meta,
)
from fastfx.ir.names cimport Stem, claim_name, parse_name, prefetch_slot
from fastfx.ir.positions cimport Positions, position_in
from fastfx.ir.code.text cimport Text
from fastfx.ir.uses cimport user_count

import functools
import inspect
import operator

from fastfx.errors import GraphError
from fastfx.ir.layout import Unusual
from fastfx.ir.code.spelling import Spelling, is_plain_name

# How calls of the operator module are written: the text before each operand, and after the last.
cdef dict EXPRESSIONS = {
    "getitem": ("", "[", "]"),
    "neg": ("-", ""),
    "pos": ("+", ""),
    "invert": ("~", ""),
}
cdef dict STATEMENTS = {"setitem": ("", "[", "] = ", "")}


cdef int add_infix_operators() except -1:
    for word, symbol in {
        "add": "+", "sub": "-", "mul": "*", "matmul": "@", "truediv": "/", "floordiv": "//",
        "mod": "%", "pow": "**", "lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|",
        "xor": "^",
    }.items():
        EXPRESSIONS[word] = ("", f" {symbol} ", "")
        STATEMENTS[f"i{word.rstrip('_')}"] = ("", f" {symbol}= ", "")
    for word, symbol in dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=").items():
        EXPRESSIONS[word] = ("", f" {symbol} ", "")
    return 0


add_infix_operators()


@functools.lru_cache(64)
def _parameters_of(function):
    return frozenset(inspect.signature(function).parameters)


cdef str call_hook(method, tuple args, dict optional):
    """Call a method of the code generator, with those of the keywords that it declares."""
    declared = _parameters_of(getattr(method, "__func__", method))
    return method(*args, **{key: value for key, value in optional.items() if key in declared})


@cython.final
@cython.internal
cdef class Callee:
    """How calls of one function are written."""

    cdef str name  # None until a call needs it
    cdef tuple template  # None unless it has an operator
    cdef bint is_statement
    cdef bint binds_tightly  # a signed first operand needs parentheses

    def __cinit__(self, target):
        if getattr(target, "__module__", None) == "_operator":
            word = getattr(target, "__name__", None)
            self.is_statement = word in STATEMENTS
            self.template = STATEMENTS.get(word) or EXPRESSIONS.get(word)
            self.binds_tightly = target is operator.pow or target is operator.getitem


@cython.final
@cython.internal
cdef class Writer:
    cdef Flow flow
    cdef Host host
    cdef object codegen, spelling, commentary
    cdef str root_module
    cdef set used
    cdef dict counts, reserved
    cdef list names  # by position; None until claimed
    cdef Positions targets
    cdef list callees  # by position in `targets`
    cdef Text text  # the body
    cdef list line_owners  # for each line of the body, its node's position
    cdef list parameters
    cdef dict bare_names  # by position, each placeholder's parameter; None if it takes its name
    cdef dict unread  # for each parameter, the position of the last placeholder that reads it
    cdef str returns
    cdef dict wrapped

    def __init__(
        self, Flow flow not None, codegen, str root_module not None, conventions, commentary
    ):
        self.flow, self.host = flow, flow.host
        self.codegen, self.root_module, self.commentary = codegen, root_module, commentary
        self.used, self.counts, self.reserved = set(), {}, conventions.reserved_names
        self.names = [None] * flow.size
        self.targets, self.callees = Positions(), []
        self.text, self.line_owners, self.parameters = Text(), [], []
        self.returns, self.wrapped = "", {}
        self.bare_names, self.unread = {}, {}
        self.spelling = Spelling(conventions, self.claim, self.host.exact)

    cdef int deviate(self) except -1:
        """See spelling.py."""
        if self.host.exact:
            raise Unusual
        return 0

    cpdef str claim(self, hint, owner):
        cdef Stem stem = parse_name(hint if type(hint) is str else str(hint))
        if not stem.ordinary:
            self.deviate()
        return claim_name(stem, self.used, self.counts, self.reserved, owner)

    cdef str name_of(self, Py_ssize_t i):
        name = self.names[i]
        if name is None:
            node = self.flow.nodes[i]
            name = self.claim(as_node(self.host, node).name, node)
            while self.would_hide(i, <str>name):
                self.deviate()
                name = self.claim(name, node)
            self.names[i] = name
        return <str>name

    cdef bint would_hide(self, Py_ssize_t i, str name) except -1:
        """Whether assigning node `i` to `name` would lose the root, or a parameter still unread."""
        if name != self.root_module and not (self.unread and name in self.unread):
            return False
        return name != self.bare_names.get(i)

    cdef int declare_parameters(self) except -1:
        cdef Py_ssize_t i
        for i in range(self.flow.size):
            if self.flow.ops[i] == PLACEHOLDER:
                check_target("placeholder", self.flow.targets[i])
                bare = self.bare_names[i] = self.spelling.parameter(self.flow.targets[i])
                self.unread[bare] = i
        return 0

    # Values

    cpdef str render(self, value):
        cdef Py_ssize_t start = self.text.size
        try:
            self.write_value(value, 0, False)
        finally:
            rendered = self.text.take_from(start)
        return rendered

    cdef int write_value(self, value, int depth, bint nested) except -1:
        """Write an argument. If `nested` in a dict or a named tuple, torch.fx only knows `repr`."""
        cls = type(value)
        cdef Py_ssize_t found
        if cls is int or cls is bool or value is None:
            self.text.append(repr(value))
        elif cls is float and not (isnan(<double>value) and signbit(<double>value)):
            self.text.append(repr(value))
        elif cls is str:
            if self.host.exact and "# COUNTER: " in <str>value:
                raise Unusual  # torch.fx drops a line that holds its marker
            self.text.append(repr(value))
        elif (found := position(self.flow, value)) >= 0:
            self.text.append(self.name_of(found))
        else:
            check_depth(depth)
            self.write_compound(value, depth + 1, nested)
        return 0

    cdef int write_compound(self, value, int depth, bint nested) except -1:
        if isinstance(value, list):
            self.write_items("[", value, "]", depth, nested)
        elif isinstance(value, tuple):
            if type(value) is not tuple and hasattr(value, "_fields"):
                if nested:
                    self.deviate()
                self.text.append(self.spelling.function(type(value)))
                nested = True
            self.write_items("(", value, ",)" if len(value) == 1 else ")", depth, nested)
        elif type(value) is slice:
            self.write_items("slice(", (value.start, value.stop, value.step), ")", depth, nested)
        elif isinstance(value, dict):
            self.write_dict(value, depth)
        else:
            self.text.append(self.spelling.constant(value, nested))
        return 0

    cdef int write_items(self, str opening, items, str closing, int depth, bint nested) except -1:
        cdef str separator = opening
        for item in items:
            self.text.append(separator)
            self.write_value(item, depth, nested)
            separator = ", "
        if separator is opening:
            self.text.append(opening)
        self.text.append(closing)
        return 0

    cdef int write_dict(self, items, int depth) except -1:
        cdef str separator = ""
        if type(items) is not self.host.dict_type and type(items) is not dict:
            self.deviate()
        self.text.append("{")
        for key, item in items.items():
            self.text.append(separator)
            self.write_value(key, depth, True)
            self.text.append(": ")
            self.write_value(item, depth, True)
            separator = ", "
        self.text.append("}")
        return 0

    cdef str receiver(self, value, bint of_attribute):
        """Write a receiver or a base, in parentheses where needed.

        `-2 ** x` and `2.real` do not mean what they seem to.
        """
        cdef str text = self.render(value)
        if text.startswith("-") or of_attribute and type(value) is int:
            self.deviate()
            return f"({text})"
        return text

    cdef int write_arguments(self, Py_ssize_t i, Py_ssize_t first) except -1:
        cdef tuple args = <tuple>self.flow.args[i]
        cdef str separator = "("
        cdef Py_ssize_t k
        for k in range(first, len(args)):
            self.text.append(separator)
            self.write_value(args[k], 0, False)
            separator = ", "
        kwargs = self.flow.kwargs[i]
        if kwargs is not self.host.no_kwargs:
            for key, value in kwargs.items():
                self.text.append(separator)
                self.write_keyword(key, value)
                separator = ", "
        self.text.append(")" if len(separator) == 2 else "()")
        return 0

    cdef int write_keyword(self, key, value) except -1:
        if is_plain(key):
            self.text.append(key)
            self.text.append(" = ")
            return self.write_value(value, 0, False)
        self.deviate()
        self.text.append("**")
        return self.write_dict({key: value}, 0)

    # Nodes

    cdef int write_target(self, Py_ssize_t i, str annotation) except -1:
        self.text.append(self.name_of(i))
        self.text.append(f"{annotation} = " if annotation else " = ")
        return 0

    cdef Callee callee_for(self, target):
        cdef Py_ssize_t found = position_in(self.targets, target)
        if found >= 0:
            return <Callee>self.callees[found]
        check_target("call_function", target)
        if self.host.exact and getattr(target, "_boxed_arg_indices", None):
            raise Unusual
        cdef Callee callee = Callee(target)
        self.targets.append(target)
        self.callees.append(callee)
        return callee

    cdef bint write_operator(self, Py_ssize_t i, Callee callee, str annotation) except -1:
        """Return False, having written nothing, if the call cannot take the operator's form."""
        cdef tuple args = <tuple>self.flow.args[i], template = callee.template
        cdef Py_ssize_t k
        if len(args) != len(template) - 1 or self.flow.kwargs[i]:
            return False
        cdef Py_ssize_t subject = position(self.flow, args[0])
        if callee.is_statement and subject < 0:
            return False
        if not callee.is_statement:
            self.write_target(i, annotation)
        for k in range(len(args)):
            self.text.append(template[k])
            if k == 0 and subject < 0 and callee.binds_tightly:
                self.text.append(self.receiver(args[0], False))
            else:
                self.write_value(args[k], 0, False)
        self.text.append(template[len(args)])
        if callee.is_statement:
            self.text.append(";  ")
            self.write_target(i, annotation)
            self.text.append(self.name_of(subject))
        return True

    cdef int write_call(self, Py_ssize_t i, str annotation) except -1:
        target = self.flow.targets[i]
        cdef tuple args = <tuple>self.flow.args[i]
        cdef Callee callee = self.callee_for(target)
        if callee.template is not None:
            if self.write_operator(i, callee, annotation):
                return 0
            self.deviate()
        if callee.name is None:
            callee.name = self.spelling.function(target)
        self.write_target(i, annotation)
        if target is builtin_getattr:
            if len(args) == 2 and is_plain(args[1]) and not self.flow.kwargs[i]:
                self.text.append(f"{self.receiver(args[0], True)}.{args[1]}")
                return 0
            if len(args) <= 2:
                self.deviate()
        self.text.append(callee.name)
        self.write_arguments(i, 0)
        node = as_node(self.host, self.flow.nodes[i])
        if not lacks_meta(node):
            meta = node.meta
            if self.host.exact and "boxed_arg_indices" in meta:
                raise Unusual
            if meta.get("is_wrapped"):
                self.wrapped[callee.name] = None
        return 0

    cdef int write_attribute(self, str base, path) except -1:
        for step in str.split(path, "."):
            if is_plain(step):
                base = f"{base}.{step}"
            elif step.isdigit() and step.isascii():
                base = f'getattr({base}, "{step}")'
            else:
                self.deviate()
                base = f"getattr({base}, {step!r})"
        return self.text.append(base)

    cdef int write_release(self, Py_ssize_t i) except -1:
        """Set to None the inputs that nothing later needs, and the result if nothing uses it."""
        cdef Flow flow = self.flow
        cdef Py_ssize_t edge
        cdef str separator = ";  "
        for edge in range(flow.input_start[i], flow.input_start[i + 1]):
            if flow.last_user[flow.inputs[edge]] == i:
                self.text.append(separator)
                self.text.append(self.name_of(flow.inputs[edge]))
                separator = " = "
        if not user_count(self.host, as_node(self.host, flow.nodes[i])):
            self.text.append(separator)
            self.text.append(self.name_of(i))
            separator = " = "
        self.text.append("\n    " if separator == ";  " else " = None\n    ")
        self.line_owners.append(i)
        return 0

    cdef int write_lines(self, owner, str lines) except -1:
        for line in lines.split("\n"):
            self.text.append(f"{line}\n    ")
            self.line_owners.append(owner)
        return 0

    cdef object description(self, Py_ssize_t i):
        return None if self.commentary is None else self.commentary.description(self.flow.nodes[i])

    cdef int write_comment(self, Py_ssize_t i) except -1:
        """A comment follows an empty line, and both count towards the node before."""
        comment = self.commentary.comment(self.flow.nodes[i])
        if comment is not None:
            owner = i - 1 if i else None
            if self.text.size:
                self.write_lines(owner, "")
            else:
                self.line_owners.append(owner)
            self.write_lines(owner, comment)
        return 0

    cdef int write_placeholder(self, Py_ssize_t i, str annotation) except -1:
        target = self.flow.targets[i]
        cdef tuple args = <tuple>self.flow.args[i]
        cdef str default = f" = {self.render(args[0])}" if args else ""
        cdef str name = self.name_of(i), bare = self.bare_names[i]
        if self.unread.get(bare) == i:
            del self.unread[bare]
        if bare is None:
            while name in self.spelling.parameters:
                name = self.names[i] = self.claim(name, None)
            bare = name
            target = "*" * min(2, len(target) - len(target.lstrip("*"))) + name
        description = self.description(i)
        comment = "" if description is None else f"  # {description}"
        self.parameters.append(f"{target}{annotation}{default}{comment}")
        return 0 if bare == name else self.write_lines(i, f"{name} = {bare}")

    cdef int write_output(self, Py_ssize_t i, str type_text) except -1:
        """A code generator may call `repr` on the result, so nodes lend it their code names."""
        cdef Flow flow = self.flow
        cdef Py_ssize_t edge
        cdef NodeBase node
        cdef list lent = []
        if not flow.args[i]:
            raise GraphError("the output node has no argument")
        if type_text:
            self.returns = f" -> {type_text}"
        try:
            for edge in range(flow.input_start[i], flow.input_start[i + 1]):
                node = as_node(self.host, flow.nodes[flow.inputs[edge]])
                if node._repr_fn is not None or node.name is not self.names[flow.inputs[edge]]:
                    lent.append((node, node._repr_fn))
                    node._repr_fn = self.render
            optional = {"descs": self.description(i), "repr_fn": self.render}
            lines = call_hook(self.codegen.generate_output, (flow.args[i][0],), optional)
        finally:
            for borrower, own in lent:
                as_node(self.host, borrower)._repr_fn = own
        return self.write_lines(i, lines)

    cdef int write_node(self, Py_ssize_t i) except -1:
        cdef Op op = self.flow.ops[i]
        cdef NodeBase node = as_node(self.host, self.flow.nodes[i])
        target, type_expr = self.flow.targets[i], node.type
        if type(node) is not self.host.node_type or not is_linked_back(self.host, node):
            self.deviate()
        if op > OUTPUT:
            raise GraphError(f"{node} has the unknown op {node.op!r}")
        if op != CALL_FUNCTION and type(target) is not str:
            check_target(node.op, target)
        cdef str type_text = "" if type_expr is None else self.spelling.annotation(type_expr)
        cdef str annotation = f" : {type_text}" if type_text else ""
        if self.commentary is not None:
            annotation = self.commentary.annotation(node) or annotation
            if op != PLACEHOLDER and op != OUTPUT:
                self.write_comment(i)

        if op == PLACEHOLDER:
            return self.write_placeholder(i, annotation)
        if op == OUTPUT:
            return self.write_output(i, type_text)
        if op == CALL_FUNCTION:
            self.write_call(i, annotation)
        elif op == CALL_METHOD:
            if not self.flow.args[i]:
                raise GraphError(f"{node} has no object to call {target} on")
            self.write_target(i, annotation)
            self.write_attribute(self.receiver(self.flow.args[i][0], True), target)
            self.write_arguments(i, 1)
        else:
            self.write_target(i, annotation)
            self.write_attribute(self.root_module, target)
            if op == CALL_MODULE:
                self.write_arguments(i, 0)
        return self.write_release(i)

    cdef inline void look_ahead(self, Py_ssize_t i) noexcept:
        prefetch_step(self.flow, i)
        if i + 1 < self.flow.size:
            prefetch_slot(self.used, <PyObject*>(<NodeBase>self.flow.nodes[i + 1]).name)

    cdef str body(self):
        cdef Py_ssize_t i
        self.declare_parameters()
        for i in range(self.flow.size):
            self.look_ahead(i)
            self.write_node(i)
            if i % 4096 == 0:
                PyErr_CheckSignals()
        if not self.text.size:
            self.deviate()
            self.write_lines(0, "pass")
        self.line_owners.append(self.flow.size - 1)
        cdef str body = self.text.take_from(0)
        transform = self.codegen._body_transformer
        if transform:
            self.deviate()
            lines = [f"{line}\n" for line in body.split("\n    ")[:-1]]
            body = "".join(transform(lines)).lstrip("\n").replace("\n", "\n    ")
            self.line_owners = []
        return body


cdef inline bint is_linked_back(Host host, NodeBase node) except -1:
    """Tell whether each node's successor links back to it.

    torch.fx finds last uses backwards, and so misses a node put before an erased one.
    """
    return as_node(host, node._next)._prev is node and not (<NodeBase>node._next)._erased


cdef object builtin_getattr = getattr
cdef set plain_names = set()


cdef bint is_plain(name) except -1:
    """Do as `is_plain_name`, and remember a bounded number of the names that are."""
    if type(name) is str and name in plain_names:
        return True
    if not is_plain_name(name):
        return False
    if len(plain_names) < 4096:
        plain_names.add(name)
    return True


cdef tuple generate(graph, codegen, str root_module, conventions, commentary):
    """Return the fields of a PythonCode. `commentary` is None, or adds what is there to be read."""
    cdef Writer writer = Writer(Flow(graph), codegen, root_module, conventions, commentary)
    try:
        body = writer.body()
        wraps = "\n".join([conventions.wrap_statement(name) for name in writer.wrapped])
        for name, value in codegen.additional_globals():
            writer.spelling.reference(name, value)
        signature = (writer.parameters, writer.returns)
        expanded = commentary is not None and commentary.expanded_def
        head = call_hook(codegen.gen_fn_def, signature, {"expanded_def": expanded})
        line_map = dict(enumerate(writer.line_owners, head.count("\n") + 1))
        source = f"\n{wraps}\n\n{head}\n    {body}"
        return source, writer.spelling.globals, line_map, wraps.count("\n") + 4
    finally:
        writer.spelling = None  # it refers back to the writer, which holds the whole graph
