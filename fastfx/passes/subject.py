"""What a pass is given, a graph, a module or a program, and the dialect that goes with it."""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fastfx.analysis.dialect import Dialect
from fastfx.ir.graph import Graph
from fastfx.ir.module import attribute, attribute_targets

# By name, so that a framework is imported only once a graph needs it.
_TORCH_DIALECT = "fastfx.torch.dialect.baked:BakedDialect"
_PROGRAM_DIALECT = "fastfx.torch.dialect.program:ProgramDialect"
_NUMPY_DIALECT = "fastfx.numpy.dialect:NumpyDialect"

_postponed: ContextVar[Subject | None] = ContextVar("postponed", default=None)


class Changed(int):
    """Whether a pass changed anything: 1 or 0, shown as a bool.

    It also has the fields of a `PassResult`, which PyTorch's `PassManager` asks for.
    """

    graph_module: Any

    def __new__(cls, modified: bool, graph_module: Any = None) -> Changed:
        result = super().__new__(cls, modified)
        result.graph_module = graph_module
        return result

    @property
    def modified(self) -> bool:
        return bool(self)

    def __repr__(self) -> str:
        return repr(bool(self))


class Subject:
    """A graph to edit, and the module or exported program to update afterwards, if any."""

    def __init__(
        self, subject: Any, dialect: Dialect | None = None, pure: Collection[Any] = ()
    ) -> None:
        self.program = subject if is_program(subject) else None
        subject = subject if self.program is None else subject.graph_module
        is_graph = hasattr(subject, "create_node")
        if not is_graph and not (hasattr(subject, "graph") and hasattr(subject, "recompile")):
            raise TypeError(
                "a pass takes a Graph, a GraphModule or an ExportedProgram, "
                f"not {type(subject).__name__}"
            )
        self.graph = subject if is_graph else subject.graph
        self.module = None if is_graph else subject
        #: What holds the graph's attributes, if anything does.
        self.root = self.graph.owning_module if is_graph else subject
        #: Whether the module has edits that a pass manager has yet to recompile.
        self.is_stale = False
        self._pure = pure
        if dialect is not None:
            if self.program is not None:
                raise TypeError("a pass takes no dialect with an ExportedProgram")
            self.dialect = dialect

    @functools.cached_property
    def dialect(self) -> Dialect:
        dialect: Dialect
        if self.program is not None:
            dialect = pkgutil.resolve_name(_PROGRAM_DIALECT)(self.program)
        else:
            name = _TORCH_DIALECT if uses_torch(self.graph, self.root) else _NUMPY_DIALECT
            dialect = pkgutil.resolve_name(name)(self.root)
        dialect.pure = dialect.pure_targets(self._pure)
        return dialect

    def result(self, changed: bool) -> int:
        """Return what a pass returns: a bool, or for PyTorch's modules a `Changed`."""
        is_torchs = self.module is not None and not isinstance(self.graph, Graph)
        return Changed(changed, self.module) if is_torchs else changed

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Recompile the module after the block, even one cut short: every edit is valid."""
        try:
            yield
        finally:
            self.refresh()

    @contextmanager
    def postponing(self) -> Iterator[None]:
        """Have the passes that run in the block set `is_stale` and not recompile."""
        token = _postponed.set(self)
        try:
            yield
        finally:
            _postponed.reset(token)

    def refresh(self) -> None:
        """Make the module run the graph as it is now, or leave that to a running pass manager."""
        managed = _postponed.get()
        if managed is not None and managed.graph is self.graph and self.program is None:
            managed.is_stale = True
        elif self.module is not None:
            self.dialect.refresh(self.module)
        self.is_stale = False


def is_program(subject: Any) -> bool:
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(subject, export.ExportedProgram)


def uses_torch(graph: Any, root: Any) -> bool:
    """Tell whether a graph is torch's own, or calls, reads or takes anything of torch's."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if not isinstance(graph, Graph) or isinstance(root, torch.nn.Module):
        return True
    values = (attribute(root, target, None) for target in attribute_targets(graph))
    if any(isinstance(value, torch.Tensor | torch.nn.Module) for value in values):
        return True
    targets = {id(node.target): node.target for node in graph.nodes}
    inputs = graph.find_nodes(op="placeholder")
    examples = [type(example) for node in inputs for example in node.meta.values()]
    packages = (str(getattr(each, "__module__", "")) for each in (*targets.values(), *examples))
    return any(package.partition(".")[0] == "torch" for package in packages)
