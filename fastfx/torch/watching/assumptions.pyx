"""Assumptions about objects and tensors, checked before each call of a folded module."""

from cpython.dict cimport PyDict_Next
from cpython.object cimport Py_TPFLAGS_HEAPTYPE, PyObject, PyTypeObject

cimport cython

from fastfx.torch.watching.stamps cimport Stamp, all_match


cdef extern from *:
    """
    #define NAMESPACE(kind) (((PyTypeObject*)(kind))->tp_dict)
    #define VERSION_TAG(kind) (((PyTypeObject*)(kind))->tp_version_tag)
    """
    PyObject* NAMESPACE(object kind)  # borrowed
    # CPython sets it to 0 when the class changes, and gives out no other number twice.
    unsigned int VERSION_TAG(object kind)


cdef object ABSENT = object()


cdef bint has_members(container, list members) except -1:
    """Tell whether a list's items, or a dict's keys and values in turn, are `members`."""
    cdef PyObject* key
    cdef PyObject* value
    cdef Py_ssize_t cursor = 0, index = 0
    if type(container) is not dict:
        return are_identical(members_of(container), members)
    if 2 * len(<dict>container) != len(members):
        return False
    # The references are borrowed, and no Python code runs while they are compared.
    while PyDict_Next(container, &cursor, &key, &value):
        if <object>key is not members[index] or <object>value is not members[index + 1]:
            return False
        index += 2
    return True


cdef bint are_identical(list first, list second) except -1:
    cdef Py_ssize_t index
    if len(first) != len(second):
        return False
    for index in range(len(first)):
        if first[index] is not second[index]:
            return False
    return True


cdef list members_of(container):
    if not container:
        return []
    if isinstance(container, dict):
        return [member for item in container.items() for member in item]
    return list(container)


cdef inline object entry_of(mapping, key):
    return (<dict>mapping).get(key, ABSENT) if type(mapping) is dict else mapping.get(key, ABSENT)


@cython.final
@cython.internal
cdef class ClassMembers:
    """The members of one class that is written in Python."""

    cdef object kind
    cdef dict namespace
    cdef list members
    cdef unsigned int tag  # that the class had when the members were last found unchanged

    def __cinit__(self, kind):
        self.kind, self.namespace = kind, <dict>NAMESPACE(kind)
        self.members = members_of(self.namespace)

    cdef bint are_unchanged(self) except -1:
        if not self.tag or VERSION_TAG(self.kind) != self.tag:
            if not has_members(self.namespace, self.members):
                return False
            self.tag = VERSION_TAG(self.kind)
        return True


cdef class Assumptions:
    """A set of assumptions. It keeps the objects that it names alive."""

    cdef list entries, attributes, containers, empty, results, stamps, tensors
    cdef dict classes

    def __cinit__(self):
        self.entries = []
        self.attributes = []
        self.containers = []
        self.empty = []
        self.results = []
        self.stamps, self.tensors = [], []
        self.classes = {}

    def hold(self, mapping, key):
        """Assume that a mapping goes on having the same object, or nothing, under `key`."""
        self.entries += (mapping, key, entry_of(mapping, key))

    def hold_attribute(self, owner, str name):
        """Assume that an attribute goes on being the same object."""
        self.attributes += (owner, name, getattr(owner, name, ABSENT))

    def hold_all(self, container):
        """Assume that a dict, list or set goes on having the same objects, in the same order."""
        if container:
            self.containers += (container, members_of(container))
        else:
            self.empty.append(container)

    def hold_class(self, kind):
        """Assume that a class and its bases go on having the same members."""
        if not isinstance(kind, type):
            raise TypeError(f"expected a class, not {type(kind).__name__}")
        if id(kind) in self.classes or not (<PyTypeObject*>kind).tp_flags & Py_TPFLAGS_HEAPTYPE:
            return
        self.classes[id(kind)] = ClassMembers(kind)
        self.hold_attribute(kind, "__mro__")
        for base in kind.__bases__:
            self.hold_class(base)

    def hold_result(self, function, argument):
        """Assume that `function(argument)` goes on returning the same object."""
        self.results += (function, argument, function(argument))

    def hold_stamp(self, tensor, Stamp stamp not None):
        """Assume that a tensor goes on matching a stamp."""
        self.stamps.append(stamp)
        self.tensors.append(tensor)

    def holds(self):
        """Tell whether every assumption is still true."""
        cdef Py_ssize_t at
        for at in range(0, len(self.entries), 3):
            if entry_of(self.entries[at], self.entries[at + 1]) is not self.entries[at + 2]:
                return False
        for at in range(0, len(self.attributes), 3):
            value = getattr(self.attributes[at], self.attributes[at + 1], ABSENT)
            if value is not self.attributes[at + 2]:
                return False
        for container in self.empty:
            if container:
                return False
        for at in range(0, len(self.containers), 2):
            if not has_members(self.containers[at], self.containers[at + 1]):
                return False
        for members in self.classes.values():
            if not (<ClassMembers>members).are_unchanged():
                return False
        for at in range(0, len(self.results), 3):
            if self.results[at](self.results[at + 1]) is not self.results[at + 2]:
                return False
        return all_match(self.stamps, self.tensors)
