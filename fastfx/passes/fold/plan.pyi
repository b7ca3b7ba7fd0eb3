from collections.abc import Callable, Collection, Iterable
from typing import Any, final

from fastfx.analysis.dialect import Dialect
from fastfx.ir.graph import Graph
from fastfx.passes.fold.costs import Costs
from fastfx.passes.report import FoldReport

SIZE_LIMIT: int
WORK_LIMIT: int

@final
class FoldPlan:
    def __new__(
        cls,
        graph: Any,
        dialect: Dialect,
        *,
        skip: Callable[[Any], bool] | None = None,
        pure: Collection[Any] = (),
        size_limit: float = ...,
        work_limit: float = ...,
        keep_sources: bool = False,
        constant_inputs: Collection[Any] = (),
        prune: bool = True,
        literals_only: bool = False,
        progress: Callable[[int, int], object] | None = None,
        net_limit: bool = False,
        costs: Costs | None = None,
    ) -> FoldPlan: ...
    @property
    def nodes(self) -> list[Any]: ...
    @property
    def values(self) -> list[Any]: ...
    @property
    def report(self) -> FoldReport: ...
    @property
    def changed(self) -> bool: ...
    @property
    def writes_inputs(self) -> bool: ...
    def oversized(self) -> dict[Any, int]: ...
    def sources(self) -> list[Any]: ...
    def copied_sources(self) -> list[Any]: ...
    def constant_graph(self) -> Graph: ...
    def remaining_graph(self, targets: Iterable[str]) -> Graph: ...
    def apply(self, targets: Iterable[str]) -> list[Any]: ...
    def inline(self) -> None: ...
