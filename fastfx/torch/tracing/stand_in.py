"""What takes the place of a global while code is traced."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class StandIn:
    """Passes for `original`, but in the thread that made it, calls go to `handle`.

    A `refuse` function is called first, also when that thread reads an attribute.
    """

    def __init__(
        self, original: Any, handle: Callable[..., Any], refuse: Callable[[], None] | None = None
    ) -> None:
        self.original, self._handle, self._refuse = original, handle, refuse
        self._thread = threading.get_ident()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._handle if self._is_traced_use() else self.original)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        self._is_traced_use()
        return getattr(self.original, name)

    def _is_traced_use(self) -> bool:
        is_traced = threading.get_ident() == self._thread
        if is_traced and self._refuse is not None:
            self._refuse()
        return is_traced


def original_of(value: Any) -> Any:
    return value.original if type(value) is StandIn else value
