"""The fold that frozen modules and frozen programs share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fastfx.passes.report import FoldReport
from fastfx.torch.dialect.baked import BakedDialect
from fastfx.torch.dialect.copies import cut_out, is_plain, storages_of
from fastfx.torch.dialect.tensors import obstacle, own_bytes, span_bytes, tensors_in
from fastfx.torch.pipeline.gradients import GradientTrial, follow_grad_mode
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.steps import FoldResult, fold_graph

_REINTERPRETS = "it only views a value as another dtype, which costs next to nothing"
_GRAD_MODE_BOUND = (
    "its last bits depend on the grad mode: call requires_grad_(False) on the model first"
)


class FreezingDialect(BakedDialect):
    """Stores no view of a weight that stays in the `state_dict`.

    Attributes:
        kept: The memory of the weights that are known to stay.
        has_autograd: Whether the frozen model may be called with gradients on.
    """

    has_autograd = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kept: set[UntypedStorage] = set()

    def refusal(self, value: Any) -> str | None:
        if self.kept and not self.kept.isdisjoint(storages_of([value])):
            return "it only views a weight that stays, which costs next to nothing"
        return super().refusal(value)


def fold_for_freezing(
    graph: Any,
    dialect: FreezingDialect,
    options: FoldOptions,
    staying: Callable[[FoldResult], Any],
    **settings: Any,
) -> FoldResult:
    """Fold a graph into constants that share no memory with the weights that it still needs.

    `staying` gives those weights. If `options` keep the bits, they do so in either grad mode.
    """
    # Rules that may change the rounding merge weights for use under any autocast.
    dialect.follows_autocast &= options.keeps_bits
    declined: dict[str, str] = {}
    while True:
        result = fold_graph(graph, dialect, options, declined=declined, **settings)
        weights = storages_of(staying(result))
        if not weights.isdisjoint(storages_of(result.constants)):
            dialect.kept |= weights
            continue
        if reinterpreted := _reinterpreted(result):
            declined |= dict.fromkeys(reinterpreted, _REINTERPRETS)
            continue
        if not (options.keeps_bits and dialect.has_autograd):
            return result
        trial = GradientTrial(result)
        if not trial.different:
            return replace(result, constants=follow_grad_mode(result, trial.trainable))
        declined |= dict.fromkeys(trial.different, _GRAD_MODE_BOUND)


def _reinterpreted(result: FoldResult) -> list[str]:
    """Name the stored nodes that view an earlier one as another dtype, which no file can hold."""
    dtypes: dict[UntypedStorage, torch.dtype] = {}
    return [
        name
        for name, value in zip(result.report.stored, result.plan.values, strict=True)
        if is_plain(value)
        and dtypes.setdefault(value.untyped_storage(), value.dtype) is not value.dtype
    ]


def trimmed(result: FoldResult, kept: list[Tensor]) -> tuple[dict[str, Any], FoldReport]:
    """Return a fold's constants and report, with the memory that no constant reaches dropped.

    A few rows of a table are copied out of it, unless the table is among the `kept` weights.
    """
    views: dict[UntypedStorage, dict[str, Tensor]] = defaultdict(dict)
    for name, value in result.constants.items():
        if is_plain(value):
            views[value.untyped_storage()][name] = value
    sources = tensors_in([result.work.dialect.source(node) for node in result.plan.sources()])
    weights = {w.untyped_storage(): own_bytes(w) for w in sources if not obstacle(w)}
    constants, staying = dict(result.constants), storages_of(kept)
    added, freed = result.report.bytes_added, result.report.bytes_freed
    for storage, named in views.items():
        needed = sum(map(span_bytes, named.values()))
        if storage not in staying and needed < storage.nbytes():
            constants |= {name: cut_out(value) for name, value in named.items()}
            added += needed - (0 if storage in weights else storage.nbytes())
            freed += weights.get(storage, 0)
    return constants, replace(result.report, bytes_added=added, bytes_freed=freed)
