from collections.abc import Iterable
from typing import Any

from fastfx.analysis.dialect import Dialect
from fastfx.errors import GraphError
from fastfx.ir.flow import Flow

class CycleError(GraphError):
    nodes: list[Any]
    def __init__(self, nodes: Iterable[Any]) -> None: ...

def sort_topologically(subject: Any, *, dialect: Dialect | None = None) -> int: ...
def stable_order(flow: Flow) -> list[Any]: ...
