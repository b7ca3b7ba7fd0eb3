cimport cython


cdef enum:
    NOWHERE = 0  # the place of `ANY`, in which nothing is ever bound


cdef enum StepKind:
    LITERAL, PARAMETER, SEQUENCE, CALL, EITHER


@cython.final
cdef class Step:
    cdef StepKind kind
    cdef object value  # a literal, or the key of a call's operator
    cdef str name  # of a parameter or an operator, for messages
    cdef bint is_optional, is_constant
    cdef list parts  # a sequence's items, a call's positional arguments, or the options
    cdef dict keywords
    # Places in a match's bindings, or -1: for itself, for `*rest`, for `**others`, for its label.
    cdef Py_ssize_t place, rest, others, label


@cython.final
cdef class Plan:
    cdef object rule
    cdef str name
    cdef list results
    # For each result after the first: pairs of a place that it shares with earlier results, and
    # the number of calls from there up to the result.
    cdef list routes
    cdef set root_keys
    cdef set input_keys  # In any match, an input of the root has one of these. None if unknown.
    cdef dict places  # by name, and by term for calls
    cdef dict steps  # by term

    cdef Step compile(self, term, language)
    cdef int compile_items(self, Step step, items, language) except -1
    cdef Py_ssize_t place_of(self, key) except -1
