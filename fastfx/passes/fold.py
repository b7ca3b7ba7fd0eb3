"""Constant folding as a pass that works in place."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from fastfx.passes.dialect import Dialect
from fastfx.passes.folding import SIZE_LIMIT, Folding
from fastfx.passes.subject import Subject


def fold_constants(
    subject: Any,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
    dialect: Dialect | None = None,
) -> bool:
    """Replace the constant nodes of a module or graph by their values, and tell if there were any.

    The values become attributes of the module, and are those of its weights as they are now;
    `fastfx.fold_constants` gives a module that follows later changes. A graph with no module has
    no place for arrays, so only its numbers and other plain values are folded, into literals.
    """
    work = Subject(subject, dialect, pure)
    homeless = work.root is None and dialect is None
    folding = find_constants(
        work.graph,
        work.dialect,
        skip=skip,
        pure=pure,
        size_limit=size_limit,
        prune=False,
        literals_only=homeless,
    )
    if folding.changed:
        with work.editing():
            if homeless:
                folding.inline()
            else:
                folding.apply(work.dialect.attach(folding.values))
    return folding.changed


def find_constants(graph: Any, dialect: Dialect, **options: Any) -> Folding:
    """Return a `Folding` that reads nothing which the graph's unknown calls could change."""
    folding = Folding(graph, dialect, **options)
    if dialect.exclude_hidden_writes(folding.sources()):
        return Folding(graph, dialect, **options)
    return folding
