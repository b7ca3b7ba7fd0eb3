"""What the modes ask of an operator on every call. Its schema and tags are read only once."""

import torch
from torch._library.utils import is_builtin

cimport cython

cdef object Tag = torch.Tag, COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
cdef object has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
cdef dict TRAITS = {}  # by id, since an operator's hash is computed in Python


@cython.final
cdef class OperatorTraits:
    """The facts about an OpOverload that no registration can change."""

    def __cinit__(self, func):
        schema, tags = func._schema, func.tags
        self.func = func
        self.name = func.name()
        self.packet_name = func.overloadpacket.__name__
        self.is_builtin = is_builtin(func)
        self.has_aliases = any(
            [each.alias_info is not None for each in (*schema.arguments, *schema.returns)]
        )
        self.is_data_dependent = Tag.data_dependent_output in tags
        self.is_inplace_view = Tag.inplace_view in tags
        self.has_layout_tag = Tag.needs_exact_strides in tags

    cdef bint is_composite(self) except -1:
        """Whether `decompose` has a kernel to run just now."""
        return COMPOSITE in self.func.py_kernels or has_kernel(self.name, COMPOSITE)


cdef OperatorTraits traits_of(func):
    key = id(func)
    traits = TRAITS.get(key)
    if traits is None:
        traits = TRAITS[key] = OperatorTraits(func)
    return <OperatorTraits>traits
