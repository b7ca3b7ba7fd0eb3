"""Storing a program's constants as contiguous tensors that do not overlap, as safetensors needs.

Strides choose kernels, and a program's `state_dict` is the very tensors that it runs on. So a
constant with other strides becomes a view, in the graph, of a tensor that is stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from fastfx.analysis.python_effects import words
from fastfx.torch.dialect.program import example_of
from fastfx.torch.dialect.tensors import obstacle, span_bytes
from fastfx.torch.rules.operators import aten, name_of

# The strides of their results do not depend on those of their operands.
_PRODUCTS = words("addmm linear mm")


def only_rearranges(value: Tensor, *, exact: bool) -> bool:
    """Tell whether storing a view gains nothing, as the graph would have to make it again."""
    if value._base is None or obstacle(value) or value.is_contiguous():
        return False
    is_most = 2 * span_bytes(value) > value.untyped_storage().nbytes()
    return is_most and (exact or not _is_transposed(value))


def store_contiguously(
    graph: fx.Graph, constants: dict[str, Tensor], *, exact: bool
) -> dict[str, Tensor]:
    """Return the tensors to store for some constants, and make the graph view those.

    Unless `exact`, transposed matrices that only products read are copied, if that frees them.
    """
    reads = {node.target: node for node in graph.find_nodes(op="get_attr")}
    stored = {name: value for name, value in constants.items() if obstacle(value)}
    groups = list(_overlapping({name: x for name, x in constants.items() if name not in stored}))
    staying = {
        value.untyped_storage()
        for group in groups
        for name, value in group.items()
        if exact or len(group) > 1 or not (_is_transposed(value) and _only_multiplied(reads[name]))
    }
    for group in groups:
        name, value = next(iter(group.items()))
        read, order = reads[name], sorted(range(value.dim()), key=value.stride, reverse=True)
        if len(group) == 1 and value.is_contiguous():
            stored[name] = value
        elif len(group) > 1 or not value.permute(order).is_contiguous():
            stored[name] = _view_in_span({reads[each]: x for each, x in group.items()})
        elif value.untyped_storage() not in staying:
            stored[name] = value.detach().contiguous()
            read.meta["val"] = example_of(stored[name], read)
        else:
            stored[name] = value.detach().permute(order).requires_grad_(value.requires_grad)
            inverse = [order.index(dim) for dim in range(len(order))]
            _replace(read, _view(read, aten.permute.default, _read(read, stored[name]), inverse))
    return {name: stored[name] for name in constants if name in stored}


def _is_transposed(value: Tensor) -> bool:
    return value.dim() == 2 and value.t().is_contiguous()


def _only_multiplied(read: fx.Node) -> bool:
    return all(name_of(user) in _PRODUCTS for user in read.users)


def _start(value: Tensor) -> int:
    return int(value.storage_offset()) * value.itemsize


def _end(value: Tensor) -> int:
    return _start(value) + span_bytes(value)


def _overlapping(constants: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Yield the constants in groups whose memory overlaps, each in the order of their addresses."""
    by_storage = defaultdict(list)
    for name, value in constants.items():
        by_storage[value.untyped_storage(), value.dtype].append(name)
    for names in by_storage.values():
        group: dict[str, Tensor] = {}
        end = 0
        for name in sorted(names, key=lambda name: _start(constants[name])):
            if group and _start(constants[name]) >= end:
                yield group
                group = {}
            group[name], end = constants[name], max(end, _end(constants[name]))
        yield group


def _view_in_span(group: dict[fx.Node, Tensor]) -> Tensor:
    """Return the memory that some constants span, as a vector, and replace their reads by views.

    No view names an offset in the storage, which a loader is free to change.
    """
    first_read, first = next(iter(group.items()))
    length = (max(map(_end, group.values())) - _start(first)) // first.itemsize
    span = first.detach().as_strided([length], [1])
    span.requires_grad_(any(value.requires_grad for value in group.values()))
    source = _read(first_read, span)
    for read, value in group.items():
        offset = (_start(value) - _start(first)) // first.itemsize
        rest = _view(read, aten.slice.Tensor, source, 0, offset) if offset else source
        if span.requires_grad and not value.requires_grad:  # It chooses kernels too.
            rest = _view(read, aten.detach.default, rest)
        layout = list(value.shape), list(value.stride())
        _replace(read, _view(read, aten.as_strided.default, rest, *layout))
    return span


def _read(old: fx.Node, value: Tensor) -> fx.Node:
    """Add a read of `value`, under the target of another. The caller makes it a placeholder."""
    with old.graph.inserting_before(old):
        node = old.graph.create_node("get_attr", old.target)
    node.meta["val"] = example_of(value, old)
    return node


def _view(read: fx.Node, operator: Any, source: fx.Node, *args: Any) -> fx.Node:
    with read.graph.inserting_before(read):
        node = read.graph.call_function(operator, (source, *args))
    with source.meta["val"].fake_mode:
        node.meta = {**read.meta, "val": operator(source.meta["val"], *args)}
    return node


def _replace(read: fx.Node, view: fx.Node) -> None:
    read.replace_all_uses_with(view)
    read.graph.erase_node(read)
