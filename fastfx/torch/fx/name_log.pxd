cimport cython


@cython.final
cdef class NameLog:
    cdef dict names
    cdef list pending  # nodes and their names, in turn
    cdef object state  # what host.pyx last found in the graph

    cdef dict settled(self)

    cdef inline int add(self, node, name) except -1:
        self.pending.append(node)
        self.pending.append(name)
        return 0
