from typing import Any, final

from fastfx.ir.flow import Flow

@final
class Copier:
    def __new__(cls, flow: Flow, graph: Any) -> Copier: ...
    @property
    def graph(self) -> Any: ...
