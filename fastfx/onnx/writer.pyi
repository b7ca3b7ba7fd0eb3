from collections import defaultdict
from typing import final

from fastfx.onnx.external import DataLayout
from fastfx.onnx.model import Model
from fastfx.onnx.pieces import Piece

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
