"""A model on which its code can run, without a lasting change to the model's Python state."""

from __future__ import annotations

import copy
import copyreg
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor

from fastfx.torch.dialect.tensors import SCALARS, reachable, tensors_in

_CONTAINERS = (dict, list, set, deque)


@contextmanager
def stand_in(model: nn.Module, tensors: dict[int, Any] | None = None) -> Iterator[nn.Module]:
    """Give a copy of a model, but for its tensors: those stay, or give way to `tensors`, by id.

    If the copy's code could reach the original, as a hook that is a closure over it does, the two
    would each have half of the state. Then this gives the model itself, and restores it afterwards.
    """
    duplicate, originals = _copy(model, tensors or {})
    if set(map(id, originals)).isdisjoint(map(id, reachable(duplicate))):
        yield duplicate
        return
    held = [each if isinstance(each, _CONTAINERS) else vars(each) for each in originals]
    with _restoring(held, only_if=lambda _: True):
        yield model


def leaving_no_fake_tensors(model: nn.Module) -> AbstractContextManager[None]:
    """Restore each container that is left with a fake tensor, such as a hook's global list."""
    plain = (*_CONTAINERS, OrderedDict, defaultdict)
    return _restoring(
        [each for each in reachable(model) if type(each) in plain],
        only_if=lambda contents: any(isinstance(x, FakeTensor) for x in tensors_in(contents)),
    )


@contextmanager
def _restoring(containers: list[Any], only_if: Callable[[list[Any]], bool]) -> Iterator[None]:
    """Restore the containers that the block changes, if their new contents pass a test."""
    saved = [(container, _contents(container)) for container in containers]
    try:
        yield
    finally:
        for container, before in saved:
            now = _contents(container)
            is_same = len(now) == len(before) and all(map(operator.is_, now, before))
            if not is_same and only_if(now):
                _refill(container, before)


def _copy(model: nn.Module, tensors: dict[int, Any]) -> tuple[nn.Module, list[Any]]:
    """Return a copy, and the containers and objects with attributes that it has copies of."""
    copies = {id(module): _shallow_copy(module) for module in model.modules()}
    shared = (*tensors_in(model), *_resources(model))
    memo: dict[int, Any] = {id(each): each for each in shared} | tensors | copies
    for each in copies.values():
        for name, value in vars(each).items():
            try:
                vars(each)[name] = copy.deepcopy(value, memo)
            except Exception:  # Its own way of copying has failed.
                memo[id(value)] = value
    copied = [*model.modules(), *map(vars, model.modules()), *memo.get(id(memo), ())]
    return copies[id(model)], list(filter(_has_state, copied))


def _shallow_copy(module: nn.Module) -> nn.Module:
    """Copy a module's members into one of its `__class__`: for a folded module, its model's."""
    duplicate = object.__new__(module.__class__)
    vars(duplicate).update(vars(module))
    for slot in copyreg._slotnames(type(duplicate)):  # type: ignore[attr-defined]
        if hasattr(module, slot):
            object.__setattr__(duplicate, slot, getattr(module, slot))
    return duplicate


def _has_state(item: Any) -> bool:
    has_attributes = isinstance(getattr(item, "__dict__", None), dict)
    return isinstance(item, _CONTAINERS) or (has_attributes and not isinstance(item, Tensor))


def _contents(container: Any) -> list[Any]:
    """Return the items of a container, or a dict's keys and values by turns."""
    if isinstance(container, dict):
        return [each for pair in container.items() for each in pair]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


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
