"""`fold_constants` for PyTorch, and the folded module that it returns."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized

from fastfx.formats import check_format
from fastfx.ir.graph import Graph
from fastfx.ir.module import GraphModule
from fastfx.passes.fold.plan import SIZE_LIMIT
from fastfx.passes.report import FoldReport
from fastfx.torch.dialect.dialect import CONSTANT_PREFIX, GRAPH_MODULES, has_own_call
from fastfx.torch.dynamo.tracing import is_being_compiled
from fastfx.torch.fx.pickling import Call, exact_reduction, picklable_target
from fastfx.torch.pipeline.options import FoldOptions
from fastfx.torch.pipeline.runner import FoldRunner
from fastfx.torch.watching.hooks import HookCheck

_FORMAT = 1


def fold_constants(
    model: Any,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
    trust_versions: bool = False,
) -> Any:
    """Return a module that shares the model's state and computes its constant part once."""
    model = unfolded(model)
    folded = _wrap(model, FoldOptions(skip, pure, size_limit, trust_versions))
    if (obstacle := folded._runner.current().obstacle) and isinstance(model, GRAPH_MODULES):
        message = f"nothing in this {type(model).__name__} was folded, because {obstacle}"
        warnings.warn(message, stacklevel=3)
    return folded


def unfolded(model: Any) -> Any:
    """Return the callable that stands behind a model of any accepted kind."""
    if isinstance(model, FoldedModel):
        return model._runner.model
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module cannot be folded: pass the module it was made from")
    if not isinstance(model, nn.Module | GraphModule):
        raise TypeError(f"expected a module or an ExportedProgram, not {type(model).__name__}")
    return model


