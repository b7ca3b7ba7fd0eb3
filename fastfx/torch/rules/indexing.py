"""`x[:, 1:]` in a replacement, as the operators that an exported program needs for it."""

from __future__ import annotations

import operator
from typing import Any

from fastfx.rewrite import RuleError, Value
from fastfx.torch.rules.language import TorchLanguage
from fastfx.torch.rules.sizes import DynamicSize


class IndexingLanguage(TorchLanguage):
    """Writes out the indexing of a tensor. A program has `getitem` only for lists of results."""

    def emit(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any], root: Any) -> Any:
        is_index = name is operator.getitem and self.examples.key == "val"
        if not is_index or (example := self.type_of(args[0])) is None:
            return super().emit(name, args, kwargs, root)
        node, dim = args[0], 0
        items = args[1] if isinstance(args[1], tuple) else (args[1],)
        for item in items:
            if item is Ellipsis:
                dim += example.dim() - sum(each not in (None, Ellipsis) for each in items)
            elif item is None:
                node, dim = self.emit("unsqueeze", (node, dim), {}, root), dim + 1
            elif isinstance(item, slice):
                given = (item.start, item.stop, 1 if item.step is None else item.step)
                bounds = [each.node if isinstance(each, Value) else each for each in given]
                if item != slice(None):
                    node = self.emit("slice", (node, dim, *bounds), {}, root)
                dim += 1
            elif type(item) in (int, DynamicSize):
                node = self.emit("select", (node, dim, item), {}, root)
            else:
                raise RuleError(
                    f"[] takes integers, slices, None and ..., so use op.index for {item}"
                )
        return node
