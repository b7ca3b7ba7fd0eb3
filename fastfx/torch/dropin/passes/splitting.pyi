from collections.abc import Callable, Iterable
from typing import Any, final

from fastfx.ir.flow import Flow

@final
class Piece:
    def __new__(cls, name: str) -> Piece: ...
    @property
    def name(self) -> str: ...
    @property
    def inputs(self) -> dict[Any, None]: ...
    @property
    def outputs(self) -> dict[Any, None]: ...

@final
class Cut:
    def __new__(cls, flow: Flow, owners: list[Piece | None]) -> Cut: ...
    def connect(
        self,
        unconnected: set[Any],
        sources_of: Callable[[Any], Iterable[Any]],
        companions_of: Callable[[Any], Iterable[Any]],
    ) -> None: ...
    def copy(
        self,
        piece: Piece,
        graph: Any,
        given: dict[Any, Any],
        keep_names: bool,
        wanted: Iterable[Any],
    ) -> tuple[Any, ...]: ...

def flat_name(path: str) -> str: ...
def dependency_order(pieces: Iterable[Piece]) -> list[Piece]: ...
