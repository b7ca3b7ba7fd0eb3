"""Giving a frozen module its own arrays, with the originals' strides, alignment and overlaps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastfx.ir.module import GraphModule, attribute, attribute_targets
from fastfx.ir.node import Node, map_aggregate
from fastfx.numpy.dialect import reachable
from fastfx.numpy.sizes import is_plain_array

Array = np.ndarray[Any, Any]

_ALIGNMENT = 64


def copy_arrays(module: GraphModule) -> None:
    """Replace a module's arrays by copies.

    One that a function or another object of the graph can reach stays, as they may write to it.
    """
    values = {target: attribute(module, target) for target in attribute_targets(module.graph)}
    others = [value for value in values.values() if not is_plain_array(value)]
    for node in module.graph.nodes:
        map_aggregate((node.target, node.args, node.kwargs), others.append)
    shared = set(reachable([value for value in others if not isinstance(value, Node)]))
    arrays = {
        target: value
        for target, value in values.items()
        if is_plain_array(value) and value.nbytes and shared.isdisjoint(reachable(value))
    }
    copies = dict(_copies(list({id(array): array for array in arrays.values()}.values())))
    for target, array in arrays.items():
        path, _, name = target.rpartition(".")
        setattr(attribute(module, path) if path else module, name, copies[id(array)])


def _copies(arrays: list[Array]) -> Iterator[tuple[int, Array]]:
    """Yield each array's id and its copy."""
    for start, end, group in _overlapping(arrays):
        memory = np.zeros(end - start + _ALIGNMENT, np.uint8)
        shift = (start - memory.ctypes.data) % _ALIGNMENT
        for array in group:
            offset = array.ctypes.data - start + shift
            copy = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
            copy[...] = array
            copy.flags.writeable = array.flags.writeable
            yield id(array), copy


def _overlapping(arrays: list[Array]) -> list[tuple[int, int, list[Array]]]:
    """Group the arrays whose ranges of addresses meet, and give each group's range."""
    groups: list[tuple[int, int, list[Array]]] = []
    for array in sorted(arrays, key=_bounds):
        start, end = _bounds(array)
        if groups and start < groups[-1][1]:
            start, earlier_end, group = groups.pop()
            end = max(end, earlier_end)
        else:
            group = []
        group.append(array)
        groups.append((start, end, group))
    return groups


def _bounds(array: Array) -> tuple[int, int]:
    """Return the address of an array's lowest byte, and that just past its highest."""
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize
