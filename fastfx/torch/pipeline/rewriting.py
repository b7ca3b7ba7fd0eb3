"""The step of a fold that applies rewrite rules."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate, chain

from fastfx.passes.report import FoldReport, SimplifyReport
from fastfx.rewrite import Rewriter
from fastfx.torch.pipeline.working import WorkingGraph
from fastfx.torch.rules.checks import remove_redundant_checks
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
        self._rewriter = Rewriter(chain(*groups), exact=work.options.exact)
        self._stages = list(accumulate(groups))
        self._language = TorchLanguage(
            work.dialect,
            work.graph,
            skip=work.options.skip and work.skips,
            weights_change=weights_change,
            unfoldable=unfoldable,
        )

    def __call__(self, work: WorkingGraph) -> bool:
        changes = [self._rewriter.run(work.graph, self._language, only) for only in self._stages]
        del self._stages[:-1]
        return remove_redundant_checks(self._language) or any(changes)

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
            if not weight._erased and weight.name not in gone
        }

    def report(self, fold: FoldReport) -> SimplifyReport:
        """Return a fold's report with what the rules did."""
        return SimplifyReport(**vars(fold), rules=self._rewriter.report)
