"""The pickle format of graphs and nodes, which does not recurse along the graph.

A graph is first restored as blank nodes, so that any part of its state can refer to a node by
position, and is then filled. Stored pickles name the three `restore_` functions and `FORMAT`.
"""

from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.arguments cimport is_scalar, rebuild
from fastfx.ir.edit cimport init_node
from fastfx.ir.graph cimport Graph
from fastfx.ir.layout cimport (
    ROOT, Host, as_node, is_node, is_unmade, meta_of, opcode, own_attributes,
)
from fastfx.ir.memory cimport begin_bulk, end_bulk
from fastfx.ir.native cimport native_host
from fastfx.ir.node cimport Node
from fastfx.ir.uses cimport Inputs, link, make_maps, normalize, user_list

import pkgutil

from fastfx.errors import GraphError
from fastfx.formats import check_format
from fastfx.ir import conventions

FORMAT = 1

cdef Host NATIVE = native_host()


class ByName:
    """Stands in for an operator that cannot be pickled itself, and loads as that operator."""

    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return pkgutil.resolve_name, (self.name.replace(".", ":", 1),)


cdef object portable(Host host, stand_ins, leaf):
    if is_scalar(leaf) or is_node(host, leaf):
        return leaf
    if id(leaf) not in stand_ins:
        name = conventions.current().pickled_name(leaf)
        stand_ins[id(leaf)] = leaf if name is None else ByName(name)
    return stand_ins[id(leaf)]


cdef tuple node_state(Node node, dict stand_ins):
    target, args, kwargs = rebuild(
        NATIVE, (node.target, node._args, node._kwargs), portable, stand_ins
    )
    inputs = None if is_unmade(node._input_nodes) else list(node._input_nodes)
    users = user_list(NATIVE, node)
    meta = None if is_unmade(node.meta) else node.meta
    return (
        node.name, node.op, target, args, kwargs or None, node.type, meta,
        inputs, tuple(users), own_attributes(node) or None,
    )


def reduce_graph(Graph graph not None, dict attributes):
    cdef dict stand_ins = {}
    cdef bint bulk = begin_bulk()
    try:
        nodes = graph.listed()
        subclasses = {i: type(node) for i, node in enumerate(nodes) if type(node) is not Node}
        state = {
            "nodes": [node_state(node, stand_ins) for node in nodes],
            "used_names": graph.used_names,
            "name_counts": graph.name_counts,
            "owning_module": graph.owner,
            "codegen": graph._codegen,
            "tracer_cls": graph._tracer_cls,
            "tracer_extras": graph._tracer_extras,
            "attributes": attributes,
        }
    finally:
        end_bulk(bulk)
    return restore_graph, (FORMAT, type(graph), len(nodes), subclasses), state


def restore_graph(version, cls, Py_ssize_t size, dict subclasses not None):
    check_format("graph", version, FORMAT)
    cdef Graph graph = Graph.__new__(cls)
    cdef Py_ssize_t i
    cdef bint bulk = begin_bulk()
    try:
        for i in range(size):
            blank = Node.__new__(subclasses[i]) if i in subclasses else NATIVE.allocate()
            graph.insert(init_node(NATIVE, blank, graph, "", "placeholder", "", None))
            PyErr_CheckSignals()
    finally:
        end_bulk(bulk)
    return graph


def fill_graph(Graph graph not None, dict state not None):
    cdef Node node
    cdef list nodes = graph.listed(), states = state["nodes"]
    if len(states) != len(nodes) or graph.used_names:
        raise GraphError("this state is not that of the graph being unpickled")
    cdef bint bulk = begin_bulk()
    try:
        for node, fields in zip(nodes, states):
            fill_node(node, fields)
            PyErr_CheckSignals()
        # Linking gave each node its users in graph order, which need not be the order it had.
        for node, fields in zip(nodes, states):
            users = [as_node(NATIVE, user) for user in fields[8]]
            if users != user_list(NATIVE, node):
                node.users = dict.fromkeys(users)
    finally:
        end_bulk(bulk)
    graph.used_names, graph.name_counts = set(state["used_names"]), dict(state["name_counts"])
    graph.index = None
    graph.owner, graph._codegen = state["owning_module"], state["codegen"]
    graph._tracer_cls, graph._tracer_extras = state["tracer_cls"], state["tracer_extras"]
    vars(graph).update(state["attributes"])


cdef int fill_node(Node node, tuple fields) except -1:
    cdef Inputs found = Inputs.__new__(Inputs)
    cdef str name
    cdef tuple args
    name, op, target, args, kwargs, type_expr, meta, inputs, _, attributes = fields
    node.name, node.op, node.target, node.type = name, op, target, type_expr
    if meta is not None:
        node.meta = meta
    args = normalize(NATIVE, args, found, True)
    link(NATIVE, node, args, normalize(NATIVE, dict(kwargs or ()), found, True), found)
    if inputs is not None:
        make_maps(NATIVE, node)
        node._input_nodes = dict.fromkeys(inputs)
    if attributes:
        vars(node).update(attributes)
    return 0


def reduce_node(Node node not None):
    """A node of a graph is its position there. Any other keeps what names it, and no arguments."""
    if node.graph is None or node._erased or node._next is node and opcode(node.op) != ROOT:
        target = portable(NATIVE, {}, node.target)
        fields = (node.graph, node.name, node.op, target, node.type, node._erased != 0)
        return restore_loose_node, (FORMAT, type(node), *fields), (None, {"meta": meta_of(node)})
    return restore_node, (node.graph, (<Graph?>node.graph).position_of(node))


def restore_node(Graph graph not None, Py_ssize_t position):
    return graph.root if position < 0 else graph.listed()[position]


def restore_loose_node(version, cls, Graph graph, str name not None, op, target, type_expr, erased):
    check_format("graph", version, FORMAT)
    cdef Node node = Node.__new__(cls)
    init_node(NATIVE, node, graph, name, op, target, type_expr)
    if erased and graph is not None:
        node._prev = node._next = graph.root
        node._erased = True
    return node
