"""Turn the calls of a replacement into nodes of the model's own opset.

A keyword becomes an input or an attribute, whichever the opset wants, so that one rule serves
`Squeeze` with `axes` in both forms. A literal input becomes a constant of the type that it needs.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from operator import getitem
from typing import Any

import numpy as np

from fastfx.ir.node import Node
from fastfx.onnx.kernels import dtypes
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model.building import Builder
from fastfx.onnx.model.model import Model, Scope
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.rules.signatures import Signature, signature
from fastfx.onnx.shapes.inference import Inference
from fastfx.rewrite.language import NoMatch, RuleError


class Emitter:
    """Adds calls before the node that they replace.

    Attributes:
        made: The values that it has added, those that were erased again too.
    """

    def __init__(self, model: Model, inference: Inference) -> None:
        self._model, self._inference = model, inference
        self.made: set[Node] = set()
        self._operators: dict[Hashable, Operator] = {}  # those without attributes

    def call(self, label: str, args: Sequence[Any], kwargs: dict[str, Any], root: Node) -> Node:
        """Add a call of an operator that is named as in a report. Return the node itself."""
        builder = Builder(self._model, root)
        # A call on nodes alone needs no checks once one on as many nodes has passed them.
        nodes_alone = len(args) if not kwargs and set(map(type, args)) == {Node} else 0
        key = builder.scope, label, nodes_alone, kwargs.get("_outputs")
        operator = self._operators.get(key)
        if nodes_alone and operator is not None:
            return self._apply(builder, operator, list(args))
        attributes = dict(kwargs)
        outputs = attributes.pop("_outputs", None)
        if "::" in label:
            inputs = [self._input(builder, value, None) for value in args]
        elif (known := signature(label, builder.scope.opset)) is None:
            raise NoMatch(f"opset {builder.scope.opset} has no {label}")
        else:
            inputs = self._inputs(builder, known, _bind(label, known, args, attributes))
            _check_attributes(label, builder.scope.opset, known, attributes)
            outputs = outputs or known.outputs
        if operator is None or attributes:
            operator = self._operator(builder, label, attributes, outputs or 1)
            if not attributes:
                self._operators[key] = operator
        return self._apply(builder, operator, inputs)

    def _operator(
        self, builder: Builder, label: str, attributes: dict[str, Any], outputs: int
    ) -> Operator:
        domain, _, op_type = label.rpartition("::")
        self._model.import_domain(builder.scope, domain, version=1)
        operator = builder.operator(op_type, attributes, domain=domain, outputs=outputs)
        if domain:
            operator.function = self._functions.get(label)
        return operator

    @cached_property
    def _functions(self) -> dict[str, Scope]:
        """The model's functions that it calls, by label. One that loses its last call goes."""
        operators = (each for scope in self._model.scopes() for each in scope.operators.values())
        return {each.label: each.function for each in operators if each.function}

    def repeat(self, operator: Operator, args: Sequence[Any], root: Node) -> Node:
        """Add a call of a standard operator that another node has, with other inputs."""
        builder = Builder(self._model, root)
        known = signature(operator.standard, operator.opset)
        assert known is not None
        return self._apply(builder, operator, self._inputs(builder, known, args))

    def _apply(self, builder: Builder, operator: Operator, inputs: list[Node | None]) -> Node:
        while inputs and inputs[-1] is None:
            inputs.pop()
        values = builder.apply(operator, inputs)
        self.made.update(values)
        node: Node = values[0] if operator.single else values[0].args[0]
        return node

    def _inputs(self, builder: Builder, known: Signature, args: Sequence[Any]) -> list[Node | None]:
        types = list(known.inputs.values())
        types += types[-1:] * (len(args) - len(types))
        given = list(zip(args, types, strict=False))
        examples = {kind: value for value, kind in reversed(given) if isinstance(value, Node)}
        return [
            value
            if value is None or isinstance(value, Node)
            else self._input(builder, value, self._dtype(value, kind, examples.get(kind)))
            for value, kind in given
        ]

    def _dtype(self, value: Any, kind: str, example: Node | None) -> dtypes.DType | None:
        """Return the type for a literal: the signature's, or that of an input of the same type."""
        if isinstance(value, np.ndarray | np.generic):
            return None
        if example is None:
            return np.dtype(kind) if kind in ("int32", "int64", "float32") else None
        dtype = dtypes.to_numpy(self._inference[example].element_type)
        if dtype is None:
            raise NoMatch("the type that a literal needs is unknown")
        return dtype

    def _input(self, builder: Builder, value: Any, dtype: dtypes.DType | None) -> Node | None:
        if value is None or isinstance(value, Node):
            return value
        return builder.constant(literal(value, dtype))


def output_of(node: Node, index: int) -> Node:
    """Return one output of a call."""
    if type(node.target) is Operator and node.target.single and index == 0:
        return node
    for user in node.users:
        if user.target is getitem and user.args[1] == index:
            return user
    raise RuleError(f"the call has no output {index}; give their number, as `_outputs=2`")


def literal(value: Any, dtype: dtypes.DType | None) -> Array:
    """Return a literal as an array. An array keeps its type, and numbers default to ONNX's."""
    array = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic):
        return array
    if array.dtype.kind not in "biuf":
        raise RuleError(f"{value!r} is no tensor: give a value, numbers or an array")
    if dtype is None:
        is_float = array.dtype.kind == "f" and array.size > 0
        dtype = np.dtype(np.float32 if is_float else bool if array.dtype == bool else np.int64)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "biu" and (converted != array).any():
        raise NoMatch(f"{dtype} cannot hold {value!r}")
    return converted


def _bind(op_type: str, known: Signature, args: Sequence[Any], given: dict[str, Any]) -> list[Any]:
    """Return the inputs in their order, and take those that are passed by name out of `given`."""
    inputs = list(args)
    if given:
        inputs += [given.pop(name, None) for name in list(known.inputs)[len(args) :]]
    while inputs and inputs[-1] is None:
        inputs.pop()
    if len(inputs) < known.required or (len(inputs) > len(known.inputs) and not known.variadic):
        raise NoMatch(f"in this opset the inputs of {op_type} are {', '.join(known.inputs)}")
    return inputs


def _check_attributes(
    op_type: str, opset: int | None, known: Signature, attributes: dict[str, Any]
) -> None:
    """Refuse the attributes that an operator lacks, and make floats of those that must be."""
    for name, value in attributes.items():
        if value is None:
            continue
        if name not in known.attributes:
            raise NoMatch(f"{op_type} has no attribute {name!r} in opset {opset}")
        if isinstance(value, Node):
            raise NoMatch(f"{name!r} of {op_type} is an attribute in opset {opset}, not an input")
        if name in known.floats:
            attributes[name] = np.asarray(value, float).tolist()
