"""A stored tensor: its type and shape, and where its data lies. The data is read on demand."""

cimport cython

from fastfx.onnx.proto cimport fields as F
from fastfx.onnx.proto.wire cimport (
    VARINT, Cursor, Remainder, field, integer_field, nest, total_size
)

import numpy as np

from fastfx.onnx.kernels import Declined, dtypes
from fastfx.onnx.proto.pieces import join
from fastfx.onnx.proto.wire import Message

cdef enum:
    EXTERNAL = 1  # TensorProto.DataLocation

# The fields that hold a tensor's values when it has no raw data.
cdef enum:
    FLOAT_DATA = 4
    INT32_DATA = 5
    STRING_DATA = 6
    INT64_DATA = 7
    DOUBLE_DATA = 10
    UINT64_DATA = 11

cdef dict TYPED_FIELDS = {
    "float32": FLOAT_DATA,
    "complex64": FLOAT_DATA,
    "float64": DOUBLE_DATA,
    "complex128": DOUBLE_DATA,
    "int64": INT64_DATA,
    "uint32": UINT64_DATA,
    "uint64": UINT64_DATA,
    "object": STRING_DATA,
}

cdef object ndarray = np.ndarray, to_numpy = dtypes.to_numpy, to_onnx = dtypes.to_onnx


@cython.final
cdef class StoredTensor:
    """A `TensorProto`. `raw` is its raw data as a piece, or None if typed fields hold it.

    `external` says that the data belongs in a file beside the model.
    """

    def __cinit__(self):
        self.name, self.dims, self.rest = b"", (), []

    @staticmethod
    def of(array, stored=None, bint external=False):
        """Make a tensor from an array, whose bytes may be `stored` elsewhere, as a piece."""
        cdef StoredTensor tensor = StoredTensor.__new__(StoredTensor)
        dtype = array.dtype
        tensor.element_type, tensor.dims, tensor.external = to_onnx(dtype), array.shape, external
        if dtype.hasobject:
            tensor.rest = [b"".join([field(STRING_DATA, item) for item in array.flat])]
        else:
            tensor.raw = array.tobytes() if stored is None else stored
        return tensor

    @property
    def nbytes(self):
        """The room that the data takes in a file."""
        return total_size(self.rest) if self.raw is None else len(self.raw)

    def array(self):
        """Read the values, or raise Declined."""
        dtype = to_numpy(self.element_type)
        if dtype is None:
            raise Declined(f"element type {self.element_type} is not evaluated")
        if self.unloaded:
            raise Declined("its external data is not loaded")
        data = self.raw
        if data is None or dtype.hasobject:
            data = self.typed_values(dtype)
        count = 1
        for dim in self.dims:
            if dim < 0:
                raise Declined("a stored tensor has a negative dimension")
            count *= dim
        if len(data) != (count if dtype.hasobject else count * dtype.itemsize):
            raise Declined("a stored tensor's data does not match its shape")
        if dtype.hasobject:
            return np.array(data, object).reshape(self.dims)
        return ndarray(self.dims, dtype, data if type(data) is bytes else data.read())

    cdef object typed_values(self, dtype):
        """Return the typed field as a list of strings, or as the bytes of an array."""
        message = Message(join(self.rest))
        number = TYPED_FIELDS.get(dtype.name, INT32_DATA)
        if number == STRING_DATA:
            return message.strings(number)
        if number in (FLOAT_DATA, DOUBLE_DATA):
            return message.floats(number)
        # The narrow floats are stored as their bit patterns, so one conversion serves all.
        integers = np.frombuffer(message.integers(number), np.int64)
        return integers.astype(bool if dtype.kind == "b" else f"u{dtype.itemsize}").tobytes()

    cpdef list encode(self, bytes name, bytes reference):
        """Return the pieces of the message. A `reference` to external data replaces the data."""
        cdef list pieces = [integer_field(F.TENSOR_DIMS, dim) for dim in self.dims]
        pieces.append(integer_field(F.TENSOR_TYPE, self.element_type))
        if name:
            pieces.append(field(F.TENSOR_NAME, name))
        if reference is not None:
            pieces.append(reference)
        elif self.raw is not None:
            pieces.extend(nest(F.TENSOR_RAW, [self.raw]))
        pieces.extend(self.rest)
        return pieces


cdef StoredTensor read_tensor(Cursor fields, locate):
    """Index a `TensorProto`. `locate(tensor, entries)` finds external data as a Span.

    Without `locate`, a reference to external data is kept as it is.
    """
    cdef StoredTensor tensor = StoredTensor.__new__(StoredTensor)
    cdef Remainder rest = Remainder.__new__(Remainder)
    cdef list dims = [], entries = []
    while fields.advance():
        if fields.number == F.TENSOR_DIMS:
            fields.append_integers(dims)
        elif fields.number == F.TENSOR_TYPE and fields.kind == VARINT:
            tensor.element_type = <int>fields.value
        elif fields.holds(F.TENSOR_NAME):
            tensor.name = fields.content()
        elif fields.holds(F.TENSOR_RAW):
            tensor.raw = fields.source.take(fields.payload, fields.end)
        elif fields.number == F.TENSOR_LOCATION and fields.kind == VARINT:
            tensor.external = fields.value == EXTERNAL
        elif fields.holds(F.TENSOR_EXTERNAL):
            entries.append(fields.content())
        else:
            rest.add(fields)
    tensor.dims, tensor.rest = tuple(dims), rest.finish()
    if tensor.external and locate is None:
        tensor.rest.append(external_reference(entries))
        tensor.raw, tensor.unloaded = None, True
    elif tensor.external:
        tensor.raw = locate(tensor, entries)
    return tensor


def external_reference(list entries not None):
    """Encode the fields that send a reader to a tensor's external data."""
    listed = b"".join([field(F.TENSOR_EXTERNAL, entry) for entry in entries])
    return listed + integer_field(F.TENSOR_LOCATION, EXTERNAL)
