"""`x[:, 1:]` in a replacement, as the operators that an exported program needs for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fastfx.rewrite import RuleError, Value
from fastfx.torch.rules.sizes import DynamicSize


def index_calls(index: Any, rank: int) -> Iterator[tuple[Any, ...]]:
    """Yield the name and the further arguments of each operator that indexes a tensor, in turn."""
    items, dim = index if isinstance(index, tuple) else (index,), 0
    for item in items:
        if item is Ellipsis:
            dim += rank - sum(each not in (None, Ellipsis) for each in items)
        elif item is None:
            yield "unsqueeze", dim
            dim += 1
        elif isinstance(item, slice):
            bounds = (item.start, item.stop, 1 if item.step is None else item.step)
            if item != slice(None):
                yield "slice", dim, *(x.node if isinstance(x, Value) else x for x in bounds)
            dim += 1
        elif type(item) in (int, DynamicSize):
            yield "select", dim, item
        else:
            raise RuleError(f"[] takes integers, slices, None and ..., so use op.index for {item}")
