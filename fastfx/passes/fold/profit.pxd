from fastfx.passes.fold.frontier cimport Frontier


cdef bint decline_unprofitable(Frontier frontier) except -1
