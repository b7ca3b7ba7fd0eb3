from collections.abc import Collection
from typing import Any

from fastfx.passes.dialect import ALL as ALL
from fastfx.passes.dialect import Dialect, Effect

def summarize(graph: Any, dialect: Dialect, pure: Collection[Any] = ...) -> Effect: ...
