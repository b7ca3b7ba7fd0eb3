"""ONNX element types and the NumPy dtypes that hold them.

Strings are object arrays of ``bytes``. The 8-bit and narrower floats and the packed integers have
no entry: they hold quantized weights, which stay as they are.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fastfx.errors import MissingExtraError

DType = np.dtype[Any]

BFLOAT16 = 16

_NUMPY_DTYPES: dict[int, DType] = {
    1: np.dtype("float32"),
    2: np.dtype("uint8"),
    3: np.dtype("int8"),
    4: np.dtype("uint16"),
    5: np.dtype("int16"),
    6: np.dtype("int32"),
    7: np.dtype("int64"),
    8: np.dtype("object"),
    9: np.dtype("bool"),
    10: np.dtype("float16"),
    11: np.dtype("float64"),
    12: np.dtype("uint32"),
    13: np.dtype("uint64"),
    14: np.dtype("complex64"),
    15: np.dtype("complex128"),
}
_ELEMENT_TYPES = {dtype: element_type for element_type, dtype in _NUMPY_DTYPES.items()}


def to_numpy(element_type: int) -> DType | None:
    """Return the dtype for a ``TensorProto.DataType`` number, or None if kernels lack it."""
    if element_type == BFLOAT16:
        try:
            import ml_dtypes
        except ModuleNotFoundError:
            raise MissingExtraError("bfloat16 needs the onnx extra: run pip install onnx") from None
        return np.dtype(ml_dtypes.bfloat16)
    return _NUMPY_DTYPES.get(element_type)


def to_onnx(dtype: DType) -> int:
    """Return the ``TensorProto.DataType`` number for a dtype that `to_numpy` gives."""
    return BFLOAT16 if is_bfloat16(dtype) else _ELEMENT_TYPES[dtype]


def is_bfloat16(dtype: DType) -> bool:
    """Tell bfloat16 without importing the package that defines it."""
    return dtype.type.__name__ == "bfloat16"
