from collections.abc import Callable, Sequence
from typing import Any, final

@final
class Executor:
    def __new__(
        cls,
        graph: Any,
        constants: Sequence[str] = (),
        function: Callable[[str, Any], Callable[..., Any]] | None = None,
    ) -> Executor: ...
    def run(
        self,
        root: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        values: Sequence[Any] = ...,
    ) -> Any: ...
    def run_flat(self, root: Any, inputs: Sequence[Any], values: Sequence[Any] = ...) -> Any: ...
