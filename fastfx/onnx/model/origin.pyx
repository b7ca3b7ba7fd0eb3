"""What the file says of a node, beyond its operator and inputs."""

cimport cython


@cython.final
cdef class Origin:
    """Where a node is written, and under which names. Each node of a `Model` has one.

    Attributes:
        name: Its value's name, or none if it has several `outputs` instead.
        rest: The node's own name, its metadata and any unknown fields, as they were written.
        is_new: Whether the names were made up by a `Builder`, and are not the file's.
    """


cdef Origin new_origin(scope, bytes name, bytes rest, outputs):
    cdef Origin origin = Origin.__new__(Origin)
    origin.scope, origin.name, origin.rest, origin.outputs = scope, name, rest, outputs
    return origin
