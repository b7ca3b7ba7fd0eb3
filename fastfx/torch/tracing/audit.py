"""Everything that a module's Python code can reach, found before the code is traced.

A trace records tensor operations and bakes in the rest. That is right only if the code has no
other effect, and only while the Python state that it read stays as it was. The audit refuses
code that may have other effects, and puts the state under a guard. Such code is often in a branch
that inference never takes, so a global function or logger is refused only if the trace uses it.
"""

from __future__ import annotations

import abc
import builtins
import collections
import copy
import enum
import functools
import itertools
import logging
import math
import numbers
import operator
import typing
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from fastfx.passes.dialect import Effect, Mode
from fastfx.passes.operators import words
from fastfx.torch.effects.functions import function_rule
from fastfx.torch.effects.modules import HOOKS
from fastfx.torch.tensors import SCALARS
from fastfx.torch.tracing.bytecode import summarize_code
from fastfx.torch.tracing.stand_in import original_of
from fastfx.torch.watching.guard import Guard

# Builtins that would give a wrong answer about a traced value, unless the tracer stands in.
INTERCEPTED_BUILTINS = ("isinstance", "hasattr", "getattr", "len")

# PyTorch's parser refuses a traced value as the first of several sizes, before the tracer sees it.
_FACTORIES = (torch.zeros, torch.ones, torch.empty, torch.rand, torch.randn)

_HARMLESS = {
    id(value)
    for value in (
        *(
            getattr(builtins, name)
            for name in words("""abs all any bool complex dict divmod enumerate filter float
            frozenset int iter list map max min next pow range reversed round set slice sorted str
            sum super tuple zip Ellipsis NotImplemented""")
        ),
        *(functools.partial, functools.reduce, collections.OrderedDict, typing.cast),
        *(itertools.chain, itertools.product, itertools.repeat, itertools.islice),
        *(torch.finfo, torch.iinfo, torch.dtype, Tensor, nn.Parameter, torch.get_default_dtype),
        *(torch.autocast, torch.is_autocast_enabled, torch.get_autocast_dtype),
        *(torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling),
        *(torch._C._log_api_usage_once, FunctionType),
    )
}
_TRUSTED_BASES = (
    *(object, dict, list, tuple, set, frozenset, collections.OrderedDict, SimpleNamespace),
    *(abc.ABC, typing.Generic),
)
_IMMUTABLE = (numbers.Number, enum.Enum, range, slice)
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef)
_IMPLICIT_NAMES = {
    *(name for name in vars(operator) if name.startswith("__") and name[2:-2] in operator.__all__),
    *(f"__{name}__" for name in words("call getattr getattribute get iter next len bool")),
    *(f"__{name}__" for name in words("enter exit int float radd rsub rmul rtruediv and or")),
}
_MUTATORS = words("append extend insert pop remove clear update setdefault add sort")
_DYNAMIC_LOOKUPS = {"getattr", "__dict__"}


class Untraceable(Exception):
    """A graph would not do what the code does. The message says why."""


