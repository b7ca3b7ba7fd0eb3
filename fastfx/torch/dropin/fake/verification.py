"""FASTFX=verify for fake tensors: compute a result again with PyTorch's code, and compare."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses._fake_tensor_utils import _CacheKeyState
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import (
    FakeTensorConverter,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from fastfx.errors import VerificationError


def describe(value: Any, operands: Sequence[Any] = ()) -> Any:
    """Return all that can be seen of a result, with the operands whose storage it shares."""
    if isinstance(value, list | tuple):
        return type(value), [describe(item, operands) for item in value]
    if not isinstance(value, torch.Tensor):
        return _spelled(value)
    with torch._C.DisableTorchFunction(), disable_proxy_modes_tracing():
        described = {
            "type": type(value),
            "dtype": value.dtype,
            "shape": [_spelled(size) for size in value.shape],
            "dispatch keys": torch._C._dispatch_keys(value).raw_repr(),
            "requires_grad": value.requires_grad,
            "attributes": [(name, _spelled(item)) for name, item in vars(value).items()],
        }
        if torch._C._has_storage(value) and value.layout is torch.strided:
            storage = value.untyped_storage()
            described |= {
                "stride": [_spelled(size) for size in value.stride()],
                "offset": _spelled(value.storage_offset()),
                "bytes": _spelled(storage.nbytes()),
                "aliases": [
                    (index, operand is value)
                    for index, operand in enumerate(operands)
                    if isinstance(operand, torch.Tensor) and operand.untyped_storage() is storage
                ],
            }
    return described


def _spelled(value: Any) -> Any:
    """Return a value in a form that `==` compares without adding a guard or an operator call."""
    if isinstance(value, torch.Tensor):
        return id(value)
    return str(value) if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def require_same(func: object, what: str, ours: object, theirs: object) -> None:
    """Raise VerificationError, naming the operator, unless two descriptions are equal."""
    if ours != theirs:
        raise VerificationError(f"{func}: as {what}, fastfx gave {ours!r}, PyTorch {theirs!r}")


def check_hit(
    mode: FakeTensorMode,
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    key: Any,
    result: object,
) -> None:
    """Compare the key and the result of a call that fastfx has answered from the cache."""
    hits, bypasses = FakeTensorMode.cache_hits, dict(FakeTensorMode.cache_bypasses)
    with unset_fake_temporarily():
        their_key = mode._cache_key(_CacheKeyState(mode.shape_env), func, args, kwargs)
        require_same(func, "the cache key", key.key, their_key.key)
        theirs = mode._cached_dispatch_impl(func, (), args, kwargs)
    FakeTensorMode.cache_hits = hits
    FakeTensorMode.cache_bypasses.update(bypasses)
    require_same(func, "the cached result", describe(result, args), describe(theirs, args))


def check_meta(node: torch.fx.Node, fake: Any, tensor_meta: object) -> None:
    """Compare a node's `val` with PyTorch's snapshot, and its `tensor_meta` with the one given."""
    with disable_proxy_modes_tracing():
        theirs = fast_detach(fake.fake_mode, fake, node.op == "placeholder")
    require_same(node.target, "val", describe(node.meta["val"], [fake]), describe(theirs, [fake]))
    if tensor_meta is not None:
        require_same(node.target, "tensor_meta", node.meta["tensor_meta"], tensor_meta)


def check_wrapper(func: Any, wrapper: FunctionalTensor, mode: Any) -> None:
    """Compare a FunctionalTensor with the one that PyTorch makes around the same tensor."""
    with disable_proxy_modes_tracing():
        theirs = FunctionalTensor(wrapper.elem, mode)
    require_same(func, "the functional tensor", describe(wrapper), describe(theirs))


def check_conversion(
    from_real_tensor: Callable[..., Any], mode: FakeTensorMode, tensor: torch.Tensor, fake: object
) -> None:
    """Compare a weight's fake tensor with the one that PyTorch makes in a fresh converter."""
    theirs = from_real_tensor(FakeTensorConverter(export=True), mode, tensor)
    require_same("from_tensor", "the fake tensor", describe(fake), describe(theirs))
