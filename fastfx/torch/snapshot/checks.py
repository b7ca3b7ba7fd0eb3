"""Nodes that check a frozen module's arguments. They need only PyTorch, so they survive saving."""

from __future__ import annotations

import operator
from typing import Any

import torch


def require(graph: Any, condition: Any, assumption: str) -> None:
    """Add a node that raises AssertionError, naming the assumption, unless a node is true."""
    graph.call_function(torch._assert, (condition, f"this module was frozen for {assumption}"))


def require_value(graph: Any, node: Any, value: Any, name: str) -> None:
    """Require that a node gives a literal."""
    if value is None or type(value) is bool:
        condition = graph.call_function(operator.is_, (node, value))
    elif type(value) is float:  # Equality would take 1 for 1.0, and never a NaN for a NaN.
        text = graph.call_function(repr, (node,))
        condition = graph.call_function(operator.eq, (text, repr(value)))
    else:
        condition = graph.call_function(operator.eq, (node, value))
    require(graph, condition, f"{name}={value!r}")


def require_tensor(graph: Any, node: Any, name: str) -> None:
    require(graph, graph.call_function(torch.is_tensor, (node,)), f"a tensor as {name}")
