"""Nodes that check what a frozen module assumed. They need only PyTorch, so they survive saving."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

_MESSAGE = "this module was frozen for {}"


class Setting(NamedTuple):
    """A global setting, as the call that reads it and the value that it had."""

    getter: Callable[..., Any]
    args: tuple[Any, ...]
    value: Any

    @property
    def source(self) -> str:
        """The call, as Python code."""
        return f"torch.{self.getter.__name__}({', '.join(map(repr, self.args))})"


def read_setting(getter: Callable[..., Any], *args: Any) -> Setting:
    return Setting(getter, args, getter(*args))


def require(graph: Any, condition: Any, assumption: str) -> None:
    """Add a node that raises AssertionError, naming the assumption, unless a node is true."""
    graph.call_function(torch._assert, (condition, _MESSAGE.format(assumption)))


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


def require_settings(graph: Any, settings: Iterable[Setting]) -> None:
    """Start a graph by requiring those of some settings that it does not require yet."""
    present = {n.args[-1] for n in graph.find_nodes(op="call_function", target=torch._assert)}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for each in settings:
            if _MESSAGE.format(f"{each.source}={each.value!r}") not in present:
                found = graph.call_function(each.getter, each.args)
                require_value(graph, found, each.value, each.source)
