from collections.abc import Callable, Collection

from fastfx.onnx.model.model import Model
from fastfx.onnx.model.tensor import StoredTensor
from fastfx.onnx.proto.wire import Source, Span

MAX_NESTING: int

def read_model(
    source: Source,
    locate: Callable[[StoredTensor, list[bytes]], Span] | None,
    keep: Collection[str] = (),
    constant_initializers: bool = False,
) -> tuple[Model, bool]: ...
