from fastfx.analysis.users cimport Users


cdef int[::1] merge_along_edges(Users users, const unsigned char[::1] supported)
