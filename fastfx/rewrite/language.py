"""What rules ask of a framework: a node's operator, arguments and type, and how to add one."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from fastfx.analysis.dialect import Dialect
from fastfx.errors import FastfxError
from fastfx.ir.node import map_aggregate


class RuleError(FastfxError, ValueError):
    """A rule is malformed, names an operator that does not exist, or gives a wrong result."""


class NoMatch(Exception):
    """Raised by a condition or a replacement to decline a match. The report keeps the reason."""


@dataclass(frozen=True, slots=True)
class Schema:
    """The parameters of an operator. An argument that is omitted and has no default is None.

    Attributes:
        inputs: The names of the positional parameters. A call may pass more, which have none.
        defaults: The value of each parameter that a call omits.
        attributes: The arguments that the target itself carries, as an ONNX operator does.
        repeats: The list parameters that also take one integer, and how often it is repeated.
        commutes: The first two arguments can be swapped, if no other is passed.
        replaceable: A rule that names it may remove or add it, though the dialect says that it
            stays or may be random, as it does of custom operators. A write never is.
    """

    inputs: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    repeats: Mapping[str, int] = field(default_factory=dict)
    commutes: bool = False
    replaceable: bool = False

    @staticmethod
    def of_function(function: Any, *, commutes: bool = False) -> Schema:
        """Return a Python function's schema. It names no parameter if there is no signature."""
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        return Schema(
            inputs=tuple(each.name for each in parameters if each.kind < each.VAR_POSITIONAL),
            defaults={
                each.name: each.default for each in parameters if each.default is not each.empty
            },
            commutes=commutes,
            replaceable=True,
        )


class Language:
    """A framework's answers to the rewriter, about one graph.

    The rewriter handles `operator.getitem` itself when it matches, and emits it through `emit`.
    Any method that it calls for a match may raise `NoMatch`, which undoes the match.
    """

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect

    def opened(self) -> AbstractContextManager[Any]:
        """Return the context in which rules run. It may put the graph into the form they match."""
        return nullcontext()

    # Operators

    def lookup(self, name: Any) -> Hashable:
        """Return the key of an operator that a pattern names, or raise RuleError.

        `op.Add` gives "Add", `op.add.Tensor` "add.Tensor", `op.Gelu(x, _domain="com.microsoft")`
        "com.microsoft::Gelu", `op[function]` the function, and `a + b` `operator.add`.
        """
        raise NotImplementedError

    def keys(self, op: str, target: Any) -> tuple[Hashable, ...]:
        """Return the keys that calls of a target match. It is asked once for each target."""
        raise NotImplementedError

    def schema(self, op: str, target: Any) -> Schema | None:
        """Return a target's schema, or None if `normalize` decides for each node.

        It is asked once for each target, and only if a rule reaches a call of it.
        """
        raise NotImplementedError

    def normalize(self, node: Any) -> tuple[Schema, tuple[Any, ...], Mapping[str, Any]] | None:
        """Return a node's schema, args and kwargs, or None if no rule should match it."""
        return None

    # Values

    def type_of(self, node: Any) -> Any:
        """Return an object with the node's `dtype` and `shape`, or None if they are unknown."""
        return None

    def shape_of(self, node: Any) -> tuple[Any, ...] | None:
        """Return a node's sizes as conditions see them. A comparison is true only if proved."""
        shape = getattr(self.type_of(node), "shape", None)
        return None if shape is None else tuple(shape)

    def is_constant(self, node: Any) -> bool:
        """Tell whether a `get_attr` or placeholder is a weight that a fold may read."""
        return bool(node.op == "get_attr")

    def constant(self, node: Any) -> Any:
        """Return the value of a weight, or of pure calls on weights. None stands for unknown."""
        values: dict[Any, Any] = {}
        pending = [node]
        try:
            with self.dialect.evaluating():
                while node not in values:
                    last = pending[-1]
                    if missing := [each for each in last.all_input_nodes if each not in values]:
                        pending += missing
                    elif pending.pop() not in values:
                        values[last] = self._evaluate(last, values)
        except Exception:  # The node stays, and fails in the same way when the graph runs.
            return None
        return values[node]

    def _evaluate(self, node: Any, values: dict[Any, Any]) -> Any:
        if node.op in ("get_attr", "placeholder"):
            return self.dialect.load(node)
        args, kwargs = map_aggregate(
            (node.args, node.kwargs),
            lambda leaf: values[leaf] if type(leaf) is type(node) else leaf,
        )
        return self.dialect.function(node.op, node.target)(*args, **kwargs)

    def equals(self, node: Any, literal: Any) -> bool:
        """Tell whether a constant node holds the number or list that a pattern spells out."""
        return False

    def scope(self, node: Any) -> Hashable:
        """Return the subgraph that a node is in. The calls of one match are all in the same."""
        return None

    def is_pinned(self, node: Any) -> bool:
        """Tell whether a node must stay as it is, as one that the user skips must."""
        return False

    def awaits_fold(self, node: Any) -> bool:
        """Tell whether a fold is about to evaluate a constant call, so that no rule is tried."""
        return False

    def returned_input(self, node: Any) -> Any:
        """Return the input that a call is known to return, the very object, or else None."""
        return None

    def is_copy(self, node: Any) -> bool:
        """Tell whether a call that may return its input, like a conversion, is known not to."""
        return False

    def is_proved(self, node: Any) -> bool:
        """Tell whether a check can never fail, so that it may go with the value that it checks."""
        return False

    # Editing. The graph's insertion point is set, and the rewriter finds new nodes by it.

    def emit(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any], root: Any) -> Any:
        """Add a call, and any nodes that its literals need, as part of what replaces `root`.

        `name` is as for `lookup`. The arguments hold nodes and literals. `kwargs` has `_outputs`,
        a count, if the rule gave one.
        """
        raise NotImplementedError

    def adapt(self, old: Any, new: Any) -> Any:
        """Return the node that replaces `old`, given the node or literal that a rule returned.

        Raises:
            NoMatch: It cannot stand for `old`, as when its type differs.
        """
        if type(new) is not type(old):
            raise NoMatch("the replacement is a literal")
        return new

    def replace(self, old: Any, new: Any) -> None:
        """Make the users of `old` use `new`. This cannot be declined."""
        old.replace_all_uses_with(new)
