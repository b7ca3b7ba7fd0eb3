cimport cython
from cpython.unicode cimport PyUnicode_1BYTE_DATA, PyUnicode_GET_LENGTH
from libc.string cimport memcpy


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)


@cython.final
cdef class Text:
    cdef char* data  # UTF-8
    cdef Py_ssize_t size, room

    cdef int reserve(self, Py_ssize_t more) except -1
    cdef int append_encoded(self, piece) except -1
    cdef str take_from(self, Py_ssize_t start)

    cdef inline int append(self, piece) except -1:
        if not (type(piece) is str and PyUnicode_IS_ASCII(piece)):
            return self.append_encoded(piece)
        return self.append_bytes(<char*>PyUnicode_1BYTE_DATA(piece), PyUnicode_GET_LENGTH(piece))

    cdef inline int append_bytes(self, const char* start, Py_ssize_t count) except -1:
        if self.size + count > self.room:
            self.reserve(count)
        memcpy(self.data + self.size, start, count)
        self.size += count
        return 0
