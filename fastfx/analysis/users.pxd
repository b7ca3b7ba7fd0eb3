cimport cython

from fastfx.ir.flow cimport Flow

cdef int[::1] integers(Py_ssize_t count, int value)


@cython.final
cdef class Users:
    cdef readonly Flow flow
    cdef readonly list nodes
    # Whether every user is in the graph, and whether each also comes after what it uses.
    cdef readonly bint closed
    cdef readonly bint ordered

    cdef int count
    # The users of node i are user[first[i]:first[i + 1]]. An index into `user` names an edge.
    cdef int[::1] first
    cdef int[::1] user

    cdef object read_users(self, node)
