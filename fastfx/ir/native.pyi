from typing_extensions import disjoint_base

from fastfx.ir.layout import GraphState, NodeBase

@disjoint_base
class OrderedNode(NodeBase): ...

@disjoint_base
class GraphBase(GraphState): ...

__pyx_capi__: dict[str, object]
