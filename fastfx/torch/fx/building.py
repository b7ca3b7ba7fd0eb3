"""Making a torch.fx GraphModule without paying for `compile()` until it is called."""

from __future__ import annotations

from typing import Any

from torch import fx

from fastfx.torch.fx.recompile import refresh


def graph_module(
    root: Any,
    graph: fx.Graph,
    name: str = "GraphModule",
    kind: type[fx.GraphModule] = fx.GraphModule,
) -> fx.GraphModule:
    """Return `kind(root, graph, name)`."""
    module = kind.__new__(kind)
    initialize(module, root, graph, name)
    return module


def initialize(module: fx.GraphModule, root: Any, graph: fx.Graph, name: str) -> None:
    """Run GraphModule's constructor on a new instance, which has a class of its own."""
    own_class: Any = type(module)
    own_class.recompile = lambda _: None
    try:
        fx.GraphModule.__init__(module, root, graph, name)
    finally:
        del own_class.recompile
    refresh(module)
