"""Fold a loaded model: rounds of the shared passes, while each round gives the next more to do."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fastfx.ir.node import Node
from fastfx.onnx.branches import inline_branches
from fastfx.onnx.dialect import OnnxDialect
from fastfx.onnx.inference import InferenceFailed, infer_types, known_types
from fastfx.onnx.model import Model
from fastfx.onnx.operators import Operator
from fastfx.onnx.shapes import Dimensions, inspected_values, resolve_casts
from fastfx.onnx.value_types import TensorType
from fastfx.onnx.weights import Store
from fastfx.passes import eliminate_common_subexpressions
from fastfx.passes.folding import Folding

#: Told the stage ("folding" or "writing"), how much of it is done, and how much there is.
Progress = Callable[[str, int, int], object]

MAX_ROUNDS = 256

#: The bytes by which a value that is only passed on may exceed its inputs.
WORK_LIMIT = 1 << 26

# A value up to SMALL_VALUE is stored even if it frees nothing, unless such values together would
# grow the file by more than GROWTH. Then only those up to TINY_VALUE are.
SMALL_VALUE = 1024
TINY_VALUE = 64
GROWTH = 3072
# About the least that a node takes in a file.
NODE_SIZE = 32


class Folder:
    """Folds a model in place, and keeps what the report needs."""

    def __init__(self, model: Model, store: Store, progress: Progress | None) -> None:
        self.skipped: list[dict[str, str]] = []
        self.notes: list[str] = []
        self._model = model
        self._dialect = OnnxDialect(model, store)
        self._progress = progress and partial(progress, "folding")
        self._growth_left = GROWTH
        self._has_twins = False  # Whether the last round stored a value that was there already.
        self._types: dict[Node, TensorType] = {}

    def run(self) -> None:
        """Fold until nothing more can be learned."""
        inline_branches(self._model)
        self._learn_types()
        for _ in range(MAX_ROUNDS):
            changed = self._fold()
            # A new constant may decide a branch, or be the shape that inference was missing.
            inlined = inline_branches(self._model)
            learned = (changed or inlined) and self._learn_types()
            if not (inlined or learned):
                break
        else:
            self.notes.append(f"stopped after {MAX_ROUNDS} rounds: folding again may find more")
            self._fold()
        if self._has_twins:
            self._merge()

    def _merge(self) -> None:
        eliminate_common_subexpressions(self._model.graph, dialect=self._dialect)

    def _learn_types(self) -> bool:
        """Find the types that nodes ask about, and tell whether any of them is news."""
        model = self._model
        values = inspected_values(model)
        types = known_types(model, values)
        if len(types) < len(values) and not self.notes:
            try:
                types = infer_types(model, values) | types
            except InferenceFailed as error:
                self.notes.append(f"shapes are unknown, because their inference failed: {error}")
        news = any(self._types.get(value) != known for value, known in types.items())
        self._types = types
        return news

    def _fold(self) -> bool:
        model = self._model
        resolve_casts(model, self._types)
        self._merge()  # First, so that a weight that is transposed twice is stored once.
        folding = self._evaluate(SMALL_VALUE)
        if _growth(folding) > self._growth_left:
            folding = self._evaluate(TINY_VALUE)
        self._growth_left = min(self._growth_left - _growth(folding), GROWTH)

        targets, known = [], len(model.constants)
        for node, tensor in zip(folding.nodes, folding.values, strict=True):
            origin = model.origins[node]
            origin.scope.value_info.pop(origin.name, None)
            targets.append(model.share_constant(tensor, origin.scope.home()))
        folding.apply(targets)
        self._has_twins = len(model.constants) - known < len(targets)

        left = folding.report.left
        self.skipped = [
            {"operator": node.target.label, "output": model.describe(node), "reason": reason}
            for node in (model.graph.nodes if left else ())
            if type(node.target) is Operator and (reason := left.get(node.name))
        ]
        return folding.changed

    def _evaluate(self, size_limit: int) -> Folding:
        self._dialect.dimensions = Dimensions(self._model, self._types)
        return Folding(
            self._model.graph,
            self._dialect,
            size_limit=size_limit,
            work_limit=WORK_LIMIT,
            progress=self._progress,
        )


def _growth(folding: Folding) -> int:
    report = folding.report
    return report.bytes_added - report.bytes_freed - NODE_SIZE * len(report.folded)
