"""`legalize_graph` and `stable_topological_sort`: which put in a sorted copy of the graph."""

from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.layout cimport CALL_FUNCTION, pause_collector, resume_collector
from fastfx.passes.users cimport Users
from fastfx.torch.dropin.originals cimport Original, original

import operator

import torch

from fastfx.errors import GraphError
from fastfx.passes.sorting import stable_order
from fastfx.torch.dropin.snapshots import snapshot

cdef Original LEGALIZE = original("torch.fx.passes.tools_common:legalize_graph")
cdef Original STABLE_SORT = original("torch.fx.passes.tools_common:stable_topological_sort")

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
    node_copy, copy_of = graph.node_copy, copies.__getitem__
    cdef bint collecting = pause_collector()
    try:
        for node in order:
            PyErr_CheckSignals()
            copies[node] = node_copy(node, copy_of)
    finally:
        resume_collector(collecting)
    graph._codegen = gm.graph._codegen
    gm.graph = graph
    return gm
