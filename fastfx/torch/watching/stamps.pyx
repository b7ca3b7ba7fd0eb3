"""Telling whether a tensor has changed, by whatever route.

A version counter misses writes through `.data`, NumPy, other processes and saved addresses. A
checksum of the memory sees them all, and XXH3 computes one about as fast as memory is read.
"""

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory

from fastfx.torch.watching.checksums cimport checksums

from weakref import ref

from torch import Tensor

from fastfx.torch.dialect.tensors import span_bytes

cdef enum:
    # Threads share the work in pieces of this size.
    PIECE_BYTES = 1 << 21


cdef class Stamp:
    """How one dense tensor lies in memory and, after `watch`, what it holds.

    It keeps neither the tensor nor its memory alive. Memory is read only through `address`,
    and only after a live tensor has shown that it still owns `span` bytes there.
    """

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
        self.attribute_count = len(tensor.__dict__)  # A new one may hide a method.
        self.is_cpu = tensor.is_cpu
        self.is_complex = self.dtype.is_complex
        self.is_conjugate = self.is_complex and tensor.is_conj()

    def watch(self, tensor, bint trust_version):
        """Note the contents of the stamped tensor, before they are read. Later calls do nothing.

        With `trust_version`, its version counter stands for them, if it has one.
        """
        if self.digests is not None or self.trusts_version:
            return
        _storage = self.storage()  # It stays alive while it is read.
        if not self.has_layout(tensor):  # Another thread has changed it.
            self.is_invalid = True
            return
        self.version = None if tensor.is_inference() else tensor._version
        self.trusts_version = trust_version and self.version is not None
        if self.trusts_version:
            return
        if not self.is_cpu:
            raise ValueError("only a tensor on the CPU has a checksum")
        span = span_bytes(tensor)
        end = tensor.storage_offset() * self.dtype.itemsize + span
        # A storage that was resized away has no contents, and any call that reads it fails.
        self.span = span if self.address and end <= self.storage_bytes else 0
        self.digests = checksums(self.pieces(), self.span)

    def confirm(self, tensor):
        """Match nothing from now on if the tensor was written since `watch`, even if it is undone.

        What was computed in between would then come from contents that the stamp does not know.
        """
        if not self.matches(tensor) or self.version is not None and tensor._version != self.version:
            self.is_invalid = True

    def unwatch(self):
        """Go back to checking the layout alone."""
        self.digests, self.version, self.trusts_version = None, None, False

    def matches(self, tensor):
        """Tell whether `tensor` is as the stamped one was."""
        return all_match([self], [tensor])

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
            and len(tensor.__dict__) == self.attribute_count
            and storage.nbytes() == self.storage_bytes
            and tensor.const_data_ptr() == self.address
        )

    cdef list pieces(self):
        """Return views of the stamped memory. The caller keeps its storage alive."""
        cdef Py_ssize_t start = 0, size
        cdef list views = []
        while start < self.span:
            size = min(self.span - start, <Py_ssize_t>PIECE_BYTES)
            views.append(PyMemoryView_FromMemory(<char*>self.address + start, size, PyBUF_READ))
            start += size
        return views


cpdef bint all_match(list stamps, list tensors) except -1:
    """Tell whether each tensor is as its stamp says. Their checksums are computed together."""
    cdef Stamp stamp
    cdef Py_ssize_t i, size = 0
    if not stamps:
        return True
    # Hashing lets other threads run, which may give a tensor another storage.
    cdef list storages = [], pieces = [], digests = []
    for i in range(len(stamps)):
        stamp, tensor = <Stamp?>stamps[i], tensors[i]
        storages.append(stamp.storage())
        if stamp.is_invalid or not stamp.has_layout(tensor):
            return False
        if stamp.trusts_version and (tensor.is_inference() or tensor._version != stamp.version):
            return False
        if stamp.digests:
            pieces += stamp.pieces()
            digests += stamp.digests
            size += stamp.span
    return checksums(pieces, size) == digests
