from typing import Any

from fastfx.ir.graph import Graph
from fastfx.ir.node import Node

FORMAT: int

class ByName:
    def __init__(self, name: str) -> None: ...

def reduce_graph(graph: Graph, attributes: dict[str, Any]) -> tuple[Any, ...]: ...
def restore_graph(
    version: int, cls: type[Graph], size: int, subclasses: dict[int, type[Node]]
) -> Graph: ...
def fill_graph(graph: Graph, state: dict[str, Any]) -> None: ...
def reduce_node(node: Node) -> tuple[Any, ...]: ...
def restore_node(graph: Graph, position: int) -> Node: ...
def restore_loose_node(
    version: int,
    cls: type[Node],
    graph: Graph | None,
    name: str,
    op: str,
    target: Any,
    type_expr: Any,
    erased: bool,
) -> Node: ...
