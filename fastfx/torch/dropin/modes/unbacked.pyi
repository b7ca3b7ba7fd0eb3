from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts, ShapeEnv
from torch.utils._pytree import KeyPath

def find_pending_symbols(
    a: object,
    path: KeyPath,
    real: object,
    shape_env: ShapeEnv | None,
    pending: set[Any] | None,
    simplify: bool,
) -> dict[Any, KeyPath]: ...
def run_node(self: PropagateUnbackedSymInts, n: Node) -> Any: ...
