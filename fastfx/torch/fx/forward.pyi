from collections.abc import Callable
from types import CodeType
from typing import Any, final

@final
class PendingForward:
    __closure__: Any
    __code__: CodeType
    __defaults__: Any
    __globals__: dict[str, Any]
    __kwdefaults__: Any
    __name__: str
    __qualname__: str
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
