"""Checking that a frozen module is called under the autocast that its constants were made in."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fastfx.torch.dialect.tensors import tensors_in
from fastfx.torch.snapshot.checks import require_value


class AutocastProbe:
    """Finds the calls of a fold that autocast changes, by making one of each kind both ways."""

    def __init__(self) -> None:
        self._tried: set[Hashable] = set()
        self._changed: set[tuple[Hashable, str]] = set()

    def watching(self, target: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function of a node's target, made to try autocast on each new dtype."""

        def call(*args: Any, **kwargs: Any) -> Any:
            kind = (target, *[(x.dtype, x.device) for x in args if isinstance(x, Tensor)])
            if kind in self._tried:
                return function(*args, **kwargs)
            self._tried.add(kind)
            given = [x for x in tensors_in((args, kwargs)) if not x.is_inference()]
            versions = [x._version for x in given]
            result = function(*args, **kwargs)
            if versions == [x._version for x in given]:  # Autocast leaves in-place calls alone.
                for device in {x.device.type for x in tensors_in(result)}:
                    if _differs(result, device, lambda: function(*args, **kwargs)):
                        self._changed.add((target, device))
            return result

        return call

    def add_checks(self, graph: Any, constant_graph: Callable[[], Any]) -> None:
        """Make `graph` require the present autocast state, if its constants depend on that."""
        targets = {node.target for node in constant_graph().nodes} if self._changed else set()
        for device in sorted({device for target, device in self._changed if target in targets}):
            questions: list[Any] = [torch.is_autocast_enabled]
            questions += [torch.get_autocast_dtype] * torch.is_autocast_enabled(device)
            with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                for ask in questions:
                    name = f"torch.{ask.__name__}({device!r})"
                    require_value(graph, graph.call_function(ask, (device,)), ask(device), name)


def _differs(result: Any, device: str, call: Callable[[], Any]) -> bool:
    """Tell whether a call gives another result with autocast switched the other way."""
    if not torch.amp.is_autocast_available(device):
        return False
    try:
        with torch.autocast(device, enabled=not torch.is_autocast_enabled(device)):
            pairs = list(zip(tensors_in(result), tensors_in(call()), strict=True))
        return not all(a.dtype is b.dtype and bool((a.eq(b) | a.ne(a)).all()) for a, b in pairs)
    except RuntimeError:  # As for operands of two dtypes, which only autocast takes.
        return True
