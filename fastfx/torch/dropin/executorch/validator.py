"""The edge dialect's check of dtypes, made once for each operator and combination of dtypes."""

from typing import Any

import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload

from fastfx.torch.upstream.originals import original

_CALL = original("executorch.exir.verification.arg_validator:EdgeOpArgValidator.call_function")


def _kind(value: Any) -> Any:
    """Return all that the check looks at in an argument or a result."""
    if isinstance(value, torch.Tensor):
        return value.dtype
    if isinstance(value, list | tuple):
        return type(value), *map(_kind, value)
    return type(value)


def call_function(self: Any, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if type(target) is not EdgeOpOverload or "val" not in self.node.meta:
        return _CALL.function(self, target, args, kwargs)
    accepted = vars(self).setdefault("_accepted_calls", set())
    call = target, _kind((*args, *kwargs.values(), self.node.meta["val"])), *kwargs
    if call in accepted:
        return target(*args, **kwargs)
    result = _CALL.function(self, target, args, kwargs)
    if target not in self.violating_ops:
        accepted.add(call)
    return result
