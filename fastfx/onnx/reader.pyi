from collections.abc import Callable

from fastfx.onnx.model import Model
from fastfx.onnx.tensor import Tensor
from fastfx.onnx.wire import Source, Span

MAX_NESTING: int

def read_model(
    source: Source, locate: Callable[[Tensor, list[bytes]], Span] | None
) -> tuple[Model, bool]: ...
