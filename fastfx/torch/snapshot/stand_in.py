"""A copy of a model on which its code can run, without changing the model's Python state."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, fx, nn

from fastfx.torch.dialect.tensors import SCALARS, tensors_in
from fastfx.torch.fx.modules import shallow_copy


def stand_in(model: nn.Module, tensors: dict[int, Any] | None = None) -> nn.Module:
    """Copy a model, but for its tensors: those stay, or give way to what `tensors` has by id."""
    copies = {id(module): shallow_copy(module) for module in model.modules()}
    shared = (*tensors_in(model), *_resources(model))
    memo: dict[int, Any] = {id(each): each for each in shared} | (tensors or {}) | copies
    for each in copies.values():
        for name, value in vars(each).items():
            try:
                vars(each)[name] = copy.deepcopy(value, memo)
            except Exception:  # Its own way of copying has failed.
                memo[id(value)] = value
    return copies[id(model)]


def _resources(model: nn.Module) -> Iterator[Any]:
    """Yield what a copy has to share, such as a lock or a file, so that its holder is copied."""
    pending: list[Any] = [model]
    seen = set()
    while pending:
        item = pending.pop()
        if type(item) in SCALARS or id(item) in seen or isinstance(item, type | FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, dict | list | tuple | set | deque):
            pending += item.values() if isinstance(item, dict) else item
        elif not isinstance(item, nn.Module) and _is_resource(item):
            yield item
        else:
            pending += getattr(item, "__dict__", {}).values()


def _is_resource(item: Any) -> bool:
    if isinstance(item, Tensor):
        return not item.is_leaf
    # A graph is large, and a call does not read it. A copy's finalizer could close what it shares.
    if isinstance(item, fx.Graph | ModuleType) or hasattr(type(item), "__del__"):
        return True
    if hasattr(type(item), "__deepcopy__"):
        return False
    try:
        item.__reduce_ex__(4)
    except Exception:
        return True
    return False
