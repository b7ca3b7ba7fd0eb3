"""What a user can ask of a fold."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from fastfx.passes.fold.plan import SIZE_LIMIT
from fastfx.rewrite import Rule


@dataclass(frozen=True)
class FoldOptions:
    """The options of `fastfx.fold_constants`, which every entry point shares.

    Attributes:
        rewrites: Run before folding, in turn, until none changes the graph. Each is given a
            `WorkingGraph`, edits its `graph` in place, and tells whether it changed anything.
        rules: Groups of rewrite rules. Each runs with the earlier ones before the next joins in.
        exact: Use only the rules that keep every bit.
    """

    skip: Callable[[Any], bool] | None = None
    pure: Collection[Any] = ()
    size_limit: int = SIZE_LIMIT
    trust_versions: bool = False
    rewrites: tuple[Callable[[Any], bool], ...] = ()
    rules: tuple[tuple[Rule, ...], ...] = ()
    exact: bool = False

    @property
    def keeps_bits(self) -> bool:
        """Whether the results must have the original's bits."""
        return self.exact or not self.rules

    def __post_init__(self) -> None:
        if isinstance(self.pure, str) or callable(self.pure):
            raise TypeError(f"pure must be a list of targets, such as [{self.pure!r}]")
        object.__setattr__(self, "pure", tuple(self.pure))
