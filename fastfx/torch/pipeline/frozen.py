"""Freezing a graph into a module that has its own weights."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from torch import Tensor

from fastfx.ir.module import GraphModule, attribute, attribute_targets
from fastfx.torch.dialect.copies import as_parameter, exact_copies
from fastfx.torch.dialect.tensors import tensors_in
from fastfx.torch.fx.building import graph_module
from fastfx.torch.fx.convert import to_fx
from fastfx.torch.fx.frozen import FrozenModule
from fastfx.torch.fx.pickling import copy_hooks
from fastfx.torch.pipeline.baking import FreezingDialect, fold_for_freezing, trimmed
from fastfx.torch.pipeline.bodies import FoldedBody
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.steps import FoldResult


class _ModuleDialect(FreezingDialect):
    def refusal(self, value: Any) -> str | None:
        if not isinstance(value, Tensor):
            return "a state_dict cannot hold a list of tensors" if tensors_in(value) else None
        if any(
            size > 1 and not step for size, step in zip(value.shape, value.stride(), strict=True)
        ):
            return "it only broadcasts a value, which costs next to nothing"
        return super().refusal(value)


def freeze_graph(graph: Any, root: Any, options: FoldOptions, *, model: Any) -> Any:
    """Return a module that runs the folded graph on copies of what it still reads from `root`.

    It takes the name, training mode and hooks of `model`. It is a fastfx GraphModule if `model`
    is one, and otherwise a torch.fx one.
    """
    dialect = _ModuleDialect(root, trainable=True)
    result = fold_for_freezing(graph, dialect, options, lambda fold: _held(_originals(fold)))
    dialect.add_checks(result.graph, dialect.assumed_settings(result.plan))
    originals = _originals(result)
    constants, report = trimmed(result, _held(originals))
    attributes = _copied({name: as_parameter(x) for name, x in constants.items()} | originals)
    if isinstance(model, GraphModule):
        frozen = GraphModule(attributes, result.graph)
        vars(frozen).setdefault("report", report)
        return frozen
    module = graph_module(attributes, to_fx(result.graph), type(model).__name__, FrozenModule)
    module.training = model.training
    copy_hooks(model, module)
    if not hasattr(module, "report"):
        # Each GraphModule has a class of its own, which is no part of its pickle.
        type(module).report = report  # type: ignore[attr-defined]
    return module


def _originals(result: FoldResult) -> dict[str, Any]:
    """Return all that the folded graph reads besides its constants, by target."""
    bodies = {node.target: body for node, body in result.bodies.items()}
    return {
        target: bodies[target] if target in bodies else attribute(result.root, target)
        for target in attribute_targets(result.graph)
        if target not in result.constants
    }


def _held(attributes: dict[str, Any]) -> list[Tensor]:
    held = [list(v.attributes()) if isinstance(v, FoldedBody) else v for v in attributes.values()]
    return tensors_in(held)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy weights so that ties, shared storage and strides stay as they are."""
    take = partial(copy.deepcopy, memo=exact_copies(_held(attributes)))
    return {
        target: value.snapshot(take) if isinstance(value, FoldedBody) else take(value)
        for target, value in attributes.items()
    }
