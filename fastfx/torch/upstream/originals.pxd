cimport cython
from cpython.object cimport Py_TYPE, PyTypeObject

cdef extern from *:
    """
    #define fastfx_version_tag(type) ((type)->tp_version_tag)
    """
    # Unique to a class in its present state, bases included; 0 if it has none just now.
    unsigned int version_tag "fastfx_version_tag"(PyTypeObject* cls) noexcept

cdef enum:
    REMEMBERED_CLASSES = 8


@cython.final
cdef class Original:
    cdef readonly str name
    cdef readonly str module
    cdef readonly str attribute
    cdef public object function
    cdef public object replacement
    cdef readonly Py_ssize_t handovers
    cdef readonly dict reasons

    cdef inline object hand_over(self):
        """Count a hand-over, and return PyTorch's function for the caller to call."""
        self.handovers += 1
        return self.function

    cpdef object because(self, str reason)


cpdef Original original(str name)
cdef bint overrides(object instance, str attribute) except -1


@cython.final
cdef class Guard:
    cdef tuple methods
    cdef tuple functions
    cdef unsigned int passed[REMEMBERED_CLASSES]

    cdef bint inspect_class(self, PyTypeObject* cls) noexcept
    cdef bint functions_hold(self) except -1
    cpdef bint holds(self, object instance) except -1

    cdef inline bint holds_for_class_of(self, object instance) noexcept:
        """Do as `holds` for the class alone, which is all that special methods need."""
        cdef PyTypeObject* cls = Py_TYPE(instance)
        cdef unsigned int tag = version_tag(cls)
        if tag != 0 and self.passed[tag % REMEMBERED_CLASSES] == tag:
            return True
        return self.inspect_class(cls)
