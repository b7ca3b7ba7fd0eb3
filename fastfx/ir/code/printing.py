"""Graphs and nodes as text, in torch.fx's format."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fastfx.ir import conventions
from fastfx.ir.code.spelling import type_name

if TYPE_CHECKING:
    from fastfx.ir.graph import Graph
    from fastfx.ir.node import Node


def format_graph(graph: Graph) -> str:
    return "\n    ".join(["graph():", *(str(node.format_node()) for node in graph.nodes)])


def format_table(graph: Graph) -> str:
    header = ["opcode", "name", "target", "args", "kwargs"]
    rows = [[str(x) for x in (n.op, n.name, n.target, n.args, n.kwargs)] for n in graph.nodes]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, rule, *rows))
    return "\n".join(lines)


def format_node(
    node: Node, parameters: list[str] | None, returns: list[str] | None, show_tensor: bool
) -> str | None:
    """A list that is given and not empty collects its part of the graph's signature."""
    annotation = "" if node.type is None else type_name(node.type)
    if node.op == "output":
        if annotation and returns:
            returns[0] = f" -> {annotation}"
        return f"return {node.args[0] if node.args else ''}"
    if node.op == "placeholder":
        if parameters:
            parameters.append(f"{node.target}: {annotation}" if annotation else str(node.target))
            return None
        details = f"(default={node.args[0]})" if node.args else ""
    elif node.op == "get_attr":
        details = ""
    else:
        args, kwargs = (_format_argument(part, type(node)) for part in (node.args, node.kwargs))
        details = f"(args = {args}, kwargs = {kwargs})"
    prefix = f"{annotation} " if annotation else ""
    if show_tensor and node.op.startswith("call"):
        prefix = conventions.current().tensor_annotation(node.meta) or prefix
    operation = f"{node.op}[target={_format_target(node.target)}]"
    return f"%{node.name} : {prefix}[num_users={len(node.users)}] = {operation}{details}"


def _format_target(target: Any) -> str:
    if isinstance(target, str):
        return target
    module = getattr(target, "__module__", None)
    if module in ("builtins", "_operator") and hasattr(target, "__name__"):
        return f"{module.lstrip('_')}.{target.__name__}"
    return conventions.current().qualified_name(target)


def _format_argument(argument: Any, node_type: type) -> str:
    if isinstance(argument, dict):
        pairs = (f"{key}: {_format_argument(item, node_type)}" for key, item in argument.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(argument, list | tuple):
        items = ", ".join(_format_argument(item, node_type) for item in argument)
        if isinstance(argument, list):
            return f"[{items}]"
        return f"({items},)" if len(argument) == 1 else f"({items})"
    return f"%{argument}" if isinstance(argument, node_type) else str(argument)
