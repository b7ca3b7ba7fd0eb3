from collections.abc import Callable
from typing import Any, final

from torch._C import DispatchKey
from torch._ops import OpOverload

def get_dispatch(self: OpOverload, key: DispatchKey) -> DispatchKey | Callable[..., Any]: ...

@final
class PreDispatchCall:
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
