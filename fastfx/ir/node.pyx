"""`Node`, `map_arg` and `map_aggregate`."""

from cpython.object cimport (
    Py_EQ, Py_GE, Py_LE, Py_LT, Py_NE, PyObject, PyObject_GenericSetAttr, PyTypeObject,
)

from fastfx.ir.arguments cimport map_leaves, rebuild
from fastfx.ir.edit cimport (
    check_target, init_node, rename, replace_input, replace_uses, retarget, swap_input, unlink,
)
from fastfx.ir.layout cimport (
    CALL_FUNCTION, CALL_MODULE, OUTPUT, PLACEHOLDER, ROOT, Host, Op, as_node, host_of_node,
    is_named, is_whole, meta_of, opcode,
)
from fastfx.ir.names cimport claim_name, parse_name
from fastfx.ir.native cimport GraphBase, OrderedNode, native_host
from fastfx.ir.targets cimport check_indexable, index_add
from fastfx.ir.uses cimport input_list, insert_argument, make_maps, set_arguments, user_map

from fastfx.errors import GraphError
from fastfx.ir import conventions
from fastfx.ir import layout
from fastfx.ir.code import printing


cdef extern from "structmember.h":
    ctypedef struct PyMemberDef:
        const char* name
        int type
        Py_ssize_t offset
        int flags
        const char* doc

    enum: T_OBJECT_EX, READONLY
    object PyDescr_NewMember(PyTypeObject* cls, PyMemberDef* member)
    void PyType_Modified(PyTypeObject* cls)
    const char* PyUnicode_AsUTF8(object text) except NULL


cdef Host NATIVE = native_host()
cdef object reduce_node = None  # from pickling.pyx, which imports this module


cdef inline Node whole(node):
    return <Node>as_node(NATIVE, node)


