"""Keeping Dynamo from restoring random generators, which would repeat other threads' draws."""

from __future__ import annotations

import random
import threading
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch._dynamo.convert_frame import CatchErrorsWrapper


def without_rewinding(module: Any) -> AbstractContextManager[Any]:
    """Make this thread's calls of a torch module's `set_rng_state` do nothing."""
    usual, thread = module.set_rng_state, threading.get_ident()

    def set_rng_state(*args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != thread:
            usual(*args, **kwargs)

    return mock.patch.object(module, "set_rng_state", set_rng_state)


class CallbackKeepingDraws(CatchErrorsWrapper):
    """A frame callback after which Python's `random` is not rewound.

    Dynamo's C++ calls `random.setstate` as soon as a callback ends, so no `with` block covers it.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _setstate.skip_next_call()


class _SkippingSetState:
    """Takes the place of `random.setstate` for as long as some thread has a call to skip."""

    def __init__(self) -> None:
        self._lock, self._usual = threading.Lock(), random.setstate
        self._threads: set[int] = set()

    def skip_next_call(self) -> None:
        with self._lock:
            self._threads.add(threading.get_ident())
            if random.setstate is not self:
                self._usual, random.setstate = random.setstate, self

    def __call__(self, state: Any) -> None:
        if threading.get_ident() not in self._threads:
            return self._usual(state)
        with self._lock:
            self._threads.remove(threading.get_ident())
            if not self._threads:
                random.setstate = self._usual


_setstate = _SkippingSetState()
