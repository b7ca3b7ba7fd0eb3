"""Facts about values: which tensors can be folded, and how much memory values take."""

from __future__ import annotations

import gc
import inspect
import weakref
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fastfx.ir.graph import Graph
from fastfx.torch.fx.modules import package_of

IMMUTABLE = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)
SCALARS = frozenset([bool, int, float, complex, str, bytes, type(None), *IMMUTABLE])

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
    return [item for item in reachable(start) if isinstance(item, Tensor)]


def reachable(start: Any) -> Iterable[Any]:
    """Return the objects that code outside PyTorch could get at from an object or a function."""
    pending, seen = [start], {}
    while pending:
        item = pending.pop()
        if type(item) not in SCALARS and id(item) not in seen:
            seen[id(item)] = item
            pending += _references(item)
    return seen.values()


def _references(item: Any) -> list[Any]:
    if isinstance(item, Tensor | type | ModuleType | FrameType | fx.Graph | Graph):
        return []
    if isinstance(item, weakref.ref):
        return [item()]
    if isinstance(item, FunctionType):
        scope = item.__globals__
        is_torchs = package_of(scope.get("__name__")) == "torch"
        named = [] if is_torchs else [scope.get(name) for name in _names_in(item.__code__)]
        return [*named, item.__closure__, item.__defaults__, item.__kwdefaults__]
    if isinstance(item, nn.Module) and not isinstance(item, fx.GraphModule):
        # The collector also finds what slots hold.
        return [vars(item), *gc.get_referents(item), *_methods_of_a_call(item.__class__)]
    # The collector does not look into an instance's dict whose values are stored in the instance.
    return list(item.values()) if isinstance(item, dict) else gc.get_referents(item)


def _names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that some code names, also in its inner functions."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _methods_of_a_call(kind: type) -> list[Any]:
    """Return the members of a module's classes, outside PyTorch, that a call of it may name."""
    own = [vars(base) for base in kind.__mro__ if package_of(base.__module__) != "torch"]
    found, pending, seen = [getattr(kind, "forward", None)], {"forward", "__call__"}, set()
    while own and pending:
        seen.add(name := pending.pop())
        for member in (members[name] for members in own if name in members):
            found.append(member)
            if isinstance(
                function := inspect.unwrap(getattr(member, "fget", member)), FunctionType
            ):
                pending |= _names_in(function.__code__) - seen
    return found


def own_bytes(tensor: Tensor) -> int:
    """Return the memory that a weight accounts for, in a storage that it may share."""
    if obstacle(tensor):
        return 0
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def span_bytes(tensor: Tensor) -> int:
    """Return the length of the memory from a dense tensor's first element to its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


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


def wait_for(values: Any) -> None:
    """Wait until accelerators have computed some values, which another stream may read next."""
    for device in {tensor.device for tensor in tensors_in(values) if not tensor.is_cpu}:
        if device.type != "meta":
            torch.accelerator.synchronize(device)
