"""Simplify a loaded model: rounds of rewriting, each followed by a fold."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable

from fastfx.errors import FastfxError
from fastfx.ir.node import Node
from fastfx.onnx.model.model import Model
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.model.weights import Store
from fastfx.onnx.options import OnnxOptions
from fastfx.onnx.pipeline import Pipeline, Progress
from fastfx.onnx.report import Outcome
from fastfx.onnx.rules import no_ops
from fastfx.onnx.rules.catalog import GRAPH_RULES, RULES
from fastfx.onnx.rules.float16 import float16_nodes
from fastfx.onnx.rules.language import OnnxLanguage
from fastfx.onnx.shapes.inference import Inference
from fastfx.rewrite import Rewriter, Rule
from fastfx.rewrite.rule import as_rules

MAX_ROUNDS = 32


class Simplifier:
    """The `Transform` of `simplify`, for one model. See `simplify_file` for the arguments."""

    def __init__(
        self, rules: Iterable[Rule] | Rule, exact: bool, skip_rules: Iterable[str] | str
    ) -> None:
        skipped = _built_in_names(skip_rules)
        built_in = [rule for rule in RULES if rule.name not in skipped]
        self._graph_rules = [
            rule for rule in GRAPH_RULES if rule.name not in skipped and (rule.exact or not exact)
        ]
        own = as_rules(rules)
        self._rewriter = Rewriter([*own, *built_in], exact=exact, describe=self._describe)
        # A user's pattern meets the graph as it is, then without the nodes that do nothing, and
        # only then can a built-in rule take a part of it.
        cleanup = [rule for rule in built_in if rule in no_ops.RULES]
        self._stages = [own, cleanup, own, None] if own and built_in else [None]
        self._exact = exact
        self._inexact = [rule.name for rule in own if exact and not rule.exact]
        self._graph_uses: Counter[str] = Counter()
        self._history: list[Counter[str]] = []  # the uses so far, after each round
        self._operators: dict[str, str] = {}  # by the names that the rewriters know nodes by

    def __call__(
        self, model: Model, store: Store, options: OnnxOptions, progress: Progress | None
    ) -> Outcome:
        self._model = model
        self._pipeline = Pipeline(
            model,
            store,
            progress,
            size_limit=options.size_limit,
            skip=options.skip,
            rewrite=self._round,
        )
        self._pipeline.run()
        declined = [
            {"operator": self._operators[name], "output": name, "reason": reason}
            for name, reason in self._rewriter.report.declined.items()
        ]
        return Outcome(self._pipeline.skipped, self._notes(), dict(self._uses()), declined)

    def _round(self, model: Model, inference: Inference) -> bool:
        if len(self._history) == MAX_ROUNDS:
            return False
        kept = self._pipeline.kept | (float16_nodes(model, inference) if self._exact else {})
        language = OnnxLanguage(model, inference, kept, self._pipeline.constants.reserve)
        changed = False
        for rules in self._stages:
            changed |= self._rewriter.run(model.graph, language, only=rules)
        for rule in self._graph_rules:
            if not (changed and rule.waits) and (uses := rule.run(language)):
                self._graph_uses[rule.name] += uses
                changed = True
        language.declare_new_values()
        if changed:
            self._history.append(self._uses())
        return changed

    def _describe(self, node: Node) -> str:
        name = self._model.describe(node)
        call = node if type(node.target) is Operator or not node.args else node.args[0]
        self._operators[name] = getattr(call.target, "label", "")
        return name

    def _uses(self) -> Counter[str]:
        return Counter(self._rewriter.report.uses) + self._graph_uses

    def _notes(self) -> list[str]:
        unsettled = set(self._rewriter.report.unsettled)
        if len(self._history) == MAX_ROUNDS:
            unsettled.update(self._history[-1] - self._history[-3])
        notes = {
            "these rules never settle, and were stopped": sorted(unsettled),
            "these rules are not marked exact, and were not used": self._inexact,
        }
        return [f"{note}: {', '.join(names)}" for note, names in notes.items() if names]


def _built_in_names(given: Iterable[str] | str) -> set[str]:
    """Check the names of some built-in rules. "all" stands for every one."""
    names = {given} if isinstance(given, str) else set(given)
    known = {rule.name for rule in RULES} | {rule.name for rule in GRAPH_RULES}
    for name in sorted(names - known - {"all"}, key=str):
        close = difflib.get_close_matches(str(name), known, 1)
        hint = f"did you mean {close[0]}?" if close else "docs/simplify.md lists them"
        raise FastfxError(f"there is no built-in rule {name!r}: {hint}")
    return known if "all" in names else names
