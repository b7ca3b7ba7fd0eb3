"""The table from nodes to names that a torch graph's namespace keeps, and hardly ever reads."""

cimport cython


@cython.final
cdef class NameLog:
    """Stands for a dict. New entries wait in a list, which is far cheaper, until it is used.

    It needs no switch to be on, and is pickled and copied as the dict.
    """

    def __cinit__(self, dict names not None):
        self.names, self.pending = names, []

    cdef dict settled(self):
        cdef list pending = self.pending
        if pending:
            self.pending = []
            self.names.update(zip(pending[::2], pending[1::2]))
        return self.names

    def __getattr__(self, name):
        return getattr(self.settled(), name)

    def __contains__(self, node):
        return node in self.settled()

    def __getitem__(self, node):
        return self.settled()[node]

    def __setitem__(self, node, name):
        self.settled()[node] = name

    def __delitem__(self, node):
        del self.settled()[node]

    def __len__(self):
        return len(self.settled())

    def __iter__(self):
        return iter(self.settled())

    def __reversed__(self):
        return reversed(self.settled())

    def __eq__(self, other):
        return self.settled() == other

    def __repr__(self):
        return repr(self.settled())

    def __reduce__(self):
        return dict, (), None, None, iter(self.settled().items())
