"""What the file said of a node, beyond its operator and inputs."""

cimport cython


@cython.final
cdef class Origin:
    """The reader makes one for each node.

    Attributes:
        name: Its value's name, or none if it has several `outputs` instead.
        rest: The node's own name, its metadata and any unknown fields, as they were written.
    """


cdef Origin new_origin(scope, bytes name, bytes rest, outputs):
    cdef Origin origin = Origin.__new__(Origin)
    origin.scope, origin.name, origin.rest, origin.outputs = scope, name, rest, outputs
    return origin
