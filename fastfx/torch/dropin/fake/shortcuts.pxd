cdef tuple shortcut_for(entry)
cdef bint can_record(func) except -1
cdef object record(entry, handler, tuple call, base)
cdef object count_hits(Py_ssize_t hits, result, info)
cdef void note_miss() noexcept
