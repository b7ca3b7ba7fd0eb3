"""Folding and freezing for a `fastfx.GraphModule` over NumPy arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from fastfx.formats import check_format
from fastfx.ir.executor import Executor
from fastfx.ir.graph import Graph
from fastfx.ir.module import GraphModule, attribute, attribute_targets
from fastfx.numpy.dialect import NumpyDialect
from fastfx.numpy.sizes import is_plain_array, owner_of
from fastfx.passes.fold import find_constants
from fastfx.passes.folding import SIZE_LIMIT, Folding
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
    source, skipped = _private_copy(model, skip)
    return FoldedModule(source, skipped, pure, size_limit)


def freeze(
    model: GraphModule | FoldedModule,
    *,
    skip: Callable[[Any], bool] | None = None,
    pure: Collection[Any] = (),
    size_limit: int = SIZE_LIMIT,
) -> GraphModule:
    """Return a plain module that holds the constants, and only the arrays it still reads."""
    source, skipped = _private_copy(model, skip)
    dialect = NumpyDialect(source, pure)
    folding = _find(source, dialect, skipped, size_limit=size_limit)
    frozen = GraphModule(source, folding.remaining_graph(dialect.attach(folding.values)))
    if not hasattr(frozen, "report"):  # The model's own attribute of that name comes first.
        frozen.report = folding.report
    return frozen


def _private_copy(
    model: GraphModule | FoldedModule, skip: Callable[[Any], bool] | None
) -> tuple[GraphModule, frozenset[str]]:
    """Return the model with a graph that nobody else can edit, and the names to skip in that."""
    original = model._source if isinstance(model, FoldedModule) else model
    source = copy.copy(original)
    pairs = zip(original.graph.nodes, source.graph.nodes, strict=False)
    return source, frozenset(ours.name for node, ours in pairs if skip and skip(node))


def _find(
    source: GraphModule, dialect: NumpyDialect, skipped: frozenset[str], **options: Any
) -> Folding:
    skip = (lambda node: node.name in skipped) if skipped else None
    return find_constants(source.graph, dialect, skip=skip, pure=dialect.pure, **options)


class FoldedModule:
    """A graph module whose constant part is computed once, and again when its arrays change.

    Attributes are read and set as on the original. NumPy does not record writes, so each call
    compares the arrays that constants were computed from with a copy of their bytes.
    """

    _source: GraphModule
    _options: tuple[frozenset[str], Collection[Any], int]
    _fold: _Fold

    def __init__(
        self, source: GraphModule, skipped: frozenset[str], pure: Collection[Any], size_limit: int
    ) -> None:
        options = (skipped, copy.copy(pure), size_limit)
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
        check_format("FoldedModule", state[0], _FORMAT)
        FoldedModule.__init__(self, *state[1:])


class _Snapshotting(NumpyDialect):
    """Notes each array before it is read, so that a write by another thread cannot slip by."""

    def __init__(self, root: GraphModule, pure: Collection[Any]) -> None:
        super().__init__(root, pure)
        self.snapshots: dict[str, tuple[Any, tuple[Any, ...], bytes | None]] = {}

    def load(self, node: Any) -> Any:
        value = super().load(node)
        if is_plain_array(value) and node.target not in self.snapshots:
            saved = None if _is_read_only(value) else _bytes_of(value).tobytes()
            self.snapshots[node.target] = value, _layout(value), saved
        return value


class _Fold:
    """One folding of a module, with what it assumed. It never changes, so threads share it."""

    def __init__(
        self, source: GraphModule, skipped: frozenset[str], pure: Collection[Any], size_limit: int
    ) -> None:
        dialect = _Snapshotting(source, pure)
        self._bindings = {name: attribute(source, name) for name in attribute_targets(source.graph)}
        folding = _find(source, dialect, skipped, size_limit=size_limit, keep_sources=True)
        names = dialect.unused_names(len(folding.values))
        self.names = {name: index for index, name in enumerate(names)}
        self.values = tuple(folding.values)
        self.graph = folding.remaining_graph(names)
        self.executor = Executor(self.graph, names)
        self.report = folding.report
        self._writes_inputs = folding.writes_inputs
        read, copied = (
            [dialect.snapshots[t] for t in {n.target for n in nodes} if t in dialect.snapshots]
            for nodes in (folding.sources(), folding.copied_sources())
        )
        self._layouts = [(array, layout) for array, layout, _ in read]
        self._contents = [(array, saved) for array, _, saved in copied if saved is not None]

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
