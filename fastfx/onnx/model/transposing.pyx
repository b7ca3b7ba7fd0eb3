"""Copy a transposed matrix, as the weight of each linear layer is once it has been folded."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint16_t, uint32_t
from libc.string cimport memcpy

import numpy as np

ctypedef fused element:
    uint16_t
    uint32_t

cdef enum:
    TILE = 16


def contiguous(array):
    """Do as `np.ascontiguousarray`, and about twice as fast for a transposed matrix."""
    cdef Py_buffer source
    size = array.itemsize
    is_transposed = array.ndim == 2 and array.strides[0] == size < array.strides[1]
    if not is_transposed or size not in (2, 4) or array.dtype.hasobject:
        return np.ascontiguousarray(array)
    cdef bytes copy = PyBytes_FromStringAndSize(NULL, array.nbytes)
    cdef char* target = PyBytes_AS_STRING(copy)
    PyObject_GetBuffer(array.view(f"u{size}"), &source, PyBUF_STRIDES)
    with nogil:
        if source.itemsize == 2:
            copy_tiles(&source, <uint16_t*>target)
        else:
            copy_tiles(&source, <uint32_t*>target)
    PyBuffer_Release(&source)
    return np.ndarray(array.shape, array.dtype, copy)


cdef void copy_tiles(const Py_buffer* source, element* target) noexcept nogil:
    """Copy by square tiles, so that each line of the cache is used up before it goes."""
    cdef Py_ssize_t rows = source.shape[0], columns = source.shape[1], step = source.strides[1]
    cdef Py_ssize_t top, left = 0, height, width
    cdef const char* corner
    while left < columns:
        top, width = 0, min(TILE, columns - left)
        while top < rows:
            height = min(TILE, rows - top)
            corner = <const char*>source.buf + left * step + top * sizeof(element)
            if height == width == TILE:  # With constant sizes, the compiler unrolls the loops.
                copy_tile(corner, step, target + top * columns + left, columns, TILE, TILE)
            else:
                copy_tile(corner, step, target + top * columns + left, columns, height, width)
            top += TILE
        left += TILE


cdef inline void copy_tile(
    const char* source, Py_ssize_t step, element* target, Py_ssize_t columns,
    Py_ssize_t height, Py_ssize_t width,
) noexcept nogil:
    cdef element tile[TILE][TILE]
    cdef Py_ssize_t row, column
    for column in range(width):
        memcpy(tile[column], source + column * step, height * sizeof(element))
    for row in range(height):
        for column in range(width):
            target[row * columns + column] = tile[column][row]
