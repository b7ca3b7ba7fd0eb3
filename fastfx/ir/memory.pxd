from cpython.object cimport PyObject


cdef extern from *:
    """
    #if defined(__GNUC__)
    /* Without the asm, gcc takes a function of prefetches for one that does nothing. */
    #define fastfx_prefetch(address) ({ __builtin_prefetch(address); __asm__ volatile(""); })
    #else
    #define fastfx_prefetch(address) ((void)0)
    #endif
    """
    # Any address is safe to ask for, NULL included.
    void prefetch "fastfx_prefetch"(void* address) noexcept


cdef enum:
    CACHE_LINE = 64
    LOOKAHEAD = 1024  # bytes


cdef void* resized(void* block, size_t size) except NULL
cdef bint begin_bulk() except -1
cdef int end_bulk(bint began) except -1


cdef inline void prefetch_lines(void* start, int count) noexcept:
    cdef int i
    for i in range(count):
        prefetch(<char*>start + i * CACHE_LINE)


cdef inline void prefetch_successors(PyObject* latest) noexcept:
    """Prefetch the objects that will be allocated next, which Python mostly puts side by side."""
    prefetch_lines(<char*>latest + LOOKAHEAD, 4)
