from collections.abc import Collection
from typing import Any

from fastfx.analysis.dialect import ALL as ALL
from fastfx.analysis.dialect import Dialect, Effect

def summarize(graph: Any, dialect: Dialect, pure: Collection[Any] = ...) -> Effect: ...
