"""Find the nodes that must stay because a later node depends on how they are rounded.

Declining `Floor` in `Floor(Log(w))` is not enough: it would then run on our stored logarithm. The
runtime has to compute the whole chain, from the last exact value on.
"""

from __future__ import annotations

from collections.abc import Iterator
from operator import getitem
from typing import Any

from fastfx.analysis.python_effects import words
from fastfx.ir.node import Node
from fastfx.onnx.evaluation.rounding import Approximate
from fastfx.onnx.model.effects import effect_of
from fastfx.onnx.model.model import Model
from fastfx.onnx.model.operators import Operator
from fastfx.passes.fold.plan import FoldPlan

# With a varying input, these turn the error of a second one that is nearly zero into a large one.
_DIVIDING = words("Div Mod")


class Approximations:
    """Watches one fold, and remembers which of its values are `Approximate`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._approximate: dict[Node, None] = {}
        self._evaluated: set[Node] = set()  # from the first approximate one on
        self._out_of_range: list[tuple[Node, Node]] = []  # a value, and a node that reads it

    def observe(self, node: Node, value: Any) -> None:
        """See a value that the fold has computed."""
        kind = type(value)
        if kind is Approximate or (kind is tuple and Approximate in map(type, value)):
            self._approximate[node] = None
        if self._approximate:
            self._evaluated.add(node)

    def hold(self, node: Node, value: Approximate) -> None:
        """See a value that the fold means to store."""
        users = [user for user in node.users if type(user.target) is Operator]
        # A product with a 16-bit value that has overflowed is infinite in 16 bits too.
        harmed = [user for user in users if user.target.standard != "Mul"]
        if not (harmed and value.has_overflowed()):
            harmed = [u for u in users if u.target.standard in _DIVIDING and u.args[-1] is node]
            harmed = harmed if harmed and value.has_underflowed() else []
        self._out_of_range += ((node, user) for user in harmed)

    def nodes_to_keep(self, plan: FoldPlan) -> dict[Node, str]:
        """Return the nodes that a plan must not fold after all, each with its reason."""
        kept: dict[Node, str] = {}
        for value, reader in self._sensitive_reads(plan):
            name = f"{reader.target.label} {self._model.describe(reader)!r}"
            reason = f"how a runtime rounds it may change the result of {name}"
            pending = [value]
            while pending:
                node = pending.pop()
                if node in self._approximate and node not in kept:
                    kept[node] = reason
                    pending += node.all_input_nodes
        return {node: reason for node, reason in kept.items() if node.target is not getitem}

    def _sensitive_reads(self, plan: FoldPlan) -> Iterator[tuple[Node, Node]]:
        yield from (read for read in self._out_of_range if read[1] not in self._evaluated)
        left, oversized = plan.report.left, plan.oversized()
        for node in self._approximate:
            for user in node.users:
                if user.name not in left or user in self._evaluated or user in oversized:
                    continue
                operator = user.target
                if type(operator) is Operator and (
                    operator.function or effect_of(operator).unfoldable is None
                ):
                    yield node, user  # Its inputs are constant, and its kernel declined.
