"""Tensor types, as a `ValueInfoProto` holds them."""

from __future__ import annotations

from typing import NamedTuple

from fastfx.onnx.proto.wire import Message, field, integer_field

_TYPE = 2  # ValueInfoProto
_TENSOR_TYPE = 1  # TypeProto
_ELEMENT_TYPE, _SHAPE = 1, 2  # TypeProto.Tensor
_DIM = 1  # TensorShapeProto
_DIM_VALUE, _DIM_NAME = 1, 2  # TensorShapeProto.Dimension

#: Each dimension is a size, a name, or None if it is missing or negative.
Dims = tuple[int | str | None, ...]


class TensorType(NamedTuple):
    """An element type and dimensions. `dims` is None for an unknown rank."""

    element_type: int
    dims: Dims | None

    @staticmethod
    def read(info: bytes) -> TensorType | None:
        """Return the type that a `ValueInfoProto` declares, if it is a tensor's."""
        tensor = _tensor_type(info)
        element_type = tensor.integer(_ELEMENT_TYPE, 0)
        if element_type <= 0:
            return None
        if not (shapes := tensor.strings(_SHAPE)):
            return TensorType(element_type, None)
        return TensorType(element_type, tuple(map(_read_dim, Message(shapes[-1]).strings(_DIM))))

    def encode(self) -> bytes:
        """Return a `ValueInfoProto` that declares this type, without a name."""
        tensor = integer_field(_ELEMENT_TYPE, self.element_type)
        if self.dims is not None:
            tensor += field(_SHAPE, b"".join(field(_DIM, _encode_dim(dim)) for dim in self.dims))
        return field(_TYPE, field(_TENSOR_TYPE, tensor))


def _tensor_type(info: bytes) -> Message:
    return Message(Message(Message(info).string(_TYPE)).string(_TENSOR_TYPE))


def _read_dim(encoded: bytes) -> int | str | None:
    dim = Message(encoded)
    size = dim.integer(_DIM_VALUE, -1)
    if size >= 0:
        return size
    # Exporters write "?", "None" or "-1" for any open size, so these do not stand for one size.
    name = dim.string(_DIM_NAME).decode(errors="surrogateescape")
    return name if name != "None" and any(map(str.isalpha, name)) else None


def _encode_dim(dim: int | str | None) -> bytes:
    if isinstance(dim, str):
        return field(_DIM_NAME, dim.encode(errors="surrogateescape"))
    return b"" if dim is None else integer_field(_DIM_VALUE, dim)


def contradicts(info: bytes, known: TensorType) -> bool:
    """Tell whether a `ValueInfoProto` has another rank or size. To the checker, -1 is a size."""
    shapes = _tensor_type(info).strings(_SHAPE)
    if not shapes or known.dims is None:
        return False
    sizes = [Message(dim).integer(_DIM_VALUE) for dim in Message(shapes[-1]).strings(_DIM)]
    return len(sizes) != len(known.dims) or any(
        isinstance(dim, int) and size not in (None, dim)
        for size, dim in zip(sizes, known.dims, strict=True)
    )


def with_type(info: bytes, declared: TensorType) -> bytes:
    """Return a `ValueInfoProto` with another type."""
    return Message(info).without(_TYPE) + declared.encode()


def with_dims(info: bytes, dims: Dims) -> bytes:
    """Return a tensor's `ValueInfoProto` with the dimensions that are not None set."""
    value = Message(info)
    kind = Message(value.string(_TYPE))
    tensor = Message(kind.string(_TENSOR_TYPE))
    before = Message(tensor.string(_SHAPE)).strings(_DIM) or [b""] * len(dims)
    after = (
        old if new is None else Message(old).without(_DIM_VALUE, _DIM_NAME) + _encode_dim(new)
        for old, new in zip(before, dims, strict=True)
    )
    new_tensor = tensor.without(_SHAPE) + field(_SHAPE, b"".join(field(_DIM, d) for d in after))
    new_kind = kind.without(_TENSOR_TYPE) + field(_TENSOR_TYPE, new_tensor)
    return value.without(_TYPE) + field(_TYPE, new_kind)
