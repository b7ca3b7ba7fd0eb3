"""Capturing a plain module once and for all, as a GraphModule that checks what it assumed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from fastfx.errors import FastfxError
from fastfx.torch.capture.interpreter import Untraceable
from fastfx.torch.dialect.dialect import GRAPH_MODULES, runs_its_graph
from fastfx.torch.fx.pickling import has_user_hooks
from fastfx.torch.snapshot.traced import trace_module


def capture_for_freezing(
    model: Any,
    example_inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    exact: bool,
) -> Any:
    """Return a GraphModule that shares a module's weights. Graphs and programs come back as is.

    Unless `exact`, it may round differently.

    Raises:
        FastfxError: The module needs example inputs, or `torch.export` refuses or changes it.
    """
    has_examples = example_inputs is not None or example_kwargs is not None
    if dynamic_shapes is not None and not has_examples:
        raise TypeError("dynamic_shapes describes the example inputs, and none were given")
    if isinstance(model, ExportedProgram) or _is_just_a_graph(model):
        return model
    if has_examples and isinstance(model, nn.Module):
        from fastfx.torch.snapshot.exported import export_module  # It loads sympy.

        examples = _as_call(example_inputs, example_kwargs)
        return export_module(model, examples, dynamic_shapes, exact=exact)
    try:
        if isinstance(model, GRAPH_MODULES):
            raise Untraceable("calling it runs more than its graph")
        return trace_module(model).module
    except Untraceable as error:
        raise FastfxError(
            f"this {type(model).__name__} cannot be frozen without example inputs, because "
            f"{error}; pass some, as in freeze(model, (x,))"
        ) from None


def _as_call(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    args = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
    return args, dict(kwargs or {})


def _is_just_a_graph(model: Any) -> bool:
    if not isinstance(model, GRAPH_MODULES) or not runs_its_graph(model):
        return False
    return not (isinstance(model, nn.Module) and has_user_hooks(model))
