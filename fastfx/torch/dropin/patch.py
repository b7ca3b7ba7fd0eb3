"""Reversible edits to torch's own classes and functions."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any

from fastfx.torch.dropin.originals import original
from fastfx.torch.dropin.upstream import Release

_MISSING = object()
_PLACEHOLDER = "the replacement"


class Patch:
    """The edits of one part. `undo` takes them back, last first.

    `release` is the oldest release of torch that has all the upstream code of the part.
    """

    def __init__(self, release: Release) -> None:
        self.release = release
        self._undo = ExitStack()

    def attribute(self, cls: type, name: str, value: Any) -> None:
        """Set a descriptor or any other attribute, which the class may have, inherit or lack."""
        record = original(f"{cls.__module__}:{cls.__qualname__}.{name}")
        before = vars(cls).get(name, _MISSING)
        if before is record.replacement is not None:
            # Somebody saved the replacement while it was on, and put it back after it went off.
            inherited = any(vars(base).get(name) is record.function for base in cls.__mro__[1:])
            before = _MISSING if inherited or record.function is None else record.function
        else:
            record.function = inspect.getattr_static(cls, name, None)
        record.replacement = value
        setattr(cls, name, value)
        self.on_undo(functools.partial(_restore, cls, name, value, before))

    def method(self, cls: type, name: str, function: Callable[..., Any]) -> None:
        """Set a method that shows the name, signature, docstring and source of the one it hides.

        `function` must be a `def`, compiled or not, that is used for nothing else.
        """
        hidden = inspect.getattr_static(cls, name)
        record = original(f"{cls.__module__}:{cls.__qualname__}.{name}")
        if hidden is record.replacement:
            hidden = record.function
        if isinstance(hidden, staticmethod | classmethod):
            functools.update_wrapper(function, hidden.__func__)
            self.attribute(cls, name, type(hidden)(function))
        else:
            self.attribute(cls, name, functools.update_wrapper(function, hidden))

    def property(
        self,
        cls: type,
        name: str,
        getter: Callable[[Any], Any] | None = None,
        setter: Callable[[Any, Any], None] | None = None,
    ) -> None:
        """Replace the getter or the setter of a property, or both."""
        hidden = original(f"{cls.__module__}:{cls.__qualname__}.{name}").function
        getter = functools.update_wrapper(getter, hidden.fget) if getter else hidden.fget
        setter = functools.update_wrapper(setter, hidden.fset) if setter else hidden.fset
        self.attribute(cls, name, property(getter, setter, hidden.fdel, hidden.__doc__))

    def function(self, function: Any, replacement: Callable[..., Any]) -> None:
        """Redirect a function object itself, which reaches those who imported it by name.

        `replacement` gets every parameter, defaults filled in: the keyword-only ones by keyword
        and the others by position.
        """
        code = function.__code__
        record = original(f"{function.__module__}:{function.__qualname__}")
        record.function, record.replacement = _clone(function), function
        function.__code__ = redirection = _redirection(code, replacement)

        def restore() -> None:
            if function.__code__ is redirection:
                function.__code__ = code
            record.replacement = None
            record.function = function

        self.on_undo(restore)

    def on_undo(self, action: Callable[[], object]) -> None:
        """Run `action` as the part goes off: after undoing later edits, before earlier ones."""
        self._undo.callback(action)

    def undo(self) -> None:
        self._undo.close()


def _restore(cls: type, name: str, value: Any, before: Any) -> None:
    if vars(cls).get(name, _MISSING) is not value:
        return  # Somebody else's patch lies on top, and it is theirs to remove.
    if before is _MISSING:
        delattr(cls, name)
    else:
        setattr(cls, name, before)


def _clone(function: FunctionType) -> FunctionType:
    clone = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def _redirection(code: CodeType, replacement: Callable[..., Any]) -> CodeType:
    """Code with the parameters and the place in the source of `code`, that calls `replacement`.

    It runs with torch's globals, so it carries the replacement among its constants.
    """
    signature = inspect.signature(FunctionType(code, {}))
    forms = {
        inspect.Parameter.VAR_POSITIONAL: "*{0}",
        inspect.Parameter.KEYWORD_ONLY: "{0}={0}",
        inspect.Parameter.VAR_KEYWORD: "**{0}",
    }
    passed = ", ".join(
        forms.get(parameter.kind, "{0}").format(name)  # type: ignore[call-overload]
        for name, parameter in signature.parameters.items()
    )
    scope: dict[str, Any] = {}
    exec(f"def {code.co_name}{signature}: _fast = {_PLACEHOLDER!r}; return _fast({passed})", scope)
    template: CodeType = scope[code.co_name].__code__
    return template.replace(
        co_consts=tuple(replacement if c == _PLACEHOLDER else c for c in template.co_consts),
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
    )