cdef class Node(OrderedNode):
    """One operation in a `Graph`, with the interface of `torch.fx.Node`.

    `op` is the kind of operation, `target` what it calls or reads, and `args` and `kwargs` its
    arguments, in which other nodes stand for their results. Assign to them to edit the node.
    """

    def __init__(self, graph, name, op, target, args, kwargs, return_type=None):
        if is_whole(self):
            raise GraphError(f"{self} is built already")
        if graph is not None and not isinstance(graph, GraphBase):
            raise TypeError(f"a node's graph must be a fastfx.Graph, not {type(graph).__name__}")
        check_target(op, target)
        check_indexable(target)
        init_node(NATIVE, self, graph, checked_name(name), op, target, return_type)
        set_arguments(NATIVE, self, checked_args(args), checked_kwargs(kwargs))

    def __setattr__(self, str field not None, value):
        whole(self)
        if is_named(field, "meta"):
            self.meta = value
        elif is_named(field, "args"):
            set_arguments(NATIVE, self, checked_args(value), self._kwargs)
        elif is_named(field, "target"):
            if not isinstance(value, str):
                check_target("call_function", value)
                check_indexable(value)
            retarget(NATIVE, self, self.op, value)
        elif is_named(field, "kwargs"):
            set_arguments(NATIVE, self, self._args, checked_kwargs(value))
        elif is_named(field, "name"):
            rename(NATIVE, self, checked_name(value))
        elif is_named(field, "type"):
            self.type = value
        elif is_named(field, "op"):
            if opcode(value) >= ROOT or opcode(self.op) == ROOT:
                raise ValueError(f"cannot change the op of {self} to {value!r}")
            retarget(NATIVE, self, value, self.target)
        elif is_named(field, "_repr_fn"):
            self._repr_fn = value
        else:
            PyObject_GenericSetAttr(self, field, value)

    @property
    def meta(self):
        """A dict for whatever passes want to note about the node."""
        return meta_of(whole(self))

    @property
    def users(self):
        """The nodes that use this one, as the keys of a dict."""
        return user_map(NATIVE, whole(self))

    @users.setter
    def users(self, users):
        if not isinstance(users, dict):
            raise TypeError(f"users must be a dict, not {type(users).__name__}")
        whole(self).users = users

    @property
    def _input_nodes(self):
        make_maps(NATIVE, whole(self))
        return self._input_nodes

    @property
    def all_input_nodes(self):
        """The distinct nodes in `args` and `kwargs`, in order."""
        return input_list(NATIVE, whole(self))

    @property
    def _erased(self):
        return self._erased != 0

    @property
    def stack_trace(self):
        return meta_of(whole(self)).get("stack_trace")

    @stack_trace.setter
    def stack_trace(self, trace):
        meta_of(whole(self))["stack_trace"] = trace

    def prepend(self, x):
        """Move `x` to just before this node."""
        move(whole(x), whole(self), self)

    def append(self, x):
        """Move `x` to just after this node."""
        move(whole(x), whole(whole(self)._next), self)

    def update_arg(self, idx, arg):
        """Replace one positional argument."""
        args = list(whole(self)._args)
        args[idx] = arg
        set_arguments(NATIVE, self, tuple(args), self._kwargs)

    def insert_arg(self, Py_ssize_t idx, arg):
        """Add a positional argument before the one at `idx`."""
        cdef tuple args = whole(self)._args
        if not 0 <= idx <= len(args):
            raise AssertionError(f"cannot insert at {idx} among {len(args)} arguments")
        insert_argument(NATIVE, self, idx, arg)

    def update_kwarg(self, key, arg):
        """Replace or add one keyword argument."""
        set_arguments(NATIVE, whole(self), self._args, {**self._kwargs, key: arg})

    def replace_all_uses_with(self, replace_with, delete_user_cb=None, *, propagate_meta=False):
        """Make the users of this node use `replace_with`, and return those that changed.

        `delete_user_cb` picks the users to change. `propagate_meta` copies this node's `meta` to
        `replace_with`, which must have none.
        """
        check_replacement(replace_with)
        return replace_uses(NATIVE, whole(self), replace_with, delete_user_cb, propagate_meta)

    def replace_input_with(self, old_input, new_input):
        """Use `new_input` wherever this node uses `old_input`."""
        check_replacement(new_input)
        replace_input(NATIVE, whole(self), old_input, new_input)

    def _replace_input_with(self, old_input, new_input):
        swap_input(NATIVE, whole(self), old_input, new_input)

    def _rename(self, candidate):
        """Take the first free name that is like `candidate`."""
        cdef GraphBase graph = graph_of(whole(self))
        if checked_name(candidate) != self.name:
            stem, reserved = parse_name(candidate), NATIVE.reserved_names
            name = claim_name(stem, graph.used_names, graph.name_counts, reserved, None)
            rename(NATIVE, self, name)

    def is_impure(self, impure_random=True):
        """Tell whether torch.fx would take this node for one with side effects.

        That misses the writes of methods, modules and unknown functions, so
        `Graph.eliminate_dead_code` does not go by it.
        """
        cdef Op op = opcode(whole(self).op)
        if op == CALL_FUNCTION:
            return conventions.current().is_impure_call(self, impure_random)
        if op == CALL_MODULE:
            module = graph_of(self).owner
            if module is None:
                raise AssertionError(f"{self} calls a module, but its graph has no owning_module")
            for step in self.target.split("."):
                module = getattr(module, step)
            return getattr(module, "_is_impure", False)
        return op == PLACEHOLDER or op == OUTPUT

    def normalized_arguments(
        self, root, arg_types=None, kwarg_types=None, normalize_to_only_use_kwargs=False
    ):
        """Match the arguments to the signature of a torch function or module, or return None."""
        return conventions.current().normalized_arguments(
            whole(self), root, arg_types, kwarg_types, normalize_to_only_use_kwargs
        )

    def format_node(
        self, placeholder_names=None, maybe_return_typename=None, *, include_tensor_metadata=False
    ):
        """Describe the node in one line, as `print(graph)` does."""
        return printing.format_node(
            whole(self), placeholder_names, maybe_return_typename, include_tensor_metadata
        )

    def __repr__(self):
        if not is_whole(self):
            return "<half-built Node>"
        return self._repr_fn(self) if self._repr_fn else self.name

    def __richcmp__(self, other, int relation):
        if not isinstance(other, Node):
            return NotImplemented
        if relation == Py_EQ or relation == Py_NE:
            return (self is other) == (relation == Py_EQ)
        cdef long long gap = (<Node>other).order - self.order
        if self is other:
            return relation == Py_LE or relation == Py_GE
        return gap > 0 if relation == Py_LT or relation == Py_LE else gap < 0

    def __hash__(self):
        return <size_t><PyObject*>self >> 4

    def __copy__(self):
        raise TypeError("a node belongs to its graph: copy it with Graph.node_copy")

    def __reduce__(self):
        global reduce_node
        if reduce_node is None:
            from fastfx.ir.pickling import reduce_node
        return reduce_node(whole(self))


