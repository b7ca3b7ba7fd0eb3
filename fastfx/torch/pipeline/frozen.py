"""Freezing a graph into a module that has its own weights."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, UntypedStorage

from fastfx.ir.module import GraphModule, attribute, attribute_targets
from fastfx.torch.dialect.dialect import TorchDialect
from fastfx.torch.dialect.settings import computing_constants
from fastfx.torch.dialect.tensors import tensors_in
from fastfx.torch.fx.building import graph_module
from fastfx.torch.fx.convert import to_fx
from fastfx.torch.fx.frozen import FrozenModule
from fastfx.torch.fx.pickling import copy_hooks
from fastfx.torch.pipeline.bodies import FoldedBody
from fastfx.torch.pipeline.copies import as_parameter, exact_copies, storages_of, trimmed
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.steps import FoldResult, fold_graph
from fastfx.torch.snapshot.autocast import AutocastProbe


class _ModuleDialect(TorchDialect):
    """Stores only what a `state_dict` can hold. `kept` is the memory of weights that stay.

    With a `probe`, constants follow the caller's autocast.
    """

    def __init__(
        self, root: Any, probe: AutocastProbe | None, kept: Collection[UntypedStorage] = ()
    ) -> None:
        super().__init__(root, trainable=True)
        self._probe, self._kept = probe, kept

    def evaluating(self) -> AbstractContextManager[Any]:
        return computing_constants(keep_autocast=self._probe is not None)

    def function(self, op: str, target: Any) -> Callable[..., Any]:
        function = super().function(op, target)
        return self._probe.watching(target, function) if self._probe else function

    def refusal(self, value: Any) -> str | None:
        if not isinstance(value, Tensor):
            return "a state_dict cannot hold a list of tensors" if tensors_in(value) else None
        if not storages_of([value]).isdisjoint(self._kept):
            return "it only views a weight that stays, which costs next to nothing"
        if any(
            size > 1 and not step for size, step in zip(value.shape, value.stride(), strict=True)
        ):
            return "it only broadcasts a value, which costs next to nothing"
        return None


def freeze_graph(graph: Any, root: Any, options: FoldOptions, *, model: Any) -> Any:
    """Return a module that runs the folded graph on copies of what it still reads from `root`.

    It takes the name, training mode and hooks of `model`. It is a fastfx GraphModule if `model`
    is one, and otherwise a torch.fx one.
    """
    # Rules that may change the rounding merge weights for use under any autocast.
    probe = AutocastProbe() if options.exact or not options.rules else None
    result = fold_graph(graph, _ModuleDialect(root, probe), options)
    kept = storages_of(_held(_originals(result)))
    if not kept.isdisjoint(storages_of(result.constants)):
        result = fold_graph(graph, _ModuleDialect(root, probe, kept), options)
    if probe:
        probe.add_checks(result.graph, result.plan.constant_graph)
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
