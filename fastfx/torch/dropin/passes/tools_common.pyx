"""`legalize_graph` and `stable_topological_sort`: which put in a sorted copy of the graph."""

from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.copying cimport copy_mapped, state_or_none
from fastfx.ir.layout cimport CALL_FUNCTION, GraphState, Host, as_node, host_of_graph
from fastfx.ir.memory cimport begin_bulk, end_bulk
from fastfx.analysis.users cimport Users
from fastfx.torch.upstream.originals cimport Guard, Original, original

import operator

import torch

from fastfx.errors import GraphError
from fastfx.passes.sorting import stable_order
from fastfx.torch.dropin.passes.snapshots import snapshot

cdef Original LEGALIZE = original("torch.fx.passes.tools_common:legalize_graph")
cdef Original STABLE_SORT = original("torch.fx.passes.tools_common:stable_topological_sort")
cdef Original NODE_COPY = original("torch.fx.graph:Graph.node_copy")
cdef Guard COPYING = Guard("torch.fx.graph:Graph.create_node", "torch.fx.graph:Graph.node_copy")

# Arithmetic on sizes and the checks on it, which must run before whatever relies on them.
cdef list URGENT = [
    getattr(operator, name) for name in "add sub mul floordiv truediv mod eq ne lt le gt ge".split()
] + [
    operator.attrgetter(name)(torch.ops.aten)
    for name in (
        "_assert_async.msg",
        "_assert_scalar.default",
        "scalar_tensor.default",
        "sym_constrain_range.default",
        "sym_constrain_range_for_size.default",
    )
]


def legalize_graph(gm):
    cdef Users users = snapshot(gm)
    if users is not None and users.mirrors_inputs():
        order = users.breadth_first(_find_urgent(users))
        if len(order) == users.count:
            return _rebuild(gm, order)
    return LEGALIZE.hand_over()(gm)


def stable_topological_sort(gm):
    cdef Users users = snapshot(gm)
    order = None
    if users is not None and users.mirrors_inputs():
        try:
            order = stable_order(users.flow)
        except GraphError:
            pass
    return STABLE_SORT.hand_over()(gm) if order is None else _rebuild(gm, order)


cdef bytearray _find_urgent(Users users):
    cdef bytearray urgent = bytearray(users.count)
    cdef dict known = {}
    cdef Py_ssize_t index
    for index in range(users.count):
        if users.flow.ops[index] == CALL_FUNCTION:
            target = users.flow.targets[index]
            if id(target) not in known:
                known[id(target)] = target in URGENT
            urgent[index] = known[id(target)]
    return urgent


cdef object _rebuild(gm, list order):
    cdef dict copies = {}
    graph = torch.fx.Graph()
    cdef Host host = host_of_graph(graph)
    cdef GraphState state = None
    # Typed code may stand in for `node_copy` only where the graph part already does.
    if host is not None and type(graph).node_copy is NODE_COPY.replacement and COPYING.holds(graph):
        state = state_or_none(host, graph)
    cdef bint bulk = begin_bulk()
    try:
        for node in order:
            PyErr_CheckSignals()
            if state is not None and type(node) is host.node_type:
                copies[node] = copy_mapped(host, graph, state, as_node(host, node), copies)
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
    finally:
        end_bulk(bulk)
    graph._codegen = gm.graph._codegen
    gm.graph = graph
    return gm
