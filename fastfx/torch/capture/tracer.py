"""Tracing a module: work on tensors becomes nodes, and listed Python is done at once."""

from __future__ import annotations

import inspect
import operator
from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.parametrize import ParametrizationList

from fastfx.analysis.dialect import Effect
from fastfx.analysis.python_effects import python_effect
from fastfx.ir.graph import Graph
from fastfx.torch.capture.interpreter import Frame, Untraceable
from fastfx.torch.capture.state import ABSENT, CONTAINERS, LITERALS, State
from fastfx.torch.dialect.dialect import runs_its_graph
from fastfx.torch.dialect.effects import functions
from fastfx.torch.dialect.effects.modules import stock_effect
from fastfx.torch.fx.modules import HOOKS, has_stock_call, is_intercepted, is_valid_target
from fastfx.torch.watching.assumptions import Assumptions

_TensorMethod = namedtuple("_TensorMethod", "tensor name")


@dataclass(eq=False)
class TracedValue:
    """The result of a node. `kind` is its class, if known, and `is_asked` whether that mattered."""

    node: Any
    kind: type | None = None
    is_asked: bool = False


class DirectTracer:
    """Builds `graph`, whose attributes are on `root`, and adds what it reads to `assumptions`."""

    def __init__(self, module: nn.Module, assumptions: Assumptions) -> None:
        self.graph, self.root, self.state = Graph(), nn.Module(), State(assumptions)
        self._module, self._paths = module, _paths(module)
        self._reads: dict[int, Any] = {}
        vars(self.root).update(vars(module))
        assumptions.hold_class(Tensor)

    def trace(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Finish the graph with the `forward` of the module's class, or raise `Untraceable`."""
        forward = self.state.class_member(self.state.kind_of(self._module), "forward")
        try:
            result = self.call(forward, [self._module, *args], kwargs)
            self.graph.output(self._argument(result, is_result=True))
        except Exception as error:
            raise (
                error if type(error) is Untraceable else Untraceable(f"it raises {error!r}")
            ) from None

    def attribute(self, owner: Any, name: str) -> Any:
        if not _is_traced(owner):
            if (value := self.state.attribute(owner, name)) is ABSENT:
                raise AttributeError(name)
            return self.call(value.fget, [owner]) if type(value) is property else value
        if name in functions.METADATA or name in functions.VIEW_ATTRIBUTES:
            return self._record("call_function", getattr, [owner, name], {})
        if _is_known(functions.method_rule(name)):
            return _TensorMethod(owner, name)
        raise Untraceable(f"it reads {name} of a tensor or an argument")

    def truth(self, value: Any) -> bool:
        if _is_traced(value):
            raise Untraceable("it branches on a tensor, a size or an argument")
        return bool(value if type(value) in LITERALS else self.state.contents(value))

    def is_same(self, first: Any, second: Any) -> bool:
        for value, other in ((first, second), (second, first)):
            if type(value) is TracedValue and (other is not None or not self._kind(value)):
                raise Untraceable("it asks whether a tensor or an argument is some object")
        return first is second

    def unpack(self, value: Any, count: int) -> list[Any]:
        if not _is_traced(value):
            return [item for item, _ in zip(self.state.contents(value), range(count), strict=True)]
        items = self.call(tuple, [value])
        self.call(torch._check_value, [self.call(operator.eq, [self.call(len, [items]), count])])
        return [self.call(operator.getitem, [items, index]) for index in range(count)]

    def call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        kind, kwargs = type(callee), kwargs or {}
        if kind is _TensorMethod:
            return self._record("call_method", callee.name, [callee.tensor, *args], kwargs)
        if kind is MethodType:
            return self.call(callee.__func__, [callee.__self__, *args], kwargs)
        if isinstance(callee, nn.Module):
            return self._call_module(callee, args, kwargs)
        is_builtin = kind in (BuiltinMethodType, type) and not kwargs
        if is_builtin and (result := self._call_builtin(callee, args)) is not ABSENT:
            return result
        callee = callee._opoverload if kind is torch.library.CustomOpDef else callee
        if _is_known(functions.function_rule(callee)):
            return self._record("call_function", callee, args, kwargs)
        if kind is not FunctionType:
            raise Untraceable(f"it calls {getattr(callee, '__name__', kind.__name__)}")
        code, cells = self.state.field(callee, "__code__"), callee.__closure__ or ()
        # A bare copy has no `__wrapped__` or `__signature__` to mislead `inspect`.
        bare = FunctionType(code, {}, None, self.state.field(callee, "__defaults__"), cells)
        bare.__kwdefaults__ = self.state.contents(self.state.field(callee, "__kwdefaults__") or {})
        bound = inspect.signature(bare).bind(*args, **kwargs)
        bound.apply_defaults()
        free = [self.state.field(cell, "cell_contents") for cell in cells]
        names = bound.arguments | dict(zip(code.co_freevars, free, strict=True))
        return Frame(self, callee, code, names).run()

    def _call_builtin(self, callee: Any, args: Sequence[Any]) -> Any:
        """Return the result of a listed builtin, or ABSENT if only a node could give it."""
        state, owner = self.state, getattr(callee, "__self__", None)
        if type(owner) is dict and callee.__name__ in ("items", "keys", "values"):
            return state.own(getattr(state.contents(owner), callee.__name__)(*args))
        if callee is super or (id(owner) in state.owned and callee.__name__ == "append"):
            return callee(*args)
        if callee is getattr:
            return self.attribute(*args)
        if callee is isinstance:
            kinds = args[1] if type(args[1]) is tuple else (args[1],)
            if self._kind(args[0]) and all(type(kind) is type or kind is Tensor for kind in kinds):
                return issubclass(self._kind(args[0]), kinds)
            raise Untraceable("it asks for the type of a tensor or an argument")
        if not args or _is_traced(args[0]):
            return ABSENT
        if callee in (enumerate, reversed, zip, list, tuple):
            return state.own(callee(*map(state.contents, args)))
        if callee in (len, operator.getitem) and state.is_plain(tuple(args[1:])):
            return callee(state.contents(args[0]), *args[1:])
        if (effect := python_effect(callee)) and effect.writes and type(args[0]) in (list, dict):
            raise Untraceable("it changes a list or dict")
        return callee(*args) if effect and state.is_plain(tuple(args)) else ABSENT

    def _call_module(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        state, forward = self.state, self.attribute(module, "forward")
        for hooks in HOOKS:
            state.items(state.attribute(module, hooks))
        state.attribute(module, "_compiled_call_impl")
        is_graph = isinstance(module, fx.GraphModule) and runs_its_graph(module)
        if is_intercepted(module) or not (is_graph or has_stock_call(type(module))):
            raise Untraceable(f"a {type(module).__name__} has hooks, or a call of its own")
        if type(module) is ParametrizationList:
            count = self.attribute(module, "ntensors")
            names = ["original"] if module.is_tensor else [f"original{i}" for i in range(count)]
            args = [self.attribute(module, name) for name in names]
            for step in state.contents(module):
                args = [self.call(step, args)]
            return args[0]
        if isinstance(module, nn.Sequential) or stock_effect(module).unknown:
            return self.call(forward, args, kwargs)
        return self._record("call_module", self._path(module), args, kwargs)

    def _kind(self, value: Any) -> Any:
        if type(value) is not TracedValue:
            return self.state.kind_of(value)
        value.is_asked = True
        return value.kind

    def _record(self, op: str, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments = self._argument((tuple(args), self.state.own(kwargs)))
        return TracedValue(self.graph.create_node(op, target, *arguments))

    def _argument(self, value: Any, *, is_result: bool = False) -> Any:
        if (kind := type(value)) is TracedValue or kind in LITERALS:
            return value.node if kind is TracedValue else value
        if isinstance(value, Tensor):
            if id(value) not in self._reads:
                self._reads[id(value)] = self.graph.create_node("get_attr", self._path(value))
            return self._reads[id(value)]
        if kind is slice:
            return slice(*self._argument((value.start, value.stop, value.step)))
        if kind not in CONTAINERS:
            raise Untraceable(f"a graph cannot hold a {kind.__name__}")
        items = self.state.contents(value).items() if kind is dict else self.state.contents(value)
        if is_result and kind is not tuple and self.state.owned.pop(id(value), None) is None:
            raise Untraceable("it returns a list or dict that is also kept elsewhere")
        return kind(self._argument(item, is_result=is_result) for item in items)

    def _path(self, value: Any) -> str:
        """Return the target that names a tensor or module, and assume that it goes on doing so."""
        path, found = self._paths.get(id(value), ""), self._module
        for name in filter(None, path.split(".")):
            found = self.state.attribute(found, name)
        if found is not value or not path or not is_valid_target(path):
            vars(self.root)[path := f"_traced_{len(vars(self.root))}"] = value
        return path


def _is_traced(value: Any) -> bool:
    return type(value) is TracedValue or isinstance(value, Tensor)


def _is_known(spec: Any) -> bool:
    return not isinstance(spec, Effect) or not (spec.unknown or spec.mode)


def _paths(root: nn.Module) -> dict[int, str]:
    """Return the dotted names of submodules and tensors, by id."""
    paths: dict[int, str] = {}
    for prefix, module in root.named_modules():
        members = {**module._parameters, **module._buffers, **module._modules, **vars(module)}
        for name, value in members.items():
            paths.setdefault(id(value), f"{prefix}.{name}" if prefix else name)
    return paths
