"""How graphs speak of functions and constants, and which calls `Node.is_impure` keeps.

These are plain Python's conventions. A framework refines them in a subclass, which is loaded once
the program has imported that framework.
"""

import builtins
import keyword
import math
import operator
import pkgutil
import sys
from typing import Any, ClassVar

from fastfx.errors import FastfxError

_ALWAYS_GLOBAL: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "NoneType": type(None)}

# A reserved name goes only to the object that it maps to. torch's names are reserved even without
# torch, so that a graph's names do not depend on what else is imported.
RESERVED_NAMES: dict[str, Any] = {
    **dict.fromkeys([*keyword.kwlist, "torch", "device", "fx_pytree", "pytree"], object()),
    **vars(builtins),
    **_ALWAYS_GLOBAL,
}


class Conventions:
    reserved_names: ClassVar[dict[str, Any]] = RESERVED_NAMES

    def standard_globals(self) -> dict[str, Any]:
        """The names that all generated code may use. Each is reserved for its value."""
        return _ALWAYS_GLOBAL

    def qualified_name(self, thing: Any) -> str:
        """A dotted name for a function or class, which need not be importable."""
        name = getattr(thing, "__name__", None) or type(thing).__name__
        if getattr(builtins, name, None) is thing:
            return name
        return f"{getattr(thing, '__module__', None) or type(thing).__module__}.{name}"

    def is_written_in_full(self, thing: Any) -> bool:
        """Whether code reaches `thing` by its qualified name, with no global of its own."""
        return False

    def is_operator(self, thing: Any) -> bool:
        """Whether `thing` is a framework's operator, which is spelled and pickled by name."""
        return False

    def pickled_name(self, thing: Any) -> str | None:
        """Return the dotted name under which to pickle what pickle cannot store itself."""
        return self.qualified_name(thing) if self.is_operator(thing) else None

    def literal(self, value: Any) -> str | None:
        """Return source for a constant if the standard globals can spell it."""
        return repr(value) if value is ... or type(value) in (range, bytes) else None

    def wrap_statement(self, name: str) -> str:
        """Return source that keeps a tracer out of the global function `name`."""
        return ""

    def tensor_annotation(self, meta: dict[str, Any]) -> str | None:
        """The dtype, shape, strides and device that a node's `meta` records, if any."""
        return None

    def annotated_code(self, graph: Any, root_module: str, options: dict[str, Any]) -> Any:
        """Generate code with any of torch.fx's display options."""
        raise FastfxError(f"python_code needs torch to be imported for {', '.join(options)}")

    def normalized_arguments(
        self, node: Any, root: Any, arg_types: Any, kwarg_types: Any, only_kwargs: bool
    ) -> Any:
        return None

    def is_impure_call(self, node: Any, impure_random: bool) -> bool:
        return node.target is operator.setitem


_refinements: dict[str, str] = {}
_current = Conventions()


def refine(framework: str, class_name: str) -> None:
    """Use the subclass at "module:Class" from the moment that `framework` is imported."""
    _refinements[framework] = class_name


def current() -> Conventions:
    global _current
    if _refinements:
        for framework, class_name in list(_refinements.items()):
            if sys.modules.get(framework):
                _current = pkgutil.resolve_name(class_name)()
                _refinements.pop(framework, None)
    return _current
