"""Keep a batch of rows as a matrix, where Gemm then leaves fewer nodes.

Gemm takes only matrices, so above rank 2 it needs a Reshape on each side, which costs more than
the Add that it saves. But neighbouring operators that work on one row at a time can share those
Reshapes, and at the edges of such a *region* there often is a view already.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fastfx.ir.node import Node
from fastfx.onnx.rules.kinds import ELEMENTWISE, REDUCTIONS, VIEWS
from fastfx.onnx.rules.language import OnnxLanguage
from fastfx.onnx.rules.products import has_gemm
from fastfx.onnx.rules.reading import Shape, op_type_of
from fastfx.onnx.rules.views import View, find_view
from fastfx.onnx.shapes import sizes

_ALONG_AN_AXIS = frozenset(("LayerNormalization", "LogSoftmax", "RMSNormalization", "Softmax"))
_BY_ROWS = ELEMENTWISE | REDUCTIONS | _ALONG_AN_AXIS | {"Clip", "MatMul"}


def flatten_rows(language: OnnxLanguage) -> int:
    """Flatten each region in which that saves nodes, and return how many."""
    rows = _Rows(language)
    seen: set[Node] = set()
    flattened = 0
    for product in language.model.calls("MatMul"):
        if product not in seen and rows.becomes_gemm(product):
            region = rows.region(product)
            seen.update(region)
            if rows.saving(region) > 0:
                rows.flatten(region)
                flattened += 1
    return flattened


class _Rows:
    def __init__(self, language: OnnxLanguage) -> None:
        self._language, self._inference = language, language.inference
        self._positions: dict[Node, int] = {}

    def _shape(self, node: Node) -> Shape:
        return self._inference[node].shape or ()

    def _matrix(self, node: Node) -> Shape:
        shape = self._shape(node)
        return sizes.product(shape[:-1]), shape[-1]

    def _row_inputs(self, node: Node) -> list[Node] | None:
        """Return the inputs that have the node's own rows, if it works on one row at a time."""
        op_type, shape = op_type_of(node), self._shape(node)
        if op_type not in _BY_ROWS:
            return None
        schema = self._language.schema(node.op, node.target)
        if len(shape) < 3 or schema is None or not node.users or self._language.is_pinned(node):
            return None
        if not node.target.single or not self._has_views(node):
            return None
        if op_type == "MatMul":
            is_by_rows = len(self._shape(node.args[1])) == 2 and self._has_views(node.args[0])
            return [node.args[0]] if is_by_rows else None
        if op_type in _ALONG_AN_AXIS and {**schema.defaults, **schema.attributes}["axis"] != -1:
            return None
        if op_type in REDUCTIONS:
            axes = self._inference[node.args[1]].integers() if any(node.args[1:]) else None
            keeps_rank = schema.attributes.get("keepdims", 1)
            if schema.attributes.get("axes", axes) != [-1] or not keeps_rank:
                return None
        inputs = [x for x in node.all_input_nodes if not self._is_one_row(x)]
        fits = all(self._shape(x)[:-1] == shape[:-1] and self._has_views(x) for x in inputs)
        return inputs if fits else None

    def _is_one_row(self, node: Node) -> bool:
        """Tell whether a value broadcasts over the rows of a matrix as it did before."""
        facts = self._inference[node]
        if facts.shape is None or len(facts.shape) < 2:
            return facts.shape is not None
        return facts.constant and facts.is_static and set(facts.shape[:-1]) == {1}

    def _has_views(self, node: Node) -> bool:
        """Tell whether one node turns a value into a matrix, and one turns it back."""
        shape, matrix = self._shape(node), self._matrix(node)
        return bool(find_view(shape, matrix) and find_view(matrix, shape))

    def becomes_gemm(self, node: Node) -> bool:
        """Tell whether a node is a MatMul that would take in its bias or its weight's Transpose."""
        if op_type_of(node) != "MatMul" or self._row_inputs(node) is None:
            return False
        weight = node.args[1]
        if not has_gemm(self._language.type_of(node).dtype) or not self._inference[weight].constant:
            return False
        if op_type_of(node.args[0]).startswith("Dequantize"):
            return False
        if op_type_of(weight) == "Transpose" and len(weight.users) == 1:
            return node.target.opset >= 11 and weight.args[0].op == "get_attr"
        add, *others = node.users
        if others or op_type_of(add) != "Add" or self._row_inputs(add) != [node]:
            return False
        is_same = self._language.scope(add) is self._language.scope(node)
        return is_same and add.args[0] is not add.args[1] and self._shape(add) == self._shape(node)

    def region(self, start: Node) -> dict[Node, list[Node]]:
        """Return the nodes that share rows with one, each with its inputs that have rows."""
        scope = self._language.scope(start)
        region: dict[Node, list[Node]] = {}
        pending, shared = [start], set()
        while pending:
            node = pending.pop()
            if node in region or self._language.scope(node) is not scope:
                continue
            if (inputs := self._row_inputs(node)) is not None:
                region[node] = inputs
                for value in (node, *inputs):
                    if value not in shared:
                        shared.add(value)
                        pending.append(value)
                        pending += (u for u in value.users if value in (self._row_inputs(u) or ()))
        return region

    def saving(self, region: dict[Node, list[Node]]) -> int:
        """Return how many nodes flattening saves, less those that it adds."""
        entries = {value for inputs in region.values() for value in inputs} - region.keys()
        saved = sum(map(self.becomes_gemm, region))
        for value in entries:
            if self._inference[value].constant:
                continue
            view = (
                self._through(value, value.args[0], self._matrix(value))
                if op_type_of(value) in VIEWS
                else None
            )
            saved += view is not None and all(value in region.get(u, ()) for u in value.users)
            saved -= view is None or bool(view.op_type)
        for node in region:
            views = list(self._exits(node, region))
            saved += sum(view is not None and not view.op_type for view in views)
            saved -= None in views
        return saved

    def _through(self, view: Node, source: Node, shape: Shape) -> View | None:
        """Return the one view that `view_chain` will make of an existing one and a new one."""
        return (
            None
            if self._language.is_pinned(view)
            else find_view(self._inference[source].shape, shape)
        )

    def _exits(self, node: Node, region: dict[Node, list[Node]]) -> Iterator[View | None]:
        """Yield for each use from outside the view that would serve it, or None if it is none."""
        for user in node.users:
            if node not in region.get(user, ()):
                is_view = op_type_of(user) in VIEWS and self._language.scope(
                    user
                ) is self._language.scope(node)
                yield (
                    find_view(self._matrix(node), self._inference[user].shape) if is_view else None
                )

    def flatten(self, region: dict[Node, list[Node]]) -> None:
        """Compute each node on matrices, between views that rules and folding then clear up."""
        language = self._language
        if not self._positions:
            self._positions = {node: n for n, node in enumerate(language.model.graph.nodes)}
        matrices: dict[Node, Node] = {}
        for node in sorted(region, key=self._positions.__getitem__):
            inputs = [
                value
                if value is None or len(self._shape(value)) < 3
                else matrices.get(value) or self._view(value, self._matrix(value), node)
                for value in node.args
            ]
            flat = language.emit(node.target, tuple(inputs), {}, node)
            restored = self._view(flat, self._shape(node), node)
            language.replace(node, restored)
            matrices[restored] = flat

    def _view(self, value: Node, shape: Shape, before: Node) -> Any:
        view = find_view(self._shape(value), shape)
        assert view is not None
        return self._language.emit(view.op_type, (value,), view.arguments, before)
