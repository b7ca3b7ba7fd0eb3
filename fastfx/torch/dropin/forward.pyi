from collections.abc import Callable
from types import CodeType
from typing import Any, final

@final
class PendingForward:
    def __new__(
        cls,
        owner: type,
        source: str,
        filename: str,
        scope: dict[str, Any],
        prepare: Callable[[CodeType], object] | None,
    ) -> PendingForward: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Callable[..., Any]: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
