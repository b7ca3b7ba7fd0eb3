"""Facts about values: which tensors can be folded, and how much memory values take."""

from __future__ import annotations

import gc
from collections.abc import Hashable
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fastfx.ir.graph import Graph

IMMUTABLE = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)
SCALARS = frozenset([bool, int, float, complex, str, bytes, type(None), *IMMUTABLE])

_ALIGNMENT = 64
_ELSEWHERE = "memory that PyTorch did not allocate"

# Unlike `data_ptr`, this does not count as a write.
_data_address = torch._C._data_address  # type: ignore[attr-defined]
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


def obstacle(tensor: Tensor) -> str | None:
    """Say why work on a tensor cannot be done ahead of time, or return None if it can."""
    kind = type(tensor)
    if kind is not Tensor and kind is not nn.Parameter and _overrides_operators(kind):
        return f"it reads a {kind.__name__}, which defines its own operators"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "it reads a sparse, nested or opaque tensor"
    if tensor.is_meta:
        return "it reads a meta tensor, which has no values"
    if tensor.is_quantized:
        return "it reads a quantized weight, which is stored small on purpose"
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        return "it reads a weight whose memory has been released"
    return None


def _overrides_operators(kind: type[Tensor]) -> bool:
    return (
        kind.__torch_function__ is not torch._C._disabled_torch_function_impl
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors that a tensor, a module or a container of them holds."""
    if isinstance(value, Tensor):
        return [value]
    found, pending, seen = [], [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, nn.Module | dict | list | tuple) and id(item) not in seen:
            seen.add(id(item))
            members = vars(item) if isinstance(item, nn.Module) else item
            pending += members.values() if isinstance(members, dict) else members
    return found


def reachable_tensors(start: Any) -> list[Tensor]:
    """Return the tensors that code outside PyTorch could get at from an object or a function."""
    found, pending, seen = [], [start], {}
    while pending:
        item = pending.pop()
        if type(item) not in SCALARS and id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, Tensor):
                found.append(item)
            else:
                pending += _references(item)
    return found


def _references(item: Any) -> list[Any]:
    if isinstance(item, type | ModuleType | FrameType | fx.Graph | Graph):
        return []
    if isinstance(item, FunctionType):
        scope = item.__globals__
        is_torchs = str(scope.get("__name__")).partition(".")[0] == "torch"
        named = [] if is_torchs else [scope.get(name) for name in item.__code__.co_names]
        return [*named, item.__closure__, item.__defaults__, item.__kwdefaults__]
    if isinstance(item, nn.Module) and not isinstance(item, fx.GraphModule):
        return [vars(item), getattr(type(item), "forward", None)]
    # The collector does not look into an instance's dict whose values are stored in the instance.
    return list(item.values()) if isinstance(item, dict) else gc.get_referents(item)


def memory_keys(tensor: Tensor) -> tuple[Hashable, ...]:
    """Name a tensor's memory, so that tensors which may overlap have a key in common."""
    if not torch._C._has_storage(tensor) or _is_wrapper(tensor):
        return (id(tensor), _ELSEWHERE)
    storage = _storage_of(tensor)
    address = _data_address(tensor) or id(storage)
    # Storages made from arrays or files can overlap without starting at the same address.
    return (address,) if storage.resizable() else (address, _ELSEWHERE)


def _storage_of(tensor: Tensor) -> torch.UntypedStorage:
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return tensor.untyped_storage()
    with torch._C.DisableTorchFunctionSubclass():  # An uninitialized parameter refuses to say.
        return tensor.untyped_storage()


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def own_bytes(tensor: Tensor) -> int:
    """Return the memory that a weight accounts for, in a storage that it may share."""
    if obstacle(tensor):
        return 0
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def stored_bytes(value: Any) -> int | None:
    """Return the memory that keeping a value takes, or None if it is not fit to be kept."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_meta or value.is_nested:
            return None
        return value.untyped_storage().nbytes()
    if type(value) in SCALARS:
        return 0
    if not isinstance(value, tuple | list):
        return None
    if any(stored_bytes(item) is None for item in value):
        return None
    return sum(storage.nbytes() for storage in {t.untyped_storage() for t in tensors_in(value)})


def is_view(value: Any, base: Any) -> bool:
    """Tell whether all the tensors in `value` live in the memory of `base`."""
    if type(value) is Tensor and type(base) is Tensor and value.layout is base.layout:
        return _is_alias_of(value, base)
    views, bases = tensors_in(value), tensors_in(base)
    return bool(views) and all(any(_is_alias_of(view, other) for other in bases) for view in views)


def exact_copies(originals: list[Tensor]) -> dict[int, Any]:
    """Return a `deepcopy` memo of copies that keep strides and shared storage, even parameters'."""
    memo: dict[int, Any] = {}
    with torch.inference_mode(False), torch.no_grad():
        storages: dict[Any, Any] = {}
        for tensor in originals:
            if type(tensor) not in (Tensor, nn.Parameter) or obstacle(tensor):
                continue
            storage = tensor.untyped_storage()
            if storage not in storages:
                storages[storage] = _aligned_alike(storage, _data_address(tensor))
            twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            twin.set_(storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
            twin = twin.conj() if tensor.is_conj() else twin
            twin = twin._neg_view() if tensor.is_neg() else twin
            is_parameter = type(tensor) is nn.Parameter
            memo[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
    return memo


def _aligned_alike(storage: torch.UntypedStorage, address: int) -> torch.UntypedStorage:
    """Weights mapped from a file lie at odd addresses, and BLAS rounds differently for those."""
    start, size = address % _ALIGNMENT, storage.nbytes()
    if not start or storage.device.type != "cpu":
        return storage.clone()
    return torch.UntypedStorage(start + size)[start : start + size].copy_(storage)
