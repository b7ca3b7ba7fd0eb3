"""The graph that the steps of a fold work on."""

from __future__ import annotations

from typing import Any

from torch import fx

from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.fx.convert import from_fx, to_fx
from fastfx.torch.pipeline.options import FoldOptions


class WorkingGraph:
    """The user's graph, or a copy of it once a step needs to edit it.

    Attributes:
        graph: A torch.fx or fastfx graph, whichever was given. Call `make_editable` before editing.
        originals: The user's own node for each node that was copied.
        skipped: The names of the user's nodes for which `skip` has been true.
    """

    def __init__(self, graph: Any, dialect: TorchDialect, options: FoldOptions) -> None:
        self.graph, self.dialect, self.options = graph, dialect, options
        self.originals: dict[Any, Any] = {}
        self.skipped: set[str] = set()
        dialect.pure = dialect.pure_targets(options.pure)

    def make_editable(self) -> None:
        """Replace the user's graph by a copy, unless that has been done."""
        if self.originals:
            return
        graph = self.graph
        self.graph = to_fx(from_fx(graph)) if isinstance(graph, fx.Graph) else from_fx(to_fx(graph))
        self.originals = dict(zip(self.graph.nodes, graph.nodes, strict=True))
        self.dialect.follow(dict(zip(graph.nodes, self.graph.nodes, strict=True)))

    def skips(self, node: Any) -> bool:
        """Tell whether the user wants a node to stay. `skip` sees the user's own nodes."""
        node = self.originals.get(node, node)
        if self.options.skip is None or not self.options.skip(node):
            return False
        self.skipped.add(node.name)
        return True

    def keeps(self, node: Any) -> bool:
        """Tell whether the user skips a node, or any node of a nested graph that it runs."""
        if self.skips(node):
            return True
        named = [source for source in node.all_input_nodes if source.op == "get_attr"]
        if node.op == "call_module":
            named.append(node)
        modules = [self.dialect.attribute(each.target) for each in named]
        return any(
            inner.op not in ("placeholder", "output") and self.skips(inner)
            for module in modules
            if isinstance(module, fx.GraphModule)
            for nested in module.modules()
            if isinstance(nested, fx.GraphModule)
            for inner in nested.graph.nodes
        )
