"""Reversible edits to torch's own classes and functions."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fastfx.errors import VerificationError
from fastfx.torch.upstream.fingerprints import Release
from fastfx.torch.upstream.originals import Original, original
from fastfx.torch.upstream.redirection import clone, redirection

View = Callable[[Any], object]

_MISSING = object()


class Patch:
    """The edits of one part. `undo` takes them back, last first.

    `release` is the oldest release of torch that has all the upstream code of the part.
    `verify` asks each fast path that can be repeated without side effects to run PyTorch's code
    too, and to raise VerificationError if the results differ. `method` and `function` arrange that
    when given `compare_by`, which turns a result into something that `==` can compare.
    """

    def __init__(self, release: Release, verify: bool = False) -> None:
        self.release = release
        self.verify = verify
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

    def method(
        self, cls: type, name: str, function: Callable[..., Any], *, compare_by: View | None = None
    ) -> None:
        """Set a method that shows the name, signature, docstring and source of the one it hides.

        `function` must be a `def`, compiled or not, that is used for nothing else.
        """
        hidden = inspect.getattr_static(cls, name)
        record = original(f"{cls.__module__}:{cls.__qualname__}.{name}")
        if hidden is record.replacement:
            hidden = record.function
        if self.verify and compare_by:
            function = _verified(function, record, compare_by)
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

    def function(
        self,
        function: Any,
        replacement: Callable[..., Any],
        *,
        compare_by: View | None = None,
        traced: bool = False,
    ) -> None:
        """Redirect a function object itself, which reaches those who imported it by name.

        `replacement` gets every parameter, defaults filled in: the keyword-only ones by keyword
        and the others by position. `traced` is for a function that Dynamo may meet in a user's
        code, whose part needs "dynamo inlining".
        """
        code = function.__code__
        record = original(f"{function.__module__}:{function.__qualname__}")
        if self.verify and compare_by:
            replacement = _verified(replacement, record, compare_by)
        record.function, record.replacement = clone(function), function
        function.__code__ = redirected = redirection(record.function, replacement, traced)

        def restore() -> None:
            if function.__code__ is redirected:
                function.__code__ = code
            record.replacement = None
            record.function = function

        self.on_undo(restore)

    def on_undo(self, action: Callable[[], object]) -> None:
        """Run `action` as the part goes off: after undoing later edits, before earlier ones."""
        self._undo.callback(action)

    def undo(self) -> None:
        self._undo.close()


def _verified(replacement: Callable[..., Any], record: Original, view: View) -> Callable[..., Any]:
    """Return a function that calls `replacement` and PyTorch's code, and compares the results."""

    def both(*args: Any, **kwargs: Any) -> Any:
        result = replacement(*args, **kwargs)
        ours, theirs = view(result), view(record.function(*args, **kwargs))
        if ours != theirs:
            raise VerificationError(f"{record.name}: fastfx gave {ours!r}, PyTorch {theirs!r}")
        return result

    return both


def _restore(cls: type, name: str, value: Any, before: Any) -> None:
    if vars(cls).get(name, _MISSING) is not value:
        return  # Somebody else's patch lies on top, and it is theirs to remove.
    if before is _MISSING:
        delattr(cls, name)
    else:
        setattr(cls, name, before)
