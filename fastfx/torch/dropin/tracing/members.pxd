cdef object parameter_name(object root, object tensor)
cdef object buffer_name(object root, object tensor)
