"""Copies of a graph between fastfx and torch.fx."""

from cpython.exc cimport PyErr_CheckSignals

from fastfx.ir.arguments cimport rebuild
from fastfx.ir.edit cimport check_target, create_node
from fastfx.ir.flow cimport Flow, position
from fastfx.ir.graph cimport Graph
from fastfx.ir.layout cimport Host, NodeBase
from fastfx.ir.memory cimport begin_bulk, end_bulk

import copy

from torch import fx

from fastfx.errors import GraphError
from fastfx.ir.source import CodeGen


cdef Flow sorted_flow(graph, type expected):
    if not isinstance(graph, expected):
        wanted = "a fastfx.Graph" if expected is Graph else "a torch.fx.Graph"
        raise TypeError(f"expected {wanted}, not {type(graph).__name__}")
    cdef Flow flow = Flow(graph)
    if not flow.is_sorted:
        graph.lint()
        raise GraphError("the graph is not in topological order")
    return flow


cdef object carry_codegen(codegen, type plain, type counterpart):
    """Each side has a plain code generator of its own. torch's others serve both."""
    if type(codegen) is not plain and not isinstance(codegen, fx.graph.CodeGen):
        raise TypeError(f"torch.fx cannot use the code generator {type(codegen).__name__}")
    if type(codegen) is not plain:
        return copy.copy(codegen)
    result = counterpart()
    result._body_transformer, result._func_name = codegen._body_transformer, codegen._func_name
    return result


cdef object copy_of(Host host, context, leaf):
    cdef Py_ssize_t found = position(<Flow>(<tuple>context)[0], leaf)
    return leaf if found < 0 else (<list>(<tuple>context)[1])[found]


def from_fx(graph):
    """Copy a torch.fx graph: its nodes with their names, types and meta, and its code generator."""
    cdef Flow flow = sorted_flow(graph, fx.Graph)
    cdef Graph result = Graph(None, graph._tracer_cls, graph._tracer_extras)
    cdef list copies = []
    cdef tuple context = (flow, copies)
    cdef NodeBase node
    cdef Py_ssize_t i
    cdef bint bulk = begin_bulk()
    result._codegen = carry_codegen(graph._codegen, fx.graph.CodeGen, CodeGen)
    try:
        for i in range(flow.size):
            source, target = flow.nodes[i], flow.targets[i]
            op, name = source.op, source.name
            check_target(op, target)
            args = rebuild(result.host, flow.args[i], copy_of, context)
            kwargs = rebuild(result.host, flow.kwargs[i], copy_of, context)
            node = create_node(result, op, target, args, kwargs, name, source.type)
            if node.name is not name:  # one that was assigned, such as "input"
                node.name = name
                result.used_names.add(name)
            if (meta := flow.copy_meta(i)) is not None:
                node.meta = meta
            copies.append(node)
            PyErr_CheckSignals()
    finally:
        end_bulk(bulk)
    return result


def to_fx(graph):
    """Copy a fastfx graph: its nodes with their names, types and meta, and its code generator."""
    cdef Flow flow = sorted_flow(graph, Graph)
    cdef list copies = []
    cdef Py_ssize_t i
    result = fx.Graph(None, graph._tracer_cls, graph._tracer_extras)
    result.set_codegen(carry_codegen(graph._codegen, CodeGen, fx.graph.CodeGen))
    for i in range(flow.size):
        source, target = flow.nodes[i], flow.targets[i]
        args, kwargs = flow.substitute((flow.args[i], flow.kwargs[i]), copies)
        node = result.create_node(source.op, target, args, kwargs, source.name, source.type)
        if node.name != source.name:
            node.name = source.name
        if (meta := flow.copy_meta(i)) is not None:
            node.meta = meta
        copies.append(node)
    return result
