"""The fold that frozen modules and frozen programs share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import UntypedStorage

from fastfx.torch.dialect.baked import BakedDialect
from fastfx.torch.pipeline.copies import storages_of
from fastfx.torch.pipeline.gradients import GradientTrial, follow_grad_mode
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.steps import FoldResult, fold_graph

_GRAD_MODE_BOUND = (
    "its last bits depend on the grad mode: call requires_grad_(False) on the model first"
)


class FreezingDialect(BakedDialect):
    """Stores only what pays in a `state_dict`, and can be saved from one.

    Attributes:
        kept: The memory of the weights that are known to stay.
        has_autograd: Whether the frozen model may be called with gradients on.
    """

    has_autograd = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kept: set[UntypedStorage] = set()
        self._dtypes: WeakKeyDictionary[UntypedStorage, torch.dtype] = WeakKeyDictionary()

    def refusal(self, value: Any) -> str | None:
        if reason := super().refusal(value):
            return reason
        for storage in storages_of([value]):
            if storage in self.kept:
                return "it only views a weight that stays, which costs next to nothing"
            if self._dtypes.setdefault(storage, value.dtype) is not value.dtype:
                return "it only views a value as another dtype, which costs next to nothing"
        return None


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
        if not (options.keeps_bits and dialect.has_autograd):
            return result
        trial = GradientTrial(result)
        if not trial.different:
            return replace(result, constants=follow_grad_mode(result, trial.trainable))
        declined |= dict.fromkeys(trial.different, _GRAD_MODE_BOUND)
