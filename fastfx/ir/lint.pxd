from fastfx.ir.layout cimport GraphState

cdef int lint(GraphState state, module_type) except -1
