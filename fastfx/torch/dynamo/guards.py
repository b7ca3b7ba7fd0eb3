"""The guards that Dynamo leaves out: it takes classes, functions and some state never to change."""

from __future__ import annotations

import dis
import functools
import os
import re
import struct
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import GetAttrGuardAccessor, install_no_tensor_aliasing_guard
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.guards import GuardManagerType

from fastfx.analysis.python_effects import words
from fastfx.torch.dialect.settings import settings
from fastfx.torch.fx.modules import package_of
from fastfx.torch.watching.assumptions import Assumptions

# The sources of dicts that hold variables and attributes, which are guarded name by name.
_NAMESPACE = re.compile(r"^[GL]$|__(dict|globals|builtins_dict_*\d*)(__|'\])$")
# It would ignore the state of a `random.Random`, and the `maxlen` of a deque.
_FOLLOWED = words("""builtins types typing abc enum functools collections dataclasses contextlib
    contextvars _contextvars inspect logging numbers os pathlib re weakref""")
_UNGUARDED = words("is_leaf grad_fn _base retains_grad output_nr untyped_storage")


@contextmanager
def noting_traced_code() -> Iterator[set[CodeType]]:
    """Collect the code that a compilation traces into. The caller holds Dynamo's lock."""
    traced: set[CodeType] = set()
    usual = convert_frame.compile_frame

    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        output: Any = usual(*args, **kwargs)
        traced.update(output.tracer_output.output_graph.traced_code)
        return output

    with mock.patch.object(convert_frame, "compile_frame", compile_frame):
        yield traced


class FrameGuards:
    """The objects that one compiled frame has read, found through the tree of Dynamo's guards."""

    def __init__(self, guards: Any, frame: Any, traced: set[CodeType]) -> None:
        self._scope = {**guards.closure_vars, "G": frame.f_globals}
        self._root, self._traced = guards.root, traced
        self._values = _guarded_values(self._root, {**self._scope, "L": frame.f_locals})
        again = _guarded_values(self._root, {**self._scope, "L": frame.f_locals})
        # Some sources make a new object each time, such as a copy of a class's namespace.
        self._mutable = {
            id(value): manager
            for manager, value in self._values.items()
            if _is_mutable(value) and again.get(manager) is value
        }
        values = self._values.values()
        self._classes = {Tensor, *(v if issubclass(type(v), type) else type(v) for v in values)}
        self._functions = self._traced_functions()

    def obstacle(self) -> str | None:
        """Say why the compiled frame may differ from its code, or return None."""
        for value in self._values.values():
            is_compiled = isinstance(value, nn.Module) and value._compiled_call_impl is not None
            if is_compiled or type(value) is OptimizedModule:
                return "it calls a module that has its own torch.compile"
        for kind in {base for value in self._values.values() for base in type(value).__mro__}:
            if not _is_followed(kind):
                return f"it uses a {kind.__name__}, whose state Dynamo may not follow"
        if any("move_to_end" in code.co_names for code in self._traced):
            return "it reorders an OrderedDict, which Dynamo does not follow"
        for code in self._traced:
            if (asked := _UNGUARDED.intersection(code.co_names)) and not _is_in_torch(code):
                return f"it reads {min(asked)}, which Dynamo takes never to change for a tensor"
        for function in self._functions:
            if type(function) is not FunctionType:
                return f"it calls {function.__name__}, whose cache a graph would bypass"
            if "_torchdynamo_inline" in vars(function):
                return f"it calls {function.__name__}, which has its own compiler"
        return None

    def install(self) -> Any:
        """Add the missing guards, and return an object without which they fail."""
        assumptions = Assumptions()
        for kind in self._classes:
            assumptions.hold_class(kind)
        for function in self._functions:
            _hold_function(assumptions, function)
        if os.getenv.__code__ in self._traced:  # Dynamo guards no global of the standard library.
            assumptions.hold_all(vars(os.environ)["_data"])
        for manager, value in self._values.items():
            if _checks_keys(manager):  # It takes no guard of ours, and misses a `move_to_end`.
                assumptions.hold_all(value if type(value) is OrderedDict else ())
            elif not _NAMESPACE.search(manager.get_source()) and (check := _check_for(value)):
                manager.add_lambda_guard(check, ["fastfx: the object is as it was"], None)
        self._keep_objects_distinct()
        # The collector cannot see into a code object's cache, so a cycle through it would stay.
        holds = functools.partial(assumptions.holds)
        # A graph ends an `sdpa_kernel` block by setting the flags that it was traced under.
        weak, traced_under = weakref.ref(holds), settings()
        self._root.add_epilogue_lambda_guard(
            lambda _: (alive := weak()) is not None and alive() and settings() == traced_under,
            ["fastfx: classes, functions and settings are as they were"],
            None,
        )
        return holds

    def accept(self, frame: Any) -> bool:
        """Tell whether the guards let a frame through."""
        return self._root.check(frame.f_locals)

    def _keep_objects_distinct(self) -> None:
        """Guard that two mutable objects do not become one. Dynamo does so only for tensors."""
        if len(self._mutable) > 1:
            managers = list(map(self._taking_guards, self._mutable.values()))
            sources = [manager.get_source() for manager in managers]
            install_no_tensor_aliasing_guard(managers, sources, ["fastfx: objects differ"], None)

    def _taking_guards(self, manager: Any) -> Any:
        """Return a node for the same object that takes our guards, as one for keys does not."""
        if not _checks_keys(manager):
            return manager
        source = manager.get_source()
        fetch = eval(f"lambda L: {source}", self._scope)
        return self._root.lambda_manager(fetch, source, None, GuardManagerType.GUARD_MANAGER)

    def _traced_functions(self) -> list[Any]:
        """Return the Python functions that were traced into, and the caches round any of them."""
        bases = {base for kind in self._classes for base in kind.__mro__}
        members = [member for base in bases for member in vars(base).values()]
        found = {}
        for value in (*self._values.values(), *members):
            if type(value) in (MethodType, staticmethod, classmethod, property):
                value = value.fget if type(value) is property else value.__func__
            if type(value) is functools._lru_cache_wrapper and not _is_torchs(value):
                inner = value.__wrapped__
            elif type(value) is FunctionType:
                inner = vars(value).get("_torchdynamo_inline", value)
            else:
                continue
            if getattr(inner, "__code__", None) in self._traced:
                found[id(value)] = value
        return list(found.values())


