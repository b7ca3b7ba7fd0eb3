"""The `torch.compile` backend: `torch.compile(model, backend="fastfx")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fastfx.rewrite.rule import as_rules
from fastfx.torch.pipeline.compiled import CompiledGraph
from fastfx.torch.pipeline.options import FoldOptions

_OPTIONS = ("backend", "mode", "skip", "pure", "size_limit", "trust_versions", "rules")


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Merge, prune and fold a captured graph, then run it or hand it to another backend.

    Options:
        backend: The name or function of the backend that gets the folded graph.
        mode: Passed on to that backend. `torch.compile` takes `mode=` only without `options=`.
        skip, pure, size_limit, trust_versions: As for `fastfx.fold_constants`.
        rules: Rewrite rules to apply first. They cannot read the values of weights, which change.
    """
    chosen = dict(options or {})
    if unknown := sorted(chosen.keys() - _OPTIONS):
        raise ValueError(f"the fastfx backend has no option {unknown[0]!r}, only {_OPTIONS}")
    if "rules" in chosen:
        chosen["rules"] = (as_rules(chosen["rules"]),)
    compiler = _next_backend(chosen.pop("backend", None), chosen.pop("mode", mode))
    compiled = CompiledGraph(module, example_inputs, FoldOptions(**chosen), compiler, prune=True)
    return compiled if compiled.is_needed else compiled.run


def _next_backend(backend: Any, mode: str | None) -> Callable[..., Any] | None:
    """Return a backend that takes a mode as it would from `torch.compile`."""
    if backend is None:
        return None
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, None, None)
    return torch._TorchCompileWrapper(backend, mode, None, None)
