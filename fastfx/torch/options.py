"""What a user can ask of a fold, and the one place where a torch graph meets the engine."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from fastfx.passes.fold import find_constants
from fastfx.passes.folding import SIZE_LIMIT, Folding
from fastfx.torch.dialect import TorchDialect


@dataclass(frozen=True)
class Options:
    """See `fastfx.fold_constants`."""

    skip: Callable[[Any], bool] | None = None
    pure: Collection[Any] = ()
    size_limit: int = SIZE_LIMIT

    def __post_init__(self) -> None:
        if isinstance(self.pure, str) or callable(self.pure):
            raise TypeError(f"pure must be a list of targets, such as [{self.pure!r}]")
        object.__setattr__(self, "pure", tuple(self.pure))

    def fold(self, graph: Any, dialect: TorchDialect, **settings: Any) -> Folding:
        """Find and evaluate the constants of a graph."""
        dialect.pure = self.pure_targets()
        switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        if any(node.args != (False,) for node in switches):
            dialect.trainable = False
        return find_constants(
            graph,
            dialect,
            skip=self.skip if dialect.lifted is None else self._skip_if_unsized,
            pure=dialect.pure,
            size_limit=self.size_limit,
            constant_inputs=dialect.constant_inputs(),
            **settings,
        )

    def pure_targets(self) -> list[Any]:
        """Return `pure`, with each form in which a graph may name a custom operator."""
        targets = list(self.pure)
        for target in self.pure:
            target = getattr(target, "_opoverload", target)
            if isinstance(target, torch._ops.OpOverload):
                targets += [target, target.overloadpacket]
            elif isinstance(target, torch._ops.OpOverloadPacket):
                targets += [getattr(target, name) for name in target.overloads()]
        return targets

    def _skip_if_unsized(self, node: Any) -> bool:
        """Later nodes' metadata refers to the size that such a node finds in its data."""
        return "unbacked_bindings" in node.meta or (self.skip is not None and self.skip(node))
