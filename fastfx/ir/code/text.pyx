"""A long text that is written in many small pieces."""

cimport cython
from cpython.mem cimport PyMem_Free

from fastfx.ir.memory cimport resized


@cython.final
cdef class Text:
    """Unlike a list to be joined, it reads each piece once, while that is in the cache."""

    def __cinit__(self):
        self.reserve(128)

    def __dealloc__(self):
        PyMem_Free(self.data)

    cdef int reserve(self, Py_ssize_t more) except -1:
        cdef Py_ssize_t room = 2 * (self.size + more)
        self.data = <char*>resized(self.data, room)
        self.room = room
        return 0

    cdef int append_encoded(self, piece) except -1:
        cdef bytes encoded = str.encode(piece, "utf-8", "surrogatepass")
        return self.append_bytes(encoded, len(encoded))

    cdef str take_from(self, Py_ssize_t start):
        """Remove and return what was appended since `size` was `start`."""
        cdef Py_ssize_t end = self.size
        self.size = min(start, end)
        return self.data[self.size:end].decode("utf-8", "surrogatepass")
