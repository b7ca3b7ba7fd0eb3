cdef object forward_stack_trace()
