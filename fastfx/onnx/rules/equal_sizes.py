"""Compute each size once, and in one node where that can be.

Exporters measure a tensor afresh wherever they need a size. Shape inference knows which of those
values are equal, so this is CSE by their symbolic contents.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from fastfx.ir.node import Node
from fastfx.onnx.model.model import Scope
from fastfx.onnx.rules.language import OnnxLanguage
from fastfx.onnx.rules.reading import op_type_of
from fastfx.onnx.shapes.facts import INT64
from fastfx.onnx.shapes.sizes import Size

_TENSORS_TRIED = 16


def equal_sizes(language: OnnxLanguage) -> int:
    """Replace the values that hold sizes by earlier or shorter ones, and return how many."""
    if not language.model.calls("Shape", "Size"):
        return 0
    table = _SizeTable(language)
    return sum(table.visit(node) for node in list(language.model.graph.nodes) if node.users)


class _SizeTable:
    """The sizes that are at hand, as a sweep comes to each node."""

    def __init__(self, language: OnnxLanguage) -> None:
        self._language, self._inference = language, language.inference
        self._values: dict[tuple[Scope, Hashable], Node] = {}  # by their contents
        self._axes: dict[tuple[Scope, Size], list[tuple[Node, int]]] = {}  # that have a size

    def visit(self, node: Node) -> bool:
        """Replace a node or take note of it, and tell which."""
        scope = self._language.model.origins[node].scope.home()
        if node.op == "placeholder":
            self._note_axes(scope, node)
        facts = self._inference[node]
        if facts.symbolic is None or facts.constant or self._language.is_pinned(node):
            return False
        contents = facts.symbolic.ravel().tolist()
        key = facts.element_type, facts.shape, tuple(contents)
        equal = self._earlier(scope, key)
        if equal is None and facts.element_type == INT64 and facts.shape == (len(contents),):
            equal = self._measured(scope, node, contents) or self._joined(scope, node, contents)
        self._values[scope, key] = equal or node
        if equal is not None:
            self._language.replace(node, equal)
        elif op_type_of(node) == "Shape":
            self._note_axes(scope, node.args[0])
        return equal is not None

    def _note_axes(self, scope: Scope, tensor: Node) -> None:
        for axis, size in enumerate(self._inference[tensor].shape or ()):
            if not isinstance(size, int):
                self._axes.setdefault((scope, size), []).append((tensor, axis))

    def _earlier(self, scope: Scope, key: Hashable) -> Node | None:
        return next(
            filter(None, (self._values.get((each, key)) for each in _outwards(scope))), None
        )

    def _measured(self, scope: Scope, node: Node, contents: list[Size]) -> Node | None:
        """Emit one Shape that gives the sizes, if they are neighbouring axes of a known tensor."""
        offset = next((n for n, size in enumerate(contents) if not isinstance(size, int)), None)
        if offset is None or (op_type_of(node) == "Shape" and len(node.args[0].users) > 1):
            return None
        for each in _outwards(scope):
            for tensor, axis in self._axes.get((each, contents[offset]), ())[:_TENSORS_TRIED]:
                shape = self._inference[tensor].dims
                start, end = axis - offset, axis - offset + len(contents)
                if start < 0 or list(shape[start:end]) != contents:
                    continue
                if op_type_of(node) == "Shape" and tensor is node.args[0]:
                    return None
                if len(contents) == len(shape):
                    return self._language.emit("Shape", (tensor,), {}, node)
                if (scope.opset or 0) >= 15:
                    return self._language.emit(
                        "Shape", (tensor,), {"start": start, "end": end}, node
                    )
        return None

    def _joined(self, scope: Scope, node: Node, contents: list[Size]) -> Node | None:
        """Emit one Concat that gives the sizes, if each is at hand and that frees a node."""
        sources = [source for source in node.all_input_nodes if source.op == "call_function"]
        if op_type_of(node) == "Concat" or not any(len(source.users) == 1 for source in sources):
            return None
        parts: list[Any] = [
            [size] if isinstance(size, int) else self._earlier(scope, (INT64, (1,), (size,)))
            for size in contents
        ]
        if len(parts) < 2 or None in parts:
            return None
        return self._language.emit("Concat", tuple(parts), {"axis": 0}, node)


def _outwards(scope: Scope | None) -> Iterator[Scope]:
    """Yield a scope, and those whose values it can use."""
    while scope is not None:
        yield scope
        scope = scope.parent
