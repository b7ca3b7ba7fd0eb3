cimport cython


@cython.final
cdef class Ints:
    cdef Py_ssize_t* at  # owned; `append` may move it
    cdef Py_ssize_t size, room

    cdef int grow(self) except -1
    cdef int fill(self, Py_ssize_t value) noexcept


cdef inline int append(Ints ints, Py_ssize_t value) except -1:
    if ints.size == ints.room:
        ints.grow()
    ints.at[ints.size] = value
    ints.size += 1
    return 0


cdef inline Py_ssize_t pop(Ints ints) noexcept:
    """The caller has checked that there is one."""
    ints.size -= 1
    return ints.at[ints.size]


# Disjoint sets: each entry is its parent in the set, or -1 for the set's leader.

cdef inline Py_ssize_t leader(Ints sets, Py_ssize_t member) noexcept:
    cdef Py_ssize_t parent, top = member
    while sets.at[top] >= 0:
        top = sets.at[top]
    while member != top:
        parent = sets.at[member]
        sets.at[member] = top
        member = parent
    return top


cdef inline void unite(Ints sets, Py_ssize_t first, Py_ssize_t second) noexcept:
    """The lower of the two leaders leads the union."""
    first, second = leader(sets, first), leader(sets, second)
    if first != second:
        sets.at[max(first, second)] = min(first, second)
