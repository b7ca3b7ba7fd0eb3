from fastfx.ir.flow cimport Flow

cdef int replace_inputs(Flow flow, Py_ssize_t user, list stand_ins) except -1
cdef int erase_nodes(graph, list nodes) except -1
