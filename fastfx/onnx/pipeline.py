"""The order of the steps that fold a loaded model, and simplify it if it has a rewriting step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial

from fastfx.ir.memory import Bulk
from fastfx.ir.node import Node
from fastfx.onnx.branches import inline_branches
from fastfx.onnx.constants import ConstantFolder, nodes_without_room_for_constants, share_constant
from fastfx.onnx.dialect.dialect import SKIPPED, OnnxDialect
from fastfx.onnx.model.model import Model
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.model.weights import Store
from fastfx.onnx.shapes.contents import MEASURES
from fastfx.onnx.shapes.folding import ShapePlan, explain_unknown_size
from fastfx.onnx.shapes.inference import Inference
from fastfx.passes import eliminate_common_subexpressions

#: Told the stage ("folding" or "writing"), how much of it is done, and how much there is.
Progress = Callable[[str, int, int], object]
#: Edits a model, leaves the `kept` nodes alone, and tells whether it changed anything.
Rewrite = Callable[[Model, Inference], bool]


class Pipeline:
    """Folds a model in place.

    Args:
        size_limit: The bytes that one constant may add. With None, the file must not grow.
        skip: The operator types, node names or output names of nodes that stay as they are.
        rewrite: Runs after each fold, and is followed by another for as long as it returns true.

    Attributes:
        skipped: Why nodes stay that might have folded, as a report lists them.
        kept: The nodes that no step may fold, merge or rewrite, each with its reason.
        constants: Folds the constants, within the size budget.
    """

    def __init__(
        self,
        model: Model,
        store: Store,
        progress: Progress | None,
        *,
        size_limit: float | None = None,
        skip: Collection[str] = (),
        rewrite: Rewrite | None = None,
    ) -> None:
        self.skipped: list[dict[str, str]] = []
        self.kept = nodes_without_room_for_constants(model)
        self.kept |= dict.fromkeys(_named_nodes(model, skip), SKIPPED)
        self._model, self._store, self._rewrite = model, store, rewrite
        report = progress and partial(progress, "folding")
        self.constants = ConstantFolder(model, store, self.kept, size_limit, report)

    def run(self) -> None:
        """Fold, then rewrite and fold again until nothing changes."""
        with Bulk():
            inference = self._fold()
            while self._rewrite and self._rewrite(self._model, inference):
                inference = self._fold()
            self.skipped = list(self._reasons(inference))

    def stays(self, node: Node) -> bool:
        """Tell whether a node must be left as it is."""
        return node in self.kept

    def _fold(self) -> Inference:
        """Fold once, and return what is known of the values that are left."""
        inference, kept = Inference(self._model, self.stays), len(self.kept)
        self._fold_shapes(inference)
        self._merge()  # First, so that a weight that is transposed twice is stored once.
        for node in self.constants.run():
            inference.forget(node)
        if self.constants.has_repeats:
            self._merge()
        return inference if len(self.kept) == kept else Inference(self._model, self.stays)

    def _fold_shapes(self, inference: Inference) -> None:
        model = self._model
        plan = ShapePlan(model, inference)
        self.kept.update(plan.kept)
        for node, cast in plan.casts.items():
            node.target = model.origins[node].scope.home().share_operator(cast)
            node.args = node.args[:1]
        for node, value in plan.values.items():
            target = share_constant(model, node, self._store.keep(value))
            node.args, node.op, node.target = (), "get_attr", target
        inline_branches(model, plan.branches)

    def _merge(self) -> None:
        dialect = OnnxDialect(self._model, self.kept)
        eliminate_common_subexpressions(self._model.graph, dialect=dialect)

    def _reasons(self, inference: Inference) -> Iterator[dict[str, str]]:
        model = self._model
        for node in model.graph.nodes if self.constants.left else model.calls(*MEASURES):
            if type(node.target) is Operator and (entry := self._reason(node, inference)):
                yield {"operator": node.target.label, "output": model.describe(node), **entry}

    def _reason(self, node: Node, inference: Inference) -> dict[str, str] | None:
        if reason := self.constants.left.get(node.name):
            size = self.constants.oversized.get(node)
            return {"reason": reason} | ({"option": f"--size-limit {size}"} if size else {})
        if node.target.standard not in MEASURES:
            return None
        if node in self.kept:
            return {"reason": self.kept[node]}
        return explain_unknown_size(self._model, inference, node)


def _named_nodes(model: Model, names: Collection[str]) -> list[Node]:
    nodes = model.graph.nodes if names else ()
    return [n for n in nodes if type(n.target) is Operator and model.is_named(n, names)]
