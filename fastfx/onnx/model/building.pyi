from collections.abc import Mapping, Sequence
from typing import Any, final

from fastfx.ir.node import Node
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model.model import Model, Scope
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.model.tensor import StoredTensor

@final
class Builder:
    def __new__(cls, model: Model, before: Node) -> Builder: ...
    @property
    def scope(self) -> Scope: ...
    def operator(
        self,
        op_type: str,
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> Operator: ...
    def call(
        self,
        op_type: str,
        inputs: Sequence[Node | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
    ) -> Node: ...
    def apply(self, operator: Operator, inputs: Sequence[Node | None]) -> list[Node]: ...
    def constant(self, value: Array | StoredTensor) -> Node: ...

def replace_value(model: Model, old: Node, new: Node) -> None: ...
