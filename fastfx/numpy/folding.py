"""Folding and freezing for a `fastfx.GraphModule` over NumPy arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from fastfx.formats import check_format
from fastfx.ir.code.executor import Executor
from fastfx.ir.graph import Graph
from fastfx.ir.module import GraphModule, attribute, attribute_targets
from fastfx.numpy.copies import copy_arrays
from fastfx.numpy.dialect import NumpyDialect
from fastfx.numpy.language import NumpyLanguage
from fastfx.numpy.sizes import is_plain_array, owner_of
from fastfx.passes import eliminate_common_subexpressions
from fastfx.passes.constant_folding import find_constants
from fastfx.passes.fold.cache import FoldCache
from fastfx.passes.fold.plan import SIZE_LIMIT, FoldPlan
from fastfx.passes.report import FoldReport, SimplifyReport
from fastfx.rewrite import Rewriter

_FORMAT = 1


def fold_constants(
    model: GraphModule | FoldedModule,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
) -> FoldedModule:
    """Return a module that shares the model's arrays and computes its constant part once."""
    return FoldedModule(_unfolded(model), skip, pure, size_limit)


def freeze(
    model: GraphModule | FoldedModule,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
) -> GraphModule:
    """Return a plain module that holds the constants, and copies of the arrays it still reads."""
    original = _unfolded(model)
    source = copy.copy(original)
    dialect = NumpyDialect(source, pure)
    plan = _find(original.graph, dialect, skip, size_limit=size_limit)
    frozen = GraphModule(source, plan.remaining_graph(dialect.attach(plan.values)))
    copy_arrays(frozen)
    if not hasattr(frozen, "report"):  # The model's own attribute of that name comes first.
        frozen.report = plan.report
    return frozen


def simplify(
    model: GraphModule | FoldedModule,
    rewriter: Rewriter,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
) -> GraphModule:
    """Apply a user's rules, merge and prune, and freeze what is left."""
    original = _unfolded(model)
    source, skipped = copy.copy(original), _Recompiled(original, skip).skipped
    dialect = NumpyDialect(source, pure)
    rewriter.run(source.graph, NumpyLanguage(dialect, source.graph, skipped))
    eliminate_common_subexpressions(source.graph, pure=pure, dialect=dialect)
    frozen = freeze(source, skip=lambda n: n.name in skipped, pure=pure, size_limit=size_limit)
    if isinstance(frozen.report, FoldReport):
        frozen.report = SimplifyReport(**vars(frozen.report), rules=rewriter.report)
    return frozen


def _unfolded(model: GraphModule | FoldedModule) -> GraphModule:
    return model._source if isinstance(model, FoldedModule) else model


def _find(graph: Graph, dialect: NumpyDialect, skip: Any, **options: Any) -> FoldPlan:
    return find_constants(graph, dialect, skip=skip, pure=dialect.pure, **options)


