"""The dialect of graphs over NumPy arrays and Python values."""

from __future__ import annotations

import gc
import threading
import types
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import getitem
from typing import Any

import numpy as np

from fastfx.analysis.dialect import PURE, UNKNOWN, Dialect, Effect
from fastfx.analysis.python_effects import python_effect
from fastfx.ir.module import Attributes, attribute
from fastfx.numpy.effects import AMBIGUOUS_METHODS, function_effect, method_effect
from fastfx.numpy.sizes import allocated_size, is_plain_array, owner_of, stored_size
from fastfx.passes.fold.names import unused_names
from fastfx.passes.fold.quantization import DEQUANTIZES, is_dequantized, may_be_quantized

_OPAQUE = Effect(unfoldable="it is not an array or an immutable value", container=True)
_ABSENT = Effect(unfoldable="the graph has no module that holds it", container=True)
_REACHABLE = Effect(unfoldable="a function that is not known to be pure can reach it")
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.number, np.bool_, np.dtype)
# Memory that NumPy does not own, such as a mapped file, may overlap any other such memory.
_FOREIGN = "foreign memory"


class NumpyDialect(Dialect):
    """NumPy's answers for the graph of `root`, which is None for a graph with no module."""

    def __init__(self, root: Any = None, pure: Collection[Any] = ()) -> None:
        self.root = root
        self.pure = pure
        self._unknown_code: dict[int, tuple[Any, Any]] = {}
        self._hidden_writes: set[Hashable] = set()

    def target_effect(self, op: str, target: Any) -> Effect | None:
        if op == "get_attr":
            value = self._find(target)
            if value is _ABSENT:
                return _ABSENT
            if not (is_plain_array(value) or _is_constant(value)):
                return _OPAQUE
            if self._hidden_writes and not self._hidden_writes.isdisjoint(self._keys(target)):
                return _REACHABLE
            return None if is_plain_array(value) and may_be_quantized(value) else PURE
        if op == "call_module":
            self._unknown_code[id(target)] = target, self._find(target)
            return UNKNOWN
        return python_effect(target) if op == "call_function" else None

    def node_effect(self, node: Any) -> Effect:
        if node.op == "get_attr":
            return DEQUANTIZES if is_dequantized(node, self._find(node.target)) else PURE
        if node.op == "call_function":
            effect = function_effect(node.target, node.args, node.kwargs)
            if effect.unknown:
                self._unknown_code[id(node.target)] = node.target, node.target
            return effect
        receiver: Any = node.args[0] if node.args else None
        is_attribute = getattr(receiver, "op", None) == "get_attr"
        if is_attribute and self.target_effect("get_attr", receiver.target) is _OPAQUE:
            return UNKNOWN  # Any object may have a method with the name of one of an array's.
        if node.target in AMBIGUOUS_METHODS and not self._gives_array(receiver):
            return UNKNOWN
        return method_effect(node.target, node.args, node.kwargs)

    def is_array(self, node: Any) -> bool:
        return node.type is np.ndarray

    def storages(self, node: Any) -> Iterator[Hashable]:
        # With no module, nothing shows which attributes are tied.
        return iter([_FOREIGN]) if self.root is None else self._keys(node.target)

    def exclude_hidden_writes(self, sources: Iterable[Any]) -> bool:
        code = [code for target, code in self._unknown_code.values() if target not in self.pure]
        hidden = self._hidden_writes = set(reachable(code))
        return bool(code) and any(not hidden.isdisjoint(self.storages(node)) for node in sources)

    def is_immutable(self, kind: type) -> bool:
        return issubclass(kind, _SCALARS) or kind is type

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Make warnings errors, so that a node which warns stays and warns on every call."""
        with _warnings_raised_in_this_thread(), np.errstate(all="raise", under="ignore"):
            yield

    def load(self, node: Any) -> Any:
        return attribute(self.root, node.target)

    def estimate(self, node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        return allocated_size(node.target, args, kwargs)

    def size(self, value: Any) -> int | None:
        return stored_size(value)

    def source_size(self, node: Any) -> int:
        return stored_size(self._find(node.target)) or 0

    def is_view(self, value: Any, base: Any) -> bool:
        if isinstance(value, tuple | list):
            return bool(value) and all(self.is_view(item, base) for item in value)
        if isinstance(base, tuple | list):
            return any(self.is_view(value, item) for item in base)
        arrays = isinstance(value, np.ndarray) and isinstance(base, np.ndarray)
        return arrays and owner_of(value) is owner_of(base)

    def attach(self, values: Sequence[Any]) -> list[str]:
        names = self.unused_names(len(values))
        for name, value in zip(names, values, strict=True):
            setattr(self.root, name, value)
        return names

    def unused_names(self, count: int) -> list[str]:
        """Return names for `count` constants that the module does not have yet."""
        return unused_names("_folded_constant", count, lambda name: hasattr(self.root, name))

    def _gives_array(self, node: Any) -> bool:
        """Tell whether a node is known to give an array, by its annotation or by its origin."""
        while hasattr(node, "op") and not self.is_array(node):
            if node.op == "get_attr":
                return is_plain_array(self._find(node.target))
            if node.op == "call_function" and node.target not in (getitem, getattr):
                return not function_effect(node.target, node.args, node.kwargs).unknown
            if node.op not in ("call_function", "call_method") or not node.args:
                return False
            node = node.args[0]
        return hasattr(node, "op") or is_plain_array(node)

    def _find(self, target: str) -> Any:
        return _ABSENT if self.root is None else attribute(self.root, target, _ABSENT)

    def _keys(self, target: str) -> Iterator[Hashable]:
        """Name an attribute's memory, and the objects through which it could be replaced."""
        yield from reachable(self._find(target))
        while target := target.rpartition(".")[0]:
            parent = self._find(target)
            if not isinstance(parent, Attributes):
                yield id(parent)


@contextmanager
def _warnings_raised_in_this_thread() -> Iterator[None]:
    """A call may fold again at any time, and `catch_warnings` would affect every thread."""
    thread = threading.get_ident()

    class MatchesInThread(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return cls is category or threading.get_ident() == thread

    category: Any = MatchesInThread("AnyWarning", (Warning,), {})
    filters: Any = warnings.filters
    warnings.simplefilter("error", category)
    try:
        yield
    finally:
        thread = -1
        with suppress(ValueError):
            filters.remove(("error", None, category, None, 0))


def _is_constant(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (type(value) is tuple and all(map(_is_constant, value)))


def reachable(start: Any) -> Iterator[Hashable]:
    """Name the arrays and the other mutable objects that code given `start` can get at."""
    seen: set[int] = set()
    stack = [start]
    while stack:
        value = stack.pop()
        if id(value) in seen or isinstance(value, (*_SCALARS, type, types.ModuleType)):
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray):
            owner = owner_of(value)
            yield id(owner) if isinstance(owner, np.ndarray | bytes) else _FOREIGN
        else:
            yield id(value)
            stack += _members(value)


def _members(value: Any) -> Sequence[Any]:
    if isinstance(value, types.FunctionType):
        scope = value.__globals__
        named = [scope[name] for name in _names_in(value.__code__) if name in scope]
        return [*named, *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    return gc.get_referents(value)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