class Audit:
    """The code and state behind the modules that a trace has entered so far.

    `is_traced` is False for code that will run as it is, where any branch may be taken.

    Attributes:
        names: The attributes that the code may read.
        tensors: The tensors that the code can reach, by id.
        stale_tensors: The ids of those that a hook replaces on each call.
        interceptions: The globals for which the tracer must stand in, as (namespace, name).
        refusals: Why the trace must not call some of those, by the function's id.
        reads_grad_mode: The code asks about the grad mode or sets it.
        tests_none: The code asks whether some value is None.
    """

    def __init__(self, guard: Guard, *, is_traced: bool = True) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.stale_tensors: set[int] = set()
        self.interceptions: list[tuple[dict[str, Any], str]] = []
        self.refusals: dict[int, str] = {}
        self.reads_grad_mode = self.tests_none = False
        self._guard, self._is_traced = guard, is_traced
        self.names = set(_IMPLICIT_NAMES)
        self.namespaces: list[tuple[Mapping[str, Any], bool]] = []
        self._seen: dict[Any, Any] = {}
        self._saved: list[tuple[Any, Any]] = []
        self._pending: list[Any] = []
        self._sets_items = self._has_containers = False

    @property
    def may_change_containers(self) -> bool:
        return self._has_containers and (self._sets_items or not _MUTATORS.isdisjoint(self.names))

    def enter(self, module: nn.Module) -> None:
        """Audit what calling a module runs, apart from the submodules that it calls."""
        self._pending.append(module)
        self._guard.hold_attribute(module, "__class__")
        for kind in type(module).__mro__:
            if not _is_torchs(kind):
                self._read(vars(kind), "forward")
        if _is_torchs(type(module).forward):
            self._pending += filter(callable, vars(module).values())
        self._drain()

    def enter_whole(self, module: nn.Module) -> None:
        """Audit a module that the graph will call as it is, with its hooks and submodules."""
        for part in module.modules():
            members = vars(part)
            self._pending += [members.get("forward"), members.get("_compiled_call_impl")]
            self._pending += [hook for hooks in HOOKS for hook in members[hooks].values()]
            self.enter(part)

    def enter_function(self, function: Any) -> None:
        self._pending.append(function)
        self._drain()

    def restore(self) -> None:
        """Put back what the traced code changed."""
        for container, saved in self._saved:
            if isinstance(container, list):
                container[:] = saved
            else:
                added = [key for key in container if key not in saved]
                container.update(saved)
                for key in added:
                    container.pop(key) if isinstance(container, dict) else container.remove(key)

    def _drain(self) -> None:
        while self._pending:
            value = self._pending.pop()
            if type(value) not in SCALARS and self._is_new(id(value), value):
                self._visit(value)

    def _is_new(self, key: Any, keep_alive: Any) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = keep_alive
        return True

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            if vars(value):
                self._add_namespace(vars(value), is_instance=True)
        elif value is torch.no_grad or value is torch.is_grad_enabled:
            self.reads_grad_mode = True
        elif id(value) in _HARMLESS or isinstance(value, (*_IMMUTABLE, *_OPERATORS, WeightNorm)):
            pass
        elif refusal := _refusal(value):
            raise Untraceable(refusal)
        elif isinstance(value, FunctionType) and not _is_torchs(value):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._pending.append(value.__self__)
            if not (isinstance(value.__self__, nn.Module) and _is_torchs(value.__func__)):
                self._pending.append(value.__func__)
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, functools.partial):
            self._pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, type) and not _is_known_function(value):
            self._visit_class(value)
        elif _is_decorated_with_mode(value):
            self.reads_grad_mode = True  # The tracer sees any other setting that it changes.
            self._pending.append(value.__wrapped__)
        elif not isinstance(value, FunctionType | BuiltinFunctionType | type):
            self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        summary = summarize_code(function.__code__)
        self.tests_none |= summary.tests_none
        self._sets_items |= summary.sets_items
        # The `forward` of a base class is audited with that of the module.
        self._add_names(summary.names - {"forward"} if "super" in summary.names else summary.names)
        for name, *attributes in sorted(summary.globals):
            self._visit_global(function.__globals__, name, attributes)
        for cell in function.__closure__ or ():
            self._guard.hold_attribute(cell, "cell_contents")
            self._pending.append(getattr(cell, "cell_contents", None))
        self._pending += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]

    def _visit_global(self, namespace: dict[str, Any], name: str, attributes: list[str]) -> None:
        if (id(namespace), name) in self._seen and not isinstance(namespace.get(name), ModuleType):
            return
        is_new = self._is_new((id(namespace), name), namespace)
        if is_new:
            self._guard.hold(namespace, name)
        value = original_of(namespace.get(name, getattr(builtins, name, None)))
        if isinstance(value, ModuleType) and attributes:
            # Some modules make a member on first use, and some on every use.
            if getattr(value, attributes[0], None) is not vars(value).get(attributes[0]):
                raise Untraceable(f"it reads {name}.{attributes[0]}, which cannot be watched")
            self._visit_global(vars(value), attributes[0], attributes[1:])
        elif name in INTERCEPTED_BUILTINS and value is getattr(builtins, name):
            self.interceptions.append((namespace, name))
        elif self._is_traced and (refusal := _refusal(value)):
            self.interceptions.append((namespace, name))
            self.refusals[id(value)] = refusal
        else:
            if _takes_numbers(value) or is_wrapped(namespace, name):
                self.interceptions.append((namespace, name))
            self._pending.append(value)

    def _visit_class(self, kind: type) -> None:
        if issubclass(kind, BaseException | enum.Enum):
            return
        if not issubclass(kind, nn.Module):
            if _is_torchs(kind) or kind.__module__ == "builtins":
                raise Untraceable(f"it uses {_describe(kind)}, which cannot be traced")
            for base, name in itertools.product(kind.__mro__, ("__new__", "__init__")):
                if base not in _TRUSTED_BASES and not hasattr(kind, "_fields"):
                    self._read(vars(base), name)
        self._add_class(kind)

    def _visit_object(self, value: Any) -> None:
        if type(value).__name__ in ("ufunc", "_tuplegetter"):
            return
        if isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, dict | list | set | tuple | frozenset):
            if isinstance(value, dict | list | set):
                self._has_containers = True
                self._hold_all(value)
            self._pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, ModuleType) or _is_torchs(type(value)) or _is_opaque(value):
            raise Untraceable(f"it uses a {_describe(type(value))}, whose state cannot be watched")
        if hasattr(value, "__dict__"):
            self._add_namespace(vars(value), is_instance=True)
        self._add_class(type(value))

    def _visit_module(self, module: nn.Module) -> None:
        members = vars(module)
        hooks = members["_forward_pre_hooks"].values()
        # These hooks store their result on the module before each call.
        rewritten = {hook.name for hook in hooks if isinstance(hook, WeightNorm)}
        if rewritten:
            self.stale_tensors.update(id(members[name]) for name in rewritten)
            for name in members.keys() - rewritten:
                self._guard.hold(members, name)
        else:
            self._hold_all(members)
        for name in ("_parameters", "_buffers", "_modules", *HOOKS):
            self._hold_all(members[name])
        for name in ("_parameters", "_buffers", "_modules"):
            self._pending += members[name].values()

    def _hold_all(self, container: Any) -> None:
        self._guard.hold_all(container)
        self._saved.append((container, copy.copy(container)))

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in _TRUSTED_BASES and not _is_torchs(base) and self._is_new(base, base):
                self._add_namespace(vars(base), is_instance=False)

    def _add_namespace(self, namespace: Mapping[str, Any], *, is_instance: bool) -> None:
        self.namespaces.append((namespace, is_instance))
        self._read_named(namespace, is_instance, self.names)

    def _add_names(self, names: set[str]) -> None:
        if new := names - self.names:
            self.names |= new
            for namespace, is_instance in self.namespaces:
                self._read_named(namespace, is_instance, new)

    def _read_named(self, namespace: Mapping[str, Any], is_instance: bool, names: set[str]) -> None:
        is_module = "_forward_hooks" in namespace
        found: Iterable[str] = names & namespace.keys()
        if is_instance and not _DYNAMIC_LOOKUPS.isdisjoint(names):
            found = namespace.keys() - _MODULE_INTERNALS
        if is_module:
            self._pending += [namespace[name] for name in sorted(found)]
            return
        if is_instance and self._is_new(("members", id(namespace)), namespace):
            self._hold_all(namespace)
        for name in sorted(found):
            self._read(namespace, name)

    def _read(self, namespace: Mapping[str, Any], name: str) -> None:
        self._guard.hold(namespace, name)
        self._pending.append(namespace.get(name))


