"""Finding the calls whose results depend on autocast or on the default dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastfx.ir.module import attribute
from fastfx.ir.node import map_arg
from fastfx.torch.dialect.comparing import have_same_bits, leaves
from fastfx.torch.dialect.dialect import GRAPH_MODULES, name_of
from fastfx.torch.dialect.tensors import tensors_in
from fastfx.torch.fx.checks import Setting, read_setting

# These read a tensor as a number, and take no dtype from it.
_FACTORIES = ("arange", "full", "linspace", "logspace", "scalar_tensor")


def call_kind(value: Any) -> Any:
    """Return a key for some arguments, equal for calls that depend on the same settings."""
    if isinstance(value, Tensor):
        return value.dtype, value.device, value.shape if not value.is_nested else None
    if isinstance(value, tuple | list):
        return tuple(map(call_kind, value))
    if isinstance(value, dict):
        return tuple(value), call_kind(tuple(value.values()))
    return value if isinstance(value, (str, torch.dtype, *GRAPH_MODULES)) else type(value)


def autocast_settings(result: Any, call: Callable[[], Any]) -> list[Setting]:
    """Return the settings of autocast, on each device, on which a call's result depends."""
    found = []
    for device in {tensor.device.type for tensor in tensors_in(result)} or {"cpu"}:
        if not torch.amp.is_autocast_available(device):
            continue
        enabled = read_setting(torch.is_autocast_enabled, device)
        dtype = read_setting(torch.get_autocast_dtype, device)
        other = torch.float16 if dtype.value is torch.bfloat16 else torch.bfloat16
        if _differs(result, call, device, not enabled.value, dtype.value):
            found += [enabled, dtype] if enabled.value else [enabled]
        elif _differs(result, call, device, True, other):  # The operands have autocast's dtype.
            found.append(dtype)
    return found


def _differs(
    result: Any, call: Callable[[], Any], device: str, enabled: bool, dtype: torch.dtype
) -> bool:
    """Tell whether a call gives another result in another state of autocast."""
    # This restores the state. Given a dtype that the device lacks, it would warn or raise.
    with torch.autocast(device, enabled=False):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
        try:
            return not have_same_bits(result, call())
        except RuntimeError:  # As for operands of two dtypes, which only autocast takes.
            return True


def uses_default_dtype(target: Any, operands: Any, result: Any) -> bool:
    """Tell whether a call computes with floats though no operand says which dtype they have.

    That is judged from the call, since setting another default would affect other threads.
    """
    given = list(leaves(operands))
    if graphs := [each for each in given if isinstance(each, GRAPH_MODULES)]:
        return any(_node_uses_default_dtype(m, node) for m in graphs for node in m.graph.nodes)
    if name_of(target) in ("float", "double", "half", "bfloat16", "cfloat", "cdouble"):
        return False
    tensors, results = tensors_in(given), tensors_in(result)
    if not results or (any(map(_is_inexact, tensors)) and name_of(target) not in _FACTORIES):
        return False
    if any(isinstance(each, torch.dtype) for each in given):
        return False
    return any(map(_is_inexact, results)) or bool(tensors and float in map(type, given))


def _node_uses_default_dtype(module: Any, node: Any) -> bool:
    """Judge a node of a nested graph by its examples. Without them, it may."""
    if node.op == "get_attr":  # It may be the body of a further region.
        return uses_default_dtype(None, attribute(module, node.target), None)
    if not node.op.startswith("call"):
        return False
    if "val" not in node.meta:
        return not name_of(node.target).startswith("_assert")
    operands = map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    return uses_default_dtype(node.target, operands, node.meta["val"])


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
