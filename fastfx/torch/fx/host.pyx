"""torch.fx as a host: typed code runs on its nodes once their layout is seen to be the known one.

Nothing here is built against torch. A torch graph keeps its fields in its `__dict__`, and edits
go through them only while the code that would otherwise run is PyTorch's own.
"""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject, PyTypeObject

from fastfx.ir.layout cimport GraphState, Host, NodeBase, add_host, as_node, own_attributes
from fastfx.ir.targets cimport add_stable_type
from fastfx.torch.upstream.originals cimport Guard, Original, original
from fastfx.torch.fx.name_log cimport NameLog

from types import MemberDescriptorType

import torch
from torch import fx
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree

from fastfx.ir import layout
from fastfx.ir.layout import Unusual


cdef extern from "structmember.h":
    ctypedef struct PyMemberDef:
        int type
        Py_ssize_t offset

    ctypedef struct PyMemberDescrObject:
        PyMemberDef* d_member

    enum: T_BOOL, T_OBJECT, T_OBJECT_EX
    bint PyMethod_Check(object value)
    PyObject* PyMethod_GET_FUNCTION(object method)
    PyObject* PyMethod_GET_SELF(object method)


# All else that torch's C++ base has. One more method could read a field in its compact form.
cdef frozenset C_ATTRIBUTES = frozenset([
    "__new__", "__init__", "__doc__", "__lt__", "__le__", "__gt__", "__ge__", "_sort_key",
    "_prepend", "_remove_from_list", "_replace_input_with", "_update_args_kwargs",
])


def layout_fault():
    """Say how torch's node struct differs from `NodeBase`, or return None."""
    cdef PyMemberDef* member
    base = fx.Node.__base__
    if set(vars(base)) != {"_erased", *layout.FIELDS, *C_ATTRIBUTES}:
        return "the C++ base of torch.fx.Node has other attributes than fastfx knows"
    for i, name in enumerate(["_erased", *layout.FIELDS]):
        descriptor = vars(base)[name]
        if type(descriptor) is not MemberDescriptorType:
            return f"torch.fx.Node.{name} is not a plain field"
        member = (<PyMemberDescrObject*><PyObject*>descriptor).d_member
        kinds = [T_OBJECT, T_OBJECT_EX] if i else [T_BOOL]
        if member.offset != sizeof(PyObject) + sizeof(PyObject*) * i or member.type not in kinds:
            return f"torch.fx.Node.{name} is not where fastfx expects it"
    return None


cdef Guard guard(module, cls, methods):
    return Guard(*[f"torch.fx.{module}:{cls}.{method}" for method in methods.split()])


cdef Guard NODE = guard(
    "node",
    "Node",
    "__init__ __setattr__ args kwargs users _input_nodes meta prepend append _prepend "
    "_remove_from_list _replace_input_with _update_args_kwargs",
)
cdef Guard GRAPH = guard("graph", "Graph", "owning_module nodes")
cdef Guard NAMESPACE = guard("graph", "_Namespace", "create_name associate_name_with_obj")
cdef Guard INDEX = guard(
    "graph", "_FindNodesLookupTable", "_key __contains__ insert remove find_nodes"
)
cdef Original PREPEND = original("torch.fx.node:Node.prepend")
cdef Original APPEND = original("torch.fx.node:Node.append")
cdef Original C_PREPEND = original("torch.fx.node:Node._prepend")

# Where in its dict each field was last found.
cdef Py_ssize_t namespace_at, used_at, counts_at, names_at, lookup_at, table_at
cdef Py_ssize_t owner_at, insert_at, length_at, root_at
cdef object MISSING = object()
cdef tuple symbolic_types = (torch.SymInt, torch.SymFloat, torch.SymBool)
cdef object specimen = fx.Node.__new__(fx.Node)


cdef bint nodes_are_plain() noexcept:
    """Whether the methods of torch.fx.Node that edits rely on are PyTorch's or fastfx's."""
    return NODE.holds_for_class_of(specimen)


cdef int prepend(anchor, node) except -1:
    """Move a node before an anchor, through torch's C++, which keeps the sort keys.

    That code trusts the links, so they are checked first.
    """
    cdef NodeBase moved = as_node(TORCH, node)
    as_node(TORCH, as_node(TORCH, anchor)._prev)
    if moved._prev is not node or moved._next is not node:
        as_node(TORCH, moved._prev)
        as_node(TORCH, moved._next)
    C_PREPEND.function(anchor, node)
    return 0


cdef inline dict fields_in(instance):
    cdef dict fields = own_attributes(instance)
    if fields is None:
        raise Unusual
    return fields


cdef inline PyObject* field(dict fields, str name, Py_ssize_t* hint) except NULL:
    """Borrow a field, or MISSING. Instances share an order, so first try the last place."""
    cdef Py_ssize_t cursor = hint[0]
    cdef PyObject* key
    cdef PyObject* value
    if PyDict_Next(fields, &cursor, &key, &value) and key == <PyObject*>name:
        return value
    return search_field(fields, name, hint)


