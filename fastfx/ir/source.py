"""Generated source, and the hooks that frame it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Transformer = Callable[[list[str]], list[str]]


@dataclass
class PythonCode:
    """`exec(src, globals)` defines the graph's function."""

    src: str
    globals: dict[str, Any]
    _lineno_map: dict[int, int | None] | None
    _prologue_start: int = 0


class CodeGen:
    """Writes a function's first and last lines. Subclass it to change how a graph is called.

    A graph takes one of torch.fx's code generators in its place.
    """

    _body_transformer: Transformer | None = None
    _func_name = "forward"

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str) -> str:
        parameters = free_vars if free_vars[:1] == ["self"] else ["self", *free_vars]
        return f"def {self._func_name}({', '.join(parameters)}){maybe_return_annotation}:"

    def generate_output(self, output_args: Any, *, repr_fn: Callable[[Any], str] = repr) -> str:
        return f"return {repr_fn(output_args)}"

    def process_inputs(self, *args: Any) -> Any:
        """Turn a call's arguments into the values of the placeholders."""
        return args

    def process_outputs(self, outputs: Any) -> Any:
        """Turn the value of the output node into the call's result."""
        return outputs

    def additional_globals(self) -> list[tuple[str, Any]]:
        return []
