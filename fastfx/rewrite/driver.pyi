from collections.abc import Callable, Collection, Iterable
from typing import Any

from typing_extensions import Self, disjoint_base

from fastfx.rewrite.language import Language
from fastfx.rewrite.report import RewriteReport
from fastfx.rewrite.rule import Rule

@disjoint_base
class Rewriter:
    def __new__(
        cls,
        rules: Iterable[Rule] | Rule,
        *,
        exact: bool = False,
        describe: Callable[[Any], str] = ...,
    ) -> Self: ...
    def run(self, graph: Any, language: Language, only: Collection[Rule] | None = None) -> bool: ...
    @property
    def report(self) -> RewriteReport: ...
