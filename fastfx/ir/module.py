"""GraphModule: a graph and the attributes that it reads, callable like a function."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fastfx.formats import check_format
from fastfx.ir.code.executor import Executor
from fastfx.ir.graph import Graph

_FORMAT = 1
_MISSING: Any = object()
_COMPILED = ("_graph", "_compiled")


class Attributes:
    """Holds what a dotted target names: `layer` in `layer.weight`."""

    def __repr__(self) -> str:
        return f"Attributes({', '.join(vars(self))})"


class GraphModule:
    """Runs a graph. It needs no framework.

    `root` is a dict from targets to values, or an object with those attributes. The module takes
    the ones that the graph names, without copying them, and they can be read and set on it.
    After editing the graph, call `recompile()`.
    """

    _graph: Graph

    def __init__(self, root: Any, graph: Graph) -> None:
        _require_graph(graph)
        # Shorter names first, so that `layer.weight` is found inside `layer` if both are used.
        for target in sorted(attribute_targets(graph), key=len):
            self._adopt(target, _look_up(root, target))
        self.graph = graph

    @property
    def graph(self) -> Graph:
        """The graph. Setting it recompiles the module."""
        return self._graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        _require_graph(graph)
        self._compiled = _compile(graph)
        self._graph, graph.owning_module = graph, self

    @property
    def code(self) -> str:
        """The graph as Python source, as of the last `recompile()`."""
        return self._compiled[1]

    def recompile(self) -> None:
        """Make the module run the graph as it is now."""
        self._compiled = _compile(self._graph)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the graph, with one argument for each placeholder."""
        return self._compiled[0].run(self, args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __str__(self) -> str:
        return f"{type(self).__name__}()\n\n{self.code.strip()}\n"

    def __copy__(self) -> GraphModule:
        """Return a module with the same attributes and a graph of its own."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(_copy_namespaces(self)))
        clone.graph = copy.deepcopy(self._graph)
        return clone

    def __getstate__(self) -> tuple[int, Graph, dict[str, Any]]:
        attributes = {name: value for name, value in vars(self).items() if name not in _COMPILED}
        return _FORMAT, self._graph, attributes

    def __setstate__(self, state: tuple[int, Graph, dict[str, Any]]) -> None:
        check_format("GraphModule", state[0], _FORMAT)
        vars(self).update(state[2])
        self._graph, state[1].owning_module = state[1], self

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    @functools.cached_property
    def _compiled(self) -> tuple[Executor, str]:
        """Compile a loaded module on first use: its graph may have been blank while it loaded."""
        return _compile(self._graph)

    def _adopt(self, target: str, value: Any) -> None:
        if value is _MISSING:
            raise AttributeError(f"the graph reads {target!r}, which the root does not have")
        *parents, last = path = target.split(".")
        if path[0] in _COMPILED or hasattr(type(self), path[0]):
            raise ValueError(f"the graph reads {target!r}, but GraphModule uses {path[0]!r} itself")
        holder: Any = self
        for name in parents:
            holder = vars(holder).setdefault(name, Attributes())
            if not isinstance(holder, Attributes):
                if attribute(self, target, _MISSING) is _MISSING:
                    raise ValueError(f"the graph reads {target!r}, but {name!r} does not hold it")
                return
        vars(holder)[last] = value


def attribute(root: Any, target: str, default: Any = ...) -> Any:
    """Return what a dotted target names on `root`; like `getattr`, with an optional default."""
    try:
        for name in target.split("."):
            root = getattr(root, name)
    except AttributeError:
        if default is ...:
            raise
        return default
    return root


def attribute_targets(graph: Graph) -> list[str]:
    """Return the distinct attributes and modules that a graph names."""
    nodes = [*graph.find_nodes(op="get_attr"), *graph.find_nodes(op="call_module")]
    return list(dict.fromkeys(node.target for node in nodes))


def _compile(graph: Graph) -> tuple[Executor, str]:
    return Executor(graph), graph.python_code("self").src


def _look_up(root: Any, target: str) -> Any:
    if not isinstance(root, Mapping):
        return attribute(root, target, _MISSING)
    if target in root:
        return root[target]
    first, _, rest = target.partition(".")
    return _look_up(root[first], rest) if rest and first in root else _MISSING


def _copy_namespaces(holder: Any) -> Attributes:
    """Copy the tree of names under `holder`, sharing the values at its leaves."""
    clone = Attributes()
    for name, value in vars(holder).items():
        vars(clone)[name] = _copy_namespaces(value) if isinstance(value, Attributes) else value
    return clone


def _require_graph(graph: Any) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"expected a fastfx.Graph, not {type(graph).__module__}.{type(graph).__name__}; "
            "fastfx.from_fx converts a torch.fx graph"
        )
