"""The shape rules, one kind of operator a module. Importing this package registers them all."""

from fastfx.onnx.shapes.operators import (
    contrib,
    elementwise,
    indexing,
    movement,
    products,
    reshaping,
    sequences,
    windows,
)

__all__ = [
    "contrib",
    "elementwise",
    "indexing",
    "movement",
    "products",
    "reshaping",
    "sequences",
    "windows",
]