def _takes_numbers(value: Any) -> bool:
    return isinstance(value, BuiltinFunctionType) and (
        value.__self__ is math or value in _FACTORIES
    )


def is_wrapped(namespace: dict[str, Any], name: str) -> bool:
    """Tell whether `torch.fx.wrap` has asked for calls of a global to be kept as calls."""
    return (id(namespace), name) in torch.fx._symbolic_trace._wrapped_fns_to_patch


def _refusal(value: Any) -> str | None:
    """Say why a function or logger cannot be traced, whatever it calls, or else return None."""
    if isinstance(value, logging.Logger):
        return "it writes to a log"
    if not isinstance(value, FunctionType | BuiltinFunctionType) or id(value) in _HARMLESS:
        return None
    if isinstance(value, FunctionType) and not _is_torchs(value):
        obstacle = summarize_code(value.__code__).obstacle
        return obstacle and f"{value.__qualname__} {obstacle}"
    if (
        value is torch.is_grad_enabled
        or _is_known_function(value)
        or _is_decorated_with_mode(value)
    ):
        return None
    return f"it uses {_describe(value)}, whose effect a graph would not repeat"


def _is_decorated_with_mode(function: Any) -> bool:
    """Tell whether it wraps a function in a context manager such as `torch.no_grad()`."""
    return type(function) is FunctionType and function.__globals__ is vars(torch.utils._contextlib)


def _is_known_function(function: Any) -> bool:
    if function is isinstance or function is getattr:  # Under another name, so not intercepted.
        return False
    rule = function_rule(function)
    return not isinstance(rule, Effect) or not (rule.unknown or rule.mode is not Mode.NONE)


def _is_torchs(value: Any) -> bool:
    """A function goes by its globals, since a wrapper takes the `__module__` of what it wraps."""
    module = value.__globals__.get("__name__") if type(value) is FunctionType else value.__module__
    return str(module).partition(".")[0] == "torch" and "GraphModuleImpl" not in value.__qualname__


def _is_opaque(value: Any) -> bool:
    return not hasattr(value, "__dict__") and type(value) is not object


def _describe(value: Any) -> str:
    module = getattr(value, "__module__", None)
    return value.__qualname__ if module in (None, "builtins") else f"{module}.{value.__name__}"


_MODULE_INTERNALS = frozenset(vars(nn.Module()))
