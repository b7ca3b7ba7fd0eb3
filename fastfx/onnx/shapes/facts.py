"""What is known of one value before the model runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fastfx.ir.node import Node
from fastfx.onnx.evaluation.lazy import LazyValue
from fastfx.onnx.kernels.registry import Array
from fastfx.onnx.model.value_types import TensorType
from fastfx.onnx.shapes.sizes import Size, Symbolic, name_of, unknown

#: The elements of a tensor are followed up to this many: the pads of a tensor of the highest rank.
MAX_ELEMENTS = 128

#: float32 holds every whole number up to this, and so every size that a model converts to it.
EXACT_IN_FLOAT = 2**24

# TensorProto.DataType
FLOAT, UINT8, INT32, INT64, BOOL, DOUBLE = 1, 2, 6, 7, 9, 11

Shape: TypeAlias = tuple[Size, ...]


class Unknown(Exception):
    """A shape rule lacks what it needs, or does not cover this form of its operator."""


class Facts:
    """A value's type, shape and contents, as far as they hold for every run that succeeds.

    Attributes:
        element_type: A `TensorProto.DataType`, or 0 if it is unknown or the value is no tensor.
        shape: None if the rank is unknown. A dimension that is unknown is a symbol.
        cause: If the rank is unknown, the node past which it is.
        items: The tensors of a sequence, or the outputs of a node that has several.
        is_small: Whether the tensor is known to have so few elements that they are followed.
        value: How to compute the value, if it is constant.
        symbolic: The elements of a small tensor that is not constant, as numbers and `Symbolic`s.
    """

    __slots__ = ("cause", "element_type", "is_small", "items", "shape", "symbolic", "value")

    def __init__(
        self,
        element_type: int = 0,
        shape: Shape | None = None,
        *,
        cause: Node | None = None,
        items: tuple[Facts, ...] | None = None,
        value: LazyValue | None = None,
    ) -> None:
        self.element_type, self.shape, self.cause = element_type, shape, cause
        self.items, self.value = items, value
        self.symbolic: Array | None = None
        self.is_small = self.is_static and math.prod(shape) <= MAX_ELEMENTS  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Facts({self.element_type}, {self.shape if self.items is None else self.items})"

    def with_value(self, value: LazyValue) -> Facts:
        """Return the same facts for a constant."""
        return Facts(self.element_type, self.shape, cause=self.cause, items=self.items, value=value)

    def tensor_type(self) -> TensorType:
        """Return the type and shape as a file declares them."""
        if self.shape is None:
            return TensorType(self.element_type, None)
        dims = tuple(size if type(size) is int else name_of(size) for size in self.shape)
        return TensorType(self.element_type, dims)

    def without_value(self) -> Facts:
        """Return only the types and shapes."""
        items = self.items and tuple(item.without_value() for item in self.items)
        return Facts(self.element_type, self.shape, cause=self.cause, items=items)

    @property
    def constant(self) -> bool:
        """Whether the value follows from constants and static sizes alone."""
        return self.value is not None

    @property
    def is_plain(self) -> bool:
        """Whether a tensor's type and shape are known, and nothing else."""
        is_typed = self.element_type != 0 and self.shape is not None
        return is_typed and self.value is None and self.symbolic is None

    @property
    def is_static(self) -> bool:
        """Whether the value is a tensor whose every dimension is a known number."""
        return self.shape is not None and Symbolic not in map(type, self.shape)

    @property
    def elements(self) -> Array | None:
        """The contents of a small tensor of numbers: of dtype object if they hold symbols."""
        if self.value is None or not self.is_small:
            return self.symbolic
        array = self.value.get()
        return array if type(array) is np.ndarray and array.dtype != object else None

    def sizes(self) -> list[Size] | None:
        """Return the elements of a small integer tensor as a flat list, if they are followed."""
        elements = self.elements if self.element_type in (INT32, INT64) else None
        return None if elements is None else elements.ravel().tolist()

    def integers(self) -> list[int] | None:
        """Return the elements of a small constant integer tensor as a flat list."""
        return self.sizes() if self.constant else None  # type: ignore[return-value]

    # For shape rules: these raise Unknown where the above return None.

    @property
    def dims(self) -> Shape:
        """The shape."""
        if self.shape is None:
            raise Unknown
        return self.shape

    @property
    def static_dims(self) -> tuple[int, ...]:
        """The shape, which must hold no symbol."""
        return static(self.dims)

    @property
    def listed(self) -> list[Size]:
        """The elements of a small integer tensor, with a new symbol for each that is unknown."""
        if not self.is_small:
            raise Unknown
        known = self.sizes()
        if known is None:
            return [unknown(low=-math.inf) for _ in range(math.prod(self.static_dims))]
        return known


def static(sizes: Sequence[Size]) -> tuple[int, ...]:
    """Return some sizes, or raise Unknown if they hold a symbol."""
    numbers = tuple([size for size in sizes if isinstance(size, int)])
    if len(numbers) < len(sizes):
        raise Unknown
    return numbers
