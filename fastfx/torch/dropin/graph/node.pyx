"""Compiled methods for torch.fx.Node.

While these are on, a node's `users` and `_input_nodes` may be compact (see ir/uses.pyx), which
torch's C++ cannot read. So its two methods that read them are replaced and never handed over to,
and `fill_nodes` gives every node its dicts, `meta` too, before the switch goes off.
"""

cimport cython
from cpython.object cimport PyObject, PyObject_GenericSetAttr

from fastfx.ir.edit cimport (
    fits, init_node, rename, replace_input, replace_uses, retarget, swap_input,
)
from fastfx.ir.layout cimport (
    Host, NodeBase, as_node, fields_of, is_named, is_node, is_plain_node, is_unmade, is_whole,
    meta_of,
)
from fastfx.ir.memory cimport begin_bulk, end_bulk
from fastfx.ir.uses cimport input_list, make_maps, set_arguments, user_map
from fastfx.torch.upstream.originals cimport Original, original
from fastfx.torch.fx.host cimport nodes_are_plain, prepend as prepend_checked, torch_host

import gc
import sys

from fastfx.ir.layout import Unusual

cdef Host TORCH = torch_host()
cdef Py_ssize_t idle_references = sys.getrefcount(TORCH.unmade)

cdef Original INIT = original("torch.fx.node:Node.__init__")
cdef Original SETATTR = original("torch.fx.node:Node.__setattr__")
cdef Original PREPEND = original("torch.fx.node:Node.prepend")
cdef Original APPEND = original("torch.fx.node:Node.append")
cdef Original ALL_INPUT_NODES = original("torch.fx.node:Node.all_input_nodes")
cdef Original REPLACE_USES = original("torch.fx.node:Node.replace_all_uses_with")
cdef Original REPLACE_INPUT = original("torch.fx.node:Node.replace_input_with")


cdef inline bint is_plain(node) noexcept:
    return type(node) is TORCH.node_type and is_whole(node) and nodes_are_plain()


cdef bint has_plain_graph(node) except -1:
    try:
        if not is_plain(node):
            return False
        TORCH.owner_of((<NodeBase>node).graph)
    except Unusual:
        return False
    return True


def init(self, graph, name, op, target, args, kwargs, return_type=None):
    cdef bint is_blank = type(self) is TORCH.node_type and fields_of(self)[0] == NULL
    if not (is_blank and nodes_are_plain() and fits(op, target)):
        return INIT.hand_over()(self, graph, name, op, target, args, kwargs, return_type)
    set_arguments(TORCH, init_node(TORCH, self, graph, name, op, target, return_type), args, kwargs)


def delete_attribute(self, name, /):
    if is_link(name):
        raise AttributeError(f"cannot delete {name}, which links the node into its graph")
    fill(self)
    object.__delattr__(self, name)


cdef inline bint is_link(field) except -1:
    """Tell whether a field is `_prev` or `_next`, which torch's C++ follows without checking."""
    return field == "_prev" or field == "_next"


def set_attribute(self, name, value):
    if not (is_plain(self) and type(name) is str and set_field(<NodeBase>self, <str>name, value)):
        fill(self)
        SETATTR.hand_over()(self, name, value)


cdef bint set_field(NodeBase node, str field, value) except -1:
    """Return False, having done nothing, for a write that PyTorch should make."""
    if is_named(field, "meta"):
        node.meta = value
    elif is_named(field, "args"):
        set_arguments(TORCH, node, value, node._kwargs)
    elif is_named(field, "target"):
        return set_operation(node, node.op, value)
    elif is_named(field, "kwargs"):
        set_arguments(TORCH, node, node._args, value)
    elif is_named(field, "name"):
        if not (isinstance(value, str) and has_plain_graph(node)):
            return False
        rename(TORCH, node, value)
    elif is_named(field, "op"):
        return set_operation(node, value, node.target)
    elif is_named(field, "graph"):
        return False
    elif is_link(field) and not is_node(TORCH, value):
        raise TypeError(f"{field} must be a Node, not {type(value).__name__}")
    else:
        if field == "_args" or field == "_kwargs":
            make_maps(TORCH, node)  # the inputs can no longer be read off the arguments
        elif field == "__class__":
            for source in input_list(TORCH, node):
                fill(source)  # a compact map knows its one user by the exact class
        PyObject_GenericSetAttr(node, field, value)
    return True


cdef bint set_operation(NodeBase node, op, target) except -1:
    try:
        retarget(TORCH, node, op, target)
    except (Unusual, TypeError):
        return False
    return True


def update_args_kwargs(self, args, kwargs, /):
    if is_node(TORCH, self) and not is_whole(self):  # torch's own __init__ sets these two here
        for field in ("_args", "_kwargs"):
            if not hasattr(self, field):
                PyObject_GenericSetAttr(self, field, ())
    set_arguments(TORCH, as_node(TORCH, self), args, kwargs)


