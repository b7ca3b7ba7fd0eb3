"""Reading Python objects without running their code, with an assumption for each thing read."""

from __future__ import annotations

import inspect
from types import EllipsisType, FunctionType, MethodDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from fastfx.torch.capture.interpreter import Untraceable
from fastfx.torch.dialect.tensors import SCALARS
from fastfx.torch.fx.modules import is_stock_function
from fastfx.torch.watching.assumptions import Assumptions

ABSENT: Any = object()
LITERALS = frozenset([*SCALARS, EllipsisType, range])
CONTAINERS = frozenset([tuple, list, dict, range, str, torch.Size])
_READERS = ("__iter__", "__len__", "__getitem__")


class State:
    """What a trace has read of the program's objects, and the containers that it made itself."""

    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self.held: set[Any] = set()
        self.owned: dict[int, Any] = {}

    def own(self, value: Any) -> Any:
        return self.owned.setdefault(id(value), value)

    def field(self, owner: Any, name: str) -> Any:
        self._hold(self._assumptions.hold_attribute, owner, name)
        return getattr(owner, name)

    def entry(self, mapping: dict[str, Any], name: str) -> Any:
        self._hold(self._assumptions.hold, mapping, name)
        return mapping.get(name, ABSENT)

    def items(self, container: Any) -> Any:
        self._hold(self._assumptions.hold_all, container)
        return container

    def kind_of(self, value: Any) -> type:
        self._hold(self._assumptions.hold_attribute, value, "__class__")
        return type(value)

    def global_value(self, function: Any, name: str) -> Any:
        value = self.entry(function.__globals__, name)
        return self.entry(function.__builtins__, name) if value is ABSENT else value

    def class_member(self, kind: type, name: str, after: type | None = None) -> Any:
        self._hold(self._assumptions.hold_class, kind)
        bases = kind.__mro__[kind.__mro__.index(after) + 1 if after else 0 :]
        return next((vars(base)[name] for base in bases if name in vars(base)), ABSENT)

    def attribute(self, owner: Any, name: str) -> Any:
        """Return an attribute, ABSENT, or the `property` that would compute it."""
        if (kind := type(owner)) is super:
            instance = owner.__self__
            return _bound(self.class_member(type(instance), name, owner.__thisclass__), instance)
        lookup = getattr(self.class_member(kind, "__getattribute__"), "__objclass__", None)
        if lookup not in (object, ModuleType, SimpleNamespace, dict, list):
            raise Untraceable(f"it reads {name} of a {kind.__name__}")
        member = self.class_member(self.kind_of(owner), name)
        members = self.field(owner, "__dict__") if kind.__dictoffset__ else {}
        if not inspect.isdatadescriptor(member) and self.entry(members, name) is not ABSENT:
            return members[name]
        if member is not ABSENT:
            return member if type(member) is property else _bound(member, owner)
        if not is_stock_function(self.class_member(kind, "__getattr__"), nn.Module):
            raise Untraceable(f"it reads {name}, which a {kind.__name__} does not store")
        registries = [
            self.entry(vars(owner), key) for key in ("_parameters", "_buffers", "_modules")
        ]
        found = (self.entry(registry, name) for registry in registries)
        return next((value for value in found if value is not ABSENT), ABSENT)

    def contents(self, value: Any) -> Any:
        """Return a built-in container as it is, and the children of a module container in one."""
        if id(value) in self.owned or type(value) in CONTAINERS:
            is_shared = type(value) in (list, dict) and id(value) not in self.owned
            return self.items(value) if is_shared else value
        readers = (self.class_member(self.kind_of(value), name) for name in _READERS)
        if not all(is_stock_function(reader, nn.ModuleList) for reader in readers):
            raise Untraceable("it loops over, or looks into, something other than a container")
        if isinstance(value, nn.ParameterList):
            return [self.attribute(value, str(i)) for i in range(self.attribute(value, "_size"))]
        if isinstance(value, nn.ParameterDict):
            return {key: self.attribute(value, key) for key in self.items(value._keys)}
        children = self.items(self.attribute(value, "_modules"))
        return dict(children) if isinstance(value, nn.ModuleDict) else list(children.values())

    def is_plain(self, value: Any) -> bool:
        """Tell whether a value is made of numbers, strings and the like, at any depth."""
        if type(value) in (tuple, list):
            return all(map(self.is_plain, self.contents(value)))
        is_slice = type(value) is slice and self.is_plain((value.start, value.stop, value.step))
        return is_slice or type(value) in LITERALS

    def plain(self, values: Any) -> Any:
        if not self.is_plain(values):
            raise Untraceable("its Python code needs the value of a tensor or another object")
        return values

    def _hold(self, assume: Any, owner: Any, *key: str) -> None:
        if (assumption := (assume.__name__, id(owner), *key)) not in self.held:
            self.held.add(assumption)
            assume(owner, *key)


def _bound(member: Any, instance: Any) -> Any:
    if type(member) in (FunctionType, MethodDescriptorType, staticmethod):
        return member.__get__(instance, type(instance))
    if hasattr(type(member), "__get__"):
        raise Untraceable(f"it reads an attribute through a {type(member).__name__}")
    return member
