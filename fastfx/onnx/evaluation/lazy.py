"""Constants that are computed only if shape inference comes to need them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

# A larger result is computed again if it is needed again, so that weights do not pile up.
_BYTES_KEPT = 4096


class LazyValue:
    """A function, and the lazy values that are its arguments. None stands for an omitted one."""

    __slots__ = ("_function", "_inputs", "_result")

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[LazyValue | None] = ()
    ) -> None:
        self._function: Callable[..., Any] | None = function  # None once the result is kept
        self._inputs = inputs
        self._result: Any = None

    def get(self) -> Any:
        """Return the value, or None if it, or something that it needs, cannot be computed."""
        if self._function is None:
            return self._result
        large: dict[LazyValue | None, Any] = {None: None}
        pending = [self]  # A stack, since a chain may be far deeper than Python's recursion.
        while pending:
            top = pending[-1]
            missing = [x for x in top._inputs if x and x._function and x not in large]
            if missing:
                pending += missing
            elif pending.pop()._function and top not in large:
                top._compute(large)
        return large.get(self, self._result)

    def _compute(self, large: dict[LazyValue | None, Any]) -> None:
        assert self._function is not None
        result = None
        if all(x is None or x in large or x._result is not None for x in self._inputs):
            with suppress(Exception):  # The fold meets the same error, and reports it.
                result = self._function(*[large.get(x, x and x._result) for x in self._inputs])
        if bytes_of(result) > _BYTES_KEPT:
            large[self] = result
        else:
            self._function, self._inputs, self._result = None, (), result


def bytes_of(value: Any) -> int:
    """Return the size of a value, of a tuple of them, or 0 for an omitted one."""
    if type(value) is tuple:
        return sum(map(bytes_of, value))
    return 0 if value is None else int(value.nbytes)
