from collections.abc import Callable, Collection, Sequence
from typing import Any, final

from fastfx.ir.graph import Graph
from fastfx.passes.dialect import Dialect
from fastfx.passes.report import FoldReport

SIZE_LIMIT: int
WORK_LIMIT: int

@final
class Folding:
    """The constants of a graph of any host, found and evaluated. The graph is left untouched.

    skip: nodes for which it is true stay. pure: targets that the user vouches for.
    size_limit: the bytes a stored value may take beyond what its sources pay for.
    work_limit: the bytes an intermediate may take beyond its inputs.
    keep_sources: True if sources stay in memory anyway; False judges net size.
    constant_inputs: placeholders to treat as sources. prune: also drop unused pure nodes.
    """

    def __init__(
        self,
        graph: Any,
        dialect: Dialect,
        *,
        skip: Callable[[Any], bool] | None = None,
        pure: Collection[Any] = (),
        size_limit: int = ...,
        work_limit: int = ...,
        keep_sources: bool = False,
        constant_inputs: Collection[Any] = (),
        prune: bool = True,
        progress: Callable[[int, int], object] | None = None,
    ) -> None: ...
    @property
    def nodes(self) -> list[Any]:
        """The nodes whose values are stored, in graph order."""
    @property
    def values(self) -> list[Any]:
        """What `Dialect.hold` returned for each of `nodes`."""
    @property
    def report(self) -> FoldReport: ...
    @property
    def changed(self) -> bool:
        """Whether rewriting would change the graph."""
    @property
    def writes_inputs(self) -> bool:
        """Whether the graph may write to an argument, which a caller could alias to a source."""
    def sources(self) -> list[Any]:
        """The get_attr, call_module and placeholder nodes that the folded nodes read."""
    def copied_sources(self) -> list[Any]:
        """Those of `sources` whose contents were read: the rest were only viewed."""
    def constant_graph(self) -> Graph:
        """A new graph from the constant placeholders, in order, to the tuple of `values`."""
    def remaining_graph(self, targets: Sequence[str]) -> Graph:
        """A new per-call graph: all placeholders, and get_attr(targets[i]) for nodes[i]."""
    def apply(self, targets: Sequence[str]) -> list[Any]:
        """Make the same change in place, and return the new get_attr nodes."""