class FoldedModule:
    """A module that shares a graph module's attributes, and computes its constant part once.

    NumPy does not record writes, so each call checks the arrays that constants came from by their
    checksums, and folds again if one has changed.
    """

    _source: GraphModule
    _options: tuple[Callable[[Any], bool] | None, Collection[Any], int]
    _recompiled: _Recompiled
    _folds: FoldCache[_ArrayFold]

    def __init__(
        self,
        source: GraphModule,
        skip: Callable[[Any], bool] | None,
        pure: Collection[Any],
        size_limit: int,
    ) -> None:
        vars(self).update(_source=source, _options=(skip, copy.copy(pure), size_limit))
        vars(self).update(_recompiled=_Recompiled(source, skip), _folds=FoldCache())
        self._current()

    def _current(self) -> _ArrayFold:
        return self._folds.current(None, self._fold)

    def _fold(self, _: None) -> _ArrayFold:
        skip, pure, size_limit = self._options
        if self._recompiled.code is not self._source._compiled:
            vars(self)["_recompiled"] = _Recompiled(self._source, skip)
        return _ArrayFold(self._source, self._recompiled, pure, size_limit)

    @property
    def graph(self) -> Graph:
        """The graph that runs on each call. It is for reading: edits to it have no effect."""
        return self._current().graph

    @property
    def code(self) -> str:
        """The per-call graph as Python source."""
        return str(self.graph.python_code("self").src)

    @property
    def report(self) -> FoldReport:
        """What was folded, and why other nodes were left."""
        return self._current().report

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return what the original module would."""
        source = self._source
        fold = self._folds.for_call(None, self._fold) if np.geterr()["under"] == "ignore" else None
        if fold is None or fold.may_be_written_through((args, kwargs)):
            return source(*args, **kwargs)
        return fold.executor.run(source, args, kwargs, fold.values)

    __call__ = forward

    def __getattr__(self, name: str) -> Any:
        if "_folds" not in vars(self) or name == "recompile":
            raise AttributeError(f"a FoldedModule has no attribute {name!r}")
        fold = self._folds.peek(None)
        if fold is not None and name in fold.names:
            return fold.values[fold.names[name]]
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(FoldedModule, name):
            raise AttributeError(f"{name!r} of a FoldedModule cannot be set")
        setattr(self._source, name, value)

    def __copy__(self) -> FoldedModule:
        return FoldedModule(copy.copy(self._source), *self._options)

    def __getstate__(self) -> tuple[Any, ...]:
        return _FORMAT, self._source, self._recompiled.skipped, *self._options[1:]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_format("FoldedModule", state[0], _FORMAT)
        _, source, skipped, *options = state
        FoldedModule.__init__(self, source, lambda node: node.name in skipped, *options)


class _Recompiled:
    """A module's graph as of its last `recompile()`, and the names of the nodes to skip in it."""

    def __init__(self, module: GraphModule, skip: Callable[[Any], bool] | None) -> None:
        self.code, self.graph = module._compiled, copy.deepcopy(module.graph)
        pairs = zip(module.graph.nodes, self.graph.nodes, strict=False)
        self.skipped = frozenset(ours.name for node, ours in pairs if skip and skip(node))


class _WatchingNumpyDialect(NumpyDialect):
    """Notes each array before it is read, so that a write by another thread cannot slip by."""

    def __init__(self, root: GraphModule, pure: Collection[Any]) -> None:
        super().__init__(root, pure)
        self.snapshots: dict[str, tuple[Any, tuple[Any, ...], bytes | None]] = {}

    def load(self, node: Any) -> Any:
        value = super().load(node)
        if is_plain_array(value) and node.target not in self.snapshots:
            saved = None if _is_read_only(value) else _checksum(value)
            self.snapshots[node.target] = value, _layout(value), saved
        return value


class _ArrayFold:
    """One fold of a module, with what it assumed. It never changes, so threads share it."""

    def __init__(
        self, source: GraphModule, recompiled: _Recompiled, pure: Collection[Any], size_limit: int
    ) -> None:
        graph, skipped = recompiled.graph, recompiled.skipped
        self._source, self._code = source, recompiled.code
        self._bindings = {name: attribute(source, name) for name in attribute_targets(graph)}
        dialect = _WatchingNumpyDialect(source, pure)
        skip = (lambda node: node.name in skipped) if skipped else None
        plan = _find(graph, dialect, skip, size_limit=size_limit, keep_sources=True)
        names = dialect.unused_names(len(plan.values))
        self.names = {name: index for index, name in enumerate(names)}
        self.values = tuple(plan.values)
        self.graph = plan.remaining_graph(names)
        self.executor = Executor(self.graph, names)
        self.report = plan.report
        self._writes_inputs = plan.writes_inputs
        read, copied = (
            [dialect.snapshots[t] for t in {n.target for n in nodes} if t in dialect.snapshots]
            for nodes in (plan.sources(), plan.copied_sources())
        )
        self._layouts = [(array, layout) for array, layout, _ in read]
        self._contents = [(array, saved) for array, _, saved in copied if saved is not None]

    def is_current(self) -> bool:
        """Tell whether the module's attributes are still what they were."""
        return (
            self._source._compiled is self._code
            and all(
                attribute(self._source, name) is value for name, value in self._bindings.items()
            )
            and all(_layout(array) == layout for array, layout in self._layouts)
            and all(_checksum(array) == saved for array, saved in self._contents)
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


def _checksum(array: np.ndarray[Any, Any]) -> bytes:
    return xxh3_128_digest(array.ravel("K").view(np.uint8).data)


def _is_read_only(array: np.ndarray[Any, Any]) -> bool:
    """Tell whether an array lies in a `bytes`. Older views ignore the writeable flag."""
    return not array.flags.writeable and type(owner_of(array)) is bytes
