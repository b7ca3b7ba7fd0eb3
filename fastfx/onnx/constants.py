"""Evaluate a model's constant nodes, and store as many of their values as the budget allows."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from fastfx.ir.node import Node
from fastfx.onnx.dialect.dialect import FoldingDialect
from fastfx.onnx.evaluation.calls import WORK_LIMIT
from fastfx.onnx.io.writer import Encoding
from fastfx.onnx.model.model import Model
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.model.tensor import StoredTensor
from fastfx.onnx.model.weights import Store
from fastfx.onnx.proto.wire import total_size
from fastfx.passes.fold.plan import SIZE_LIMIT, FoldPlan

#: By default, a value of this many bytes is always stored: it takes about the room of its node.
TINY_VALUE = 64
#: By default, larger ones are stored while the file has grown by no more than this.
GROWTH = 3072
# A fold stores no larger value beside the weights that it comes from.
_LARGEST_COPY = 4096
# About the least that a node takes in a file, beside its name and metadata.
_NODE_BYTES = 32
# About what the names and types of a rewrite's new values take.
_DECLARATION_BYTES = 128
_FIRST_IR_WITH_FREE_INITIALIZERS = 4  # Before it, each must also be an input of the main graph.
_ANY_CONSTANT = 9  # Before this opset, a Constant holds only floats.


class ConstantFolder:
    """Replaces constant nodes by their values.

    Args:
        kept: The nodes that stay, with their reasons. Those that rounding keeps are added.
        size_limit: The bytes that one value may add, or None for the default budget.

    Attributes:
        left: Why each node stays whose inputs are constant, by the node's name in the graph.
        oversized: The bytes of each value that a larger size limit would store.
        has_repeats: Whether a new constant equals another, so that more nodes may now merge.
    """

    def __init__(
        self,
        model: Model,
        store: Store,
        kept: dict[Node, str],
        size_limit: float | None,
        progress: Callable[[int, int], object] | None,
    ) -> None:
        self.left: dict[str, str] = {}
        self.oversized: dict[Node, int] = {}
        self.has_repeats = False
        self._model, self._store, self._kept = model, store, kept
        self._size_limit, self._progress = size_limit, progress
        self._reserved: set[Hashable] = set()
        self._spare: int | None = None

    def reserve(self, key: Hashable, size: int) -> bool:
        """Tell whether the next run would store a new value that frees nothing, and count it in."""
        if self._size_limit is not None:
            return size <= min(self._size_limit, _LARGEST_COPY)
        if size <= TINY_VALUE or key in self._reserved:
            return True
        if size > _LARGEST_COPY:
            return False
        if self._spare is None:  # Values of about this size are stored all together, or not at all.
            waiting = sum(other for other in self.oversized.values() if other <= 2 * _LARGEST_COPY)
            self._spare = self._room() - waiting
        if size + _DECLARATION_BYTES > self._spare:
            return False
        self._spare -= size + _DECLARATION_BYTES
        self._reserved.add(key)
        return True

    def run(self) -> list[Node]:
        """Fold, and return the nodes that have become constants."""
        self.has_repeats, self._reserved, self._spare = False, set(), None
        if self._size_limit is not None:
            return self._apply(self._plan(self._size_limit))
        # First what frees room or takes none. Then ever larger values, for as long as they fit.
        limit = TINY_VALUE
        stored = self._apply(self._plan(limit))
        room = self._room() if self._next_limit(limit) else 0
        while limit := self._next_limit(limit):
            plan = self._plan(limit)
            if (room := room - self._growth(plan)) < 0:
                break
            stored += self._apply(plan)
        return stored

    def _next_limit(self, limit: int) -> int:
        """Return a limit that is twice as large or more and stores another value, or else 0."""
        smallest = min(self.oversized.values(), default=SIZE_LIMIT + 1)
        if limit >= SIZE_LIMIT or smallest > SIZE_LIMIT:
            return 0
        return max(min(2 * limit, SIZE_LIMIT), smallest)

    def _plan(self, size_limit: float) -> FoldPlan:
        while True:
            dialect = FoldingDialect(self._model, self._kept, self._store)
            plan = FoldPlan(
                self._model.graph,
                dialect,
                size_limit=size_limit,
                net_limit=self._size_limit is not None,
                work_limit=WORK_LIMIT,
                progress=self._progress,
            )
            rounded = dialect.approximations.nodes_to_keep(plan)
            if not rounded:
                return plan
            self._kept.update(rounded)

    def _apply(self, plan: FoldPlan) -> list[Node]:
        self.left, self.oversized = plan.report.left, plan.oversized()
        model, known = self._model, len(self._model.constants)
        targets = [share_constant(model, *x) for x in zip(plan.nodes, plan.values, strict=True)]
        self.has_repeats |= len(model.constants) - known < len(targets)
        return plan.apply(targets)

    def _room(self) -> int:
        """Return the bytes by which the model may still grow."""
        return self._model.file_bytes + GROWTH - total_size(Encoding(self._model, None).pieces)

    def _growth(self, plan: FoldPlan) -> int:
        """Return about the most by which a plan would make the file larger."""
        report, origins = plan.report, self._model.origins
        gone = {*report.folded, *report.pruned}
        nodes = (node for node in self._model.graph.nodes if node.name in gone)
        freed = sum(_NODE_BYTES + len(origins[node].rest) for node in nodes)
        return report.bytes_added - report.bytes_freed - freed


def nodes_without_room_for_constants(model: Model) -> dict[Node, str]:
    """Return the nodes of scopes that can have neither initializers nor integer Constants."""
    roots = [model.main] * (model.ir_version < _FIRST_IR_WITH_FREE_INITIALIZERS) + model.functions
    old = {root for root in roots if (root.opset or _ANY_CONSTANT) < _ANY_CONSTANT}
    return {
        node: f"before opset {_ANY_CONSTANT}, a subgraph or a function cannot hold every constant"
        for scope, nodes in (model.members() if old else {}).items()
        if scope is not model.main and scope.root() in old
        for node in nodes
        if type(node.target) is Operator
    }


def share_constant(model: Model, node: Node, tensor: StoredTensor) -> str:
    """Keep the value that is to replace a node, and return its `get_attr` target."""
    origin = model.origins[node]
    origin.scope.value_info.pop(origin.name, None)
    return model.share_constant(tensor, origin.scope.home())
