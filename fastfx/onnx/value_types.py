"""Tensor types, as a `ValueInfoProto` holds them."""

from __future__ import annotations

from typing import NamedTuple

from fastfx.onnx.wire import Message, field, integer_field

_TYPE = 2  # ValueInfoProto
_TENSOR_TYPE = 1  # TypeProto
_ELEMENT_TYPE, _SHAPE = 1, 2  # TypeProto.Tensor
_DIM = 1  # TensorShapeProto
_DIM_VALUE, _DIM_NAME = 1, 2  # TensorShapeProto.Dimension

Dims = tuple[int | None, ...]


class TensorType(NamedTuple):
    """`dims` is None for an unknown rank, and holds None for a named, missing or negative size."""

    element_type: int
    dims: Dims | None

    @staticmethod
    def read(info: bytes) -> TensorType | None:
        """Return the type that a `ValueInfoProto` declares, if it is a tensor's."""
        tensor = Message(Message(Message(info).string(_TYPE)).string(_TENSOR_TYPE))
        element_type = tensor.integer(_ELEMENT_TYPE, 0)
        if element_type <= 0:
            return None
        if not (shapes := tensor.strings(_SHAPE)):
            return TensorType(element_type, None)
        sizes = (Message(dim).integer(_DIM_VALUE, -1) for dim in Message(shapes[-1]).strings(_DIM))
        return TensorType(element_type, tuple(None if size < 0 else size for size in sizes))

    def encode(self) -> bytes:
        """Return a `ValueInfoProto` that declares this type, without a name."""
        tensor = integer_field(_ELEMENT_TYPE, self.element_type)
        if self.dims is not None:
            tensor += field(_SHAPE, b"".join(field(_DIM, _size(size)) for size in self.dims))
        return field(_TYPE, field(_TENSOR_TYPE, tensor))


def _size(size: int | None) -> bytes:
    return b"" if size is None else integer_field(_DIM_VALUE, size)


def with_sizes(info: bytes, sizes: Dims) -> bytes:
    """Return a tensor's `ValueInfoProto` with some sizes set, and all else kept."""
    value = Message(info)
    kind = Message(value.string(_TYPE))
    tensor = Message(kind.string(_TENSOR_TYPE))
    dims = Message(tensor.string(_SHAPE)).strings(_DIM) or [b""] * len(sizes)
    shape = b"".join(
        field(
            _DIM, dim if size is None else Message(dim).without(_DIM_VALUE, _DIM_NAME) + _size(size)
        )
        for dim, size in zip(dims, sizes, strict=True)
    )
    new_tensor = tensor.without(_SHAPE) + field(_SHAPE, shape)
    new_kind = kind.without(_TENSOR_TYPE) + field(_TENSOR_TYPE, new_tensor)
    return value.without(_TYPE) + field(_TYPE, new_kind)
