from typing import Any

from torch.fx import Node
from torch.fx.traceback import NodeSource, NodeSourceAction

def init(
    self: NodeSource,
    node: Node | None,
    pass_name: str = "",
    action: NodeSourceAction | list[NodeSourceAction] | None = None,
) -> None: ...
def deepcopy(self: NodeSource, memo: dict[int, Any]) -> NodeSource: ...
