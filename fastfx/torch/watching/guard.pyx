"""Assumptions about objects and tensors, checked before each call of a folded module."""

from cpython.buffer cimport PyBUF_READ
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_Next
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t
from libc.string cimport memcmp

from weakref import ref
from zlib import crc32

from torch import Tensor

cdef object ABSENT = object()


cdef Py_ssize_t span_of(shape, strides) except -1:
    """Return the number of elements from a tensor's first to its last."""
    cdef Py_ssize_t axis, size, last = 0
    for axis in range(len(shape)):
        size = shape[axis]
        if size == 0:
            return 0
        last += (size - 1) * <Py_ssize_t>strides[axis]
    return last + 1


cdef class Stamp:
    """How one dense tensor lies in memory and, once asked, what it holds.

    It keeps neither the tensor nor its memory alive. Memory is read only through `address`,
    and only after a live tensor has shown that it still owns `span` bytes there.
    """

    cdef object storage, shape, strides, dtype, requires_grad, seal, checksum
    cdef uintptr_t address
    cdef Py_ssize_t storage_bytes
    cdef bint is_cpu, is_complex, is_conjugate, is_spoiled
    cdef bytes contents

    def __cinit__(self, tensor):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
        storage = tensor.untyped_storage()
        self.storage = ref(storage)
        self.storage_bytes = storage.nbytes()
        self.address = tensor.const_data_ptr()
        self.shape = tensor.shape
        self.strides = tensor.stride()
        self.dtype = tensor.dtype
        self.requires_grad = tensor.requires_grad
        self.is_cpu = tensor.is_cpu
        self.is_complex = self.dtype.is_complex
        self.is_conjugate = self.is_complex and tensor.is_conj()

    def note_checksum(self, tensor):
        """Make the stamp match nothing if the bytes change between now and `copy_contents`."""
        storage = self.storage()  # crc32 lets other threads run, and these may drop the storage.
        cdef Py_ssize_t span = self.readable_bytes(tensor)
        if storage is not None and span:
            self.checksum = crc32(PyMemoryView_FromMemory(<char*>self.address, span, PyBUF_READ))

    def copy_contents(self, tensor):
        """Remember the bytes of the stamped CPU tensor, and return how many there are."""
        cdef Py_ssize_t span = self.readable_bytes(tensor)
        self.contents = PyBytes_FromStringAndSize(<const char*>self.address, span)
        if self.checksum is not None and crc32(self.contents) != self.checksum:
            self.is_spoiled = True
        return span

    cdef Py_ssize_t readable_bytes(self, tensor) except -1:
        cdef Py_ssize_t itemsize = self.dtype.itemsize
        cdef Py_ssize_t span = span_of(self.shape, self.strides) * itemsize
        cdef Py_ssize_t start = <Py_ssize_t>tensor.storage_offset() * itemsize
        if not self.is_cpu:
            raise ValueError("only a tensor on the CPU can be copied")
        if not self.has_layout(tensor):  # Another thread has changed it.
            self.is_spoiled = True
            return 0
        # A storage that was resized away has no contents, and any call that reads it fails.
        return 0 if start + span > self.storage_bytes or self.address == 0 else span

    def rely_on(self, seal):
        """Take `seal.is_intact(tensor)` as proof that the contents are unchanged."""
        self.seal = seal

    cpdef bint matches(self, tensor) except -1:
        """Tell whether `tensor` is as the stamped one was."""
        cdef Py_ssize_t span
        if self.is_spoiled or not self.has_layout(tensor):
            return False
        if self.seal is not None:
            return self.seal.is_intact(tensor)
        span = 0 if self.contents is None else len(self.contents)
        return span == 0 or not memcmp(<void*>self.address, PyBytes_AS_STRING(self.contents), span)

    cdef bint has_layout(self, tensor) except -1:
        try:
            storage = tensor.untyped_storage()
        except NotImplementedError:  # It has become sparse.
            return False
        return (
            storage is self.storage()
            and tensor.dtype is self.dtype
            and tensor.requires_grad is self.requires_grad
            and tensor.shape == self.shape
            and tensor.stride() == self.strides
            and (not self.is_complex or tensor.is_conj() == self.is_conjugate)
            and storage.nbytes() == self.storage_bytes
            and tensor.const_data_ptr() == self.address
        )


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


cdef class Guard:
    """A set of assumptions. It keeps the objects that it names alive."""

    cdef list entries, attributes, containers, empty, stamps

    def __cinit__(self):
        self.entries = []
        self.attributes = []
        self.containers = []
        self.empty = []
        self.stamps = []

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

    def hold_stamp(self, tensor, Stamp stamp not None):
        """Assume that a tensor goes on matching a stamp."""
        self.stamps += (tensor, stamp)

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
        for at in range(0, len(self.stamps), 2):
            if not (<Stamp>self.stamps[at + 1]).matches(self.stamps[at]):
                return False
        return True
