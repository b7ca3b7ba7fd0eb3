"""Rewrite rules on NumPy graphs: `op.add` is `np.add`, and matches `a + b` too."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from fastfx.analysis.dialect import Dialect
from fastfx.analysis.python_effects import words
from fastfx.ir.graph import Graph
from fastfx.ir.module import GraphModule
from fastfx.passes import rewrite
from fastfx.rewrite import Language, NoMatch, RewriteReport, Rule, RuleError, Schema

_OPERATORS: dict[Any, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    operator.matmul: np.matmul,
    operator.pow: np.power,
    operator.neg: np.negative,
    operator.abs: np.absolute,
}
_COMMUTATIVE = (np.add, np.multiply, np.equal, np.not_equal, np.logical_and, np.logical_or)
# The methods that take the same arguments as the functions of their names.
_METHODS = words("all any argmax argmin cumsum max mean min prod ravel squeeze std sum var")


class NumpyLanguage(Language):
    """A node's type is known if it has a `meta["val"]`, or reads an array of the module."""

    def __init__(self, dialect: Dialect, graph: Graph, skipped: Collection[str] = ()) -> None:
        super().__init__(dialect)
        self._graph, self._skipped = graph, skipped

    def lookup(self, name: Any) -> Hashable:
        return id(_standard(_function(name)))

    def keys(self, op: str, target: Any) -> tuple[Hashable, ...]:
        if op == "call_method":
            return (self.lookup(target),) if target in _METHODS else ()
        return (id(_standard(target)),)

    def schema(self, op: str, target: Any) -> Schema:
        function = _standard(_function(target))
        return Schema.of_function(function, commutes=function in _COMMUTATIVE)

    def type_of(self, node: Any) -> Any:
        is_weight = node.op == "get_attr" and self._graph.owning_module is not None
        return self.dialect.load(node) if is_weight else node.meta.get("val")

    def equals(self, node: Any, literal: Any) -> bool:
        value = self.constant(node)
        return np.shape(value) == np.shape(literal) and np.array_equal(value, literal)

    def is_pinned(self, node: Any) -> bool:
        return node.name in self._skipped

    def emit(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any], root: Any) -> Any:
        kwargs.pop("_outputs", None)
        return self._graph.call_function(_function(name), args, kwargs)

    def adapt(self, old: Any, new: Any) -> Any:
        new = super().adapt(old, new)
        before, after = self.type_of(old), self.type_of(new)
        are_known = isinstance(before, np.ndarray) and isinstance(after, np.ndarray)
        if are_known and (before.dtype, before.shape) != (after.dtype, after.shape):
            raise NoMatch("the replacement has another dtype or shape")
        return new

    def replace(self, old: Any, new: Any) -> None:
        new.meta = old.meta | new.meta
        super().replace(old, new)


def _function(name: Any) -> Any:
    function = operator.attrgetter(name) if isinstance(name, str) else lambda _: name
    try:
        found = function(np)
    except AttributeError:
        raise RuleError(f"NumPy has no function {name!r}") from None
    if not callable(found):
        raise RuleError(f"{name!r} is not a function")
    return found


def _standard(function: Any) -> Any:
    return _OPERATORS.get(function, function) if isinstance(function, Hashable) else function


def run_both(rule: Rule, model: Any, inputs: Any) -> tuple[RewriteReport, list[Any], list[Any]]:
    """Return the report of a rule on a copy of a module, and the outputs before and after."""
    if not isinstance(model, GraphModule) or inputs is None:
        raise TypeError("to check a rule on NumPy, give a fastfx.GraphModule and its inputs")
    original, rewritten = copy.deepcopy(model), copy.deepcopy(model)
    report = rewrite(rewritten, rule)
    before, after = (module(*copy.deepcopy(inputs)) for module in (original, rewritten))
    if isinstance(before, tuple | list):
        return report, list(before), list(after)
    return report, [before], [after]
