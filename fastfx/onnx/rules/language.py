"""An ONNX model as the rewrite engine sees it."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Callable, Hashable, Mapping
from functools import cache, cached_property
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from fastfx.ir.node import Node
from fastfx.onnx.dialect.dialect import OnnxDialect
from fastfx.onnx.kernels import Declined, dtypes
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model.building import Builder, replace_value
from fastfx.onnx.model.effects import QUANTIZATION
from fastfx.onnx.model.model import Model
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.rules import emitting
from fastfx.onnx.rules.rounding import StepInputs
from fastfx.onnx.rules.signatures import is_standard, signature, standard_operators
from fastfx.onnx.shapes import sizes
from fastfx.onnx.shapes.facts import Facts
from fastfx.onnx.shapes.inference import Inference
from fastfx.rewrite.language import Language, NoMatch, RuleError, Schema

_PYTHON_OPERATORS: dict[Any, str] = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.truediv: "Div",
    operator.neg: "Neg",
    operator.matmul: "MatMul",
    operator.pow: "Pow",
}
_COMMUTATIVE = frozenset(
    "Add And BitwiseAnd BitwiseOr BitwiseXor Equal Max Mean Min Mul Or Sum Xor".split()  # noqa: SIM905
)


class InferredType(NamedTuple):
    """A `Value.type`. What is unknown is None, and a size that varies is a symbol."""

    dtype: dtypes.DType | None
    shape: tuple[sizes.Size, ...] | None
    facts: Facts

    @staticmethod
    def of(facts: Facts) -> InferredType:
        return InferredType(dtypes.to_numpy(facts.element_type), facts.shape, facts)


class OnnxLanguage(Language):
    """The rewriter's questions about a model, for as long as only rules change it.

    Args:
        kept: The nodes that must stay as they are, each with its reason.
        reserve: Sets bytes of the size budget aside for a new constant, or returns false.

    Attributes:
        wanted_merges: The merges of constants that rules have asked for, each with a call.
    """

    def __init__(
        self,
        model: Model,
        inference: Inference,
        kept: Mapping[Node, str],
        reserve: Callable[[Hashable, int], bool] = lambda key, size: False,
    ) -> None:
        super().__init__(OnnxDialect(model, kept))
        self.model, self.inference, self._kept = model, inference, kept
        self.reserve = reserve
        self.wanted_merges: set[tuple[Node, Hashable]] = set()
        self._emitter = emitting.Emitter(model, inference)
        self._type = cache(InferredType.of)
        self._declaration = cache(lambda facts: facts.tensor_type().encode())
        self._label = cache(self.lookup)
        self._schemas: dict[Operator, Schema | None] = {}

    # Operators

    def lookup(self, name: Any) -> str:
        label = _PYTHON_OPERATORS.get(name, name)
        if not isinstance(label, str):
            raise RuleError(f"{name!r} is no ONNX operator")
        label = label.removeprefix("ai.onnx::").removeprefix("::")
        if "::" not in label and not is_standard(label):
            by_lower_case = {known.lower(): known for known in standard_operators()}
            close = difflib.get_close_matches(label.lower(), by_lower_case, 1)
            hint = f"did you mean {by_lower_case[close[0]]}?" if close else "give its _domain="
            raise RuleError(f"ONNX has no operator {label}: {hint}")
        return label

    def keys(self, op: str, target: Any) -> tuple[Hashable, ...]:
        return (target.label,) if type(target) is Operator else ()

    def schema(self, op: str, target: Any) -> Schema | None:
        if target not in self._schemas:
            self._schemas[target] = _schema(target) if type(target) is Operator else None
        return self._schemas[target]

    # Values

    def type_of(self, node: Node) -> InferredType:
        return self._type(self.inference[node])

    def shape_of(self, node: Node) -> tuple[sizes.Size, ...] | None:
        return self.inference[node].shape

    def constant(self, node: Node) -> Array | None:
        lazy = self.inference[node].value
        value: Any = lazy and lazy.get()
        try:
            array: Array | None = value.array() if hasattr(value, "array") else value
        except Declined:
            return None
        return array

    def equals(self, node: Node, literal: Any) -> bool:
        """A number also stands for a list of one, and is rounded to the tensor's type first."""
        wanted, shape = np.asarray(literal), self.inference[node].shape
        if shape != wanted.shape and (shape, wanted.shape) != ((1,), ()):
            return False
        value = self.constant(node)
        if value is None or value.dtype.hasobject or wanted.dtype.kind not in "biuf":
            return False
        if value.dtype.kind not in "biu":
            with np.errstate(over="ignore"):
                return bool(wanted.astype(value.dtype).tobytes() == value.tobytes())
        return bool((value == wanted).all())

    def scope(self, node: Node) -> Hashable:
        return self.model.origins[node].scope.home()

    def is_pinned(self, node: Node) -> bool:
        return node in self._kept

    def awaits_fold(self, node: Node) -> bool:
        return node in self._emitter.made

    @cached_property
    def rounded(self) -> StepInputs:
        """The values that are about to be rounded to whole numbers or compared."""
        return StepInputs(self.model, self.inference)

    # Editing

    def emit(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any], root: Node) -> Node:
        """Besides a name, `op[...]` takes the `Operator` of another node."""
        if name is getitem:
            return emitting.output_of(*args)
        if type(name) is Operator:
            return self._emitter.repeat(name, args, root)
        return self._emitter.call(self._label(name), args, kwargs, root)

    def adapt(self, old: Node, new: Any) -> Node:
        before = self.inference[old]
        if not isinstance(new, Node):
            new = Builder(self.model, old).constant(emitting.literal(new, self._type(before).dtype))
        if _outputs(old) != _outputs(new):
            raise NoMatch("the replacement has other outputs; index a call that has several")
        after = self.inference[new]
        if before.element_type != after.element_type != 0 != before.element_type:
            was, now = self._type(before).dtype, self._type(after).dtype
            raise NoMatch(f"it would change the type {was} to {now}")
        if before.shape != after.shape and _shapes_differ(before.shape, after.shape):
            raise NoMatch(f"it would change the shape {before.shape} to {after.shape}")
        return new

    def replace(self, old: Node, new: Node) -> None:
        if "rounded" in self.__dict__ and old in self.rounded:
            self.rounded.add([new])
        is_new = self.model.origins[new].is_new
        replace_value(self.model, old, new)
        if is_new:
            self._declare(new, self.inference[old])

    def declare_new_values(self) -> None:
        """Write `value_info` for the values that rules have made, and that are still in use."""
        for node in self._emitter.made:
            if not node._erased:  # type: ignore[attr-defined]
                self._declare(node, self.inference[node])

    def _declare(self, node: Node, facts: Facts) -> None:
        origin = self.model.origins[node]
        if self.model.ir_version < 10 and origin.scope.is_function:  # It cannot have value_info.
            return
        if facts.element_type and origin.name and origin.name not in origin.scope.value_info:
            origin.scope.value_info[origin.name] = self._declaration(facts)


def _schema(target: Operator) -> Schema | None:
    try:
        attributes = target.values()
    except Declined:  # It has a subgraph, or an attribute that the function's caller gives.
        return None
    if target.domain:
        return Schema(attributes=attributes, replaceable=True)
    known = signature(target.standard, target.opset)
    return known and Schema(
        inputs=() if known.variadic else tuple(known.inputs),
        defaults=known.attributes,
        attributes=attributes,
        commutes=target.op_type in _COMMUTATIVE,
        replaceable="Sequence" in target.op_type or target.op_type in QUANTIZATION,
    )


def _outputs(node: Node) -> tuple[bool, ...]:
    return node.target.present if type(node.target) is Operator else (True,)


def _shapes_differ(first: tuple[Any, ...] | None, second: tuple[Any, ...] | None) -> bool:
    """Tell whether two shapes are known to differ."""
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(
        a != b and type(a) is type(b) is int for a, b in zip(first, second, strict=True)
    )
