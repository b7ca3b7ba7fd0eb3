"""A tracer that records every tensor operation, and leaves the module as it found it.

torch.fx's own runs buffer updates and random draws once while tracing, and turns `+=` into `+`.
"""

from __future__ import annotations

import builtins
import dataclasses
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from fastfx.ir.graph import Graph
from fastfx.torch.effects.functions import METADATA
from fastfx.torch.effects.modules import is_intercepted, shallow_twin, stock_effect
from fastfx.torch.tensors import SCALARS
from fastfx.torch.tracing.audit import Audit, Untraceable, is_wrapped
from fastfx.torch.tracing.stand_in import StandIn, original_of
from fastfx.torch.tracing.symbol import Symbol
from fastfx.torch.watching import ambient
from fastfx.torch.watching.guard import Guard, Stamp

_RUN_AT_ONCE = (torch.device, torch._C._set_grad_enabled)
_SHAPE_METHODS = ("size", "dim", "numel", "__len__")
_SIZING_METHODS = ("expand", "new_zeros", "new_ones", "new_empty")
_NEVER_TENSORS = (list, tuple, dict, int, float, str)

# Tracing stands in for `nn.Module.__call__` and some globals. Other threads pass straight through.
_lock = threading.RLock()


class NeedsCall(Exception):
    """A submodule cannot be traced into, but the graph could call it as it is."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module


class Tracer(TorchFunctionMode):
    """One attempt to trace a module. Submodules of the classes in `called` stay calls.

    Attributes:
        root: Holds the module's attributes, and the other tensors that the graph reads.
        may_hide_none: Some symbol may stand for None.
    """

    def __init__(self, module: nn.Module, guard: Guard, called: set[type]) -> None:
        super().__init__()
        self.graph = Graph()
        self.audit = Audit(guard)
        self.root = nn.Module()
        vars(self.root).update(vars(module))
        self.may_hide_none = False
        self._module, self._guard, self._called = module, guard, called
        self._paths = _paths(module)
        self._reads: dict[int, Any] = {}
        self._unseen = Audit(Guard(), is_traced=False)
        self._refusal: str | None = None
        self._patches = ExitStack()
        self._thread = threading.get_ident()

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run the module's `forward` on arguments that hold symbols, and finish the graph."""
        with _lock, ambient.computing_constants(keep_autocast=True):
            self._settings = ambient.settings()
            try:
                with self._patches, torch._C._EnableTorchFunction(), self:
                    self._patch_module_calls()
                    self._enter(self.audit.enter, self._module)
                    result = self._module.forward(*args, **kwargs)
                self.graph.output(self._argument(result))
            finally:
                if has_changed := not self._guard.holds():
                    self.audit.restore()
        if self._refusal:  # Even if a context manager has swallowed the exception.
            raise Untraceable(self._refusal)
        if has_changed or self._unseen.may_change_containers:
            raise Untraceable("it changes Python state")

    # Recording

    def record(self, op: str, target: Any, args: tuple[Any, ...], kwargs: Any = None) -> Symbol:
        is_inference = torch.is_inference_mode_enabled()
        if torch.is_grad_enabled() or is_inference or ambient.settings() != self._settings:
            raise Untraceable("it changes the grad mode, autocast or another global setting")
        node = self.graph.create_node(
            op, target, self._argument(args), self._argument(kwargs or {})
        )
        return Symbol(self, node)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if any(func is function for function in _RUN_AT_ONCE):
            return func(*args, **kwargs or {})
        is_read = name == "__get__"
        name = func.__self__.__name__ if is_read else name
        is_method = is_read or getattr(func, "__qualname__", "").startswith("Tensor")
        if is_method and isinstance(args[0], Tensor) and name in (*METADATA, *_SHAPE_METHODS):
            self._guard.hold_stamp(args[0], Stamp(args[0]))
            return func(*args, **kwargs or {})
        if is_read:
            return getattr(Symbol(self, self._argument(args[0])), name)
        if name in ("__set__", "__format__", "__repr__", "__deepcopy__"):
            raise Untraceable(f"it calls {name} on a tensor")
        if is_method:
            return self.record("call_method", name, args, kwargs)
        return self.record("call_function", func, args, kwargs)

    def _argument(self, value: Any) -> Any:
        kind = type(value)
        if kind is Symbol:
            return value._node
        if kind in SCALARS or value is Ellipsis:
            return value
        if isinstance(value, Tensor):
            return self._read(value)
        if isinstance(value, float):
            return float(value)
        if kind is tuple or kind is list:
            return kind(map(self._argument, value))
        if kind is dict:
            return {self._argument(key): self._argument(item) for key, item in value.items()}
        if kind is slice:
            return slice(*map(self._argument, (value.start, value.stop, value.step)))
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return kind(*map(self._argument, value))
        if dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__"):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
            return self.graph.call_function(kind, (), self._argument(fields))
        raise Untraceable(f"a graph cannot hold a {kind.__qualname__}")

    def _read(self, tensor: Tensor) -> Any:
        key = id(tensor)
        if key in self.audit.stale_tensors:
            raise Untraceable("it reads a weight that a hook replaces on each call")
        if key not in self._paths:
            if key not in self.audit.tensors:
                raise Untraceable("it makes a tensor in a way that cannot be traced")
            name = f"_traced_tensor_{len(self._paths)}"
            vars(self.root)[name], self._paths[key] = tensor, name
        if key not in self._reads:
            self._reads[key] = self.graph.create_node("get_attr", self._paths[key])
        return self._reads[key]

    def _record_unseen(self, op: str, target: Any, args: tuple[Any, ...], kwargs: Any) -> Symbol:
        """Record a call of Python code that is not traced."""
        if any(isinstance(value, list | dict) for value in (*args, *kwargs.values())):
            raise Untraceable("it passes a list or dict to code that cannot be traced")
        self.may_hide_none = True
        return self.record(op, target, args, kwargs)

    # Calls of modules

    def _patch_module_calls(self) -> None:
        usual = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return usual(module, *args, **kwargs)
            return self._call_module(module, args, kwargs)

        self._patches.callback(setattr, nn.Module, "__call__", usual)
        setattr(nn.Module, "__call__", call)  # noqa: B010

    def _call_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> Any:
        path = self._paths.get(id(module))
        is_hooked = is_intercepted(module) and not _has_only_weight_norm(module)
        if path and (is_hooked or type(module) in self._called):
            self._unseen.enter_whole(module)
            self._enter(self.audit.enter_whole, module)
            return self._record_unseen("call_module", path, args, kwargs)
        if path and not isinstance(module, nn.Sequential) and not stock_effect(module).unknown:
            self.may_hide_none |= isinstance(module, nn.MultiheadAttention)
            return self.record("call_module", path, args, kwargs)
        if is_hooked:
            raise Untraceable("it calls a module with hooks that is not one of its submodules")
        self._enter(self.audit.enter, module)
        try:
            return _with_normalized_weights(module).forward(*args, **kwargs)
        except NeedsCall:
            raise
        except Exception as error:
            if not path:
                raise
            raise NeedsCall(module) from error

    # Calls of Python's functions

    def _enter(self, audit: Callable[[nn.Module], None], module: nn.Module) -> None:
        audit(module)
        for name in self.audit.names.intersection(_SIZING_METHODS).difference(vars(Tensor)):
            self._patch_sizing_method(name)
        while self.audit.interceptions:
            namespace, name = self.audit.interceptions.pop()
            if name in namespace:
                self._patches.callback(namespace.__setitem__, name, namespace[name])
            else:
                self._patches.callback(namespace.pop, name, None)
            original = original_of(namespace.get(name) or getattr(builtins, name))
            is_kept = is_wrapped(namespace, name) and original is not len
            handle = partial(self._call_kept if is_kept else self._call_builtin, original)
            refusal = self.audit.refusals.get(id(original))
            refuse = partial(self._refuse, refusal) if refusal else None
            namespace[name] = StandIn(original, handle, refuse)

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        raise Untraceable(reason)

    def _call_kept(self, function: Any, /, *args: Any, **kwargs: Any) -> Symbol:
        self._unseen.enter_function(function)
        return self._record_unseen("call_function", function, args, kwargs)

    def _call_builtin(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not any(type(value) is Symbol for value in args):
            return function(*args, **kwargs)
        if function is isinstance:
            return _is_instance(*args)
        if function is hasattr or function is getattr:
            return _ask_attribute(function, *args)
        return self.record("call_function", function, args, kwargs)

    def _patch_sizing_method(self, name: str) -> None:
        """PyTorch's parser refuses a symbol as the first of several sizes."""
        usual = getattr(Tensor, name)

        @wraps(usual)
        def call(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            if args and type(args[0]) is Symbol:
                return self.record("call_method", name, (tensor, *args), kwargs)
            return usual(tensor, *args, **kwargs)

        self._patches.callback(delattr, Tensor, name)
        setattr(Tensor, name, call)


def _is_instance(symbol: Symbol, kinds: Any) -> bool:
    if symbol._is_tensor:
        if issubclass(Tensor, kinds):
            return True
        if all(kind in _NEVER_TENSORS for kind in (kinds if type(kinds) is tuple else [kinds])):
            return False
    raise Untraceable("it asks for the type of a computed value")


def _ask_attribute(function: Any, *args: Any) -> Any:
    if function is getattr and len(args) == 2:
        return getattr(*args)
    raise Untraceable("it asks whether a computed value has an attribute")


def _paths(root: nn.Module) -> dict[int, str]:
    """Return the dotted name of each submodule and tensor, by id."""
    paths: dict[int, str] = {}
    for path, module in root.named_modules():
        paths[id(module)] = path
        for name, value in {**module._parameters, **module._buffers, **vars(module)}.items():
            if isinstance(value, Tensor):
                paths.setdefault(id(value), f"{path}.{name}" if path else name)
    return paths


def _has_only_weight_norm(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.items()
    others = {key: hook for key, hook in hooks if type(hook) is not WeightNorm}
    return not is_intercepted(shallow_twin(module, _forward_pre_hooks=others))


def _with_normalized_weights(module: nn.Module) -> nn.Module:
    """Do what the hooks of `nn.utils.weight_norm` do, without storing anything on the module."""
    hooks: Any = module._forward_pre_hooks.values()
    weights = {hook.name: hook.compute_weight(module) for hook in hooks}
    return shallow_twin(module, **weights) if weights else module
