from cpython.object cimport PyTypeObject

from fastfx.torch.upstream.originals cimport REMEMBERED_CLASSES, Guard, Original, version_tag

cdef enum:
    DEEPEST_ARGUMENT = 8  # how deep lists may nest on a fast path

ctypedef object (*Handler)(object mode, object func, object types, tuple args, object kwargs)

cdef object handle(Handler handler, Original stock, mode, func, types, args, kwargs)
cdef object count_call(str handler)
cdef bint is_verifying() noexcept
cdef bint is_literal(cls) except -1
cdef bint in_function_mode() except -1
cdef bint has_dispatch_rule(func) except -1


cdef inline bint holds_for_class(Guard guard, cls) noexcept:
    """Whether a class has changed none of the guard's methods."""
    cdef unsigned int tag = version_tag(<PyTypeObject*>cls)
    if tag != 0 and guard.passed[tag % REMEMBERED_CLASSES] == tag:
        return True
    return guard.inspect_class(<PyTypeObject*>cls)
