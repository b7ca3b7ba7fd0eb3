"""Attribute names for stored constants."""

from __future__ import annotations

import itertools
from collections.abc import Callable


def unused_names(prefix: str, count: int, is_taken: Callable[[str], bool]) -> list[str]:
    """Return the first `count` free names that are `prefix` and a number."""
    names = (f"{prefix}{number}" for number in itertools.count())
    return list(itertools.islice(itertools.filterfalse(is_taken, names), count))
