from typing import Any

from torch.fx import Node
from torch.fx.experimental.proxy_tensor import PythonKeyTracer
from torch.fx.node import Target

def create_node(
    self: PythonKeyTracer,
    kind: str,
    target: Target,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    name: str | None = None,
    type_expr: Any = None,
) -> Node: ...
def create_node_in_module(self: PythonKeyTracer, *args: Any, **kwargs: Any) -> Node: ...
