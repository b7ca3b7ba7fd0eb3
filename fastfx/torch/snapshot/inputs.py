"""Checking, in nodes, that a call's arguments are like the examples that a program was made for.

The checks that PyTorch adds are lost in a copy or a pickle, and pass any dtype, rank or None.
"""

from __future__ import annotations

import operator
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.graph import _PyTreeCodeGen
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fastfx.torch.fx.checks import require, require_tensor, require_value


def check_inputs(graph: fx.Graph, program: ExportedProgram, *, strides: bool) -> None:
    """Add the checks to the graph of `program.module()`, at its insertion point.

    With `strides`, tensors must also be laid out as their examples were.
    """
    sizes: list[tuple[fx.Node, Any, str]] = []
    for node, name, example in _unpack_arguments(graph):
        if isinstance(example, torch.SymInt):
            sizes.append((node, example, name))
        elif not isinstance(example, Tensor):
            require_value(graph, node, example, name)
        else:
            require_tensor(graph, node, name)
            is_static = all(type(size) is int for size in example.shape)
            for field in ("shape" if is_static else "ndim", "dtype", "device"):
                value = tuple(example.shape) if field == "shape" else getattr(example, field)
                found = graph.call_function(getattr, (node, field))
                require_value(graph, found, value, f"{name}.{field}")
            for axis, size in enumerate(() if is_static else example.shape):
                found, label = graph.call_method("size", (node, axis)), f"{name}.size({axis})"
                if type(size) is int:
                    require_value(graph, found, size, label)
                else:
                    sizes.append((found, size, label))
            for axis, stride in enumerate(example.stride() if strides else ()):
                found, label = graph.call_method("stride", (node, axis)), f"{name}.stride({axis})"
                if type(stride) is int:
                    require_value(graph, found, stride, label)
                else:
                    sizes.append((found, stride, label))
    if sizes:
        _check_sizes(graph, program, sizes)


def _unpack_arguments(graph: fx.Graph) -> list[tuple[fx.Node, str, Any]]:
    """Take nested arguments apart in nodes, and return each leaf with its name and example.

    Generated code would pass over the items of a list or dict that the example did not have.
    """
    info = graph._codegen.pytree_info  # type: ignore[attr-defined]
    positional, named = info.in_spec.children()
    placeholders = list(graph.find_nodes(op="placeholder"))
    pending, leaves = iter(placeholders), []
    for name, spec in zip(info.orig_args, positional.children() + named.children(), strict=True):
        olds = [next(pending) for _ in range(spec.num_leaves)]
        with graph.inserting_before(placeholders[0]):
            whole = graph.placeholder(name)
        parts = [whole]
        if not spec.is_leaf():
            flat = graph.call_function(pytree.tree_flatten, (whole,))
            items, layout = (graph.call_function(operator.getitem, (flat, i)) for i in (0, 1))
            text = graph.call_function(repr, (layout,))
            example = pytree.tree_unflatten([...] * spec.num_leaves, spec)
            is_alike = graph.call_function(operator.eq, (text, repr(spec)))
            require(graph, is_alike, f"{name} like {repr(example).replace('Ellipsis', '...')}")
            parts = [graph.call_function(operator.getitem, (items, i)) for i in range(len(olds))]
        for index, (old, part) in enumerate(zip(olds, parts, strict=True)):
            part.meta = dict(old.meta)
            old.replace_all_uses_with(part)
            label = name if spec.is_leaf() else f"{name}[{index}]"
            leaves.append((part, label, old.meta.get("val")))
    for old in placeholders:
        graph.erase_node(old)
    shallow = ((0,) * positional.num_children, dict.fromkeys(named.context, 0))
    graph.set_codegen(_PyTreeCodeGen(info._replace(in_spec=pytree.tree_structure(shallow))))
    return leaves


def _check_sizes(graph: fx.Graph, program: ExportedProgram, sizes: list[Any]) -> None:
    """Check dynamic sizes against their ranges, each other, and what the code asked about them."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    values: dict[Any, Any] = {}
    names: dict[Any, Any] = {}
    conditions = []
    for node, size, name in sorted(sizes, key=lambda each: not each[1].node.expr.is_Symbol):
        found, expected = sympy.Symbol(name, integer=True), size.node.expr
        values[found] = fx.Proxy(node, tracer)
        offset, term = expected.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        is_new = symbol.is_Symbol and symbol not in values
        if is_new and expected.is_Symbol:
            values[symbol], names[symbol] = values[found], found
            continue
        if is_new:  # A derived size, such as `2 * n + 1`, may be the only one to tell `n`.
            values[symbol] = (values[found] - int(offset)) // int(factor)
            names[symbol] = sympy.Symbol("n")
        conditions.append(sympy.Eq(found, expected))
    shape_env = sizes[0][1].node.shape_env
    for symbol in names:
        bounds = shape_env.var_to_range[symbol]
        bounds &= program.range_constraints.get(symbol, bounds)
        if bounds.lower.is_Integer and bounds.lower != 0:
            conditions.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
        if bounds.upper.is_Integer:
            conditions.append(sympy.Le(symbol, bounds.upper))
    conditions += [shape_env.replace(guard.expr) for guard in shape_env.guards]
    for condition in dict.fromkeys(conditions):
        if condition.free_symbols and condition.free_symbols <= values.keys():
            holds = sympy_interp(PythonReferenceAnalysis, values, condition)
            require(graph, holds.node, str(condition.xreplace(names)))
