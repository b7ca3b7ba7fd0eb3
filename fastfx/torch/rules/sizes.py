"""Symbolic sizes as rules see them. Comparing a `SymInt` itself would specialize the graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch


def always_holds(condition: bool | torch.SymBool) -> bool:
    """Tell whether a condition on sizes is true for every input, without adding a guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It loads sympy.

    return statically_known_true(condition)


def _comparing(compare: Any) -> Callable[[Any, Any], bool]:
    def method(self: DynamicSize, other: Any) -> bool:
        if not isinstance(other, int | DynamicSize):
            return NotImplemented
        return always_holds(compare(self.symbol, _symbol(other)))

    return method


def _computing(function: Any, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: DynamicSize, other: Any) -> Any:
        if not isinstance(other, int | DynamicSize):
            return NotImplemented
        args = (other, self) if reflected else (self, other)
        return DynamicSize(function(*map(_symbol, args)), function, args)

    return method


class DynamicSize:
    """A size that varies. A comparison is true only if it holds for every input.

    `!=` is the opposite of `==`. In a replacement the size becomes the node `target(*args)`.
    """

    def __init__(self, symbol: torch.SymInt, target: Any, args: tuple[Any, ...]) -> None:
        self.symbol, self.target, self.args = symbol, target, args

    __eq__ = _comparing(operator.eq)
    __lt__, __le__ = _comparing(operator.lt), _comparing(operator.le)
    __gt__, __ge__ = _comparing(operator.gt), _comparing(operator.ge)
    __add__ = __radd__ = _computing(operator.add)
    __mul__ = __rmul__ = _computing(operator.mul)
    __sub__, __rsub__ = _computing(operator.sub), _computing(operator.sub, reflected=True)
    __floordiv__, __mod__ = _computing(operator.floordiv), _computing(operator.mod)

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} varies: compare it with 0 to ask what is proved")

    def __repr__(self) -> str:
        return str(self.symbol)


def _symbol(size: Any) -> Any:
    return size.symbol if isinstance(size, DynamicSize) else size


def sizes_of(node: Any, example: torch.Tensor) -> tuple[Any, ...]:
    """Return a node's shape, as integers and `DynamicSize`s."""
    return tuple(_size(node, dim, size) for dim, size in enumerate(example.shape))


def _size(node: Any, dim: int, size: Any) -> Any:
    known = size if isinstance(size, int) else size.node.maybe_as_int()
    return DynamicSize(size, torch.ops.aten.sym_size.int, (node, dim)) if known is None else known


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Tell whether two lists of integers and `SymInt`s are proved to be equal."""
    return len(first) == len(second) and all(
        always_holds(one == other) for one, other in zip(first, second, strict=True)
    )
