"""Folding and freezing for a `fastfx.GraphModule` over NumPy arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from fastfx.ir.executor import Executor
from fastfx.ir.graph import Graph
from fastfx.ir.module import GraphModule, attribute, attribute_targets
from fastfx.numpy.dialect import NumpyDialect
from fastfx.numpy.sizes import owner_of
from fastfx.passes.fold import find_constants
from fastfx.passes.folding import SIZE_LIMIT
from fastfx.passes.report import FoldReport

_FORMAT = 1


def fold_constants(
    model: GraphModule | FoldedModule,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
) -> FoldedModule:
    """Return a module that shares the model's arrays and computes its constant part once."""
    source = _private_copy(model)
    skipped = frozenset(node.name for node in source.graph.nodes if skip and skip(node))
    return FoldedModule(source, skipped, tuple(pure), size_limit)


def freeze(
    model: GraphModule | FoldedModule,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
) -> GraphModule:
    """Return a plain module that holds the constants, and only the arrays it still reads."""
    source = _private_copy(model)
    dialect = NumpyDialect(source, pure)
    folding = find_constants(source.graph, dialect, skip=skip, pure=pure, size_limit=size_limit)
    frozen = GraphModule(source, folding.remaining_graph(dialect.attach(folding.values)))
    if not hasattr(frozen, "report"):  # The model's own attribute of that name comes first.
        frozen.report = folding.report
    return frozen


def _private_copy(model: GraphModule | FoldedModule) -> GraphModule:
    """Return a module with the model's attributes and a graph that nobody else can edit."""
    return copy.copy(model._source if isinstance(model, FoldedModule) else model)


class FoldedModule:
    """A graph module whose constant part is computed once, and again when its arrays change.

    Attributes are read and set as on the original. NumPy does not record writes, so each call
    compares the arrays that constants were computed from with a copy of their bytes.
    """

    _source: GraphModule
    _options: tuple[frozenset[str], tuple[Any, ...], int]
    _fold: _Fold

    def __init__(
        self, source: GraphModule, skipped: frozenset[str], pure: tuple[Any, ...], size_limit: int
    ) -> None:
        options = (skipped, pure, size_limit)
        vars(self).update(_source=source, _options=options, _fold=_Fold(source, *options))

    @property
    def graph(self) -> Graph:
        """The graph that runs on each call. It is for reading: edits to it have no effect."""
        return self._fold.graph

    @property
    def code(self) -> str:
        """The per-call graph as Python source."""
        return str(self.graph.python_code("self").src)

    @property
    def report(self) -> FoldReport:
        """What was folded, and why other nodes were left."""
        return self._fold.report

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return what the original module would."""
        source, fold = self._source, self._fold
        if not fold.is_current(source):
            fold = vars(self)["_fold"] = _Fold(source, *self._options)
        if np.geterr()["under"] != "ignore" or fold.may_be_written_through((args, kwargs)):
            return source(*args, **kwargs)
        return fold.executor.run(source, args, kwargs, fold.values)

    __call__ = forward

    def __getattr__(self, name: str) -> Any:
        if "_fold" not in vars(self) or name == "recompile":
            raise AttributeError(f"a FoldedModule has no attribute {name!r}")
        if name in self._fold.names:
            return self._fold.values[self._fold.names[name]]
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(FoldedModule, name):
            raise AttributeError(f"{name!r} of a FoldedModule cannot be set")
        setattr(self._source, name, value)

    def __copy__(self) -> FoldedModule:
        return FoldedModule(copy.copy(self._source), *self._options)

    def __getstate__(self) -> tuple[Any, ...]:
        return _FORMAT, self._source, *self._options

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _FORMAT:
            raise ValueError(f"this FoldedModule has format {state[0]}; fastfx reads {_FORMAT}")
        FoldedModule.__init__(self, *state[1:])


class _Fold:
    """One folding of a module, with what it assumed. It never changes, so threads share it."""

    def __init__(
        self, source: GraphModule, skipped: frozenset[str], pure: tuple[Any, ...], size_limit: int
    ) -> None:
        dialect = NumpyDialect(source, pure)
        self._bindings = {name: attribute(source, name) for name in attribute_targets(source.graph)}
        folding = find_constants(
            source.graph,
            dialect,
            skip=(lambda node: node.name in skipped) if skipped else None,
            pure=pure,
            size_limit=size_limit,
            keep_sources=True,
        )
        names = dialect.unused_names(len(folding.values))
        self.names = {name: index for index, name in enumerate(names)}
        self.values = tuple(folding.values)
        self.graph = folding.remaining_graph(names)
        self.executor = Executor(self.graph, names)
        self.report = folding.report
        self._writes_inputs = folding.writes_inputs
        self._layouts = [(array, _layout(array)) for array in self._arrays(folding.sources())]
        copied = self._arrays(folding.copied_sources())
        self._contents = [(a, _bytes_of(a).tobytes()) for a in copied if not _is_read_only(a)]

    def _arrays(self, nodes: list[Any]) -> list[np.ndarray[Any, Any]]:
        values = (self._bindings[node.target] for node in nodes)
        return list({id(v): v for v in values if isinstance(v, np.ndarray)}.values())

    def is_current(self, source: GraphModule) -> bool:
        """Tell whether the module's attributes are still what they were."""
        return (
            all(attribute(source, name) is value for name, value in self._bindings.items())
            and all(_layout(array) == layout for array, layout in self._layouts)
            # Unlike ==, startswith compares with an array's memory without copying it.
            and all(saved.startswith(_bytes_of(array).data) for array, saved in self._contents)
        )

    def may_be_written_through(self, argument: Any) -> bool:
        """Tell whether the graph writes to its arguments and this one overlaps a source."""
        if not self._writes_inputs:
            return False
        if isinstance(argument, dict):
            argument = list(argument.values())
        if isinstance(argument, tuple | list):
            return any(map(self.may_be_written_through, argument))
        return isinstance(argument, np.ndarray) and any(
            np.may_share_memory(argument, array) for array, _ in self._layouts
        )


def _layout(array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype


def _bytes_of(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return array.ravel("K").view(np.uint8)


def _is_read_only(array: np.ndarray[Any, Any]) -> bool:
    """The writeable flag proves nothing: it can be set again, and older views ignore it."""
    return not array.flags.writeable and type(owner_of(array)) is bytes
