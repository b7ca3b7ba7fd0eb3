from collections.abc import Collection
from typing import Any

from fastfx.analysis.dialect import Dialect

def eliminate_dead_code(
    subject: Any, *, pure: Collection[Any] = ..., dialect: Dialect | None = None
) -> int: ...
