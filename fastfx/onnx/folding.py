"""Fold a loaded model: rounds of the shared passes, while each round gives the next more to do."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial

from fastfx.ir.node import Node
from fastfx.onnx.branches import inline_branches, rename_inlined_nodes
from fastfx.onnx.dialect import OnnxDialect
from fastfx.onnx.evaluation import WORK_LIMIT
from fastfx.onnx.functions import called_functions, drop_uncalled_functions
from fastfx.onnx.inference import Inference, InferenceFailed, known_types
from fastfx.onnx.model import Model
from fastfx.onnx.operators import Operator
from fastfx.onnx.shapes import inspected_values, resolve_casts
from fastfx.onnx.value_types import TensorType
from fastfx.onnx.weights import Store
from fastfx.passes import eliminate_common_subexpressions
from fastfx.passes.folding import Folding

#: Told the stage ("folding" or "writing"), how much of it is done, and how much there is.
Progress = Callable[[str, int, int], object]

MAX_ROUNDS = 256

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
        self._model, self._store = model, store
        self._progress = progress and partial(progress, "folding")
        self._inference = Inference()
        self._can_infer = True
        self._types: dict[Node, TensorType] = {}
        self._left: dict[str, str] = {}  # the last round's reasons, by node name
        self._growth_left = GROWTH
        self._has_twins = False  # whether the last round stored a value that was there already

    def run(self) -> None:
        """Fold until nothing more can be learned."""
        model = self._model
        never_called = set(model.functions) - called_functions(model, set())
        with closing(self._inference):
            inlined = self._rounds()
        if self._has_twins:
            self._merge()
        if inlined:
            rename_inlined_nodes(model)
        drop_uncalled_functions(model, never_called)

        self.skipped = [
            {"operator": node.target.label, "output": model.describe(node), "reason": reason}
            for node in (model.graph.nodes if self._left else ())
            if type(node.target) is Operator and (reason := self._left.get(node.name))
        ]
        if defaults := sum(port.default is not None for port in model.main.inputs.values()):
            self.notes.append(f"initializers that are also inputs are not constant: {defaults:,}")

    def _rounds(self) -> int:
        """Run the rounds, and return how many branches they inlined."""
        total = inline_branches(self._model)
        self._learn_types()
        for _ in range(MAX_ROUNDS - 1):
            changed = self._fold()
            # A new constant may decide a branch, or be the shape that inference was missing.
            inlined = inline_branches(self._model)
            learned = (changed or inlined) and self._learn_types()
            if not (inlined or learned):
                return total
            total += inlined
        self._fold()
        self.notes.append(f"stopped after {MAX_ROUNDS} rounds: folding again may find more")
        return total

    def _learn_types(self) -> bool:
        """Find the types that nodes ask about, and tell whether any of them is news."""
        values = inspected_values(self._model)
        types = known_types(self._model, values)
        if len(types) < len(values) and self._can_infer:
            try:
                types = self._inference.types(self._model, values) | types
            except InferenceFailed as error:
                self._can_infer = False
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
        self._left = folding.report.left
        return folding.changed

    def _dialect(self) -> OnnxDialect:
        return OnnxDialect(self._model, self._store, self._types)

    def _merge(self) -> None:
        eliminate_common_subexpressions(self._model.graph, dialect=self._dialect())

    def _evaluate(self, size_limit: int) -> Folding:
        return Folding(
            self._model.graph,
            self._dialect(),
            size_limit=size_limit,
            work_limit=WORK_LIMIT,
            progress=self._progress,
        )


def _growth(folding: Folding) -> int:
    report = folding.report
    return report.bytes_added - report.bytes_freed - NODE_SIZE * len(report.folded)
