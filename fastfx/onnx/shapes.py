"""What folds on knowledge of types and shapes alone, without the values."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from operator import getitem
from typing import Any

import numpy as np

from fastfx.errors import FastfxError
from fastfx.ir.node import Node
from fastfx.onnx import kernels
from fastfx.onnx.effects import MEASURES
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model import Model
from fastfx.onnx.operators import Attribute, Operator
from fastfx.onnx.value_types import TensorType, with_sizes
from fastfx.onnx.weights import phantom
from fastfx.onnx.wire import SMALL
from fastfx.passes.dialect import NOT_CONSTANT

InputShapes = Mapping[str, Sequence[int | None]]

# The types that tell a size of 1 from a size of 2, and every other size from both.
_SIZE_TYPES = tuple(map(np.dtype, ("int32", "int64", "float32", "float64")))


def fix_input_shapes(model: Model, shapes: InputShapes) -> None:
    """Set dimensions of the model's inputs. None or a negative size leaves one as it is."""
    ports = {p.name.decode(errors="replace"): p for p in model.main.inputs.values() if p.info}
    for name, shape in shapes.items():
        if name not in ports:
            raise FastfxError(f"it has no input {name!r}; its inputs are {', '.join(ports)}")
        if not all(s is None or (isinstance(s, numbers.Integral) and s < 2**63) for s in shape):
            raise FastfxError(f"the shape for input {name!r} must hold integers or None: {shape!r}")
        sizes = tuple(None if size is None or size < 0 else int(size) for size in shape)
        info = ports[name].info or b""
        declared = TensorType.read(info)
        if declared is None:
            raise FastfxError(f"input {name!r} is not a tensor, so it has no shape to fix")
        if declared.dims is not None and len(declared.dims) != len(sizes):
            raise FastfxError(
                f"input {name!r} has {len(declared.dims)} dimensions, not {len(sizes)}"
            )
        for axis, (old, new) in enumerate(zip(declared.dims or (), sizes, strict=False)):
            if None not in (old, new) and old != new:
                raise FastfxError(f"dimension {axis} of input {name!r} is {old}, not {new}")
        ports[name].info = with_sizes(info, sizes)


def inspected_values(model: Model) -> list[Node]:
    """Return the values of which some node wants only the shape or the type."""
    values = (node.args[-1] for node in model.calls("Shape", "Size", "CastLike") if node.args)
    return list(dict.fromkeys(value for value in values if value is not None))


def resolve_casts(model: Model, types: Mapping[Node, TensorType]) -> None:
    """Turn each CastLike whose type is known into a Cast, which has one input fewer to wait for."""
    casts: dict[tuple[Operator, int], Operator] = {}
    for node in model.calls("CastLike"):
        known = types.get(node.args[1]) if len(node.args) == 2 and node.target.single else None
        if known is None or kernels.find("CastLike", node.target.opset or 0) is None:
            continue
        key = (node.target, known.element_type)
        if key not in casts:
            to = Attribute.integer("to", known.element_type)
            casts[key] = Operator.new("Cast", node.target.opset, *node.target.attributes, to)
        node.target, node.args = casts[key], node.args[:1]


class Dimensions:
    """Follows shapes that are partly known through the operators that pick sizes out of them.

    Each such value is computed twice, with every unknown size taken as 1 and then as 2. These
    operators only move sizes about, so what comes out the same both times holds no unknown size.
    """

    def __init__(self, model: Model, types: Mapping[Node, TensorType]) -> None:
        self._model, self._types = model, types
        self._partial: dict[Node, list[Array]] = {}
        self._several: dict[Node, list[tuple[Array, ...]]] = {}  # for nodes with several outputs
        self._constants: dict[Node, Array] = {}

    def observe(self, node: Node, value: Any) -> None:
        """Remember a constant that may turn out to be an index into a shape."""
        if self._types and type(value) is np.ndarray and value.nbytes < SMALL:
            self._constants[node] = value

    def infer(self, node: Node) -> Any:
        """Return the value of a node that has a varying input, or NOT_CONSTANT."""
        if not self._types:
            return NOT_CONSTANT
        if node.target is getitem:
            trials, output = self._several.get(node.args[0]), node.args[1]
        else:
            trials, output = self._run(node), 0
            if trials and not node.target.single:
                self._several[node] = trials
                return NOT_CONSTANT
        results = [trial[output] for trial in trials or ()]
        if not results or results[0].dtype not in _SIZE_TYPES or results[0].nbytes >= SMALL:
            return NOT_CONSTANT
        if np.array_equal(*results):
            return results[0]
        self._partial[node] = results
        return NOT_CONSTANT

    def _run(self, node: Node) -> list[tuple[Array, ...]] | None:
        """Return a node's outputs in both trials."""
        operator = node.target
        try:
            trials = self._measured(node) if operator.op_type in MEASURES else self._picked(node)
            if trials is None or (kernel := kernels.find(operator.op_type, operator.opset)) is None:
                return None
            attributes = operator.values()
            return [kernel.run(inputs, attributes, len(operator.present)) for inputs in trials]
        except (kernels.Declined, ValueError):  # ValueError: a shape beyond what NumPy can describe
            return None

    def _measured(self, node: Node) -> list[list[Array | None]] | None:
        known = self._types.get(node.args[0]) if len(node.args) == 1 else None
        if known is None or known.dims is None:
            return None
        shapes = (tuple(guess if size is None else size for size in known.dims) for guess in (1, 2))
        return [[phantom(np.dtype(bool), shape)] for shape in shapes]

    def _picked(self, node: Node) -> list[list[Array | None]] | None:
        # Only the data may be partly known: not an index, an axis or a new shape.
        data = node.args if node.target.op_type == "Concat" else node.args[:1]
        if not any(value in self._partial for value in data):
            return None
        trials: list[list[Array | None]] = [[], []]
        for position, value in enumerate(node.args):
            if position < len(data) and value in self._partial:
                pair: Sequence[Array | None] = self._partial[value]
            else:
                constant = self._constants.get(value)
                pair = [self._model.small_value(value) if constant is None else constant] * 2
                if pair[0] is None and value is not None:
                    return None
            for inputs, array in zip(trials, pair, strict=True):
                inputs.append(array)
        return trials
