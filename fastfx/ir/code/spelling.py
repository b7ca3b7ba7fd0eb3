"""How generated code spells functions, constants, types and attribute paths.

The text is torch.fx's wherever that is right. Where torch.fx would write something that means
another thing, or would let a string become code, the safe spelling *deviates*. On torch's own
graphs, whose code must match byte for byte, a deviation hands the job to PyTorch.
"""

import cmath
import enum
import keyword
import types
import typing
import unicodedata
from collections.abc import Callable
from typing import Any

from fastfx.ir.conventions import Conventions
from fastfx.ir.layout import Unusual

_OLD_GENERICS: dict[Any, Any] = {
    origin: getattr(typing, name)
    for origin, name in [
        (list, "List"),
        (dict, "Dict"),
        (set, "Set"),
        (frozenset, "FrozenSet"),
        (tuple, "Tuple"),
    ]
}
# A parameter with one of these names would hide something that the body needs.
_NEEDED = frozenset(["torch", "inf", "nan", "getattr", "slice", "range", "Ellipsis"])


def is_plain_name(text: object) -> bool:
    """Whether Python reads `text` as exactly this identifier."""
    return (
        type(text) is str
        and text.isidentifier()
        and not keyword.iskeyword(text)
        and text != "__debug__"
        and (text.isascii() or unicodedata.is_normalized("NFKC", text))
    )


def type_name(annotation: Any) -> str:
    if isinstance(annotation, type) and not isinstance(annotation, types.GenericAlias):
        module, name = annotation.__module__, annotation.__qualname__
        return name if module == "builtins" else f"{module}.{name}"
    if isinstance(annotation, types.FunctionType):
        return annotation.__name__
    return "..." if annotation is ... else repr(annotation)


class Spelling:
    """The globals of one function. `claim(hint, owner)` hands out an unused name."""

    def __init__(
        self, conventions: Conventions, claim: Callable[[str, Any], str], exact: bool
    ) -> None:
        self.conventions = conventions
        self.globals = dict(conventions.standard_globals())
        self.parameters: set[str] = set()
        self._claim = claim
        self._exact = exact
        self._names = {value: name for name, value in self.globals.items()}

    def deviate(self) -> None:
        if self._exact:
            raise Unusual

    def reference(self, hint: str, thing: Any) -> str:
        """An expression for a function, class or module."""
        try:
            name = self._names.get(thing)
        except TypeError:
            return self.bind(thing)
        if name is None:
            name = self._full_name(thing)
            if name is None:
                name = self._global_name(hint, thing)
                self.globals[name] = thing
            self._names[thing] = name
        return name

    def _global_name(self, hint: str, thing: Any) -> str:
        while (name := self._claim(hint, thing)) in self.parameters:
            self.deviate()
        return name

    def _full_name(self, thing: Any) -> str | None:
        if not self.conventions.is_written_in_full(thing):
            return None
        name = self.conventions.qualified_name(thing)
        if self._exact:
            return name
        first, *steps = name.split(".")
        found = self.globals.get(first)
        for step in steps:
            found = getattr(found, step, None) if is_plain_name(step) else None
        return name if found is thing else None

    def function(self, target: Any) -> str:
        return self.reference(self.conventions.qualified_name(target), target)

    def bind(self, value: Any) -> str:
        """A global for a value that has no source form."""
        self.deviate()
        name = self._global_name("constant", value)
        self.globals[name] = value
        return name

    def constant(self, value: Any, nested: bool) -> str:
        """Spell a constant that is no container or scalar. `nested`: in a dict or named tuple."""
        literal = self.conventions.literal(value)
        if literal and "#" not in literal and literal.partition("(")[0] not in self.parameters:
            return literal
        if type(value) is complex and value.real and value.imag and cmath.isfinite(value):
            return repr(value)
        if nested:
            self.deviate()
        if self.conventions.is_operator(value):
            return self.function(value)
        if isinstance(value, enum.Enum) and is_plain_name(value.name):
            return f"{self.reference(type(value).__name__, type(value))}.{value.name}"
        return self.bind(value)

    def annotation(self, annotation: Any) -> str:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is None and (isinstance(annotation, type) or annotation is Any):
            return self.reference(type_name(annotation), annotation)
        if not arguments or (origin is not typing.Union and origin not in _OLD_GENERICS):
            return self.bind(annotation)
        if not isinstance(annotation, types.GenericAlias):
            origin = _OLD_GENERICS.get(origin, origin)
        name = self.reference(type_name(origin), origin)
        return f"{name}[{','.join(map(self.annotation, arguments))}]"

    def parameter(self, target: str) -> str | None:
        """Declare the bare name in a placeholder's target. None if it cannot be a parameter."""
        bare = target[2:] if target.startswith("**") else target.removeprefix("*")
        is_needed = bare in _NEEDED or (bare == "self" and self.parameters)
        if type(target) is str and is_plain_name(bare) and not is_needed:
            self.parameters.add(bare)
            return bare
        self.deviate()
        return None