def _hold_function(assumptions: Assumptions, function: FunctionType) -> None:
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        assumptions.hold_attribute(function, name)
    assumptions.hold_all(vars(function))
    assumptions.hold_all(function.__kwdefaults__ or ())
    for name in _global_names(function.__code__):
        if not isinstance(function.__globals__.get(name), Tensor):  # A graph takes it as an input.
            assumptions.hold(function.__globals__, name)


def _is_torchs(function: Any) -> bool:
    return package_of(function.__module__) == "torch"


def _is_in_torch(code: CodeType) -> bool:
    return code.co_filename.startswith(os.path.join(torch.__path__[0], ""))


def _global_names(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    inner = (constant for constant in code.co_consts if type(constant) is CodeType)
    return names.union(*map(_global_names, inner))


def _guarded_values(root: Any, scope: dict[str, Any]) -> dict[Any, Any]:
    """Return the object that each node of a guard tree stands for."""
    values: dict[Any, Any] = {}
    for manager, owner, name in _managers(root):
        with suppress(Exception):  # Some nodes check that an attribute is absent.
            if name and owner in values:  # A node for `hasattr` has its owner's source.
                values[manager] = getattr(values[owner], name)
            else:
                values[manager] = eval(manager.get_source(), scope)
    return values


def _managers(root: Any) -> Iterator[tuple[Any, Any, str | None]]:
    """Yield the nodes of a guard tree, each with its parent and the attribute that it checks."""
    pending: list[tuple[Any, Any, str | None]] = [(root, None, None)]
    while pending:
        yield pending[-1]
        manager = pending.pop()[0]
        for child, step in zip(manager.get_child_managers(), manager.get_accessors(), strict=True):
            name = step.get_attr_name() if type(step) is GetAttrGuardAccessor else None
            pending.append((child, manager, name))
        if _checks_keys(manager):
            pairs = manager.get_key_value_managers().values()
            pending += [(value, manager, None) for _, value in pairs if value is not None]


def _checks_keys(manager: Any) -> bool:
    return hasattr(manager, "get_key_value_managers")


def _is_followed(kind: type) -> bool:
    """Tell whether a class is not of the standard library, or is one that Dynamo imitates well."""
    package = package_of(kind.__module__)
    return package not in sys.stdlib_module_names or (package in _FOLLOWED and kind is not deque)


def _check_for(value: Any) -> Callable[[Any], bool] | None:
    """Return a check of whatever comes in this object's place, as each layer of a stack does.

    Dynamo misses a new key or attribute where the code had caught its absence as an exception,
    and a new attribute that hides a method or a weight. It compares constants with `==`.
    """
    kind = type(value)
    if kind in (dict, OrderedDict, defaultdict):
        keys = list(value)
        return lambda table: type(table) is kind and list(table) == keys
    is_told_apart = kind in (int, bool) or (kind is float and abs(value) > 0)
    if not is_told_apart and (exact := _exact_form(value)):
        return lambda other: _exact_form(other) == exact
    if _has_attributes(kind):
        names = frozenset(_members(value))
        return lambda owner: type(owner) is kind and _members(owner).keys() == names
    return None


def _exact_form(value: Any) -> Any:
    """Return the types and bits of the numbers in a constant, which `==` overlooks, or None."""
    kind = type(value)
    if kind is float or kind is complex:
        return kind, struct.pack("dd", value.real, value.imag)
    if kind is slice:
        return _exact_form((value.start, value.stop, value.step))
    if kind is tuple:
        forms = tuple(map(_exact_form, value))
        return forms if any(forms) else None
    return kind if kind is int or kind is bool else None


def _is_mutable(value: Any) -> bool:
    return type(value) in (list, dict, set, OrderedDict, defaultdict) or _has_attributes(
        type(value)
    )


def _has_attributes(kind: type) -> bool:
    shared = (type, Tensor, ModuleType, FunctionType)
    return bool(kind.__dictoffset__) and not issubclass(kind, shared)


def _members(owner: Any) -> dict[str, Any]:
    """Return an object's `__dict__` without running a `__getattribute__` of its own."""
    return object.__getattribute__(owner, "__dict__")
