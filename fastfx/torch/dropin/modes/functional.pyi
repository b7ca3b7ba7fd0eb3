from collections.abc import Mapping, Sequence
from typing import Any

from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode

def torch_dispatch(
    self: FunctionalTensorMode,
    func: OpOverload,
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any: ...
