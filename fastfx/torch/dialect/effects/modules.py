"""What calling one of PyTorch's stock modules does, as it is set up now."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, reduce
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.lazy import LazyModuleMixin

from fastfx.analysis.dialect import CHECK, PURE, RANDOM, UNKNOWN, Effect
from fastfx.torch.dialect.effects.operators import GRAD_MODE_BOUND
from fastfx.torch.dialect.effects.specs import on_input, union
from fastfx.torch.fx.modules import is_input_check, is_intercepted, is_patched, package_of

_UPDATES_STATE = Effect(writes_state=True)
_SEVERAL = Effect(container=True)
_RETURNS_INPUT = (nn.Identity, nn.Flatten, nn.Unflatten, nn.LocalResponseNorm, _DropoutNd)
_ALWAYS_RANDOM = (nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)
_RETURNS_SEVERAL = (nn.RNNBase, nn.LSTMCell, nn.MultiheadAttention, nn.AdaptiveLogSoftmaxWithLoss)
_STOCK_ACTIVATIONS = (functional.relu, functional.gelu)


def _is_stock(module: nn.Module) -> bool:
    """Tell whether a module's class is one of torch.nn's, unpatched, and no subclass of one."""
    kind = type(module)
    if not kind.__module__.startswith("torch.nn.modules.") or is_patched(kind):
        return False
    return all(_is_torchs(vars(home).get(name)) for home, name in functions_called_by(kind))


def _is_torchs(function: Any) -> bool:
    if type(function) is FunctionType:  # A wrapper may have taken the `__module__` of PyTorch's.
        return package_of(function.__globals__.get("__name__")) == "torch"
    return package_of(getattr(function, "__module__", None)) == "torch"


def functions_called_by(kind: Any) -> list[tuple[Any, str]]:
    """Return the functions of `torch` and `functional` that a stock module's call names."""
    return _functions_called_by(kind, getattr(kind, "forward", None))


@lru_cache(maxsize=256)
def _functions_called_by(kind: Any, _forward: Any) -> list[tuple[Any, str]]:
    names: set[str] = set()
    pending = ["forward"]
    while pending:
        code = getattr(getattr(kind, pending.pop(), None), "__code__", None)
        found = set(code.co_names if code else ()) - names
        names, pending = names | found, [*pending, *found]
    homes = [(home, name) for home in (torch, functional) for name in names]
    return [(home, name) for home, name in homes if callable(vars(home).get(name))]


def stock_effect(module: nn.Module) -> Effect:
    """Return the effect of calling a module. It is unknown unless all its parts are stock."""
    if is_input_check(module):
        return CHECK
    if not _is_stock(module) or is_intercepted(module) or isinstance(module, LazyModuleMixin):
        return UNKNOWN
    if any(map(_is_foreign_code, vars(module).values())):
        return UNKNOWN
    parts = [stock_effect(child) for child in module.children()]
    if isinstance(module, nn.Sequential):
        return reduce(_followed_by, parts, on_input())
    # The parts of a layer such as a transformer's work on its intermediates, not on its input.
    own = _own_effect(module)
    return replace(reduce(_followed_by, parts, own), container=own.container)


def _own_effect(module: nn.Module) -> Effect:
    effects = [PURE]
    if isinstance(module, _RETURNS_INPUT) or getattr(module, "inplace", False):
        effects.append(on_input(writes=bool(getattr(module, "inplace", False))))
    if isinstance(module, _RETURNS_SEVERAL) or getattr(module, "return_indices", False):
        effects.append(_SEVERAL)
    if isinstance(module, _ALWAYS_RANDOM) or (module.training and _draws_in_training(module)):
        effects.append(RANDOM)
    if getattr(module, "max_norm", None) is not None or _updates_statistics(module):
        effects.append(_UPDATES_STATE)
    if isinstance(module, nn.RNNBase):
        effects.append(Effect(aliases=(0, "input")))  # A packed sequence keeps its indices.
    if isinstance(module, nn.LSTM):
        effects.append(GRAD_MODE_BOUND)
    return reduce(union, effects)


def is_impure_in_training(module: Any) -> bool:
    """Tell whether a part of a module draws random numbers or updates statistics in training."""
    parts = module.modules() if isinstance(module, nn.Module) else ()
    return any(_draws_in_training(part) or isinstance(part, _NormBase) for part in parts)


def _draws_in_training(module: nn.Module) -> bool:
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return module.dropout != 0
    return isinstance(module, _DropoutNd | nn.RReLU)


def _updates_statistics(module: nn.Module) -> bool:
    if not isinstance(module, _NormBase):
        return False
    return isinstance(module, nn.SyncBatchNorm) or (
        module.running_mean is not None and (module.training or not module.track_running_stats)
    )


def _followed_by(first: Effect, second: Effect) -> Effect:
    """Return the effect of passing the result of one call to another."""
    return Effect(
        aliases=first.aliases if second.aliases else (),
        writes=first.writes or (first.aliases if second.writes else ()),
        writes_state=first.writes_state or second.writes_state,
        random=first.random or second.random,
        unknown=first.unknown or second.unknown,
        unfoldable=first.unfoldable or second.unfoldable,
        container=first.container or second.container,
    )


def _is_foreign_code(value: Any) -> bool:
    return callable(value) and not any(value is stock for stock in _STOCK_ACTIVATIONS)
