"""What is left of a nested graph after folding, and the two ways to run it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from fastfx.ir.code.executor import Executor
from fastfx.ir.graph import Graph
from fastfx.ir.module import attribute, attribute_targets
from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.fx.building import graph_module
from fastfx.torch.fx.convert import to_fx


@dataclass(frozen=True)
class FoldedBody:
    """A graph that reads the attributes of `original`, except those that `inner` replaces."""

    graph: Graph
    original: fx.GraphModule
    inner: dict[str, FoldedBody]

    def attributes(self) -> Iterator[Any]:
        """Yield all that it reads of the original, at any depth."""
        for target in attribute_targets(self.graph):
            if target in self.inner:
                yield from self.inner[target].attributes()
            else:
                yield attribute(self.original, target)

    def snapshot(self, take: Callable[[Any], Any]) -> fx.GraphModule:
        """Return a plain GraphModule that has `take(value)` for each of `attributes`."""
        root = {
            target: self.inner[target].snapshot(take)
            if target in self.inner
            else take(attribute(self.original, target))
            for target in attribute_targets(self.graph)
        }
        module = graph_module(root, to_fx(self.graph), type(self.original).__name__)
        module.training = self.original.training
        return module


class LiveBody(nn.Module):
    """Runs a body on the original's attributes as they are in each call. It owns no weights."""

    def __init__(self, body: FoldedBody) -> None:
        super().__init__()
        self.graph, self._body = body.graph, body
        self._inner = tuple(map(LiveBody, body.inner.values()))
        self._executor = Executor(body.graph, list(body.inner), function=TorchDialect().function)

    def forward(self, *inputs: Any) -> Any:
        return self._executor.run_flat(self._body.original, inputs, self._inner)
