from fastfx.ir.layout cimport Host

# Called on each leaf of an argument; returns the leaf's replacement.
ctypedef object (*Mapping)(Host host, object context, object leaf)
# Called on each node in an argument, repeats included.
ctypedef int (*Visit)(Host host, object context, object node) except -1

cdef object rebuild(Host host, argument, Mapping mapping, context)
cdef object map_nodes(Host host, argument, function)
cdef object map_leaves(Host host, argument, function)
cdef int visit_nodes(Host host, argument, Visit visit, context) except -1
cdef int check_depth(int depth) except -1


cdef inline bint is_scalar(value) noexcept:
    cls = type(value)
    return cls is int or cls is float or cls is bool or cls is str or value is None
