"""A large graph waits for memory: prefetching, large pages, and less work for the collector."""

cimport cython
from cpython.mem cimport PyMem_Realloc

import gc


cdef extern from *:
    """
    #if defined(__linux__)
    #include <sys/mman.h>
    static void fastfx_prefer_large_pages(char* start, size_t size) {
        size_t lead = (size_t)start % (size_t)getpagesize();
        madvise(start - lead, size + lead, MADV_HUGEPAGE);  /* only advice, so it may fail */
    }
    #else
    #define fastfx_prefer_large_pages(start, size) ((void)0)
    #endif
    """
    void prefer_large_pages "fastfx_prefer_large_pages"(char* start, size_t size) noexcept


cdef enum:
    LARGE_BLOCK = 4 << 20

cdef object NEVER = 2**31 - 1
cdef object usual_threshold = None


cdef void* resized(void* block, size_t size) except NULL:
    """Resize a block of memory, which may be NULL.

    The caller owns the result, for `PyMem_Free`; on failure it still owns `block`.
    """
    block = PyMem_Realloc(block, size)
    if block == NULL:
        raise MemoryError
    if size >= LARGE_BLOCK:
        prefer_large_pages(<char*>block, size)
    return block


cdef bint begin_bulk() except -1:
    """Put off all but the youngest collections. Pass the result to `end_bulk`, in a `finally`.

    Those walk new objects while they are in the cache. Older ones would fetch them again and again.
    """
    global usual_threshold
    young, middle, _ = gc.get_threshold()
    if middle == NEVER:
        return False
    usual_threshold = middle
    gc.set_threshold(young, NEVER)
    return True


cdef int end_bulk(bint began) except -1:
    if began:
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, usual_threshold if middle == NEVER else middle)
    return 0


@cython.final
cdef class Bulk:
    """A context manager that does as `begin_bulk` and `end_bulk`, for Python code."""

    cdef bint began

    def __enter__(self):
        self.began = begin_bulk()

    def __exit__(self, *exception):
        end_bulk(self.began)
