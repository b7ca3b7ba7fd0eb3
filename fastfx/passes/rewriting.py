"""Rewrite rules as a pass that works in place."""

from __future__ import annotations

import pkgutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from fastfx.passes.subject import Subject, uses_torch
from fastfx.rewrite import Language, Rewriter, RewriteReport, Rule
from fastfx.rewrite.rule import as_rules

# By name, so that a framework is imported only once a graph needs it.
_TORCH_LANGUAGE = "fastfx.torch.rules.language:TorchLanguage"
_TORCH_BODIES = "fastfx.torch.rules.bodies:Bodies"
_NUMPY_LANGUAGE = "fastfx.numpy.language:NumpyLanguage"


@dataclass(frozen=True)
class RewriteResult(RewriteReport):
    """A report that also has the fields of a `PassResult`, which pass managers ask for."""

    graph_module: Any = field(default=None, repr=False, compare=False)

    @property
    def modified(self) -> bool:
        return bool(self)


def rewrite(
    subject: Any,
    rules: Iterable[Rule] | Rule,
    *,
    exact: bool = False,
    pure: Collection[Any] = (),
    language: Language | None = None,
) -> RewriteResult:
    """Apply rules to a graph, module or program until none matches, and return a report.

    The report is true if anything changed.

    Args:
        exact: Use only the rules that are marked exact.
        pure: Functions of your own that have no side effects, and so may be matched.
        language: The answers of another framework than PyTorch or NumPy.
    """
    work = Subject(subject, None if language is None else language.dialect, pure)
    rewriter, bodies = Rewriter(rules := as_rules(rules), exact=exact), None
    if language is None and uses_torch(work.graph, work.root):
        language = pkgutil.resolve_name(_TORCH_LANGUAGE)(work.dialect, work.graph)
        bodies = pkgutil.resolve_name(_TORCH_BODIES)()
        rewriter = Rewriter(rules, exact=exact, describe=bodies.describe)
    elif language is None:
        language = pkgutil.resolve_name(_NUMPY_LANGUAGE)(work.dialect, work.graph)
    changed = True  # If a rule raises, the rewrites before it stand.
    try:
        if bodies is None:
            changed = rewriter.run(work.graph, language)
        else:
            changed = bodies.rewrite_all(language, rewriter)
    finally:
        if changed:
            work.refresh()
    return RewriteResult(**vars(rewriter.report), graph_module=subject)
