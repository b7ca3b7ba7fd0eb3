"""`fold_constants` for PyTorch, and the folded module that it returns."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized

from fastfx.formats import check_format
from fastfx.ir.graph import Graph
from fastfx.ir.module import GraphModule
from fastfx.passes.folding import SIZE_LIMIT
from fastfx.passes.report import FoldReport
from fastfx.torch.dialect import CONSTANT_PREFIX, has_own_call
from fastfx.torch.folder import Folder
from fastfx.torch.options import Options
from fastfx.torch.pickling import Call, exact_reduction, picklable_target

_FORMAT = 1


def fold_constants(
    model: Any,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
) -> Any:
    """Return a module that shares the model's state and computes its constant part once."""
    folded = _wrap(unfolded(model), Options(skip, pure, size_limit))
    if obstacle := folded._folder.current().obstacle:
        warnings.warn(
            f"nothing in this {type(model).__name__} was folded, because {obstacle}; "
            "fold the result of torch.export.export instead",
            stacklevel=3,
        )
    return folded


def unfolded(model: Any) -> Any:
    """Return the callable that stands behind a model of any accepted kind."""
    if isinstance(model, Folded):
        return model._folder.model
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module cannot be folded: pass the module it was made from")
    if not isinstance(model, nn.Module | GraphModule):
        raise TypeError(f"expected a module or an ExportedProgram, not {type(model).__name__}")
    return model


class Folded:
    """A second face of a model: the two have one state, and differ only in how they compute.

    Setting an attribute, loading weights or adding a hook on either shows on both.
    """

    __slots__ = ()
    _folder: Folder

    @property
    def graph(self) -> Graph | fx.Graph:
        """The graph that a call without gradients runs. Edits to it have no effect."""
        fold = self._folder.current()
        return fold.torch_graph if isinstance(self, nn.Module) else fold.graph

    @property
    def report(self) -> FoldReport:
        """What was folded, and why other nodes were left."""
        return self._folder.current().report

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return what the original's `forward` would."""
        if torch.compiler.is_compiling():
            return self._folder.model.forward(*args, **kwargs)
        return self._folder.run(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_folder":
            raise AttributeError("this folded module was not made by fold_constants")
        if name.startswith((CONSTANT_PREFIX, "_traced_tensor")):
            fold = self._folder.latest()
            return fold.constants[name] if name in fold.constants else getattr(fold.root, name)
        if name == "code" and isinstance(self._folder.model, fx.GraphModule | GraphModule):
            return self.graph.python_code("self").src
        return getattr(self._folder.model, name)

    def __copy__(self) -> Any:
        return _wrap(copy.copy(self._folder.model), self._folder.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _wrap(copy.deepcopy(self._folder.model, memo), self._folder.options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        model, options = self._folder.model, self._folder.options
        skip = options.skip
        if skip and "<" in getattr(skip, "__qualname__", ""):  # Pickle cannot find it by name.
            skip = _Named(self._folder.current().skipped)
        if isinstance(model, fx.GraphModule) and not has_own_call(type(model)):
            model = Call(*exact_reduction(model))
        pure = tuple(map(picklable_target, options.pure))
        return _restore, (_FORMAT, model, skip, pure, options.size_limit)


class _FoldedGraph(Folded):
    """The folded form of a `fastfx.GraphModule`, which is no nn.Module."""

    __slots__ = ("__dict__", "_folder")
    __call__ = Folded.forward


class _Forward:
    """`Folded.forward` with the original's signature, which PyTorch's tracers read.

    The signature is fetched on first use, because a GraphModule may compile its code to give it.
    """

    def __init__(self, original: type[nn.Module]) -> None:
        self._original = original

    def __get__(self, instance: Any, owner: type) -> Any:
        @functools.wraps(self._original.forward)
        def forward(self: Folded, /, *args: Any, **kwargs: Any) -> Any:
            return Folded.forward(self, *args, **kwargs)

        owner.forward = forward  # type: ignore[attr-defined]
        return forward if instance is None else forward.__get__(instance)


class FoldedModule(Folded, nn.Module):
    """The folded form of an nn.Module. It is also an instance of a plain module's own class."""

    __slots__ = ("_folder",)

    def __setattr__(self, name: str, value: Any) -> None:
        model = self._folder.model
        if is_parametrized(model, name):
            setattr(model, name, value)  # Only the model's class has the property.
        else:
            super().__setattr__(name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._folder.forget()
        return super()._apply(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> Any:
        return self._folder.model._replicate_for_data_parallel()


@dataclass(frozen=True)
class _Named:
    """Stands in a pickle for a `skip` function that cannot be pickled."""

    names: frozenset[str]

    def __call__(self, node: Any) -> bool:
        return node.name in self.names


def _wrap(model: Any, options: Options) -> Any:
    folded: Any = object.__new__(_class_for(type(model)))
    object.__setattr__(folded, "__dict__", vars(model))
    object.__setattr__(folded, "_folder", Folder(model, options))
    return folded


def _class_for(original: type) -> type:
    if not issubclass(original, nn.Module):
        return _FoldedGraph
    bases: tuple[type, ...] = (FoldedModule,)
    members = {"forward": _Forward(original), "__module__": __name__}
    if not issubclass(original, fx.GraphModule):
        bases += (original,)
        # `register_parametrization` gives a module a new class, which the model must get.
        members["__class__"] = property(
            lambda self: type(self._folder.model),
            lambda self, kind: setattr(self._folder.model, "__class__", kind),
        )
    else:
        members["__class__"] = property(_graph_modules_class, _set_graph_modules_class)
        if has_own_call(original):
            members["__call__"] = lambda self, /, *args, **kw: self._folder.model(*args, **kw)
    return type(f"Folded{original.__name__}", bases, members)


def _graph_modules_class(folded: FoldedModule) -> type:
    """It passes for a GraphModule only while parametrizations need the model's class."""
    kind = type(folded._folder.model)
    return kind if "__getstate__" in vars(kind) else type(folded)


def _set_graph_modules_class(folded: FoldedModule, kind: type) -> None:
    model = folded._folder.model
    if type(folded) in kind.__bases__:
        bases = tuple(type(model) if base is type(folded) else base for base in kind.__bases__)
        kind = type(kind.__name__, bases, dict(vars(kind)))
    model.__class__ = kind


def _restore(version: int, model: Any, *options: Any) -> Any:
    check_format("folded module", version, _FORMAT)
    return _wrap(model, Options(*options))
