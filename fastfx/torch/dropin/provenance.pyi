from typing import Any

from torch.fx.traceback import NodeSource

def deepcopy(self: NodeSource, memo: dict[int, Any]) -> NodeSource: ...