cdef PyObject* search_field(dict fields, str name, Py_ssize_t* hint) except NULL:
    cdef Py_ssize_t cursor = 0
    cdef PyObject* key
    cdef PyObject* value
    hint[0] = 0
    while PyDict_Next(fields, &cursor, &key, &value):
        if type(<object>key) is str and <str>key == name:
            return value
        hint[0] = cursor
    return <PyObject*>MISSING


cdef inline dict helper_fields(PyObject* helper, Guard unchanged, Py_ssize_t count):
    """The fields of a graph's namespace or index. One more could be overriding a method."""
    instance = <object>helper
    cdef dict fields = fields_in(instance)
    if len(fields) != count or not unchanged.holds_for_class_of(instance):
        raise Unusual
    return fields


cdef inline dict graph_fields(graph):
    if not (GRAPH.holds_for_class_of(graph) and nodes_are_plain()):
        raise Unusual
    return fields_in(graph)


cdef inline bint is_version_of(Original method, PyObject* function) noexcept:
    return function == <PyObject*>method.function or function == <PyObject*>method.replacement


@cython.final
@cython.internal
cdef class TorchState(GraphState):
    """The tables of a torch.fx graph that typed edits update.

    It stays with its graph, so it must not keep a former owner and its weights alive.
    """

    cdef dict fields
    cdef NameLog names_by_node

    cdef object current_owner(self):
        owner = <object>field(self.fields, "_owning_module", &owner_at)
        return self.graph._owning_module if owner is MISSING else owner

    cdef int insert(self, NodeBase node) except -1:
        self.names_by_node.add(node, node.name)
        place = <object>field(self.fields, "_insert", &insert_at)
        anchor = <object>PyMethod_GET_SELF(place) if PyMethod_Check(place) else None
        if type(anchor) is not TORCH.node_type:
            place(node)
        elif is_version_of(PREPEND, PyMethod_GET_FUNCTION(place)):
            prepend(anchor, node)
        elif is_version_of(APPEND, PyMethod_GET_FUNCTION(place)):
            prepend(as_node(TORCH, anchor)._next, node)
        else:
            place(node)
        return self.add_to_size(1)

    cdef int append(self, NodeBase node) except -1:
        self.names_by_node.add(node, node.name)
        return prepend(<object>field(self.fields, "_root", &root_at), node)

    cdef int add_to_size(self, Py_ssize_t change) except -1:
        size = <object>field(self.fields, "_len", &length_at)
        self.fields["_len"] = size + change
        return 0


cdef TorchState new_state(graph, dict fields, dict names, used, counts, log, index):
    if type(log) is dict:
        log = names["_obj_to_name"] = NameLog(log)
    if not (
        type(used) is set and type(counts) is dict and type(log) is NameLog
        and isinstance(index, dict)
    ):
        raise Unusual
    cdef TorchState state = TorchState.__new__(TorchState)
    state.host, state.graph, state.fields, state.index = TORCH, graph, fields, index
    state.used_names, state.name_counts, state.names_by_node = used, counts, log
    if getattr(fields.get("_root"), "graph", None) is graph:  # a shallow copy shares the log
        state.names_by_node.state = state
    return state


@cython.final
@cython.internal
cdef class TorchHost(Host):
    cdef object allocate(self):
        return (<PyTypeObject*>self.node_type).tp_new(self.node_type, <PyObject*>(), NULL)

    cdef GraphState state_of(self, graph):
        cdef dict fields = graph_fields(graph)
        names = helper_fields(field(fields, "_graph_namespace", &namespace_at), NAMESPACE, 3)
        lookup = helper_fields(field(fields, "_find_nodes_lookup_table", &lookup_at), INDEX, 1)
        used = <object>field(names, "_used_names", &used_at)
        counts = <object>field(names, "_base_count", &counts_at)
        log = <object>field(names, "_obj_to_name", &names_at)
        index = <object>field(lookup, "table", &table_at)
        cdef TorchState last = <TorchState>(<NameLog>log).state if type(log) is NameLog else None
        if (
            last is not None and last.graph is graph and last.fields is fields
            and last.used_names is used and last.name_counts is counts and last.index is index
        ):
            return last
        return new_state(graph, fields, names, used, counts, log, index)

    cdef object owner_of(self, graph):
        owner = <object>field(graph_fields(graph), "_owning_module", &owner_at)
        if owner is MISSING:
            raise Unusual
        return owner

    cdef NodeBase root_of(self, graph):
        return as_node(self, graph._root)

    cdef int check_constant(self, value) except -1:
        # torch.fx warns of a bare symbolic number, also inside any registered container.
        if isinstance(value, symbolic_types) or type(value) in _pytree.SUPPORTED_NODES:
            raise Unusual
        return 0


cdef Host TORCH = TorchHost()
TORCH.node_type, TORCH.graph_type = fx.Node, fx.Graph
TORCH.list_type, TORCH.dict_type = immutable_list, immutable_dict
TORCH.no_kwargs = immutable_dict()
TORCH.reserved_names = getattr(fx.graph, "_illegal_names", {})
TORCH.exact = True

add_stable_type(torch._ops.OpOverload)
add_stable_type(torch._ops.OpOverloadPacket)
if layout_fault() is None:
    add_host(TORCH)


cdef Host torch_host():
    return TORCH
