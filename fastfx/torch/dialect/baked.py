"""The dialect of constants that are computed once and for all, by `freeze` or by the pass."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.dialect.probe import autocast_settings, call_kind, uses_default_dtype
from fastfx.torch.dialect.settings import computing_constants
from fastfx.torch.dialect.tensors import tensors_in
from fastfx.torch.fx.checks import Setting, read_setting, require_settings


class BakedDialect(TorchDialect):
    """Notes which settings each constant depends on, so that calls can check them.

    Those are the settings that choose dtypes: autocast and the default dtype. Unless
    `follows_autocast`, constants are computed without it, as weights are, and serve under any.
    """

    follows_autocast = True

    def __init__(self, root: Any = None, *, trainable: bool = False) -> None:
        super().__init__(root, trainable=trainable)
        self._by_kind: dict[Hashable, list[Setting]] = {}
        self._by_node: dict[Any, list[Setting]] = {}
        self._latest: list[Setting] = []

    def evaluating(self) -> AbstractContextManager[Any]:
        return computing_constants(keep_autocast=self.follows_autocast)

    def function(self, op: str, target: Any) -> Callable[..., Any]:
        """Return a node's function, made to probe the first call of each kind."""
        function = super().function(op, target)
        if not self.checks_settings:
            return function
        module = self.attribute(target) if op == "call_module" else None

        def call(*args: Any, **kwargs: Any) -> Any:
            kind = op, target, call_kind(args), call_kind(kwargs) if kwargs else None
            if (known := self._by_kind.get(kind)) is not None:
                self._latest = self.accept(known)
                return function(*args, **kwargs)
            given = [x for x in tensors_in((args, kwargs)) if not x.is_inference()]
            versions = [x._version for x in given]
            result, found = function(*args, **kwargs), []
            if target in self.pure or uses_default_dtype(target, (module, args, kwargs), result):
                found.append(read_setting(torch.get_default_dtype))
            # A call that writes cannot be repeated, and autocast leaves it alone.
            if self.follows_autocast and versions == [x._version for x in given]:
                found += autocast_settings(result, lambda: function(*args, **kwargs))
            self._by_kind[kind] = found
            self._latest = self.accept(found)
            return result

        return call

    def accept(self, settings: list[Setting]) -> list[Setting]:
        """Return the settings that a constant depends on, or raise to leave its node in place."""
        return settings

    def observe(self, node: Any, value: Any) -> None:
        if self._latest:
            self._by_node[node.name] = self._latest

    def assumed_settings(self, plan: Any) -> list[Setting]:
        """Return the settings on which the constants that a `FoldPlan` stores depend."""
        nodes = plan.constant_graph().nodes if self._by_node else ()
        found = {setting for node in nodes for setting in self._by_node.get(node.name, ())}
        return sorted(found, key=lambda setting: setting.source, reverse=True)

    def add_checks(self, graph: Any, assumed: Sequence[Setting]) -> None:
        require_settings(graph, assumed)
