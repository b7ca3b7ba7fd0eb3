from collections.abc import Sequence
from typing import Any, final

@final
class Executor:
    """A snapshot of a graph of any host that runs it with no generated code.

    A get_attr whose target is constants[i] takes values[i] of each run; other attributes and
    modules are looked up on `root` in each run. The graph's pytree code generator is honoured.
    """

    def __init__(self, graph: Any, constants: Sequence[str] = ()) -> None: ...
    def run(
        self,
        root: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        values: Sequence[Any] = (),
    ) -> Any: ...
    def run_flat(self, root: Any, inputs: Sequence[Any], values: Sequence[Any] = ()) -> Any:
        """Run with one input for each placeholder, and return the output node's own value."""
