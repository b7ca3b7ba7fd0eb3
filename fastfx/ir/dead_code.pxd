from fastfx.ir.layout cimport GraphState

cdef bint remove_unused(GraphState state, is_impure, bint ask_all, bint direct) except -1
