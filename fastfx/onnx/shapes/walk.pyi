from typing_extensions import disjoint_base

from fastfx.ir.node import Node
from fastfx.onnx.model.operators import Operator
from fastfx.onnx.shapes.calls import CallInference
from fastfx.onnx.shapes.facts import Facts

@disjoint_base
class Walk:
    @property
    def _facts(self) -> dict[Node | None, Facts | None]: ...
    @property
    def _calls(self) -> dict[Operator, CallInference]: ...
    def __getitem__(self, node: Node, /) -> Facts: ...
