"""Add nodes and constants to a model, in any of its scopes.

```python
builder = Builder(model, before=add)
gemm = builder.call("Gemm", [x, weight, builder.constant(bias)], {"transB": 1})
replace_value(model, add, gemm)
```
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import getitem
from typing import Any

from fastfx.errors import FastfxError
from fastfx.ir.node import Node
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model.model import Model
from fastfx.onnx.model.operators import Attribute, Operator
from fastfx.onnx.model.origin import Origin
from fastfx.onnx.model.tensor import StoredTensor


class Builder:
    """Adds nodes just before an existing one, in its scope. Their values are named after its own.

    To add a node at the end of a scope, build before `scope.end`.
    """

    def __init__(self, model: Model, before: Node) -> None:
        self._model, self._before = model, before
        origin = model.origins[before]
        self.scope = origin.scope.home()
        self._stem = next(filter(None, origin.outputs), origin.name) or b"value"

    def operator(
        self,
        op_type: str,
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> Operator:
        """Return the scope's operator of a type, with attributes as `Attribute.of` takes them.

        An attribute that is None is left out. The domain must be one that the model imports.
        """
        if not self._model.import_domain(self.scope, domain):
            raise FastfxError(f"{op_type} is in domain {domain!r}, which the model does not import")
        given = [Attribute.of(*item) for item in (attributes or {}).items() if item[1] is not None]
        operator = Operator.new(op_type, self.scope.opset, *given, domain=domain, outputs=outputs)
        return self.scope.share_operator(operator)

    def call(
        self,
        op_type: str,
        inputs: Sequence[Node | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
    ) -> Node:
        """Add a node with one output. None stands for an omitted input."""
        return self.apply(self.operator(op_type, attributes, domain=domain), inputs)[0]

    def apply(self, operator: Operator, inputs: Sequence[Node | None]) -> list[Node]:
        """Add a node of an operator without subgraphs, and return the outputs that it has."""
        operator, arguments = self.scope.share_operator(operator), tuple(inputs)
        if operator.single:
            return [self._add("call_function", operator, arguments, self._name(operator.op_type))]
        names = [self._name(operator.op_type) if present else b"" for present in operator.present]
        node = self._add("call_function", operator, arguments, b"", names)
        return [
            self._add("call_function", getitem, (node, position), name)
            for position, name in enumerate(names)
            if name
        ]

    def constant(self, value: Array | StoredTensor) -> Node:
        """Add a constant. It is written as an initializer where the scope can have one."""
        tensor = value if isinstance(value, StoredTensor) else StoredTensor.of(value)
        target = self._model.share_constant(tensor, self.scope)
        return self._add("get_attr", target, (), self._name("constant"))

    def _name(self, kind: str) -> bytes:
        return self._model.new_name(b"%s_%s" % (self._stem, kind.encode()))

    def _add(
        self,
        op: str,
        target: Any,
        args: tuple[Any, ...],
        name: bytes,
        outputs: Sequence[bytes] = (),
    ) -> Node:
        graph = self._model.graph
        with graph.inserting_before(self._before):
            node = graph.create_node(op, target, args, None, "value")
        self._model.origins[node] = Origin(self.scope, name, outputs=outputs, is_new=True)
        return node


def replace_value(model: Model, old: Node, new: Node) -> None:
    """Make the users of one value read an equal one, and leave the old node to be erased.

    If a Builder made `new` in the same scope, it takes over the old value's name and declared type,
    and the old node's name and metadata.
    """
    old.replace_all_uses_with(new, lambda user: user is not new)
    origins = model.origins
    if origins[new].is_new and origins[new].scope is origins[old].scope.home():
        origins[old], origins[new] = origins[new], origins[old]
