"""Making the calls of an ExportedProgram check autocast and the default dtype.

A guard names the setting, but PyTorch leaves guards out of the programs that it derives, and runs
none without example inputs. So the graph also asserts the dtype that an empty tensor comes out in.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram

from fastfx.torch.fx.checks import Setting

_EMPTY = torch.ops.aten.empty.memory_format
# Every autocast casts its operands, and no decomposition replaces it.
_PRODUCT = torch.ops.aten.bmm.default
_ASSERTION = torch.ops.aten._assert_tensor_metadata.default


class _Check(NamedTuple):
    """The dtype expected of a product of empty operands or, with no dtype for those, of one."""

    expected: torch.dtype
    operands: torch.dtype | None = None
    device: str = "cpu"


def with_guards(program: ExportedProgram, settings: Sequence[Setting]) -> list[str]:
    """Return a program's guards, which `module()` checks, with one more for each setting."""
    added = [f"{each.source} == {each.value!r}" for each in settings]
    return list(dict.fromkeys([*program._guards_code, *added]))


def assert_settings(graph: fx.Graph, settings: Sequence[Setting]) -> None:
    """Start a program's graph by asserting those of some settings that it does not assert yet."""
    present = set(_checks_in(graph))
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for check in _checks_of(settings):
            if check not in present:
                _add(graph, check)


def _checks_of(settings: Sequence[Setting]) -> Iterator[_Check]:
    values: dict[Any, Any] = {(each.getter, *each.args): each.value for each in settings}
    if default := values.get((torch.get_default_dtype,)):
        yield _Check(default)
    for device in sorted({device for each in settings for device in each.args}):
        is_enabled = values.get((torch.is_autocast_enabled, device))
        lower = values.get((torch.get_autocast_dtype, device))
        if is_enabled is not None:
            yield _Check(lower if lower and is_enabled else torch.float32, torch.float32, device)
        if lower and not is_enabled:
            yield _Check(lower, lower, device)


def _checks_in(graph: fx.Graph) -> Iterator[_Check]:
    for node in graph.find_nodes(op="call_function", target=_ASSERTION):
        checked: Any = node.args[0]
        empty = checked.args[0] if checked.target is _PRODUCT else checked
        operands = empty.kwargs.get("dtype")
        if empty.target is _EMPTY and (operands is None) == (empty is checked):
            yield _Check(checked.meta["val"].dtype, operands, checked.meta["val"].device.type)


def _add(graph: fx.Graph, check: _Check) -> None:
    from torch._export.passes import _node_metadata_hook  # It loads sympy.

    no_module = _node_metadata_hook._EMPTY_NN_MODULE_STACK_KEY
    fake_mode: Any = detect_fake_mode([node.meta.get("val") for node in graph.nodes])
    shape, device = [0, 0, 0], torch.device(check.device)
    name = "frozen_for_autocast" if check.operands else "frozen_for_default_dtype"

    def call(target: Any, *args: Any, gives: torch.dtype | None, **kwargs: Any) -> fx.Node:
        node = graph.create_node("call_function", target, args, kwargs, name)
        node.meta["nn_module_stack"] = {no_module: (no_module, no_module)}  # For `unflatten`.
        with fake_mode:
            node.meta["val"] = gives and torch.empty(shape, dtype=gives, device=device)
        return node

    if check.operands:
        empty = call(_EMPTY, shape, dtype=check.operands, device=device, gives=check.operands)
        checked = call(_PRODUCT, empty, empty, gives=check.expected)
    else:
        checked = call(_EMPTY, shape, device=device, gives=check.expected)
    call(_ASSERTION, checked, dtype=check.expected, gives=None)
