from typing import Any, TypeVar

from torch.fx.proxy import TracerBase

_T = TypeVar("_T")

def track_tensor_tree(
    inner_res: _T, proxy_res: Any, *, constant: Any, tracer: TracerBase
) -> _T: ...
