"""Rewrite rules as a pass that works in place."""

from __future__ import annotations

import pkgutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from fastfx.passes.subject import Subject, uses_torch
from fastfx.rewrite import Language, Rewriter, RewriteReport, Rule

# By name, so that a framework is imported only once a graph needs it.
_TORCH_LANGUAGE = "fastfx.torch.rules.language:TorchLanguage"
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
    rewriter = Rewriter(rules, exact=exact)
    work = Subject(subject, None if language is None else language.dialect, pure)
    if language is None:
        name = _TORCH_LANGUAGE if uses_torch(work.graph, work.root) else _NUMPY_LANGUAGE
        language = pkgutil.resolve_name(name)(work.dialect, work.graph)
    changed = True  # If a rule raises, the rewrites before it stand.
    try:
        changed = rewriter.run(work.graph, language)
    finally:
        if changed:
            work.refresh()
    return RewriteResult(**vars(rewriter.report), graph_module=subject)
