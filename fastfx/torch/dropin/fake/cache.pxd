cdef object answer_directly(func, tuple args, dict kwargs)