cdef str checked_name(name):
    if not isinstance(name, str):
        raise TypeError(f"a node's name must be a string, not {type(name).__name__}")
    return str(name)


cdef inline tuple checked_args(args):
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}")
    return args if type(args) is tuple else tuple(args)


cdef inline object checked_kwargs(kwargs):
    if not isinstance(kwargs, dict):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    return kwargs


cdef int check_replacement(value) except -1:
    if isinstance(value, Node) and whole(value)._erased:
        raise GraphError(f"cannot use {value}: it was erased")
    return 0


cdef GraphBase graph_of(Node node):
    if node.graph is None:
        raise GraphError(f"{node} is in no graph")
    return <GraphBase?>node.graph


cdef int move(Node node, Node successor, Node anchor) except -1:
    """Put `node` before `successor`. One that was built directly joins the graph here."""
    cdef GraphBase graph = graph_of(anchor)
    if node is anchor:
        return 0
    if node.graph is not graph:
        raise AssertionError(f"cannot move {node} next to {anchor}, which is in another graph")
    if node._erased or anchor._erased:
        raise GraphError(f"cannot move {node} next to {anchor}: one of them was erased")
    if node is graph.root or anchor._next is anchor and anchor is not graph.root:
        raise GraphError(f"cannot move {node} next to {anchor}: one of them is not in the graph")
    if node is successor:
        return 0
    cdef bint joins = node._next is node
    unlink(NATIVE, node)
    graph.place(node, successor)
    if joins:
        graph.size += 1
        graph.used_names.add(node.name)
        if graph.index is not None:
            index_add(graph.index, node)
    return 0


cdef object call_on_any_node(Host host, function, leaf):
    return leaf if host_of_node(leaf) is None else function(leaf)


def map_arg(a, fn):
    """Return `a` with `fn(node)` for each node in its tuples, lists, dicts and slices."""
    if not callable(fn):
        raise AssertionError(f"map_arg needs a callable, not {type(fn).__name__}")
    conventions.current()  # makes torch.fx's nodes known, if there can be any
    return rebuild(NATIVE, a, call_on_any_node, fn)


def map_aggregate(a, fn):
    """Return `a` with `fn(leaf)` for each leaf of its tuples, lists, dicts and slices."""
    return map_leaves(NATIVE, a, fn)


cdef PyMemberDef members[16]


cdef int expose_fields(dict attributes) except -1:
    """Expose fields as members, whose reads the interpreter specializes. `__setattr__` writes."""
    cdef PyTypeObject* cls = <PyTypeObject*>Node
    cdef PyMemberDef* member = members
    for name, field in attributes.items():
        offset = sizeof(PyObject) + sizeof(PyObject*) * (1 + layout.FIELDS.index(field))
        member[0] = PyMemberDef(PyUnicode_AsUTF8(name), T_OBJECT_EX, offset, READONLY, NULL)
        # The class's dict keeps the name alive for as long as the member borrows it.
        (<dict>cls.tp_dict)[name] = PyDescr_NewMember(cls, member)
        member += 1
    PyType_Modified(cls)
    return 0


expose_fields({
    **{field: field for field in layout.FIELDS if field not in ("users", "_input_nodes", "meta")},
    **{name: f"_{name}" for name in ("args", "kwargs", "prev", "next")},
})
NATIVE.node_type = Node
