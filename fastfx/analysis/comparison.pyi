from typing import Any, final

from fastfx.ir.flow import Flow

@final
class Numbers:
    def __new__(cls, flow: Flow) -> Numbers: ...
    def matches(self, graph: Any) -> bool: ...

__pyx_capi__: dict[str, object]
