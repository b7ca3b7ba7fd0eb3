"""Constant folding as a pass that works in place."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from fastfx.analysis.dialect import Dialect
from fastfx.passes.fold.plan import SIZE_LIMIT, FoldPlan
from fastfx.passes.subject import Subject


def fold_constants(
    subject: Any,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
    check_settings: bool = True,
    dialect: Dialect | None = None,
) -> int:
    """Replace the constant nodes of a graph by their values, and tell whether there were any.

    The values become attributes of the module, and are those of its weights as they are now;
    `fastfx.fold_constants` gives a module that follows later changes. A graph with no module has
    no place for arrays, so only its numbers and other plain values are folded, into literals.

    With `check_settings`, calls check each setting that a value depends on, such as autocast.
    """
    work = Subject(subject, dialect, pure)
    work.dialect.checks_settings = check_settings
    has_no_module = work.root is None and dialect is None
    folding = find_constants(
        work.graph,
        work.dialect,
        skip=skip,
        pure=pure,
        size_limit=size_limit,
        constant_inputs=work.dialect.constant_inputs(),
        prune=False,
        literals_only=has_no_module,
    )
    if folding.changed:
        assumed = work.dialect.assumed_settings(folding) if check_settings else ()
        with work.editing():
            if has_no_module:
                folding.inline()
            else:
                folding.apply(work.dialect.attach(folding.values))
            if assumed:
                work.dialect.add_checks(work.graph, assumed)
    return work.result(folding.changed)


def find_constants(graph: Any, dialect: Dialect, **options: Any) -> FoldPlan:
    """Return a `FoldPlan` that reads nothing which the graph's unknown calls could change."""
    folding = FoldPlan(graph, dialect, net_limit=True, **options)
    if dialect.exclude_hidden_writes(folding.sources()):
        return FoldPlan(graph, dialect, net_limit=True, **options)
    return folding