def swap_input_with(self, old_input, new_input, /):
    swap_input(TORCH, as_node(TORCH, self), old_input, new_input)


def prepend(self, x):
    as_node(TORCH, self)
    if not (is_plain(self) and is_node(TORCH, x)):
        return PREPEND.hand_over()(self, x)
    prepend_checked(self, x)


def append(self, x):
    if not (is_plain(self) and is_plain((<NodeBase>self)._next) and is_node(TORCH, x)):
        return APPEND.hand_over()(self, x)
    prepend_checked(as_node(TORCH, (<NodeBase>self)._next), x)


def all_input_nodes(self):
    if not is_plain(self):
        return ALL_INPUT_NODES.hand_over().fget(self)
    return input_list(TORCH, <NodeBase>self)


def replace_all_uses_with(self, replace_with, delete_user_cb=None, *, propagate_meta=False):
    if not has_plain_graph(self) or propagate_meta and getattr(replace_with, "meta", None) != {}:
        return REPLACE_USES.hand_over()(
            self, replace_with, delete_user_cb, propagate_meta=propagate_meta
        )
    return replace_uses(TORCH, <NodeBase>self, replace_with, delete_user_cb, propagate_meta)


def replace_input_with(self, old_input, new_input):
    if not (has_plain_graph(self) and is_plain_node(TORCH, self)):
        return REPLACE_INPUT.hand_over()(self, old_input, new_input)
    replace_input(TORCH, <NodeBase>self, old_input, new_input)


@cython.final
cdef class Arguments:
    """Reads `args` or `kwargs` without a Python call. The class still shows torch's property."""

    cdef object hidden
    cdef bint positional

    def __cinit__(self, hidden, bint positional):
        self.hidden, self.positional = hidden, positional

    def __get__(self, node, cls):
        if type(node) is TORCH.node_type and is_whole(node):
            return (<NodeBase>node)._args if self.positional else (<NodeBase>node)._kwargs
        return self.hidden.__get__(node, cls)

    def __set__(self, node, value):
        self.hidden.__set__(node, value)

    def __delete__(self, node):
        self.hidden.__delete__(node)


@cython.final
cdef class Map:
    """Stands before the field `users` or `_input_nodes`, and makes its dict on first use."""

    cdef object hidden
    cdef bint of_users

    def __cinit__(self, hidden, bint of_users):
        self.hidden, self.of_users = hidden, of_users

    def __get__(self, node, cls):
        if node is None:
            return self
        if is_node(TORCH, node) and is_whole(node):
            if self.of_users and type((<NodeBase>node).users) is dict:
                return (<NodeBase>node).users
            if self.of_users and is_unmade((<NodeBase>node)._input_nodes):
                return user_map(TORCH, <NodeBase>node)
            make_maps(TORCH, <NodeBase>node)
        return self.hidden.__get__(node, cls)

    def __set__(self, node, value):
        fill(node)
        self.hidden.__set__(node, value)

    def __delete__(self, node):
        fill(node)
        self.hidden.__delete__(node)


@cython.final
cdef class Meta:
    """Stands before the field `meta`, and makes its dict on first use."""

    cdef object hidden

    def __cinit__(self, hidden):
        self.hidden = hidden

    def __get__(self, node, cls):
        if node is None:
            return self
        if is_node(TORCH, node) and <PyObject*>(<NodeBase>node).meta != NULL:
            return meta_of(<NodeBase>node)
        return self.hidden.__get__(node, cls)

    def __set__(self, node, value):
        self.hidden.__set__(node, value)

    def __delete__(self, node):
        fill(node)
        self.hidden.__delete__(node)


cdef inline int fill(node) except -1:
    if is_node(TORCH, node) and is_whole(node):
        make_maps(TORCH, <NodeBase>node)
        meta_of(<NodeBase>node)
    return 0


def allow_compact_nodes():
    TORCH.lazy = True


def fill_nodes():
    """Give every compact node its dicts, and make no more compact ones."""
    TORCH.lazy = False
    cdef bint bulk = begin_bulk()
    try:
        fill_tracked_nodes()
        if any_compact() and gc.get_freeze_count():
            # Frozen objects can only be listed by thawing them. Garbage must not freeze with them.
            gc.collect()
            gc.unfreeze()
            fill_tracked_nodes()
            gc.freeze()
    finally:
        end_bulk(bulk)


cdef bint any_compact() except -1:
    return sys.getrefcount(TORCH.unmade) > idle_references


cdef int fill_tracked_nodes() except -1:
    if any_compact():
        for candidate in gc.get_objects():
            fill(candidate)
    return 0
