"""Binding a call's arguments to a graph's placeholders, as Python binds them to parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Signature:
    """The parameters that placeholders stand for: `x`, `*rest` and `**options`.

    `defaults` has a tuple for each, which holds its default value or is empty. A first
    parameter named `self` is the module itself.
    """

    def __init__(self, names: Sequence[str], defaults: Sequence[tuple[Any, ...]]) -> None:
        self._takes_root = bool(names) and names[0] == "self"
        self._parameters = list(zip(names, defaults, strict=True))[self._takes_root :]
        #: Whether a call with one positional argument for each name needs no binding.
        self.is_plain = not self._takes_root and not any(name.startswith("*") for name in names)

    def bind(self, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return a value for each parameter."""
        values = [root] if self._takes_root else []
        unused = dict(kwargs)
        taken = 0
        takes_any_keyword = False
        for name, default in self._parameters:
            if name.startswith("**"):
                values.append(unused)
                takes_any_keyword = True
            elif name.startswith("*"):
                values.append(args[taken:])
                taken = len(args)
            elif taken < len(args):
                if name in unused:
                    raise TypeError(f"forward() got {name!r} both by position and by keyword")
                values.append(args[taken])
                taken += 1
            elif name in unused:
                values.append(unused.pop(name))
            elif default:
                values.append(default[0])
            else:
                raise TypeError(f"forward() is missing its argument {name!r}")
        if taken < len(args):
            raise TypeError(f"forward() takes {taken} positional arguments, but got {len(args)}")
        if unused and not takes_any_keyword:
            raise TypeError(f"forward() has no parameter named {next(iter(unused))!r}")
        return values


class NestedSignature:
    """The signature of a graph whose placeholders are the leaves of nested arguments.

    `info` is the `pytree_info` of one of torch.fx's code generators.
    """

    is_plain = False

    def __init__(self, info: Any) -> None:
        self._outer = Signature(info.orig_args, [()] * len(info.orig_args))
        self._spec = info.in_spec

    def bind(self, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return the leaves of the arguments."""
        values = self._outer.bind(root, args, kwargs)
        parts = self._spec.children()
        if self._spec.type is tuple and [part.type for part in parts] == [tuple, dict]:
            count = parts[0].num_children
            keywords = dict(zip(parts[1].context, values[count:], strict=True))
            return list(self._spec.flatten_up_to((tuple(values[:count]), keywords)))
        return list(self._spec.flatten_up_to(self._spec.type(values)))
