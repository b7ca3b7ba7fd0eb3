"""The step of a fold that applies rewrite rules."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate, chain
from typing import Any

from torch import nn

from fastfx.passes.report import FoldReport, SimplifyReport
from fastfx.rewrite import Rewriter
from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.pipeline.working import WorkingGraph
from fastfx.torch.rules.bodies import Bodies
from fastfx.torch.rules.checks import remove_idle_detaches, remove_redundant_checks
from fastfx.torch.rules.language import TorchLanguage, sources_of


class RuleStep:
    """Applies the rules of a working graph's options.

    Args:
        weights_change: The folded graph will run on other weights too.
        unfoldable: The merges to decline: see `unfolded_merges`.
    """

    def __init__(
        self, work: WorkingGraph, *, weights_change: bool, unfoldable: Mapping[str, str]
    ) -> None:
        work.make_editable()
        groups = work.options.rules
        settings: dict[str, Any] = {
            "skip": work.options.skip and work.skips,
            "weights_change": weights_change,
            "unfoldable": unfoldable,
        }
        self._language = TorchLanguage(work.dialect, work.graph, **settings)
        self._bodies = Bodies(originals=work.originals, **settings)
        # The backend owns its module and may run the unfolded graph on it. So there a body is
        # replaced in place, and keeps its parameters.
        if not weights_change:
            self._bodies.install, self._bodies.hoists = _replace_in_copy, True
        exact, describe = work.options.exact, self._bodies.describe
        self._rewriter = Rewriter(chain(*groups), exact=exact, describe=describe)
        self._stages = list(accumulate(groups))

    def __call__(self, work: WorkingGraph) -> bool:
        changed = self._apply(self._language)
        # The fold inlines the outer graph's `no_grad` regions, and runs this step again.
        changed |= self._bodies.rewrite(self._language, self._apply, regions=False)
        del self._stages[:-1]
        return remove_redundant_checks(self._language) or changed

    def _apply(self, language: TorchLanguage) -> bool:
        detached = remove_idle_detaches(language)
        changes = [self._rewriter.run(language.graph, language, only) for only in self._stages]
        return detached or any(changes)

    def unfolded_merges(self, fold: FoldReport) -> dict[str, str]:
        """Return why the fold did not store the new weight of a merge, by the merge's root.

        Such a merge only makes the graph slower.
        """
        gone = {*fold.folded, *fold.pruned}
        return {
            root: next(
                (fold.left[each.name] for each in sources_of(weight) if each.name in fold.left),
                "it cannot be folded",
            )
            for weight, root in self._language.merged.items()
            if not weight._erased
            and (weight.name not in gone or weight.graph is not self._language.graph)
        }

    def report(self, fold: FoldReport) -> SimplifyReport:
        """Return a fold's report with what the rules did."""
        return SimplifyReport(**vars(fold), rules=self._rewriter.report)


def _replace_in_copy(dialect: TorchDialect, target: str, body: nn.Module) -> None:
    """Set a submodule, having copied the root and each module on the way, which are the user's."""
    dialect.set_root(_with_submodule(dialect.root, target.split("."), body))


def _with_submodule(owner: Any, path: list[str], module: nn.Module) -> Any:
    name, *rest = path
    child = _with_submodule(getattr(owner, name), rest, module) if rest else module
    clone = object.__new__(type(owner))
    vars(clone).update(vars(owner))
    if isinstance(owner, nn.Module):
        vars(clone)["_modules"] = dict(owner._modules)
    setattr(clone, name, child)
    return clone
