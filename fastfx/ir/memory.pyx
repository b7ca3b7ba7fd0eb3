"""A large graph waits for memory more than it computes: prefetching, and a cheaper collector."""

import gc

cdef object NEVER = 2**31 - 1
cdef object usual_threshold = None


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
