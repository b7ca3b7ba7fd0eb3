"""Keeping folds until the weights that they came from change."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar

# After this many folds in a row that served one call each, folding pauses for longer and longer.
_PATIENCE = 8
_LONGEST_PAUSE = 1024


class _Checkable(Protocol):
    @property
    def is_current(self) -> Callable[..., bool]: ...


Entry = TypeVar("Entry", bound=_Checkable)


class FoldCache(Generic[Entry]):
    """Folds by key, each kept while its `is_current(*args)` holds. `make(key, *args)` makes one.

    With a `capacity`, the folds are variants of one model, and a new key pushes out the oldest.
    There is no lock for a fork to inherit: threads that miss together each make a fold.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, Entry] = {}
        self._unused: set[Hashable] = set()
        self._waste = _Backoff(free=_PATIENCE)
        self._evictions = _Backoff(free=0)

    def peek(self, key: Hashable) -> Entry | None:
        """Return the fold under a key without checking it."""
        return self._entries.get(key)

    def current(self, key: Hashable, make: Callable[..., Entry], *args: Any) -> Entry:
        """Return an up-to-date fold."""
        return self._find(key, args) or self._store(key, make(key, *args))

    def for_call(self, key: Hashable, make: Callable[..., Entry], *args: Any) -> Entry | None:
        """Return an up-to-date fold, or None while folds are dropped too fast to pay."""
        if (entry := self._find(key, args)) is not None:
            if self._unused:
                self._unused.discard(key)
                self._waste.reset()
            return entry
        if self._waste.is_waiting():
            return None
        if self._capacity is not None and len(self._entries) >= self._capacity:
            if self._evictions.is_waiting():
                return None
            self._evictions.count()
        self._unused.add(key)
        return self._store(key, make(key, *args))

    def discard(self, key: Hashable) -> None:
        """Drop the fold under a key, if there is one."""
        if self._entries.pop(key, None) is not None and key in self._unused:
            self._unused.discard(key)
            self._waste.count()

    def clear(self) -> None:
        """Drop all folds."""
        self._entries.clear()
        self._unused.clear()

    def _find(self, key: Hashable, args: tuple[Any, ...]) -> Entry | None:
        """Return a fold that is up to date. Those that are not go before the next is made."""
        entry = self._entries.get(key)
        if entry is None or entry.is_current(*args):
            return entry
        self.discard(key)
        if self._capacity is not None:
            for other, entry in self._entries.copy().items():
                if not entry.is_current(*args):
                    self.discard(other)
        return None

    def _store(self, key: Hashable, entry: Entry) -> Entry:
        self._entries[key] = entry
        if self._capacity is not None:
            for oldest in list(self._entries)[: -self._capacity]:
                self.discard(oldest)
        return entry


class _Backoff:
    """Waits for twice as many calls after each event, once the first `free` have happened."""

    def __init__(self, free: int) -> None:
        self._free = free
        self._events = self._wait = 0

    def count(self) -> None:
        self._events += 1
        self._wait = min(2 ** min(self._events, 32) >> self._free, _LONGEST_PAUSE)

    def reset(self) -> None:
        self._events = self._wait = 0

    def is_waiting(self) -> bool:
        """Tell whether this call still has to wait, and count it."""
        self._wait -= (waits := self._wait > 0)
        return waits
