from collections.abc import Mapping, Sequence
from typing import Any, final

from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

def torch_dispatch(
    self: ProxyTorchDispatchMode,
    func: OpOverload,
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any: ...

@final
class Operands: ...