class FoldedModel:
    """A module that shares a model's state and runs its folded graph.

    Setting an attribute, loading weights or adding a hook on either shows on both.

    Attributes:
        graph: The graph that a call without gradients runs. Edits to it have no effect.
        report: What was folded, and why other nodes were left.

    A plain module's own attributes of those names come first, since its methods read them.
    """

    __slots__ = ()
    _runner: FoldRunner
    _hook_check: HookCheck

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return what the original's `forward` would."""
        if is_being_compiled():
            return self._runner.run_original(args, kwargs)
        return self._runner.run(args, kwargs)

    def fold_report(self) -> FoldReport:
        """Return `report`, even if the model has an attribute of that name."""
        return self._runner.report()

    def fold_graph(self) -> Graph | fx.Graph:
        """Return `graph`, even if the model has an attribute of that name."""
        if not isinstance(self, nn.Module):
            return self._runner.current().graph
        return self._runner.dynamo_graph() or self._runner.current().torch_graph

    def __getattr__(self, name: str) -> Any:
        if name == "_runner":
            raise AttributeError("this folded module was not made by fold_constants")
        model = self._runner.model
        if name in ("graph", "report") and not hasattr(model, name):
            return self.fold_graph() if name == "graph" else self.fold_report()
        if name.startswith((CONSTANT_PREFIX, "_traced_")):
            fold = self._runner.latest()
            return fold.constants[name] if name in fold.constants else getattr(fold.root, name)
        if name == "code" and isinstance(model, GRAPH_MODULES):
            return self.fold_graph().python_code("self").src
        return getattr(model, name)

    def __copy__(self) -> Any:
        return _wrap(copy.copy(self._runner.model), self._runner.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _wrap(copy.deepcopy(self._runner.model, memo), self._runner.options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        model, options = self._runner.model, self._runner.options
        skip = options.skip
        if skip and "<" in getattr(skip, "__qualname__", ""):  # Pickle cannot find it by name.
            skip = _Named(self._runner.current().skipped)
        if isinstance(model, fx.GraphModule) and not has_own_call(type(model)):
            model = Call(*exact_reduction(model))
        pure = tuple(map(picklable_target, options.pure))
        return _restore, (_FORMAT, model, skip, pure, options.size_limit, options.trust_versions)


_FORWARD_CODE = FoldedModel.forward.__code__


class _FoldedGraph(FoldedModel):
    """The folded form of a `fastfx.GraphModule`, which is no nn.Module."""

    __slots__ = ("__dict__", "_hook_check", "_runner")
    __call__ = FoldedModel.forward
    graph, report = property(FoldedModel.fold_graph), property(FoldedModel.fold_report)


def _forward_like(original: type[nn.Module]) -> Any:
    """Return `FoldedModel.forward` with the original's signature, which PyTorch's tracers read."""
    return functools.update_wrapper(FunctionType(_FORWARD_CODE, globals()), original.forward)


class _LazyForward:
    """Calls `_forward_like` on first use, for a GraphModule that has yet to compile its code."""

    def __init__(self, original: type[nn.Module]) -> None:
        self._original = original

    def __get__(self, instance: Any, owner: type) -> Any:
        owner.forward = forward = _forward_like(self._original)  # type: ignore[attr-defined]
        return forward if instance is None else forward.__get__(instance)


class FoldedModule(FoldedModel, nn.Module):
    """The folded form of an nn.Module. It is also an instance of a plain module's own class."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Keep the model's own from running: it may register the class, or need keywords."""

    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        """Do the work of `forward` here if there are no hooks, since a tiny model feels a frame."""
        runner = self._runner
        model = runner.model
        if is_being_compiled() or not self._hook_check.passes(self):
            return type(model)._call_impl(self, *args, **kwargs)
        if runner.pacers.rests():
            return type(model).forward(model, *args, **kwargs)
        return runner.run_awake(args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        model = self._runner.model
        if is_parametrized(model, name):
            setattr(model, name, value)  # Only the model's class has the property.
        else:
            super().__setattr__(name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._runner.forget()
        return super()._apply(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> Any:
        return self._runner.model._replicate_for_data_parallel()


@dataclass(frozen=True)
class _Named:
    """Stands in a pickle for a `skip` function that cannot be pickled."""

    names: frozenset[str]

    def __call__(self, node: Any) -> bool:
        return node.name in self.names


def _wrap(model: Any, options: FoldOptions) -> Any:
    folded: Any = object.__new__(_class_for(type(model)))
    object.__setattr__(folded, "__dict__", vars(model))
    object.__setattr__(folded, "_runner", FoldRunner(model, options))
    object.__setattr__(folded, "_hook_check", HookCheck(model, _FORWARD_CODE))
    return folded


def _class_for(original: type) -> type:
    if not issubclass(original, nn.Module):
        return _FoldedGraph
    bases: tuple[type, ...] = (FoldedModule,)
    is_ready = type(inspect.getattr_static(original, "forward")) is FunctionType
    forward = _forward_like(original) if is_ready else _LazyForward(original)
    members: dict[str, Any] = {"forward": forward, "__module__": __name__}
    members["__slots__"] = ("_hook_check", "_runner")
    if not issubclass(original, fx.GraphModule):
        bases += (original,)
        members |= {name: _shared_slot(name) for name in _slots(original)}
        # `register_parametrization` gives a module a new class, which the model must get.
        members["__class__"] = property(
            lambda self: type(self._runner.model),
            lambda self, kind: setattr(self._runner.model, "__class__", kind),
        )
    else:
        members |= {"graph": _FoldedGraph.graph, "report": _FoldedGraph.report}
        members["__class__"] = property(_graph_modules_class, _set_graph_modules_class)
        if has_own_call(original):
            members["__call__"] = lambda self, /, *args, **kw: self._runner.model(*args, **kw)
    return type(f"Folded{original.__name__}", bases, members)


def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__[:-1] for item in vars(base).items())
    return [name for name, member in members if inspect.ismemberdescriptor(member)]


def _shared_slot(name: str) -> property:
    """Return a property for the model's slot, which sharing its `__dict__` does not cover."""
    return property(
        lambda self: getattr(self._runner.model, name),
        lambda self, value: setattr(self._runner.model, name, value),
    )


def _graph_modules_class(folded: FoldedModule) -> type:
    """Return the model's class while parametrizations need it, and otherwise the folded one."""
    kind = type(folded._runner.model)
    return kind if "__getstate__" in vars(kind) else type(folded)


def _set_graph_modules_class(folded: FoldedModule, kind: type) -> None:
    model = folded._runner.model
    if type(folded) in kind.__bases__:
        bases = tuple(type(model) if base is type(folded) else base for base in kind.__bases__)
        kind = type(kind.__name__, bases, dict(vars(kind)))
    model.__class__ = kind


def _restore(version: int, model: Any, *options: Any) -> Any:
    check_format("folded module", version, _FORMAT)
    return _wrap(model, FoldOptions(*options))
