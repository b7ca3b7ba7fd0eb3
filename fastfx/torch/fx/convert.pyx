"""Copies of a graph between fastfx and torch.fx."""

from fastfx.ir.copier cimport Copier
from fastfx.ir.flow cimport Flow
from fastfx.ir.graph cimport Graph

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
    """Return the code generator for a converted graph.

    Each side has a plain code generator of its own. torch's others serve both.
    """
    if type(codegen) is not plain and not isinstance(codegen, fx.graph.CodeGen):
        raise TypeError(f"torch.fx cannot use the code generator {type(codegen).__name__}")
    if type(codegen) is not plain:
        return copy.copy(codegen)
    result = counterpart()
    result._body_transformer, result._func_name = codegen._body_transformer, codegen._func_name
    return result


def from_fx(graph):
    """Copy a torch.fx graph: its nodes with their names, types and meta, and its code generator."""
    cdef Flow flow = sorted_flow(graph, fx.Graph)
    result = Graph(None, graph._tracer_cls, graph._tracer_extras)
    result.set_codegen(carry_codegen(graph._codegen, fx.graph.CodeGen, CodeGen))
    return Copier(flow, result).take_all()


def to_fx(graph):
    """Copy a fastfx graph: its nodes with their names, types and meta, and its code generator."""
    cdef Flow flow = sorted_flow(graph, Graph)
    result = fx.Graph(None, graph._tracer_cls, graph._tracer_extras)
    result.set_codegen(carry_codegen(graph._codegen, CodeGen, fx.graph.CodeGen))
    return Copier(flow, result).take_all()
