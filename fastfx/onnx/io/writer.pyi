from collections import defaultdict
from typing import final

from fastfx.onnx.io.external import DataLayout
from fastfx.onnx.model.model import Model
from fastfx.onnx.proto.pieces import Piece

SMALL: int

@final
class Encoding:
    def __new__(cls, model: Model, layout: DataLayout | None) -> Encoding: ...
    @property
    def pieces(self) -> list[Piece]: ...
    @property
    def counts(self) -> defaultdict[str, int]: ...
    @property
    def initializers(self) -> int: ...
    @property
    def initializer_bytes(self) -> int: ...
