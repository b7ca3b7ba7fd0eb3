from typing import Any

from torch.fx import Graph, Interpreter, Node
from torch.nn import Module
from typing_extensions import disjoint_base

@disjoint_base
class Failure:
    def __new__(cls, error: Exception) -> Failure: ...
    def __call__(self, node: Node) -> None: ...

def init(
    self: Interpreter,
    module: Module,
    garbage_collect_values: bool = True,
    graph: Graph | None = None,
) -> None: ...
def run(
    self: Interpreter,
    *args: Any,
    initial_env: dict[Node, Any] | None = None,
    enable_io_processing: bool = True,
) -> Any: ...
def run_node(self: Interpreter, n: Node) -> Any: ...
